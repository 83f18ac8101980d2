// The chosen token: its chart as it was generated, or redrawn by the server once the knobs have moved.

import { call, coalesced, joined, onReconnect } from "./api.js";
import { drawChart, revealDrawnRow } from "./chart.js";
import { $, el, fill } from "./dom.js";
import { change, onChange, sameFields, server, sides, state } from "./state.js";
import { tokenLabel } from "./tokens.js";

const CONTEXT = 28; // Characters shown before the token.
const GATEWAY = "This server is a gateway: its upstream does the sampling, so steps cannot be traced or redrawn.";
const NOTHING_CHOSEN = "Choose a token to see what else could have come, and which step cut each.";
let chosen = null;
let drawnFor = null; // The knobs that the chart was last drawn for, and whose they were.

const quoted = (trace) => el("code", {}, tokenLabel(trace));

function note(kind, ...parts) {
  fill($("#chart-note"), ...parts).className = kind;
  $("#chart").classList.toggle("stale", kind === "fault");
  revealDrawnRow(); // After the note, whose height may have changed.
}

async function redraw(run, moment, knobs) {
  const ask = () => call("redraw", { request: joined(run.fields(knobs)), moment: JSON.stringify(moment) });
  try {
    return await ask();
  } catch (error) {
    if (error.code !== "forgotten") throw error;
    note("quiet", "Fetching this position again…");
    await run.revisit(moment);
    return ask();
  }
}

function showRedrawn(original, redrawn, whose, phrasesChanged) {
  drawChart(redrawn);
  const words = [`After the same text, with ${whose} knobs as they are now, `, quoted(redrawn)];
  if (redrawn.id === original.id) words.push(" would still be drawn.");
  else words.push(" would be drawn, and not ", quoted(original), ".");
  if (phrasesChanged) words.push(" Banned phrases look ahead, so changing them needs a new run.");
  note("redrawn", words);
}

/** The chart obeys the knobs in the panel, whichever side's text the token is in. */
const refresh = coalesced(async () => {
  const subject = chosen;
  const trace = subject?.tokens[subject.index].trace;
  if (!trace?.moment) return;
  const { run } = subject;
  const knobs = { ...state.knobs[state.side] };
  const whose = state.comparing || run.compared ? `${state.side}'s` : "the";
  if (drawnFor?.whose === whose && sameFields(knobs, drawnFor.knobs)) return;
  drawnFor = { knobs, whose };
  $("#chart").dataset.side = state.side;
  if (sameFields(run.seeded(knobs), run.seeded(run.knobs))) {
    drawChart(trace);
    note("quiet", "As generated. Move a knob to redraw this position.");
    return;
  }
  try {
    const redrawn = await redraw(run, trace.moment, knobs);
    if (subject === chosen) showRedrawn(trace, redrawn, whose, knobs.banned_phrases !== run.knobs.banned_phrases);
  } catch (error) {
    if (subject === chosen) note("fault", `Not redrawn: ${error.message}`);
  }
});

function textBefore(tokens, index) {
  const characters = tokens.slice(0, index).flatMap(({ text }) => [...text]);
  const ellipsis = characters.length > CONTEXT ? "…" : "";
  return ellipsis + characters.slice(-CONTEXT).join("");
}

/** `subject` is a run, the tokens of one of its choices, an index, and whether the page `suggested` it; or null. */
export function inspect(subject) {
  chosen = subject;
  drawnFor = null;
  const { run, tokens = [], index, suggested } = subject ?? {};
  const trace = tokens[index]?.trace;
  const ofSide = run?.compared ? ` of ${run.side}` : "";
  $("#chart").classList.toggle("raised", Boolean(trace) && !suggested);
  $("#chart").dataset.side = run?.side ?? "A";
  $("#chart-title").textContent = trace ? `Candidates for token ${index + 1}${ofSide}` : "Candidates";
  fill($("#chart-context"), trace && [textBefore(tokens, index), el("mark", {}, tokenLabel(trace))]);
  drawChart(trace);
  if (!server.traces) note("quiet", GATEWAY);
  else note("quiet", trace ? "" : NOTHING_CHOSEN);
  if (run && run.side !== state.side && sides().includes(run.side)) change({ side: run.side });
  refresh();
}

export function buildInspector() {
  inspect(null);
  $("#chart-lower").onclick = () => $("#chart").classList.remove("raised");
  onChange(refresh);
  onReconnect(() => {
    drawnFor = null;
    refresh();
  });
}
