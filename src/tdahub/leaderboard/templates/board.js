"use strict";
// The address is the only state: #TABLE?search=…&sort=…&entry=…. Every control changes the address,
// and show() makes the page agree with it. Only text is ever written into the page here, never markup.
const $ = (selector, root = document) => root.querySelector(selector);
const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];
const sections = $$("section");
const entries = new Map($$("template").map((entry) => [entry.dataset.name, entry]));
const filters = $("#filters");
const boxes = $$("[type=checkbox]", filters);
const dialog = $("dialog");
const names = new Intl.Collator("en", { numeric: true });

function address() {
  const [id, ...query] = location.hash.slice(1).split("?");
  const section = sections.find((each) => each.id === id) ?? sections[0];
  return { id, section, options: new URLSearchParams(query.join("?")) };
}

// An empty value takes its key out of the address.
function go(changes, { id = address().section.id, replace = false } = {}) {
  const { options } = address();
  for (const [key, value] of Object.entries({ entry: "", ...changes })) {
    if (value) options.set(key, value);
    else options.delete(key);
  }
  const query = options.toString();
  history[replace ? "replaceState" : "pushState"]({ opened: Boolean(changes.entry) }, "", `#${id}${query && "?"}${query}`);
  show();
}

function show() {
  const { id, section, options } = address();
  const entry = options.get("entry");
  const missing = [
    id && id !== section.id && `This board has no table “${id}”, so this is its first one.`,
    entry && !entries.has(entry) && `This board has no entry “${entry}”.`,
  ].filter(Boolean);
  Object.assign($("#missing"), { textContent: missing.join(" "), hidden: !missing.length });
  $("#tables").value = section.id;
  for (const each of sections) each.classList.toggle("current", each === section);
  for (const link of $$("nav a")) link.ariaCurrent = link.hash === `#${section.id}` ? "page" : null;
  const table = $(".fit", section);
  filters.hidden = !table;
  if (table) {
    if (filters.nextElementSibling !== table) table.before(filters);
    filter(section, options);
    sort(table, options);
  }
  describe(entries.get(entry));
  // A Space shows this page in a frame, and keeps the address that visitors see in step on request.
  if (location.hostname.endsWith(".hf.space")) parent.postMessage({ hash: location.hash }, "https://huggingface.co");
}

function filter(section, options) {
  const { search, baselines, stored, flagged, untrained } = filters.elements;
  search.value = options.get("search") ?? "";
  for (const box of boxes) box.checked = options.has(box.name) ? options.get(box.name) === "true" : box.defaultChecked;
  const words = search.value.toLowerCase().split(/\s+/);
  const passes = (row) => {
    const entry = entries.get(row.dataset.name);
    const text = `${row.dataset.name} ${entry?.dataset.words ?? ""}`.toLowerCase();
    if (!words.every((word) => text.includes(word))) return false;
    if (row.matches(".baseline")) return baselines.checked;
    if (!entry) return stored.checked && !untrained.checked;
    return (flagged.checked || !row.matches(".flagged")) && (!untrained.checked || entry.dataset.models === "0");
  };
  const rows = $$("tbody tr", section);
  const shown = new Set(rows.filter(passes).map((row) => row.dataset.name));
  for (const each of $$("[data-name]", section)) each.hidden = !shown.has(each.dataset.name);
  $("#count").value = `${shown.size} of ${rows.length} rows`;
}

// Until a heading is chosen, and among ties, rows stand as they were written: by score.
function sort(table, options) {
  const headings = $$("[data-key]", table);
  const heading = headings.find((each) => each.dataset.key === options.get("sort"));
  const asked = options.get("order");
  const order = ["ascending", "descending"].includes(asked) ? asked : heading?.dataset.first;
  for (const each of headings) each.ariaSort = each === heading ? order : null;
  const sign = order === "ascending" ? 1 : -1;
  const rows = $$("tbody tr", table);
  const column = heading?.cellIndex;
  const byHeading = (first, second) => {
    if (first.cells[column].matches("th")) return sign * names.compare(first.dataset.name, second.dataset.name);
    const [a, b] = [first, second].map((row) => row.cells[column].dataset.value);
    return a && b ? sign * (a - b) : !a - !b; // what has no value is last, either way
  };
  const sorted = [...rows].sort((first, second) => first.dataset.place - second.dataset.place);
  if (heading) sorted.sort(byHeading);
  // Moving a row would take the focus from it.
  if (sorted.some((row, place) => row !== rows[place])) $("tbody", table).replaceChildren(...sorted);
}

function describe(entry) {
  if (!entry) return dialog.close();
  $("div", dialog).replaceChildren(entry.content.cloneNode(true));
  if (!dialog.open) dialog.showModal();
}

// Closing undoes the step that opened the dialog, so that Back does not open it again.
function closed() {
  if (dialog.open || !entries.has(address().options.get("entry"))) return;
  if (history.state?.opened) history.back();
  else go({}, { replace: true });
}

// A folder's path is not in the page, which may be published. Whoever opens it there knows it.
function nameFolder() {
  const line = $$("#join[data-in-folder] pre").find((each) => each.textContent.startsWith("BOARD="));
  if (!line || location.protocol !== "file:" || location.host) return;
  const folder = decodeURIComponent(location.pathname).replace(/\/[^/]*$/, "").replace(/^\/(?=\w:)/, "");
  line.textContent = `BOARD='${folder.replaceAll("'", "'\\''")}'`;
  line.previousElementSibling.textContent = "Name the board's folder, which holds this page.";
}

function click({ target }) {
  const cell = target.closest("button")?.parentElement;
  if (!cell) return;
  if (!cell.dataset.key) return go({ entry: cell.parentElement.dataset.name });
  const opposite = { ascending: "descending", descending: "ascending" };
  go({ sort: cell.dataset.key, order: opposite[cell.ariaSort] ?? cell.dataset.first });
}

// A table is one stop for Tab, however many entries it has.
function move(event) {
  const buttons = $$("tbody tr:not([hidden]) button", event.currentTarget);
  const at = buttons.indexOf(document.activeElement);
  const to = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: buttons.length - 1 }[event.key];
  if (!buttons[to]) return;
  event.preventDefault();
  buttons[to].focus();
}

for (const table of $$(".fit")) {
  table.addEventListener("click", click);
  table.addEventListener("keydown", move);
}
for (const link of $$("a[href^='#']")) {
  link.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault(); // the table is swapped in place, and keeps the filters
    go({ sort: "", order: "" }, { id: link.hash.slice(1) });
  });
}
filters.addEventListener("submit", (event) => event.preventDefault());
filters.addEventListener("input", ({ target }) => {
  if (boxes.includes(target)) return go({ [target.name]: target.checked !== target.defaultChecked && String(target.checked) });
  // A search is one step for Back, however many keys it took.
  go({ search: target.value }, { replace: address().options.has("search") });
});
$("#tables").addEventListener("change", ({ target }) => go({ sort: "", order: "" }, { id: target.value }));
dialog.addEventListener("close", closed);
addEventListener("hashchange", show);
$("#download").href = URL.createObjectURL(new Blob([$("#data").textContent], { type: "application/json" }));
$("#download").hidden = false;
show();
nameFolder();
