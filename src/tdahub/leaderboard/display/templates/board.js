"use strict";
// Submitters' text reaches the page through textContent and attributes alone.
const $ = (selector, root = document) => root.querySelector(selector);
const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];
const source = $("#data").textContent;
const board = JSON.parse(source);
const entries = new Map(Object.entries(board.entries));
const sections = $$("section");
let current;

function add(parent, tag, text, attributes = {}) {
  const element = document.createElementNS(parent.namespaceURI, tag);
  element.textContent = text ?? "";
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  return parent.appendChild(element);
}

const valueOf = (cell) => (cell?.dataset.value === undefined ? null : Number(cell.dataset.value));
const shownRows = () => $$("tbody tr:not([hidden])", current);

function select() {
  current = sections.find((section) => `#${section.id}` === location.hash) ?? sections[0];
  for (const section of sections) section.classList.toggle("current", section === current);
  for (const link of $$("nav a")) link.ariaCurrent = link.hash === `#${current.id}` ? "page" : null;
  filter();
}

function filter() {
  const words = $("#search").value.toLowerCase().split(/\s+/);
  const rows = $$("tbody tr", current);
  for (const row of rows) {
    const entry = entries.get(row.dataset.name);
    const text = [row.dataset.name, entry?.author, entry?.self_reported.method].join(" ").toLowerCase();
    row.hidden =
      !words.every((word) => text.includes(word)) ||
      (!entry && !$("#baselines").checked) ||
      (row.matches(".flagged") && !$("#flagged").checked) ||
      (Boolean(entry) && $("#untrained").checked && entry.self_reported.models_trained !== 0);
  }
  $("#count").textContent = `${shownRows().length} of ${rows.length} rows`;
  draw();
}

function sort(button) {
  const heading = button.parentElement;
  const opposite = { ascending: "descending", descending: "ascending" };
  const direction = opposite[heading.ariaSort] ?? button.dataset.first;
  for (const other of heading.parentElement.cells) other.ariaSort = other === heading ? direction : null;
  const sign = direction === "ascending" ? 1 : -1;
  const keyed = $$("tbody tr", current).map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, key: cell.tagName === "TH" ? row.dataset.name : valueOf(cell) };
  });
  const names = new Intl.Collator("en", { numeric: true });
  keyed.sort(({ key: a }, { key: b }) => {
    if (a === null || b === null) return (a === null) - (b === null); // last, either way
    return sign * (typeof a === "string" ? names.compare(a, b) : a - b);
  });
  $("tbody", current).replaceChildren(...keyed.map(({ row }) => row));
}

// A table is one stop for Tab, however many entries it has.
function move(event) {
  const buttons = $$("tbody tr:not([hidden]) button", current);
  const at = buttons.indexOf(document.activeElement);
  const to = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: buttons.length - 1 }[event.key];
  if (!buttons[to]) return;
  event.preventDefault();
  buttons[to].focus();
}

function draw() {
  const figure = $(".cost", current);
  const svg = $("svg", figure);
  const points = shownRows()
    .map((row) => ({ row, cost: valueOf($(".seconds", row)), score: valueOf($(".score", row)) }))
    .filter(({ cost, score }) => cost !== null && score !== null)
    .map((point) => ({ ...point, cost: Math.log10(Math.max(point.cost, 0.001)) }));
  figure.hidden = !points.length;
  svg.replaceChildren();
  if (figure.hidden) return;
  const [left, right, top, bottom] = [40, Math.max(svg.clientWidth, 200) - 20, 22, 262]; // a frame may have no width
  const first = Math.floor(Math.min(...points.map(({ cost }) => cost)));
  const last = Math.max(first + 1, Math.ceil(Math.max(...points.map(({ cost }) => cost))));
  const [low, high] = [Number(current.dataset.low), Number(current.dataset.high)];
  const x = (cost) => left + ((right - left) * (cost - first)) / (last - first);
  const y = (score) => bottom - ((bottom - top) * (score - low)) / (high - low);
  const level = (score, kind) => add(svg, "line", "", { x1: left, x2: right, y1: y(score), y2: y(score), class: kind });
  const step = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5].find((size) => (high - low) / size <= 6);
  for (let tick = Math.ceil(low / step); tick * step <= high + 1e-9; tick++) {
    level(tick * step, "grid");
    add(svg, "text", +(tick * step).toFixed(3), { x: left - 6, y: y(tick * step) + 4, "text-anchor": "end" });
  }
  for (let tick = first; tick <= last; tick += Math.ceil(((last - first) * 50) / (right - left))) {
    add(svg, "line", "", { x1: x(tick), x2: x(tick), y1: top, y2: bottom, class: "grid" });
    const text = tick > 4 ? `1e${tick}` : Number(`1e${tick}`);
    add(svg, "text", text, { x: x(tick), y: bottom + 16, "text-anchor": "middle" });
  }
  add(svg, "text", "seconds (self-reported)", { x: (left + right) / 2, y: bottom + 34, "text-anchor": "middle" });

  const taken = [];
  const label = (text, kind, places) => {
    const element = add(svg, "text", text.length > 32 ? `${text.slice(0, 31)}…` : text, { class: kind });
    const width = element.getComputedTextLength();
    const free = places(width).find(([a, b]) =>
      a >= left && a + width <= right + 20 &&
      !taken.some(([c, d, size]) => a < c + size && c < a + width && Math.abs(b - d) < 11));
    if (!free) return element.remove();
    element.setAttribute("x", free[0]);
    element.setAttribute("y", free[1]);
    taken.push([...free, width]);
  };
  for (const { row, cost, score } of points) {
    const dot = add(svg, "circle", "", { cx: x(cost), cy: y(score), r: points.length > 60 ? 2.5 : 4, class: row.className });
    add(dot, "title", row.dataset.name);
    taken.push([x(cost) - 4, y(score) + 4, 8]);
  }
  const baselines = shownRows().filter((row) => row.matches(".baseline")).map((row) => valueOf($(".score", row)));
  const levels = { "noise ceiling": Number(current.dataset.ceiling), "best baseline": Math.max(...baselines.filter((score) => score !== null)) };
  for (const [text, score] of Object.entries(levels).filter(([, score]) => Number.isFinite(score))) {
    level(score, "level");
    label(text, "", (width) => [[left + 4, y(score) - 4], [right - width, y(score) - 4]]);
  }
  for (const { row, cost, score } of points.sort((a, b) => b.score - a.score).slice(0, 20)) {
    label(row.dataset.name, "name", (width) =>
      [4, -7, 15].flatMap((dy) => [[x(cost) + 7, y(score) + dy], [x(cost) - 7 - width, y(score) + dy]]));
  }
}

function describe(name) {
  const entry = entries.get(name);
  const said = entry.self_reported;
  const body = $("dialog div");
  const group = (title, facts) => {
    add(body, "h3", title);
    const list = add(body, "dl");
    for (const [term, value] of facts) {
      add(list, "dt", term);
      const cell = add(list, "dd", value ?? "not given");
      if (term === "Code" && /^https?:\/\/[a-z0-9.-]+(:\d+)?(\/[\w.~%/?#=&+:@-]*)?$/i.test(value)) {
        cell.replaceChildren();
        add(cell, "a", value, { href: value, target: "_blank", rel: "noopener noreferrer nofollow" });
      }
    }
  };
  const pairs = (values, show) => Object.entries(values).map(([key, value]) => `${key}: ${show(value)}`).join(", ") || null;
  const scores = Object.entries(board.benchmarks).map(([id, table]) => {
    const row = table.rows.find((each) => each.name === name);
    if (!row) return [id, "skipped"];
    const facts = [
      row.public_score === null ? row.score.toFixed(3) : `${row.score.toFixed(3)} sealed, ${row.public_score.toFixed(3)} public`,
      row.rank && `rank ${row.rank}`,
      row.flagged && "flagged",
      `SHA-256 ${row.sha256.slice(0, 12)}`,
    ];
    return [id, facts.filter(Boolean).join(", ")];
  });
  $("#entry-name").textContent = name;
  body.replaceChildren();
  group("Recomputed", scores);
  group("Reviewed", [
    ["Submitted by", entry.author],
    ["Pull request", `${entry.pull}, at ${entry.commit.slice(0, 12)}, on ${entry.date}`],
    ["Scored submissions under this name", entry.attempts],
  ]);
  group("Self-reported", [
    ["Method", said.method],
    ["Hyperparameters", pairs(said.hyperparameters, JSON.stringify)],
    ["Code", said.code_url],
    ["Versions", pairs(said.versions, String)],
    ["Hardware", said.hardware],
    ["Models trained", said.models_trained],
    ["Seconds", pairs(said.attributions, (part) => part.seconds ?? "not given")],
  ]);
  $("dialog").showModal();
}

for (const section of sections) {
  $(".scroll", section).addEventListener("keydown", move);
  section.addEventListener("click", ({ target }) => {
    const button = target.closest("button");
    if (button?.dataset.first) sort(button);
    else if (button) describe(button.closest("tr").dataset.name);
  });
}
$("nav").addEventListener("click", (event) => {
  if (!event.target.hash) return;
  event.preventDefault(); // the table is swapped in place, so nothing should scroll
  history.pushState(null, "", event.target.hash);
  select();
});
$("#filters").addEventListener("input", filter);
addEventListener("hashchange", select);
addEventListener("resize", draw);
$("#download").href = URL.createObjectURL(new Blob([source], { type: "application/json" }));
$("#download").hidden = $("#filters").hidden = false;
select();
