// The store of the page that is opened as a file. Labels stay in the browser until they are saved.
const { storageNames, target, sheet } = settings;
const views = document.querySelectorAll("template");
let unsaved = false;

// The run spells a whole number as 7.0, and this page as 7.
const spelt = (label) => (label && !settings.classes.length && isFinite(label) ? String(Number(label)) : (label ?? ""));
const items = settings.items.map(({ id, label }) => ({ id, label: spelt(label), inRun: spelt(label) }));

const store = {
  items,
  canSkip: true,
  view: (item) => views[items.indexOf(item)].content.cloneNode(true),
  put(item, label, time = new Date().toISOString()) {
    withStorage((storage) => {
      const earlier = [...(keptFor(storage, item)?.replaces ?? []), item.label, item.inRun];
      keep(storage, item, { label, time, replaces: [...new Set(earlier.filter(Boolean))] });
    });
    Object.assign(item, { label, time });
    unsaved = true;
  },
  progress(position, done) {
    element("save").classList.toggle("ready", done === items.length);
    element("saved").hidden = element("file").textContent !== fileName();
    if (position === items.length) return `All ${done} labelled. Now press Save`;
    return `Item ${position + 1} of ${items.length}, ${done} labelled`;
  },
};

// Each label has a key of its own, so that two tabs never write over each other's work.
const storageKey = (name, { id }) => `acclimate-audit-v3-${name}-${id}`;
const keptFor = (storage, item) => storageNames.map((name) => JSON.parse(storage.getItem(storageKey(name, item)))).find(Boolean);
const keep = (storage, item, kept) => storage.setItem(storageKey(storageNames[0], item), JSON.stringify(kept));

function withStorage(use) {
  try {
    use(localStorage);
  } catch {
    element("warning").hidden = false;
  }
}

// Restores the labels kept in the browser. One overrides the run's only if it was chosen to replace it.
function recall(storage) {
  for (const item of items) {
    const kept = keptFor(storage, item);
    if (kept && (!item.inRun || [kept.label, ...kept.replaces].includes(item.inRun))) {
      Object.assign(item, { label: kept.label, time: kept.time });
    }
  }
}

// Forgets what a label replaced once the run has that label, so that the run may change it back.
// This also moves labels from an earlier name in the storage to the present one.
function tidy(storage) {
  for (const item of items) {
    const kept = keptFor(storage, item);
    if (kept) keep(storage, item, kept.label === item.inRun ? { ...kept, replaces: [] } : kept);
  }
}

// A leading apostrophe stops a spreadsheet from running the text as a formula.
const isFormula = (text) => /^'*([=@\t\r]|[+-](?!\d*\.?\d*$))/.test(text);
const toCell = (text) => `"${(isFormula(text) ? `'${text}` : text).replaceAll('"', '""')}"`;
const fromCell = (text) => (text[0] === "'" && isFormula(text.slice(1)) ? text.slice(1) : text);

function labelFileText() {
  const rows = items.map(({ id, label, time }) => `${toCell(id)},${toCell(asWritten(label))},${target},${time ?? ""}\n`);
  return `id,label,target,labelled_at\n${rows.join("")}`;
}

// A browser renames a second file of one name, and the command would then score the first.
// So the name holds a hash (FNV-1a) of the labels.
function fileName() {
  let hash = 2166136261;
  for (const letter of labelFileText()) hash = Math.imul(hash ^ letter.codePointAt(0), 16777619);
  return `${sheet}-${items.filter(({ label }) => label).length}-labels-${(hash >>> 0).toString(16).padStart(8, "0")}.csv`;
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
  const isForeign = rows.some((row) => row.target?.startsWith("data-") && !target.startsWith(row.target));
  if (isForeign || own.length < Math.min(0.9 * rows.length, items.length)) {
    return `${name} belongs to another run or sample. Nothing was loaded.`;
  }
  const unknown = new Set();
  let [loaded, older] = [0, 0];
  for (const { id, label, labelled_at: time } of own.filter((row) => row.label)) {
    const known = [...choices, settings.cannotTell];
    const alike = known.find((choice) => choice.toLowerCase() === label.toLowerCase());
    const other = isNumeric ? String(readings(label)[0] ?? "") : label.match(/^new:\s*(.+)/is)?.[1];
    const [item, read] = [byId.get(id), known.includes(label) ? label : (alike ?? other)];
    if (!read) unknown.add(label);
    else if (read !== item.label && time && time < item.time) older += 1;
    else {
      if (read !== item.label) store.put(item, read, time || undefined);
      loaded += 1;
    }
  }
  const kept = older ? ` ${older} were not loaded, because you corrected them here after the file was saved.` : "";
  const skipped = unknown.size ? ` These are not ${isNumeric ? "numbers" : "classes"}: ${[...unknown].join(", ")}.` : "";
  return `Loaded ${loaded} labels from ${name}.${kept}${skipped}`;
}

element("save").onclick = () => leaving(save);
element("open").onclick = () => element("load").click();
element("load").onchange = async ({ target: input }) => {
  const [chosen] = input.files;
  const said = chosen && load(chosen.name, await chosen.text());
  await showUnlabelled(0);
  tell(said);
  input.value = "";
};
window.onstorage = () => {
  withStorage(recall);
  drawControls();
};
addEventListener("beforeunload", (event) => {
  if (unsaved && !element("warning").hidden) event.preventDefault();
});

withStorage((storage) => {
  storage.setItem("acclimate-probe", "");
  storage.removeItem("acclimate-probe");
});
withStorage(tidy);
withStorage(recall);
