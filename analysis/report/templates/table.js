"use strict";
const byId = (id) => document.getElementById(id);
const body = byId("runs").tBodies[0];
const headers = [...byId("runs").tHead.rows[0].cells];
const rows = [...body.rows];
const valueOf = (cell) => cell.dataset.value ?? cell.textContent;
const alphabet = new Intl.Collator("en", { numeric: true });

function sortBy(header) {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  headers.forEach((other) => other.removeAttribute("aria-sort"));
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const keyed = [...body.rows].map((row) => [valueOf(row.cells[header.cellIndex]), row]);
  keyed.sort(([a], [b]) => {
    if (!a || !b) return !a - !b; // unknown goes last, either way
    return sign * (Number.isNaN(a - b) ? alphabet.compare(a, b) : a - b);
  });
  body.replaceChildren(...keyed.map(([, row]) => row));
}

// `tp=2` looks in that column alone; any other word looks in all of them.
function matches(row, word) {
  const [, key, value] = word.match(/^([^=]+)=(.*)$/) ?? [];
  const column = headers.findIndex((header) => `.${header.dataset.key.toLowerCase()}`.endsWith(`.${key}`));
  if (key && column >= 0) return valueOf(row.cells[column]).toLowerCase() === value;
  return [...row.cells].some((cell) => cell.textContent.toLowerCase().includes(word));
}

function filter() {
  const words = byId("words").value.toLowerCase().split(/\s+/).filter(Boolean);
  const status = byId("status").value;
  for (const row of rows) {
    const hasStatus = !status || row.cells[1].textContent === status;
    row.hidden = !(hasStatus && words.every((word) => matches(row, word)));
  }
  byId("shown").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
}

function openLinkedRun() {
  const target = byId(location.hash.slice(1) || "runs");
  if (target instanceof HTMLDetailsElement) target.open = true;
}

headers.forEach((header) => header.addEventListener("click", () => sortBy(header)));
byId("filters").addEventListener("input", filter);
byId("filters").addEventListener("submit", (event) => event.preventDefault());
byId("filters").hidden = false;
addEventListener("hashchange", openLinkedRun);
filter();
openLinkedRun();
