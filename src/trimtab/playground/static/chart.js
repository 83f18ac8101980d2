// One position's candidates: the model's probability of each, what is left after a step, and which step cut it.

import { $, el, fill, percent, spelt } from "./dom.js";
import { shareOf } from "./run.js";

const table = $("#chart table");
let rows = new Map(); // By token id. They are kept from one trace to the next, so that bars glide.
let upTo = null; // The name of the step that the user is looking at, or null for the last.

function newRow({ id, token }) {
  const name = el(
    "th",
    { scope: "row", title: `${spelt(token)}${Number.isInteger(id) ? `, id ${id}` : ""}` },
    spelt(token),
  );
  return el("tr", {}, name, el("td.bars", {}, el("i.before"), el("i.after")), el("td.before"), el("td.after"));
}

function stepButton(trace, { name, kept }, at, current) {
  const onclick = () => {
    upTo = at === trace.steps.length - 1 ? null : name;
    drawChart(trace);
    $("#chart-steps").children[at].focus();
  };
  const title = `${kept.toLocaleString()} tokens are left here. Press to see their probabilities.`;
  return el(
    "button",
    { onclick, title, "aria-pressed": at === current },
    name,
    " ",
    el("b", {}, kept.toLocaleString()),
  );
}

/** Without a trace, the chart is empty. */
export function drawChart(trace) {
  table.hidden = !trace;
  if (!trace) return fill($("#chart-steps"));
  const { steps } = trace;
  const named = steps.findIndex((step) => step.name === upTo);
  const current = named < 0 ? steps.length - 1 : named;
  const buttons = steps[0].kept ? steps.map((step, at) => stepButton(trace, step, at, current)) : [];
  fill($("#chart-steps"), buttons);
  table.classList.toggle("untraced", !steps[0].kept);
  $("th.after", table).textContent = named < 0 ? "Final" : `After ${upTo}`;

  const candidates = trace.candidates.toSorted(
    (left, right) => shareOf(trace, right.id, 0) - shareOf(trace, left.id, 0),
  );
  const widest = Math.max(...steps[0].probabilities, ...steps[current].probabilities);
  rows = new Map(candidates.map((candidate) => [candidate.id, rows.get(candidate.id) ?? newRow(candidate)]));
  for (const [id, row] of rows) {
    const [before, after] = [0, current].map((step) => shareOf(trace, id, step));
    const cutter = after === null && steps.find((_, at) => shareOf(trace, id, at) === null).name;
    row.classList.toggle("cut", after === null);
    row.classList.toggle("drawn", id === trace.id);
    $("i.before", row).style.width = `${(100 * before) / widest}%`;
    $("i.after", row).style.width = `${(100 * after) / widest}%`;
    $("td.before", row).textContent = before === null ? "" : percent(before);
    $("td.after", row).textContent = after === null ? `cut by ${cutter}` : percent(after);
  }
  const [body, wanted] = [table.tBodies[0], [...rows.values()]];
  for (const row of [...body.children]) if (!wanted.includes(row)) row.remove();
  wanted.forEach((row, at) => body.children[at] === row || body.insertBefore(row, body.children[at] ?? null));
}
