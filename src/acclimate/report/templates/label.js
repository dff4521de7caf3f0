// The page itself. `store` holds the items and keeps their labels, in the run or in the browser.
const search = element("search");
const choices = [...settings.classes];
const isNumeric = !choices.length;
const undoable = [];
// It is undefined once every item has a label.
let currentId;

const position = () => {
  const found = store.items.findIndex(({ id }) => id === currentId);
  return found < 0 ? store.items.length : found;
};
const current = () => store.items[position()];
const tell = (message) => (element("message").textContent = message ?? "");
const isKnown = (label) => isNumeric || ["", settings.cannotTell, ...settings.classes].includes(label);
const asWritten = (label) => (isKnown(label) ? label : `new: ${label}`);

// Taps and keys wait their turn, so that none is lost while a label is being stored. If one fails,
// those behind it are dropped, since they were meant for other items.
let turns = Promise.resolve();
let [failures, waitingTurns] = [0, 0];

function inTurn(action) {
  const failuresBefore = failures;
  waitingTurns += 1;
  turns = turns
    .then(() => failures === failuresBefore && action())
    .catch((error) => {
      failures += 1;
      drawControls();
      tell(error.message);
    })
    .finally(() => (waitingTurns -= 1));
}

// Classes

// A class named by one character has that key. Other letters search, so a stray one labels nothing.
function shortcuts() {
  const starts = (key) => settings.classes.filter((name) => name.toLowerCase().startsWith(key));
  const free = [..."1234567890"].filter((key) => !starts(key).length);
  // Where some numbers have two digits, a first digit must not label at once.
  const ownKeys = settings.classes.some((name) => /^\d./.test(name)) ? /^[a-z]$/i : /^[a-z\d]$/i;
  const hasOwn = (name) => ownKeys.test(name) && starts(name.toLowerCase()).length === 1;
  const areCodes = settings.classes.some((name) => /^\d/.test(name));
  return choices.map((name) => {
    if (hasOwn(name)) return name.toLowerCase();
    return areCodes || name === settings.other ? undefined : free.shift();
  });
}

// How well a class matches the search: 0 for the whole name, up to INSIDE_A_WORD, or -1.
const INSIDE_A_WORD = 4;

function rank(name) {
  const typed = search.value.trim();
  const [text, lower] = [name.toLowerCase(), typed.toLowerCase()];
  const words = (phrase) => ` ${phrase.replace(/[^\p{L}\p{N}]+/gu, " ")}`;
  const startsWord = text.includes(lower) && words(text).includes(words(lower));
  return [name === typed, text === lower, text.startsWith(lower), startsWord, text.includes(lower)].indexOf(true);
}

// Someone who types "phone" does not mean "headphones".
function bestClass() {
  const fitting = choices.filter((name) => rank(name) >= 0 && rank(name) < INSIDE_A_WORD);
  return search.value.trim() ? fitting.sort((a, b) => rank(a) - rank(b))[0] : undefined;
}

function button(parent, text, onTap) {
  const made = parent.appendChild(document.createElement("button"));
  made.append(text);
  made.onclick = onTap;
  return made;
}

// The second click of a mouse's double click would label the next item before anyone has seen it.
const SECONDS_TO_SEE = 0.2;
let tappedAt = 0;
const tapFor = (label) => (event) => {
  const isUnseen = event.timeStamp - tappedAt < 1000 * SECONDS_TO_SEE;
  tappedAt = event.timeStamp;
  if (!(event.detail > 1 && event.pointerType === "mouse" && isUnseen)) choose(label);
};

function drawClasses() {
  for (const { label } of store.items) if (!isKnown(label) && !choices.includes(label)) choices.push(label);
  const [keys, typed, best] = [shortcuts(), search.value.trim(), bestClass()];
  choices.forEach((name, number) => {
    let shown = element("choices").children[number];
    if (!shown) {
      shown = button(element("choices"), name, tapFor(name));
      if (keys[number]) shown.prepend(Object.assign(document.createElement("kbd"), { textContent: keys[number] }));
    }
    shown.hidden = rank(name) < 0;
    shown.classList.toggle("first", name === best);
    shown.setAttribute("aria-pressed", current()?.label === name);
  });
  if (typed && best?.toLowerCase() !== typed.toLowerCase()) {
    button(element("offers"), `Add “${typed}” as a new class`, tapFor(typed)).id = "add";
  }
}

// Numbers

const WITH_DECIMAL_MARK = {
  ".": /^[+-]?(\d*|[1-9]\d{0,2}([,' ]\d{3})+)(\.\d*)?(e[+-]?\d+)?$/i,
  ",": /^[+-]?(\d*|[1-9]\d{0,2}([.' ]\d{3})+)(,\d*)?(e[+-]?\d+)?$/i,
};
// For a separator, which of two readings the user chose when last asked.
const preferred = {};
const separator = () => search.value.match(/[.,]/)?.[0];

// Returns the values that a text may mean. There are two for 1,250 or 1.250.
function readings(text) {
  const plain = text.trim().replace("−", "-").replace(/\s/g, " ");
  const marks = Object.keys(WITH_DECIMAL_MARK).filter((mark) => /\d/.test(plain) && WITH_DECIMAL_MARK[mark].test(plain));
  const values = marks.map((mark) => Number(plain.replace(mark === "." ? /[,' ]/g : /[.' ]/g, "").replace(",", ".")));
  return [...new Set(values.filter(Number.isFinite))];
}

// Two readings lie a thousand times apart, so the source's labels usually rule one of them out.
function bestNumber() {
  const values = readings(search.value);
  const [low, high] = settings.usualRange ?? [-Infinity, Infinity];
  const likely = values.filter((value) => value >= low / 10 - 10 * Math.max(0, -low) && value <= high / 10 + 10 * Math.max(0, high));
  const best = [values, likely].find(({ length }) => length === 1)?.[0] ?? values[preferred[separator()]];
  return best === undefined ? undefined : String(best);
}

function drawNumbers() {
  const [values, best] = [readings(search.value), bestNumber()];
  search.placeholder = current()?.label ? `Now ${current().label}` : "The true value";
  values.forEach((value, number) => {
    const offer = button(element("offers"), `Label it ${value}`, () => {
      if (values.length > 1) preferred[separator()] = number;
      choose(String(value));
    });
    offer.classList.toggle("first", String(value) === best);
  });
}

function numberProblem() {
  const values = readings(search.value);
  if (values.length) return `“${search.value}” could mean ${values.join(" or ")}. Choose one of the two buttons.`;
  return `“${search.value}” is not a number. Type one such as 1250.5.`;
}

// Moving between items, and labelling them

function drawControls() {
  element("offers").replaceChildren();
  if (isNumeric) drawNumbers();
  else drawClasses();
  const done = store.items.filter(({ label }) => label).length;
  const last = undoable.length ? `. Last: ${undoable.at(-1).label}` : "";
  element("status").textContent = store.progress(position(), done) + last;
  element("cannot-tell").setAttribute("aria-pressed", current()?.label === settings.cannotTell);
  element("answers").disabled = !current();
  element("undo").disabled = !undoable.length;
  element("back").disabled = !position();
  element("next").disabled = !(store.canSkip ? position() < store.items.length - 1 : current()?.label);
}

async function show(item) {
  const view = item ? await store.view(item) : "Every item has a label.";
  currentId = item?.id;
  element("item").replaceChildren(view);
  tell();
  drawControls();
  window.scrollTo(0, Math.min(window.scrollY, element("work").offsetTop));
  if (isNumeric) search.focus({ preventScroll: true });
}

function showUnlabelled(from) {
  const start = store.canSkip ? from : 0;
  return show([...store.items.slice(start), ...store.items].find(({ label }) => !label));
}

function choose(label) {
  const typed = search.value;
  search.value = "";
  if (!isNumeric) search.blur();
  inTurn(async () => {
    const item = current();
    if (!item) return;
    const step = { id: item.id, label, before: item.label };
    try {
      await store.put(item, label);
    } catch (error) {
      search.value ||= typed;
      throw error;
    }
    undoable.push(step);
    await showUnlabelled(position() + 1);
  });
}

function undo() {
  search.value = "";
  inTurn(async () => {
    if (!undoable.length) return;
    const { id, before } = undoable.at(-1);
    const item = () => store.items.find((one) => one.id === id);
    await store.put(item(), before);
    undoable.pop();
    await show(item());
  });
}

function enter() {
  const best = isNumeric ? bestNumber() : bestClass();
  const problem = isNumeric ? numberProblem() : "";
  if (best !== undefined) choose(best);
  else inTurn(() => tell(problem));
  return best !== undefined;
}

// A number that was typed without Enter is stored before the item is left.
const isNumberWaiting = () => isNumeric && search.value.trim();

function leaving(action) {
  if (isNumberWaiting() && !enter()) return;
  // It is emptied now. By the action's turn, it may hold what was typed for the next item.
  search.value = "";
  inTurn(action);
}

function move(step) {
  const from = isNumberWaiting() ? position() : undefined;
  leaving(() => {
    const start = from ?? position();
    const mayLeave = step < 0 || store.canSkip || store.items[start]?.label;
    return mayLeave && store.items[start + step] && show(store.items[start + step]);
  });
}

search.oninput = () => {
  drawControls();
  element("next").disabled &&= !isNumberWaiting();
};
if (isNumeric && settings.usualRange?.[0] >= 0) search.inputMode = "decimal";
element("cannot-tell").onclick = tapFor(settings.cannotTell);
element("undo").onclick = undo;
element("back").onclick = () => move(-1);
element("next").onclick = () => move(1);
document.onkeydown = (event) => {
  if (event.repeat || event.isComposing) return;
  const { key } = event;
  if (event.target === search && search.value) {
    if (key === "Enter") enter();
    return;
  }
  const audio = document.querySelector("#item audio");
  const shortcut = shortcuts().indexOf(key.toLowerCase());
  if (event.ctrlKey || event.metaKey || event.altKey) {
    if (key !== "z" || event.altKey) return;
    undo();
  } else if (key === " " && audio) {
    // The promise is refused if the item is left before the clip starts.
    if (audio.paused) audio.play().catch(() => {});
    else audio.pause();
  } else if (key === "ArrowLeft") move(-1);
  else if (key === "ArrowRight") move(1);
  else if (key === "?") choose(settings.cannotTell);
  else if (event.target !== search && shortcut >= 0) choose(choices[shortcut]);
  else return /^\S$/u.test(key) ? search.focus({ preventScroll: true }) : undefined;
  event.preventDefault();
};
// A clicked button that kept the focus would be pressed again by Space or Enter.
document.onclick = ({ detail, target }) => {
  if (detail) target.closest("button")?.blur();
};
// A player that has the focus swallows every key.
for (const use of ["play", "pause", "seeked", "volumechange"]) {
  element("item").addEventListener(use, ({ target: player }) => {
    player.blur();
    if (isNumeric) search.focus({ preventScroll: true });
  }, true);
}
addEventListener("beforeunload", (event) => {
  if (!isNumberWaiting()) return;
  // While a move is waiting, the number is meant for an item that is not shown yet.
  if (bestNumber() && !waitingTurns) store.put(current(), bestNumber())?.catch(() => {});
  else event.preventDefault();
});

inTurn(() => showUnlabelled(0));
