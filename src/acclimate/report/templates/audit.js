const element = (id) => document.getElementById(id);
const views = document.querySelectorAll("template");
const search = element("search");
const labels = new Map(items.filter(({ label }) => label).map(({ id, label }) => [id, label]));
const choices = [...classes];
let current = 0;
let unsaved = false;

// Each label has a key of its own, so that two tabs never write over each other's work.
const storageKey = ({ id }) => `acclimate-audit-v2-${target}-${id}`;

function withStorage(use) {
  try {
    use(localStorage);
  } catch {
    element("warning").hidden = false;
  }
}

function recall() {
  withStorage((storage) => {
    for (const item of items) {
      const kept = JSON.parse(storage.getItem(storageKey(item)));
      // A label that the run was given since then is the newer one.
      if (kept && (!item.label || kept.replaces === item.label)) labels.set(item.id, kept.label);
    }
  });
}

function setLabel(item, label) {
  labels.set(item.id, label);
  unsaved = true;
  const kept = JSON.stringify({ label, replaces: item.label });
  withStorage((storage) => storage.setItem(storageKey(item), kept));
}

// Classes named by one character get that key, so that "3" labels a three.
const allKeys = [..."1234567890abcdefghijklmnopqrstuvwxyz"];
const hasKeys = classes.length <= allKeys.length;

function shortcuts() {
  const free = allKeys.filter((key) => !classes.includes(key));
  const own = (name) => allKeys.includes(name) && classes.includes(name);
  return hasKeys ? choices.map((name) => (own(name) ? name : free.shift())) : [];
}

// The classes that match the search, the best first: the whole name, then its start, then any part.
function matches() {
  const typed = search.value.trim();
  const lower = typed.toLowerCase();
  const rank = (name) => {
    const text = name.toLowerCase();
    return [name === typed, text === lower, text.startsWith(lower), text.includes(lower)].indexOf(true);
  };
  return choices.filter((name) => rank(name) >= 0).sort((a, b) => rank(a) - rank(b));
}

function drawControls() {
  for (const label of labels.values()) if (!choices.includes(label)) choices.push(label);
  const keys = shortcuts();
  const typed = search.value.trim();
  const found = matches();
  const buttons = element("choices").children;
  choices.forEach((name, number) => {
    if (!buttons[number]) {
      const button = element("choices").appendChild(document.createElement("button"));
      if (keys[number]) button.appendChild(document.createElement("kbd")).textContent = keys[number];
      button.append(name);
      // The second click of a double click would label the next item, unseen.
      button.onclick = ({ detail }) => detail > 1 || choose(name);
    }
    buttons[number].hidden = !found.includes(name);
    buttons[number].classList.toggle("first", Boolean(typed) && name === found[0]);
    buttons[number].setAttribute("aria-pressed", labels.get(items[current].id) === name);
  });
  element("add").hidden = !typed || found[0]?.toLowerCase() === typed.toLowerCase();
  element("add").textContent = `Add “${typed}” as a new class`;
  const done = items.filter(({ id }) => labels.has(id)).length;
  const left = done < items.length ? `${items.length - done} left` : "now save";
  element("status").textContent = `Item ${current + 1} of ${items.length}, ${done} labelled, ${left}`;
  Object.assign(document.querySelector("progress"), { max: items.length, value: done });
  element("save").classList.toggle("ready", done === items.length);
}

function show(position) {
  current = Math.max(0, Math.min(items.length - 1, position));
  element("item").replaceChildren(views[current].content.cloneNode(true));
  search.value = "";
  drawControls();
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
const isFormula = (text) => /^([=@\t\r]|[+-](?!\d*\.?\d*$))/.test(text);
const toCell = (text) => `"${(isFormula(text) ? `'${text}` : text).replaceAll('"', '""')}"`;
const fromCell = (text) => (text[0] === "'" && isFormula(text.slice(1)) ? text.slice(1) : text);

function save() {
  const written = (label) => (!label || classes.includes(label) ? (label ?? "") : `new: ${label}`);
  const rows = items.map(({ id }) => `${toCell(id)},${toCell(written(labels.get(id)))},${target}\n`);
  const blob = new Blob(["id,label,target\n", ...rows], { type: "text/csv" });
  const link = { href: URL.createObjectURL(blob), download: file };
  Object.assign(document.createElement("a"), link).click();
  unsaved = false;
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
    if (chosen) setLabel(byId.get(id), chosen);
    else unknown.add(label);
    loaded += Boolean(chosen);
  }
  showUnlabelled(0);
  const skipped = unknown.size ? ` These are not classes: ${[...unknown].join(", ")}.` : "";
  return `Loaded ${loaded} labels from ${name}.${skipped}`;
}

search.oninput = drawControls;
element("add").onclick = () => choose(search.value.trim());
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
  const shortcut = shortcuts().indexOf(event.key.toLowerCase());
  if (typing && search.value) {
    const [best] = matches();
    if (event.key === "Enter" && best && search.value.trim()) choose(best);
  } else if (event.key === "ArrowLeft") show(current - 1);
  else if (event.key === "ArrowRight") show(current + 1);
  else if (!typing && shortcut >= 0) choose(choices[shortcut]);
};
window.onstorage = () => {
  recall();
  drawControls();
};
window.onbeforeunload = (event) => {
  if (unsaved && !element("warning").hidden) event.preventDefault();
};

withStorage((storage) => {
  storage.setItem("acclimate-probe", "");
  storage.removeItem("acclimate-probe");
});
recall();
showUnlabelled(0);
