// The chosen token: its chart as it was generated, or redrawn by the server once the knobs have moved.

import { call, coalesced, joined } from "./api.js";
import { drawChart } from "./chart.js";
import { $, el, fill, spelt } from "./dom.js";
import { change, onChange, server, sides, state } from "./state.js";

const CONTEXT = 28; // Characters shown before the token.
const GATEWAY = "This server is a gateway: its upstream does the sampling, so steps cannot be traced or redrawn.";
let chosen = null;
let shown = null; // The knobs that the chart shows, as text.

const quoted = (token) => el("code", {}, spelt(token));

function note(kind, ...parts) {
  fill($("#chart-note"), ...parts).className = kind;
  $("#chart").classList.toggle("stale", kind === "fault");
  $("#chart.raised tr.drawn")?.scrollIntoView({ block: "nearest" }); // After the note, whose height may have changed.
}

async function redrawn(run, moment, knobs) {
  const ask = () => call("redraw", { request: joined(run.fields(knobs)), moment: JSON.stringify(moment) });
  return ask().catch(async (error) => {
    if (error.code !== "forgotten") throw error;
    note("quiet", "Fetching this position again…");
    await run.revisit(moment);
    return ask();
  });
}

const refresh = coalesced(async () => {
  const subject = chosen;
  const trace = subject?.tokens[subject.index].trace;
  if (!trace?.moment) return;
  const [{ run }, knobs] = [subject, { ...state.knobs[subject.run.side] }];
  const wanted = joined(knobs);
  if (wanted === shown) return;
  shown = wanted;
  if (wanted === joined(run.knobs)) {
    drawChart(trace);
    return note("quiet", "As generated. Move a knob to redraw this position.");
  }
  try {
    const again = await redrawn(run, trace.moment, knobs);
    if (subject !== chosen) return;
    drawChart(again);
    const outcome =
      again.id === trace.id ? [" would still be drawn."] : [" would be drawn, and not ", quoted(trace.token), "."];
    const phrases =
      knobs.banned_phrases !== run.knobs.banned_phrases &&
      " Banned phrases look ahead, so changing them needs a new run.";
    note("redrawn", "With the knobs as they are now, ", quoted(again.token), outcome, phrases);
  } catch (error) {
    if (subject === chosen) note("fault", `Not redrawn: ${error.message}`);
  }
});

/** `subject` is a run, the tokens of one of its choices, an index, and whether it was chosen `unasked`; or null. */
export function inspect(subject) {
  [chosen, shown] = [subject, null];
  const { run, tokens = [], index, unasked } = subject ?? {};
  const trace = tokens[index]?.trace;
  const before = [
    ...tokens
      .slice(0, index)
      .map((token) => token.text)
      .join(""),
  ];
  const context = `${before.length > CONTEXT ? "…" : ""}${before.slice(-CONTEXT).join("")}`;
  $("#chart").classList.toggle("raised", Boolean(trace) && !unasked);
  $("#chart").dataset.side = run?.side ?? "A";
  $("#chart-title").textContent = trace
    ? `Candidates for token ${index + 1}${state.comparing ? ` of ${run.side}` : ""}`
    : "Candidates";
  fill($("#chart-context"), trace && [context, el("mark", {}, spelt(trace.token))]);
  drawChart(trace);
  note(
    "quiet",
    server.traces ? !trace && "Choose a token to see what else could have come, and which step cut each." : GATEWAY,
  );
  if (run && run.side !== state.side && sides().includes(run.side)) change({ side: run.side });
  refresh();
}

export function buildInspector() {
  inspect(null);
  $("#chart-lower").onclick = () => $("#chart").classList.remove("raised");
  onChange(refresh);
}
