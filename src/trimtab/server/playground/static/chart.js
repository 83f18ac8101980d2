// One position's candidates: the model's probability of each, what is left after a step, and which step cut it.

import { $, el, fill, percent } from "./dom.js";
import { probabilityOf, tokenLabel } from "./tokens.js";

const table = $("#chart table");
let rows = new Map(); // By token id. They are kept from one trace to the next, so that bars glide.
let chosenStep = null; // The name of the step that the user is looking at, or null for the last.

function newRow(candidate) {
  const label = tokenLabel(candidate);
  const title = Number.isInteger(candidate.id) ? `${label}, id ${candidate.id}` : label;
  const bars = el("td.bars", {}, el("i.before"), el("i.after"));
  return el("tr", {}, el("th", { scope: "row", title }, label), bars, el("td.before"), el("td.after"));
}

function stepButton(trace, index, pressed) {
  const { name, kept } = trace.steps[index];
  const onclick = () => {
    chosenStep = index === trace.steps.length - 1 ? null : name;
    drawChart(trace);
    $("#chart-steps").children[index].focus();
  };
  const count = kept.toLocaleString();
  const title = `${count} tokens are left here. Press to see their probabilities.`;
  return el("button", { onclick, title, "aria-pressed": pressed }, `${name} `, el("b", {}, count));
}

/** `widest` is the probability that a bar of full width stands for. */
function drawRow(row, trace, id, step, widest) {
  const before = probabilityOf(trace, id, 0);
  const after = probabilityOf(trace, id, step);
  const cutBy = trace.steps.find((_, index) => probabilityOf(trace, id, index) === null);
  row.classList.toggle("cut", after === null);
  row.classList.toggle("drawn", id === trace.id);
  $("i.before", row).style.width = `${(100 * before) / widest}%`;
  $("i.after", row).style.width = `${(100 * after) / widest}%`;
  $("td.before", row).textContent = before === null ? "" : percent(before);
  $("td.after", row).textContent = after === null ? `cut by ${cutBy.name}` : percent(after);
}

/** A row that is already in its place is not touched, since moving it would end its animation. */
function placeRows(wanted) {
  const body = table.tBodies[0];
  for (const row of [...body.children]) {
    if (!wanted.includes(row)) row.remove();
  }
  wanted.forEach((row, index) => {
    if (body.children[index] !== row) body.insertBefore(row, body.children[index] ?? null);
  });
}

/** Without a trace, the chart is empty. */
export function drawChart(trace) {
  $("#chart-rows").hidden = !trace;
  if (!trace) {
    fill($("#chart-steps"));
    return;
  }
  const { steps } = trace;
  const traced = steps[0].kept !== undefined; // A gateway's log probabilities are not.
  const chosen = steps.findIndex(({ name }) => name === chosenStep);
  const step = chosen < 0 ? steps.length - 1 : chosen;
  fill($("#chart-steps"), traced && steps.map((_, index) => stepButton(trace, index, index === step)));
  table.classList.toggle("untraced", !traced);
  $("th.after", table).textContent = chosen < 0 ? "Final" : `After ${chosenStep}`;

  const byModel = (left, right) => probabilityOf(trace, right.id, 0) - probabilityOf(trace, left.id, 0);
  const candidates = trace.candidates.toSorted(byModel);
  const widest = Math.max(...steps[0].probabilities, ...steps[step].probabilities);
  rows = new Map(candidates.map((candidate) => [candidate.id, rows.get(candidate.id) ?? newRow(candidate)]));
  for (const [id, row] of rows) drawRow(row, trace, id, step, widest);
  placeRows([...rows.values()]);
}

/** On a narrow screen the rows scroll under their headings. Show the best ones, unless the drawn one is further. */
export function revealDrawnRow() {
  $("#chart-rows").scrollTop = 0;
  $("#chart.raised tr.drawn")?.scrollIntoView({ block: "nearest" });
}
