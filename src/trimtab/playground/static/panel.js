// The panel of knobs: the common ones, then a group for each kind, with presets and each fault in its place.

import { onVerdict, verdicts } from "./checks.js";
import { control } from "./control.js";
import { $, el, fill, options, segments } from "./dom.js";
import { change, onChange, replaceKnobs, server, setKnob, sides, staged, state } from "./state.js";

const controls = server.knobs.filter((knob) => knob.kind !== "order").map(control);
const sameAsOther = el("option", {}, "Same as the other side");
const named = (name) => controls.find(({ knob }) => knob.name === name);
const groups = [
  ...Map.groupBy(
    controls.filter(({ knob }) => !server.common.includes(knob.name)),
    ({ knob }) => knob.group,
  ),
].map(([title, members]) => {
  const count = el("span.count");
  const node = el(
    "details",
    {},
    el("summary", {}, title, count),
    members.map((member) => member.node),
  );
  return { members, count, node };
});

function showValues() {
  const set = new Set(controls.filter((control) => control.showValue()));
  for (const { members, count } of groups) count.textContent = members.filter((member) => set.has(member)).length || "";
  $("#knobs").dataset.side = state.side;
  $("#preset").value = "";
  $("#sides").hidden = sameAsOther.hidden = sameAsOther.disabled = !state.comparing;
  $(`#sides [value=${state.side}]`).checked = true;
  $("#stage select").value = state.stage;
}

/** Bring a knob into view, whichever side and stage it belongs to. */
function reveal(side, key) {
  const stage = named(key) ? "" : (server.stages.find((stage) => key.startsWith(`${stage}_`)) ?? "");
  const found = named(stage ? key.slice(stage.length + 1) : key);
  change({ side, stage });
  if (!found) return setKnob(key, undefined); // Kept from a server that had another model.
  found.node.closest("details")?.setAttribute("open", "");
  $(`#knob-${found.knob.name}`).focus();
}

/** Under the Run button go the faults that have no control, and links to those that have stopped a run. */
function summary(side, { key, message, stoppedRun }) {
  if (!(key in state.knobs[side])) return el("p.fault", {}, message);
  if (!stoppedRun) return [];
  const link = el("button.link", { onclick: () => reveal(side, key) }, state.comparing ? `${key} in ${side}` : key);
  return el("p.fault", {}, link, `: ${message}`);
}

function showVerdict() {
  const { faults, advice = [] } = verdicts[state.side];
  for (const control of controls) control.showFaults(faults.filter(({ key }) => key === staged(control.knob.name)));
  const lines = sides().flatMap((side) => verdicts[side].faults.flatMap((fault) => summary(side, fault)));
  replaceIfChanged($("#faults"), [...new Map(lines.map((line) => [line.textContent, line])).values()]);
  replaceIfChanged(
    $("#advice"),
    advice.map((text) => el("p.note", {}, text)),
  );
}

/** A screen reader announces these regions whenever they are refilled. */
function replaceIfChanged(region, lines) {
  if (region.textContent !== lines.map((line) => line.textContent).join("")) fill(region, lines);
}

export function buildPanel() {
  fill(
    $("#common"),
    server.common.map((name) => named(name).node),
  );
  fill(
    $("#groups"),
    groups.map((group) => group.node),
  );
  segments($("#sides"), { A: "A", B: "B" }, state.side, (side) => change({ side }));

  const presets = { "Server's defaults": {}, ...server.presets };
  const otherSide = () => state.knobs[state.side === "A" ? "B" : "A"];
  const heading = el("option", { value: "", hidden: true }, "Preset…");
  fill(
    $("#preset"),
    heading,
    Object.keys(presets).map((name) => el("option", {}, name)),
    sameAsOther,
  ).onchange = ({ target }) => {
    const { value } = target;
    replaceKnobs(presets[value] ?? otherSide());
    target.value = value;
  };

  const stages = Object.fromEntries(server.stages.map((stage) => [stage, `the ${stage} only`]));
  fill($("#stage select"), options({ "": "every stage", ...stages })).onchange = ({ target }) =>
    change({ stage: target.value });
  $("#stage").hidden = !server.stages.length;

  onChange(showValues);
  onVerdict(showVerdict);
}
