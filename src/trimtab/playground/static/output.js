// Running one setting or two, and marking where two part.

import { blame, check, refuses, verdicts } from "./checks.js";
import { $, el, fill } from "./dom.js";
import { inspect } from "./inspector.js";
import { Pane } from "./pane.js";
import { firstDifference, Run } from "./run.js";
import { sides, state } from "./state.js";

const LONGEST_LABEL = 24;
let panes = [];
let stopper = null;
let parted = false;

function choose(pane, choice, index, { unasked = false } = {}) {
  $("#panes [aria-selected]")?.removeAttribute("aria-selected");
  const node = pane.tokenAt(choice, index);
  node.setAttribute("aria-selected", "true");
  node.parentNode.setAttribute("aria-activedescendant", node.id);
  inspect({ run: pane.run, tokens: pane.run.choices[choice].tokens, index, unasked });
  if (!unasked) node.scrollIntoView({ block: "nearest" });
}

/** What sets one side apart from the other. */
function label({ run, head }, other) {
  const keys = Object.keys({ ...run.knobs, ...other.run.knobs }).sort();
  const differing = keys.filter((key) => run.knobs[key] !== other.run.knobs[key]);
  const words = (key) =>
    run.knobs[key]?.length > LONGEST_LABEL ? `its own ${key}` : `${key} ${run.knobs[key] ?? "unset"}`;
  fill(head, el("strong.badge", {}, run.side), el("span.quiet", {}, differing.map(words).join(", ")));
}

function markDifference() {
  const choices = panes.map(({ run }) => run.choices[0]);
  if (panes.length < 2 || parted || !choices.every(Boolean)) return;
  const places = firstDifference(...choices);
  if (!places)
    return fill($("#difference"), choices.every((choice) => choice.finished) && "Both settings gave the same text.");
  parted = true;
  panes.forEach((pane, at) => pane.tokenAt(0, places[at])?.classList.add("parting"));
  const at = places[1] === undefined ? 0 : 1;
  const show = () => {
    choose(panes[at], 0, places[at]);
    panes[at].texts[0].focus();
  };
  fill($("#difference"), el("button.link", { onclick: show }, `First difference at token ${places[at] + 1}`));
}

function update(pane) {
  pane.update();
  markDifference();
  if ($("#legend").hidden) $("#legend").hidden = !pane.run.choices[0]?.tokens[0]?.trace;
}

/** So that the chart is never blank beside a text: the first difference, or else the first token. */
function suggestToken() {
  const pane = panes.find(({ run }) => run.side === state.side);
  const tokens = [...(pane?.texts[0]?.children ?? [])];
  const index = Math.max(
    tokens.findIndex((token) => token.matches(".parting")),
    0,
  );
  if (tokens.length && !$("#panes [aria-selected]")) choose(pane, 0, index, { unasked: true });
}

async function generate(signal) {
  await check();
  if (signal.aborted || refuses()) return;
  const seed =
    verdicts.A.seed ?? (state.comparing ? String(crypto.getRandomValues(new Uint32Array(1))[0] >>> 1) : undefined);
  panes = sides().map((side) => new Pane(new Run(side, seed), choose));
  if (state.comparing) panes.forEach((pane, at) => label(pane, panes[1 - at]));
  parted = false;
  fill(
    $("#panes"),
    panes.map((pane) => pane.node),
  );
  fill($("#difference"));
  $("#legend").hidden = true;
  inspect(null);
  panes.forEach(update);
  await Promise.all(panes.map((pane) => pane.run.generate(signal, () => update(pane))));
  for (const { run } of panes) if (run.error?.param in run.knobs) blame(run.side, run.error);
  suggestToken();
}

async function runOrStop() {
  if (stopper) return stopper.abort();
  stopper = new AbortController();
  $("#run").textContent = "Stop";
  try {
    await generate(stopper.signal);
  } finally {
    stopper = null;
    $("#run").textContent = "Run";
  }
}

export function buildOutput() {
  fill($("#panes"), el("p.placeholder", {}, "Press Run, or Ctrl+Enter. The text appears here token by token."));
  $("#run").onclick = runOrStop;
  addEventListener("keydown", (event) => {
    if ($("dialog[open]")) return;
    if (event.key === "Escape") stopper?.abort();
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      if (!stopper) runOrStop();
    }
  });
}
