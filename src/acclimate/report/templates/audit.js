const element = (id) => document.getElementById(id);
const views = document.querySelectorAll("template");
const search = element("search");
// The run spells a whole number as 7.0, and this page as 7.
if (!classes.length) for (const item of items) item.label &&= String(Number(item.label));
const labels = new Map(items.filter(({ label }) => label).map(({ id, label }) => [id, label]));
const choices = [...classes];
const isNumeric = !classes.length;
let current = 0;
let unsaved = false;

// Each label has a key of its own, so that two tabs never write over each other's work.
const storageKey = ({ id }) => `acclimate-audit-v3-${run}-${id}`;

function withStorage(use) {
  try {
    use(localStorage);
  } catch {
    element("warning").hidden = false;
  }
}

const keptFor = (storage, item) => JSON.parse(storage.getItem(storageKey(item)));
const keep = (storage, item, kept) => storage.setItem(storageKey(item), JSON.stringify(kept));

// The run's label gives way only to one that was chosen here in its place.
function recall(storage) {
  for (const item of items) {
    const kept = keptFor(storage, item);
    if (kept && (!item.label || [kept.label, ...kept.replaces].includes(item.label))) {
      labels.set(item.id, kept.label);
    }
  }
}

// Once the run has a label, what that replaced is forgotten, so the run may go back to it.
function settle(storage) {
  for (const item of items) {
    const kept = keptFor(storage, item);
    if (kept?.replaces.length && kept.label === item.label) {
      keep(storage, item, { label: kept.label, replaces: [] });
    }
  }
}

function setLabel(item, label) {
  withStorage((storage) => {
    const earlier = [...(keptFor(storage, item)?.replaces ?? []), labels.get(item.id), item.label];
    keep(storage, item, { label, replaces: [...new Set(earlier.filter(Boolean))] });
  });
  labels.set(item.id, label);
  unsaved = true;
}

// Classes named by one character get that key, so that "3" labels a three.
const allKeys = [..."1234567890abcdefghijklmnopqrstuvwxyz"];
const hasKeys = !isNumeric && classes.length <= allKeys.length;

function shortcuts() {
  const free = allKeys.filter((key) => !classes.includes(key));
  const own = (name) => allKeys.includes(name) && classes.includes(name);
  return hasKeys ? choices.map((name) => (own(name) ? name : free.shift())) : [];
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

// What Enter picks. Someone who types "phone" does not mean "headphones".
function bestMatch() {
  if (isNumeric) return asNumber(search.value);
  if (!search.value.trim()) return undefined;
  const fitting = choices.filter((name) => rank(name) >= 0 && rank(name) < INSIDE_A_WORD);
  return fitting.sort((a, b) => rank(a) - rank(b))[0];
}

// A comma before three digits may part thousands, so that is left for the labeller to spell out.
function asNumber(text) {
  const plain = text.trim().replace("−", "-");
  const spelt = /^[+-]?[1-9]\d{0,2},\d{3}$/.test(plain) ? "" : plain.replace(",", ".");
  return /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i.test(spelt) && isFinite(spelt) ? String(Number(spelt)) : undefined;
}

function drawNumberField() {
  const [typed, known] = [search.value.trim(), labels.get(items[current].id)];
  search.placeholder = known ? `Now ${known}` : "The true value";
  element("add").hidden = !typed;
  element("add").disabled = !asNumber(typed);
  element("add").textContent = asNumber(typed) ? `Label it ${asNumber(typed)}` : "Type a plain number, such as 1250.5";
}

function drawClasses() {
  for (const label of labels.values()) if (!choices.includes(label)) choices.push(label);
  const keys = shortcuts();
  const typed = search.value.trim();
  const best = bestMatch();
  const buttons = element("choices").children;
  choices.forEach((name, number) => {
    if (!buttons[number]) {
      const button = element("choices").appendChild(document.createElement("button"));
      if (keys[number]) button.appendChild(document.createElement("kbd")).textContent = keys[number];
      button.append(name);
      // The second click of a double click would label the next item, unseen.
      button.onclick = ({ detail }) => detail > 1 || choose(name);
    }
    buttons[number].hidden = rank(name) < 0;
    buttons[number].classList.toggle("first", name === best);
    buttons[number].setAttribute("aria-pressed", labels.get(items[current].id) === name);
  });
  element("add").hidden = !typed || best?.toLowerCase() === typed.toLowerCase();
  element("add").textContent = `Add “${typed}” as a new class`;
}

function drawControls() {
  if (isNumeric) drawNumberField();
  else drawClasses();
  const done = items.filter(({ id }) => labels.has(id)).length;
  const left = done < items.length ? `${items.length - done} left` : "now save";
  element("status").textContent = `Item ${current + 1} of ${items.length}, ${done} labelled, ${left}`;
  Object.assign(document.querySelector("progress"), { max: items.length, value: done });
  element("save").classList.toggle("ready", done === items.length);
  element("saved").hidden = element("file").textContent !== fileName();
}

function show(position) {
  current = Math.max(0, Math.min(items.length - 1, position));
  element("item").replaceChildren(views[current].content.cloneNode(true));
  search.value = "";
  drawControls();
  window.scrollTo(0, Math.min(window.scrollY, element("work").offsetTop));
  if (!hasKeys) search.focus({ preventScroll: true });
}

function showUnlabelled(from) {
  const order = items.map((_, step) => (from + step) % items.length);
  show(order.find((position) => !labels.has(items[position].id)) ?? from);
}

function choose(label) {
  setLabel(items[current], label);
  showUnlabelled(current + 1);
}

// A leading apostrophe stops a spreadsheet from running the text as a formula.
const isFormula = (text) => /^'*([=@\t\r]|[+-](?!\d*\.?\d*$))/.test(text);
const toCell = (text) => `"${(isFormula(text) ? `'${text}` : text).replaceAll('"', '""')}"`;
const fromCell = (text) => (text[0] === "'" && isFormula(text.slice(1)) ? text.slice(1) : text);

function labelFileText() {
  const written = (label) => (!label || isNumeric || classes.includes(label) ? (label ?? "") : `new: ${label}`);
  const rows = items.map(({ id }) => `${toCell(id)},${toCell(written(labels.get(id)))},${target}\n`);
  return `id,label,target\n${rows.join("")}`;
}

// A browser renames a second file of one name, and the command would then score the first.
// So the name holds a hash (FNV-1a) of the labels.
function fileName() {
  let hash = 2166136261;
  for (const letter of labelFileText()) hash = Math.imul(hash ^ letter.codePointAt(0), 16777619);
  return `${sheet}-${labels.size}-labels-${(hash >>> 0).toString(16).padStart(8, "0")}.csv`;
}

function save() {
  const blob = new Blob([labelFileText()], { type: "text/csv" });
  const link = { href: URL.createObjectURL(blob), download: fileName() };
  Object.assign(document.createElement("a"), link).click();
  element("file").textContent = link.download;
  unsaved = false;
  drawControls();
}

function parseSheet(text) {
  const delimiter = text.match(/[,;\t]/)?.[0] ?? ",";
  const cell = new RegExp(`(?:"((?:[^"]|"")*)"|([^${delimiter}\r\n]*))(${delimiter}|\r\n?|\n|$)`, "g");
  const rows = [[]];
  for (const [, quoted, plain, end] of text.matchAll(cell)) {
    rows.at(-1).push(fromCell((quoted?.replaceAll('""', '"') ?? plain).trim()));
    if (end !== delimiter) rows.push([]);
  }
  const header = rows.shift().map((name) => name.toLowerCase());
  const records = rows.map((row) => Object.fromEntries(header.map((name, n) => [name, row[n]])));
  return header.includes("id") && header.includes("label") ? records.filter(({ id }) => id) : null;
}

// Returns what to tell the user.
function load(name, text) {
  const rows = parseSheet(text);
  if (!rows) return `${name} needs the columns id and label. Nothing was loaded.`;
  const byId = new Map(items.map((item) => [item.id, item]));
  const own = rows.filter(({ id }) => byId.has(id));
  const marked = rows.some((row) => row.target?.startsWith("data-") && row.target !== target);
  if (marked || own.length < Math.min(0.9 * rows.length, items.length)) {
    return `${name} belongs to another run or sample. Nothing was loaded.`;
  }
  const filled = own.filter(({ label }) => label);
  const unknown = new Set();
  let loaded = 0;
  for (const { id, label } of filled) {
    const alike = choices.find((choice) => choice.toLowerCase() === label.toLowerCase());
    const chosen = choices.includes(label) ? label : (alike ?? label.match(/^new:\s*(.+)/is)?.[1]);
    const read = isNumeric ? asNumber(label) : chosen;
    if (read) setLabel(byId.get(id), read);
    else unknown.add(label);
    loaded += Boolean(read);
  }
  showUnlabelled(0);
  const skipped = unknown.size ? ` These are not ${isNumeric ? "numbers" : "classes"}: ${[...unknown].join(", ")}.` : "";
  return `Loaded ${loaded} labels from ${name}.${skipped}`;
}

search.oninput = drawControls;
element("add").onclick = () => choose(isNumeric ? bestMatch() : search.value.trim());
element("back").onclick = () => show(current - 1);
element("next").onclick = () => show(current + 1);
element("save").onclick = save;
element("open").onclick = () => element("load").click();
element("load").onchange = async ({ target: input }) => {
  const [chosen] = input.files;
  if (chosen) element("message").textContent = load(chosen.name, await chosen.text());
  input.value = "";
};
document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.repeat || event.isComposing) return;
  const typing = event.target === search;
  const audio = document.querySelector("#item audio");
  const shortcut = shortcuts().indexOf(event.key.toLowerCase());
  if (typing && search.value) {
    if (event.key === "Enter" && bestMatch()) choose(bestMatch());
  } else if (event.key === " " && audio) {
    event.preventDefault();
    // The promise is refused if the item is left before the clip starts.
    if (audio.paused) audio.play().catch(() => {});
    else audio.pause();
  } else if (event.key === "ArrowLeft") show(current - 1);
  else if (event.key === "ArrowRight") show(current + 1);
  else if (!typing && shortcut >= 0) choose(choices[shortcut]);
};
// A clicked button that kept the focus would be pressed again by Space or Enter.
document.onclick = ({ detail, target }) => {
  if (detail) target.closest("button")?.blur();
};
// A player that has the focus swallows every key.
for (const use of ["play", "pause", "seeked", "volumechange"]) {
  element("item").addEventListener(use, ({ target: player }) => {
    player.blur();
    if (!hasKeys) search.focus({ preventScroll: true });
  }, true);
}
window.onstorage = () => {
  withStorage(recall);
  drawControls();
};
window.onbeforeunload = (event) => {
  if (unsaved && !element("warning").hidden) event.preventDefault();
};

withStorage((storage) => {
  storage.setItem("acclimate-probe", "");
  storage.removeItem("acclimate-probe");
});
withStorage(settle);
withStorage(recall);
showUnlabelled(0);
