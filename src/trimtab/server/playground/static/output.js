// Running one setting or two, and marking where two part.

import { blame, checkUntil, refuses, verdicts } from "./checks.js";
import { compareRuns } from "./difference.js";
import { $, el, fill } from "./dom.js";
import { inspect } from "./inspector.js";
import { Pane } from "./pane.js";
import { Run } from "./run.js";
import { onChange, server, sides, state } from "./state.js";

const LONGEST_LABEL = 24;
let panes = [];
let stopper = null; // Set while a run is in progress.
let comparison = null; // Of the two panes, once it is known.

const paneOf = (side) => panes.find(({ run }) => run.side === side);

/** The run whose text the page shows for a side, if there is one. */
export const shownRun = (side) => paneOf(side)?.run;

function choose(pane, choice, index, { suggested = false } = {}) {
  $("#panes [aria-selected]")?.removeAttribute("aria-selected");
  const node = pane.tokenAt(choice, index);
  node.setAttribute("aria-selected", "true");
  node.parentNode.setAttribute("aria-activedescendant", node.id);
  inspect({ run: pane.run, tokens: pane.run.choices[choice].tokens, index, suggested });
  if (!suggested) node.scrollIntoView({ block: "nearest" });
}

/** What a knob holds in a run: its own value, else the server's, else its default. */
function valueIn({ knobs, mode }, key) {
  return knobs[key] ?? server.modes[mode].defaults[key] ?? server.knobs.find(({ name }) => name === key)?.default;
}

/** Head a pane with the knobs that set it apart from the other. */
function label({ run, head }, other) {
  const keys = Object.keys({ ...run.knobs, ...other.run.knobs });
  const differing = keys.filter((key) => valueIn(run, key) !== valueIn(other.run, key)).sort();
  const words = differing.map((key) => {
    const value = valueIn(run, key) ?? "unset";
    if (value.length <= LONGEST_LABEL) return `${key} ${value}`;
    return key in run.knobs ? `its own ${key}` : `the default ${key}`;
  });
  const text = words.join(", ");
  fill(head, el("strong.badge", {}, run.side), el("span.quiet", { title: text }, text));
}

function sameness() {
  const [a, b] = panes.map(({ run }) => run.choices.length);
  if (a === b) return "Both settings gave the same text.";
  const shared = Math.min(a, b);
  const same = shared === 1 ? "The first choice is the same" : `The first ${shared} choices are the same`;
  return `${same}, and ${a > b ? "A" : "B"} has ${Math.abs(a - b)} more.`;
}

function differenceLink({ choice, indexes }) {
  const longer = indexes[1] === undefined ? 0 : 1;
  const pane = panes[longer];
  const onclick = () => {
    choose(pane, choice, indexes[longer]);
    pane.texts[choice].focus();
  };
  const place = `token ${indexes[longer] + 1}${choice ? ` of choice ${choice + 1}` : ""}`;
  return el("button.link", { onclick }, `First difference at ${place}`);
}

function markDifference() {
  if (panes.length < 2 || comparison) return;
  comparison = compareRuns(panes[0].run, panes[1].run);
  if (!comparison) return;
  const { choice, indexes } = comparison;
  indexes?.forEach((index, side) => panes[side].tokenAt(choice, index)?.classList.add("parting"));
  fill($("#difference"), indexes ? differenceLink(comparison) : sameness());
}

function update(pane) {
  pane.update();
  markDifference();
  if (pane.run.choices[0]?.tokens[0]?.trace) $("#legend").hidden = false;
}

/** So that the chart is never blank beside a text: the first difference, or else the first token. */
function suggestToken() {
  const pane = paneOf(state.side);
  if (!pane?.tokenAt(0, 0) || $("#panes [aria-selected]")) return;
  const parting = comparison?.indexes?.[panes.indexOf(pane)];
  if (parting === undefined) choose(pane, 0, 0, { suggested: true });
  else choose(pane, comparison.choice, parting, { suggested: true });
}

/** The seed that is set. Failing that, two sides need one in common, and for one side the server draws it. */
function seedForRun() {
  if (verdicts.A.seed) return verdicts.A.seed;
  return state.comparing ? String(Math.floor(Math.random() * 2 ** 31)) : undefined;
}

async function generate(signal) {
  await checkUntil(signal);
  if (signal.aborted || refuses()) return;
  const seed = seedForRun();
  panes = sides().map((side) => new Pane(new Run(side, seed), choose));
  if (state.comparing) {
    label(panes[0], panes[1]);
    label(panes[1], panes[0]);
  }
  comparison = null;
  $("#panes").replaceChildren(...panes.map((pane) => pane.node));
  fill($("#difference"));
  $("#legend").hidden = true;
  inspect(null);
  panes.forEach(update);
  await Promise.all(panes.map((pane) => pane.run.generate(signal, () => update(pane))));
  for (const { run } of panes) {
    if (run.error?.param in run.knobs) blame(run.side, run.error);
  }
  suggestToken();
}

async function start() {
  stopper = new AbortController();
  $("#run").textContent = "Stop";
  try {
    await generate(stopper.signal);
  } finally {
    stopper = null;
    $("#run").textContent = "Run";
  }
}

function runOrStop() {
  if (stopper) stopper.abort();
  else start();
}

function onKey(event) {
  if ($("dialog[open], :popover-open")) return;
  if (event.key === "Escape") stopper?.abort();
  if (event.key !== "Enter") return;
  if (event.ctrlKey || event.metaKey) {
    event.preventDefault();
    if (!stopper && !event.repeat) start();
  } else if (event.repeat && event.target === $("#run")) {
    event.preventDefault(); // A held key would start and stop by turns.
  }
}

export function buildOutput() {
  fill($("#panes"), el("p.placeholder", {}, "Press Run, or Ctrl+Enter. The text appears here token by token."));
  $("#run").onclick = runOrStop;
  addEventListener("keydown", onKey);
  onChange(() => panes.forEach((pane) => pane.followPrompt()));
}
