// Decisions on the page's rows. `review` is what `_review` in page.py returns.
const byId = id => document.getElementById(id);
const list = byId("list");
const lines = [...list.querySelectorAll("tbody tr")];
const filters = ["search", "split", "class", "group", "hide-reviewed"].map(byId);
const isMultiLabel = review.labelKind === "classes";
const EXPORTED = ["split", "id", "own_id", "source_file", "source_row", "file", "text", "text_pair", "label"];
const MAX_UNDO = 1000;
let undoStack = []; // of a row's identity and its earlier correction
let current = 0;

// Storage. Each decision is an item of its own, under its row's identity, so that tabs cannot overwrite each other.
// It holds the exported cells, so that it is exported even if a later page of this run lacks the row.

const PREFIX = `iwfit:${review.key}:row:`;
const VIEW = `iwfit:${review.key}:view`;
const UNDO = `iwfit:${review.key}:undo`;
const identity = row => JSON.stringify(row.source_row ? [row.source_file, row.source_row, row.file] : [row.split, row.id]);
const identities = review.rows.map(identity);
const unsaved = new Map(); // what the browser refused to store; null for a decision that was cleared
let decisions = new Map();

function withStorage(use) {
  try {
    use(localStorage);
    return true;
  } catch {
    byId("notice").textContent = "This browser keeps no decisions. Export them before you leave the page.";
    return false;
  }
}

function loadDecisions() {
  decisions = new Map();
  withStorage(storage => {
    for (const key of Object.keys(storage)) {
      if (key.startsWith(PREFIX)) decisions.set(key.slice(PREFIX.length), JSON.parse(storage.getItem(key)));
    }
    undoStack = JSON.parse(storage.getItem(UNDO)) ?? undoStack;
  });
  for (const [key, record] of unsaved) record ? decisions.set(key, record) : decisions.delete(key);
  lines.forEach((_, n) => showDecision(n));
}

function setDecision(n, correction) {
  const key = identities[n];
  const record = correction ? { ...Object.fromEntries(EXPORTED.map(name => [name, review.rows[n][name]])), correction } : null;
  record ? decisions.set(key, record) : decisions.delete(key);
  const stored = withStorage(storage => (record ? storage.setItem(PREFIX + key, JSON.stringify(record)) : storage.removeItem(PREFIX + key)));
  stored ? unsaved.delete(key) : unsaved.set(key, record);
  showDecision(n);
}

// Older pages stored decisions under the run's losses alone: by each row's place in the table, or with its cells.
function migrateDecisions(storage) {
  const byPlace = JSON.parse(storage.getItem(`iwfit:${review.run}`)) ?? {};
  storage.removeItem(`iwfit:${review.run}`);
  review.rows.forEach((row, n) => {
    const key = `iwfit:${review.run}:row:${identities[n]}`;
    const record = JSON.parse(storage.getItem(key));
    if (record?.text === row.text) {
      setDecision(n, record.correction);
      storage.removeItem(key);
    } else if (row.table_place in byPlace) {
      setDecision(n, byPlace[row.table_place]);
    }
  });
}

const saveUndoStack = () => withStorage(storage => storage.setItem(UNDO, JSON.stringify(undoStack.slice(-MAX_UNDO))));

function saveView() {
  const values = filters.map(filter => (filter.type === "checkbox" ? filter.checked : filter.value));
  withStorage(storage => storage.setItem(VIEW, JSON.stringify({ row: identities[current], values })));
}

function loadView(storage) {
  const view = JSON.parse(storage.getItem(VIEW));
  if (!view) return;
  filters.forEach((filter, n) => (filter[filter.type === "checkbox" ? "checked" : "value"] = view.values[n]));
  current = Math.max(identities.indexOf(view.row), 0);
}

// What is shown.

const decisionOf = n => decisions.get(identities[n])?.correction;
const searched = review.rows.map(row =>
  [row.prompt, row.marked_text.replace(/[⟦⟧]/g, ""), row.text, row.text_pair, row.label, row.suggestion].join(" ").toLowerCase(),
);

function showDecision(n) {
  const output = lines[n].querySelector("output");
  if (output.value === (decisionOf(n) ?? "")) return;
  output.value = decisionOf(n) ?? "";
  output.nextElementSibling.hidden = !decisionOf(n);
}

// A long text is cut at three lines, and has a button that opens it.
const clipping = new ResizeObserver(entries => {
  const changed = [...new Set(entries.map(entry => entry.target.closest("tr")))];
  const isCut = line => [...line.querySelectorAll(".text div")].some(text => text.scrollHeight > text.clientHeight + 1);
  for (const [line, cut] of changed.map(line => [line, isCut(line)])) {
    const more = line.querySelector(".more");
    const isOpen = line.classList.contains("open");
    if (!isOpen) more.hidden = !cut;
    more.textContent = isOpen ? "Show less" : "Show all";
  }
});

function showCounts() {
  const shown = lines.filter(line => !line.hidden).length;
  byId("count").textContent = `${shown} of the top ${lines.length} rows, ${decisions.size} decided`;
  byId("undo").disabled = !undoStack.length;
}

function applyFilters() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const split = byId("split").value;
  const label = byId("class").value;
  const group = byId("group").value;
  review.rows.forEach((row, n) => {
    const inClass = !label || (isMultiLabel ? row.label.split("; ") : [row.label]).includes(label);
    const isHidden = byId("hide-reviewed").checked && row.reviewed;
    const inPart = (!split || row.split === split) && (!group || row.group === group);
    const matches = inClass && inPart && !isHidden && words.every(word => searched[n].includes(word));
    if (lines[n].hidden === matches) lines[n].hidden = !matches;
  });
  select(lines[current].hidden ? Math.max(lines.findIndex(line => !line.hidden), 0) : current);
  showCounts();
}

// The current row, which is highlighted and which the keys act on.

function select(n) {
  lines[current].classList.remove("current");
  lines[n].classList.add("current");
  current = n;
  saveView();
}

function goTo(n, block = "nearest") {
  if (lines[n].hidden) return;
  list.querySelectorAll(".open").forEach(line => line.classList.remove("open"));
  lines[n].classList.add("open");
  select(n);
  lines[n].focus({ preventScroll: true });
  lines[n].scrollIntoView({ block });
}

function step(by) {
  let n = current + by;
  while (lines[n]?.hidden) n += by;
  goTo(lines[n] ? n : current);
}

function nextUndecided() {
  const open = [...lines.keys()].filter(n => !lines[n].hidden && !decisionOf(n));
  if (open.length) goTo(open.find(n => n > current) ?? open[0]);
}

function isInSight(line) {
  const top = Math.max(list.querySelector("th").getBoundingClientRect().bottom, list.getBoundingClientRect().top, 0);
  const bottom = Math.min(list.getBoundingClientRect().bottom, innerHeight);
  const box = line.getBoundingClientRect();
  return !line.hidden && Math.min(box.bottom, bottom) - Math.max(box.top, top) > Math.min(box.height / 2, 40);
}

// Scrolling moves the current row along. Returns false if no row is in sight.
function followScroll() {
  if (isInSight(lines[current])) return true;
  const n = lines.findIndex(isInSight);
  if (n >= 0) select(n);
  return n >= 0;
}

// Deciding.

function decide(n, correction) {
  undoStack.push([identities[n], decisionOf(n)]);
  saveUndoStack();
  clearLabelBox(n);
  setDecision(n, correction);
  showCounts();
}

function undo() {
  if (!undoStack.length) return;
  const [row, before] = undoStack.pop();
  const n = identities.indexOf(row);
  saveUndoStack();
  if (n >= 0) {
    setDecision(n, before);
    goTo(n);
  }
  showCounts();
}

const findLabel = typed => review.labels.find(label => label === typed) ?? review.labels.find(label => label.toLowerCase() === typed.toLowerCase());

// Reading a typed label gives either `label`, as the model spells it, or a `problem` and any `answers` to it.

function readClasses(typed) {
  if (findLabel(typed)) return { label: findLabel(typed) };
  if (isMultiLabel && typed === "[]") return { label: typed };
  const parts = isMultiLabel ? typed.split(";").map(part => part.trim()).filter(Boolean) : [typed];
  const unknown = parts.length ? parts.find(part => !findLabel(part)) : typed;
  if (unknown === undefined) return { label: parts.map(findLabel).join("; ") };
  const answers = nearLabels(unknown).map(near => parts.map(part => (part === unknown ? near : part)).join("; "));
  return { problem: `"${unknown}" is no label of this model.`, answers };
}

function readScore(typed, isConfirmed) {
  const score = typed.replace(",", ".");
  if (!/^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d\d?)?$/i.test(score)) return { problem: `"${typed}" is no number.`, answers: [] };
  if (/^[+-]?[1-9]\d{0,2},\d{3}$/.test(typed)) return { problem: "The comma has two readings.", answers: [score, typed.replace(",", "")] };
  const [low, high] = review.range;
  if (isConfirmed || (+score >= +low && +score <= +high)) return { label: score };
  return { problem: `The data's scores run from ${low} to ${high}.`, answers: [score] };
}

// Up to three labels that share the most pairs of letters with the typed text.
function nearLabels(typed) {
  const pairs = text => new Set([...` ${text}`].map((_, n) => ` ${text} `.toLowerCase().slice(n, n + 2)));
  const own = pairs(typed);
  const scored = review.labels.map(label => {
    const other = pairs(label);
    const shared = [...own].filter(pair => other.has(pair)).length;
    return { label, score: shared / own.size + shared / other.size };
  });
  return scored.filter(({ score }) => score > 0.7).sort((a, b) => b.score - a.score).slice(0, 3).map(({ label }) => label);
}

function clearLabelBox(n) {
  lines[n].querySelector(".problem")?.remove();
  const input = lines[n].querySelector("input");
  if (!input) return;
  input.value = "";
  input.removeAttribute("aria-invalid");
}

// Saves what was typed and returns true, or asks about it at its row.
function takeTypedLabel(input, isConfirmed = false) {
  const n = lineOf(input);
  const typed = input.value.trim();
  if (!typed) {
    clearLabelBox(n);
    return false;
  }
  const read = review.labelKind === "score" ? readScore(typed, isConfirmed) : readClasses(typed);
  if (!read.problem) {
    decide(n, read.label);
    return true;
  }
  const problem = Object.assign(document.createElement("div"), { className: "problem", role: "alert" });
  problem.append(`Not saved: ${read.problem}`);
  if (read.answers.length) {
    problem.append(" Did you mean ", ...read.answers.map(answer => Object.assign(document.createElement("button"), { textContent: answer })), "?");
  }
  lines[n].querySelector(".problem")?.remove();
  lines[n].querySelector(".decision").append(problem);
  input.setAttribute("aria-invalid", "true");
  return false;
}

// A spreadsheet runs a cell that starts with = + - or @ as a formula, unless an apostrophe comes first.
function csvCell(text) {
  const isFormula = /^(\s*[=+\-@]|[\t\r])/.test(text) && !/^[+-]?\d*[.,]?\d+([eE][+-]?\d+)?$/.test(text);
  return `"${(isFormula ? "'" + text : text).replaceAll('"', '""')}"`;
}

function exportCorrections() {
  loadDecisions();
  const records = [...new Set([...identities, ...decisions.keys()])].map(key => decisions.get(key)).filter(Boolean);
  byId("notice").textContent = records.length ? "" : "No row is decided yet, so the exported file changes nothing.";
  const names = [...EXPORTED.filter(name => review.columns.includes(name)), "correction"];
  const table = [names, ...records.map(record => names.map(name => record[name]))];
  const file = new Blob(["\ufeff", ...table.map(row => row.map(csvCell).join(",") + "\r\n")], { type: "text/csv" });
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: "corrections.csv" }).click();
}

// Events.

const lineOf = element => lines.indexOf(element.closest("tr"));
const choices = { k: () => "(keep)", d: () => "(drop)", x: () => undefined };
if (review.labelKind) choices.s = n => review.rows[n].suggestion;
const commands = { u: undo, n: nextUndecided, e: exportCorrections, "/": () => byId("search").focus() };
const rowCommands = {
  ArrowDown: () => step(1),
  ArrowUp: () => step(-1),
  o: () => lines[current].classList.toggle("open"),
  l: () => lines[current].querySelector("input")?.focus(),
};
for (const [key, choice] of Object.entries(choices)) {
  rowCommands[key] = () => {
    decide(current, choice(current));
    step(key === "x" ? 0 : 1);
  };
}

document.onkeydown = event => {
  const { target, key } = event;
  if (event.isComposing) return;
  if (target.matches("tbody input")) {
    if (key === "Escape") {
      clearLabelBox(lineOf(target));
      goTo(lineOf(target));
    } else if (key === "Enter") {
      select(lineOf(target));
      if (takeTypedLabel(target)) step(1);
      else lines[current].querySelector(".problem")?.scrollIntoView({ block: "nearest" });
    }
  } else if (target.matches("#search")) {
    if (key === "Enter" || key === "Escape") goTo(current);
  } else if (event.repeat && !key.startsWith("Arrow")) {
    if (key in commands || key in rowCommands) event.preventDefault(); // A held key acts once.
  } else if (event.ctrlKey || event.metaKey || event.altKey) {
    if (key === "z" && !event.altKey) undo();
  } else if (key in commands) {
    event.preventDefault();
    commands[key]();
  } else if (key in rowCommands && followScroll()) {
    event.preventDefault();
    rowCommands[key]();
  }
};

const body = list.querySelector("tbody");
// Leaving a label box can change its row's height, and move a button away in the middle of a click on it.
// So a button takes the focus only once it has been clicked.
body.addEventListener("mousedown", event => {
  if (event.target.matches("button")) event.preventDefault();
});
body.onclick = event => {
  const { target } = event;
  const n = lineOf(target);
  if (n < 0) return; // a drag from one row to another
  if (!target.matches("button")) {
    if (target.closest(".text")) lines[n].classList.add("open");
  } else if (target.matches(".more")) {
    lines[n].classList.toggle("open");
    lines[n].focus({ preventScroll: true });
  } else if (event.detail > 1) {
    return; // the second half of a double click, which may land on another row
  } else if (target.closest(".problem")) {
    const input = lines[n].querySelector("input");
    input.value = target.textContent;
    if (takeTypedLabel(input, true)) lines[n].focus({ preventScroll: true });
  } else {
    const top = lines[n].getBoundingClientRect().top;
    clearLabelBox(n);
    (target.value === "x" ? lines[n] : target).focus({ preventScroll: true });
    decide(n, choices[target.value](n));
    list.scrollTop += lines[n].getBoundingClientRect().top - top; // The button stays under the pointer.
  }
};
body.addEventListener("focusin", event => select(lineOf(event.target)));
body.addEventListener("focusout", event => {
  const { target, relatedTarget } = event;
  if (target.matches("input") && !relatedTarget?.closest(".problem") && document.hasFocus()) takeTypedLabel(target);
});
list.onscroll = onscroll = followScroll;
onstorage = event => {
  if (event.key === VIEW) return;
  loadDecisions();
  showCounts();
};
for (const filter of filters) {
  filter.oninput = () => {
    applyFilters();
    list.scrollTop = 0;
    if (filter.matches("select")) lines[current].focus({ preventScroll: true }); // The next key is for the row.
  };
}
byId("undo").onclick = undo;
byId("next").onclick = nextUndecided;
byId("export").onclick = exportCorrections;

for (const label of review.labels) {
  byId("labels").append(new Option("", label));
  byId("class").append(new Option(label, label));
}
for (const group of [...new Set(review.rows.map(row => row.group))].sort()) {
  byId("group").append(new Option(group, group));
}
list.querySelectorAll("tbody .text div").forEach(text => clipping.observe(text));
history.scrollRestoration = "manual";
withStorage(migrateDecisions);
withStorage(loadView);
loadDecisions();
applyFilters();
list.scrollTop = lines[current].getBoundingClientRect().top - body.getBoundingClientRect().top;
