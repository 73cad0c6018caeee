// Decisions on the page's rows. `review` has the run's stamp, the kind of label, the labels and the rows.
const element = id => document.getElementById(id);
const lines = [...document.querySelectorAll("#suspects tbody tr")];
const texts = lines.map(line => [...line.querySelectorAll(".find")].map(cell => cell.textContent).join(" ").toLowerCase());
const several = review.problem === "multi_label_classification";
const store = `iwfit:${review.run}`;
const key = n => review.rows[n].key;
const undone = [];
let decisions = {};
let current = 0;

function withStorage(use) {
  try {
    use(localStorage);
  } catch {
    element("notice").textContent = "This browser keeps no decisions. Export them before you leave the page.";
  }
}

const recall = () => withStorage(storage => (decisions = JSON.parse(storage.getItem(store)) ?? decisions));

function draw() {
  const words = element("search").value.toLowerCase().split(/\s+/);
  const [split, label] = [element("split").value, element("class").value];
  lines.forEach((line, n) => {
    const row = review.rows[n];
    const inClass = !label || (several ? row.label.split("; ") : [row.label]).includes(label);
    line.hidden = !(inClass && (!split || row.split === split) && words.every(word => texts[n].includes(word)));
    const [output, decision] = [line.querySelector("output"), decisions[key(n)] ?? ""];
    if (output.value !== decision) output.value = decision;
  });
  if (lines[current]?.hidden) current = Math.max(lines.findIndex(line => !line.hidden), 0);
  lines.forEach((line, n) => line.classList.toggle("current", n === current));
  const shown = lines.filter(line => !line.hidden).length;
  element("count").textContent = `${shown} of the top ${lines.length} rows, ${Object.keys(decisions).length} decided`;
  element("undo").disabled = !undone.length;
}

function go(n) {
  current = n;
  draw();
  lines[current].focus({ preventScroll: true });
  lines[current].scrollIntoView({ block: "nearest" });
}

function step(by) {
  let n = current + by;
  while (lines[n]?.hidden) n += by;
  go(lines[n] ? n : current);
}

function set(n, value) {
  element("notice").textContent = "";
  recall(); // another tab may have added some
  if (value) decisions[key(n)] = value;
  else delete decisions[key(n)];
  withStorage(storage => storage.setItem(store, JSON.stringify(decisions)));
}

function decide(value) {
  if (lines[current].hidden) return;
  undone.push([current, decisions[key(current)]]);
  set(current, value);
  step(value ? 1 : 0);
}

function undo() {
  if (!undone.length) return;
  const [n, before] = undone.pop();
  set(n, before);
  go(n);
}

// The label as the model spells it, or undefined if it is none.
function known(typed) {
  if (review.problem === "regression") return /^[+-]?(\d+\.?\d*|\.\d+)$/.test(typed) ? typed : undefined;
  const find = name => review.labels.find(one => one === name) ?? review.labels.find(one => one.toLowerCase() === name.toLowerCase());
  if (!several || find(typed)) return find(typed);
  if (typed === "[]") return typed;
  const parts = typed.split(";").map(part => find(part.trim()));
  return parts.every(Boolean) ? parts.join("; ") : undefined;
}

function takeTyped(input) {
  const typed = input.value.trim();
  if (!typed) return;
  if (known(typed) === undefined) {
    element("notice").textContent = `"${typed}" is no ${review.labels.length ? "label of this model" : "number"}.`;
    return;
  }
  input.value = "";
  current = lines.indexOf(input.closest("tr"));
  decide(known(typed));
}

// A spreadsheet runs a cell that starts with = + - or @ as a formula, unless an apostrophe comes first.
function cell(text) {
  const formula = /^(\s*[=+\-@]|[\t\r])/.test(text) && !/^[+-]?\d*[.,]?\d+([eE][+-]?\d+)?$/.test(text);
  return `"${(formula ? "'" + text : text).replaceAll('"', '""')}"`;
}

function save() {
  const names = ["split", "id", "source_file", "source_row", "text", "label"];
  const rows = review.rows.map((row, n) => [...names.map(name => row[name]), decisions[key(n)]]);
  const table = [[...names, "correction"], ...rows.filter(row => row.at(-1))];
  const file = new Blob(["\ufeff", ...table.map(row => row.map(cell).join(",") + "\r\n")], { type: "text/csv" });
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: "corrections.csv" }).click();
}

const actions = {
  ArrowDown: () => step(1),
  ArrowUp: () => step(-1),
  k: () => decide("(keep)"),
  s: () => review.problem && decide(review.rows[current].suggestion),
  l: () => lines[current].querySelector("input")?.focus(),
  d: () => decide("(drop)"),
  x: () => decide(undefined),
  u: undo,
  e: save,
  "/": () => element("search").focus(),
};

document.onkeydown = event => {
  if (event.target.matches("input, select")) {
    if (event.key === "Enter" && event.target.closest("tr")) takeTyped(event.target);
    else if (event.key === "Enter" || event.key === "Escape") go(current);
    return;
  }
  const action = event.ctrlKey || event.metaKey ? event.key === "z" && undo : !event.altKey && actions[event.key];
  if (!action) return;
  event.preventDefault();
  action();
};

const body = document.querySelector("#suspects tbody");
body.onclick = event => {
  current = lines.indexOf(event.target.closest("tr"));
  if (event.target.matches("button")) actions[event.target.value]();
  else draw();
};
body.onchange = event => takeTyped(event.target);
element("search").oninput = element("split").oninput = element("class").oninput = draw;
element("undo").onclick = undo;
element("export").onclick = save;

for (const label of review.labels) {
  element("labels").append(new Option("", label));
  element("class").append(new Option(label, label));
}
recall();
draw();
