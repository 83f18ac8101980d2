// Setting many knobs at once, and undoing that.

import { $, el, fill } from "./dom.js";
import { onChange, otherSide, parseKey, replaceKnobs, sameFields, server, STARTING_KNOBS, state } from "./state.js";

// Arrow keys choose each entry of a menu that they pass. So it holds only presets, of which each undoes the last.
const PRESETS = { "Default sampling": {}, ...server.presets };
const menu = $("#preset");
const undoButton = $("#preset-undo");

// By side, until its knobs are next edited: the `preset` in force, and the knobs `before` and `after` all that was
// applied. One undo takes it all back.
const applied = {};

function apply(after, preset = "") {
  const before = applied[state.side]?.before ?? state.knobs[state.side];
  applied[state.side] = { preset, before, after };
  replaceKnobs(after);
}

/** A preset says how tokens are drawn, in every stage. The seed, lengths, stops, constraints and lists stay. */
function applyPreset() {
  const stays = ([key]) => !server.preset_knobs.includes(parseKey(key).name);
  const kept = Object.entries(state.knobs[state.side]).filter(stays);
  apply({ ...Object.fromEntries(kept), ...PRESETS[menu.value] }, menu.value);
}

function undo() {
  const { before } = applied[state.side];
  delete applied[state.side];
  replaceKnobs(before);
  menu.focus();
}

function render() {
  for (const [side, { after }] of Object.entries(applied)) {
    if (!sameFields(after, state.knobs[side])) delete applied[side];
  }
  menu.value = applied[state.side]?.preset ?? "";
  undoButton.hidden = !applied[state.side];
  $("#same").hidden = !state.comparing;
}

export function buildPresets() {
  const heading = el("option", { value: "", hidden: true }, "Preset…");
  fill(menu, heading, ...Object.keys(PRESETS).map((name) => el("option", {}, name)));
  menu.onchange = applyPreset;
  $("#clear").onclick = () => apply(STARTING_KNOBS);
  $("#same").onclick = () => apply({ ...state.knobs[otherSide()] });
  undoButton.onclick = undo;
  onChange(render);
}
