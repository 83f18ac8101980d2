// The panel of knobs: the common ones, then a group for each kind, with each fault in its place.

import { onVerdict, verdicts } from "./checks.js";
import { control } from "./control.js";
import { $, el, fill, options, segments } from "./dom.js";
import { change, onChange, parseKey, server, setKnob, sides, staged, state } from "./state.js";

const controls = server.knobs.filter((knob) => knob.kind !== "order").map(control);
const controlNamed = (name) => controls.find(({ knob }) => knob.name === name);
const nodesOf = (parts) => parts.map(({ node }) => node);

function group([title, members]) {
  const count = el("span.count");
  const node = el("details", {}, el("summary", {}, title, count), nodesOf(members));
  return { members, count, node };
}

const uncommon = controls.filter(({ knob }) => !server.common.includes(knob.name));
const groups = [...Map.groupBy(uncommon, ({ knob }) => knob.group)].map(group);

function showValues() {
  for (const control of controls) control.showValue();
  for (const { members, count } of groups) count.textContent = members.filter((member) => member.isSet()).length || "";
  $("#knobs").dataset.side = state.side;
  $("#sides").hidden = !state.comparing;
  $(`#sides [value=${state.side}]`).checked = true;
  showStages();
}

/** A stage's knobs are out of sight until it is chosen, so they are named. */
function showStages() {
  const own = Object.keys(state.knobs[state.side]).filter((key) => parseKey(key).stage);
  $("#stage select").value = state.stage;
  $("#stage p").textContent = own.length ? `Set for one stage: ${own.join(", ")}` : "";
}

/** Bring a knob into view, whichever side and stage it belongs to. */
function reveal(side, key) {
  const { stage, name } = parseKey(key);
  change({ side, stage });
  const input = $(`#knob-${name}`);
  input.closest("details")?.setAttribute("open", "");
  input.focus();
}

function unset(side, key) {
  change({ side });
  setKnob(key, undefined);
}

/** Under the Run button go the faults that have no control, and links to those that have stopped a run. */
function faultLines(side, { key, message, stoppedRun }) {
  if (!(key in state.knobs[side])) return [el("p.fault", {}, message)];
  const label = state.comparing ? `${key} in ${side}` : key;
  const { stage, name } = parseKey(key);
  if (!controlNamed(name) || (stage && !server.stages.includes(stage))) {
    const link = el("button.link", { onclick: () => unset(side, key) }, "Unset it");
    return [el("p.fault", {}, `${label}: ${message}. `, link)]; // The order, or a stage that another model had.
  }
  if (!stoppedRun) return [];
  const link = el("button.link", { onclick: () => reveal(side, key) }, label);
  return [el("p.fault", {}, link, `: ${message}`)];
}

/** A screen reader announces these regions whenever they are refilled. */
function replaceIfChanged(region, lines) {
  if (region.textContent !== lines.map((line) => line.textContent).join("")) fill(region, lines);
}

function showVerdict() {
  const { faults, advice = [] } = verdicts[state.side];
  for (const control of controls) control.showFaults(faults.filter(({ key }) => key === staged(control.knob.name)));
  const lines = sides().flatMap((side) => verdicts[side].faults.flatMap((fault) => faultLines(side, fault)));
  const distinct = new Map(lines.map((line) => [line.textContent, line]));
  const notes = advice.map((text) => el("p.note", {}, text));
  replaceIfChanged($("#faults"), [...distinct.values()]);
  replaceIfChanged($("#advice"), notes);
}

export function buildPanel() {
  fill($("#common"), nodesOf(server.common.map(controlNamed)));
  fill($("#groups"), nodesOf(groups));
  segments($("#sides"), { A: "A", B: "B" }, state.side, (side) => change({ side }));

  const stages = Object.fromEntries(server.stages.map((stage) => [stage, `the ${stage} only`]));
  fill($("#stage select"), options({ "": "every stage", ...stages }));
  $("#stage select").onchange = ({ target }) => change({ stage: target.value });
  $("#stage").hidden = !server.stages.length;

  onChange(showValues);
  onVerdict(showVerdict);
}
