// The store of the page that acclimate label serves. Each label goes to the run before the next item is shown.
const STOPPED =
  "acclimate has stopped, so this was not stored. Your earlier labels are safe. " +
  "To continue, run the same command again and open the new address that it prints.";
const cards = new Map();
let labelsStored = 0;

const address = (path, query = {}) => `${path}?${new URLSearchParams({ token: settings.token, ...query })}`;

async function request(path, { query, body } = {}) {
  const options = body && { method: "POST", body: JSON.stringify(body), keepalive: true };
  const response = await fetch(address(path, query), options).catch(() => undefined);
  if (!response || response.status === 403) throw new Error(STOPPED);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function card({ id }) {
  if (!cards.has(id)) {
    cards.set(id, request("/item", { query: { id } }));
    cards.get(id).catch(() => cards.delete(id));
  }
  return cards.get(id);
}

const store = {
  items: settings.items,
  // Skipping hard items would bias the figures.
  canSkip: false,
  async view(item) {
    const { html } = await card(item);
    const waiting = store.items.filter(({ label }) => !label);
    for (const id of cards.keys()) if (!waiting.some((one) => one.id === id)) cards.delete(id);
    waiting.forEach(card);
    return document.createRange().createContextualFragment(html);
  },
  async put({ id, label: seen }, label) {
    const { items, isStored } = await request("/label", { body: { id, seen, label: asWritten(label) } });
    labelsStored += 1;
    store.items = items;
    refresh();
    if (!isStored) throw new Error("This item has just been labelled in another tab or file. Choose again to replace that label, or press → to keep it.");
  },
  progress(position, done) {
    const canTeach = store.items.some(({ label }) => label && label !== settings.cannotTell);
    element("update").disabled = !canTeach || !element("updating").hidden;
    return `${done} labelled${store.items[position]?.label ? `, showing ${position + 1}` : ""}`;
  },
};

// The findings may call for other items, and a label sent while reloading may have arrived since.
function follow(items) {
  const [shown, now] = [current(), items.find(({ id }) => id === currentId)];
  if (shown && (shown.label || !now?.label)) return;
  store.items = items;
  return showUnlabelled(0);
}

// Measuring may take longer than a label, so it never holds one up, and never queues up.
let [isMeasuring, isStale] = [false, false];

async function refresh() {
  isStale = true;
  if (isMeasuring) return;
  isMeasuring = true;
  try {
    while (isStale) {
      isStale = false;
      const stored = labelsStored;
      const { html, brief, tone, items } = await request("/findings");
      inTurn(() => stored === labelsStored && follow(items));
      element("findings").innerHTML = html;
      element("outlook").textContent = brief;
      document.body.dataset.tone = tone;
    }
  } catch (error) {
    element("findings").textContent = element("outlook").textContent = error.message;
  }
  isMeasuring = false;
}

async function update() {
  element("updating").hidden = false;
  element("update").disabled = element("work").inert = true;
  try {
    let progress = await request("/update", { body: {} });
    while (!progress.isDone) {
      element("stage").textContent = progress.stage;
      await new Promise((resolve) => setTimeout(resolve, 200));
      progress = await request("/update");
    }
    location.assign(address("/report", { of: "updated" }));
  } finally {
    element("updating").hidden = true;
    element("update").disabled = element("work").inert = false;
  }
}

element("update").onclick = () => leaving(update);
element("report").href = address("/report");
// The run's summary and report are brought up to date whenever the user turns away.
for (const away of ["blur", "pagehide"]) addEventListener(away, () => request("/record", { body: {} }).catch(() => {}));
element("findings").textContent = element("outlook").textContent = "Measuring…";
refresh();
