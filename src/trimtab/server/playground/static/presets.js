// The menu of presets, and its undo.

import { $, el, fill } from "./dom.js";
import { onChange, replaceKnobs, sameFields, server, STARTING_KNOBS, state } from "./state.js";

const SAME_AS_OTHER = "Same as the other side";
const menu = $("#preset");
const undoButton = $("#preset-undo");

// By side, until its knobs are next edited: the menu's `entry`, and the knobs `before` and `after` it. Arrow keys
// choose each entry that they pass, so every entry starts from `before`, and one undo takes them all back.
const applied = {};

/** A preset says how tokens are drawn. The seed, lengths, stops, constraints and lists of tokens stay. */
const withPreset = (preset) => (knobs) => {
  const kept = Object.entries(knobs).filter(([key]) => !server.preset_knobs.includes(key));
  return { ...Object.fromEntries(kept), ...preset };
};

const ENTRIES = {
  "Default sampling": withPreset({}),
  ...Object.fromEntries(Object.entries(server.presets).map(([name, preset]) => [name, withPreset(preset)])),
  [SAME_AS_OTHER]: () => ({ ...state.knobs[state.side === "A" ? "B" : "A"] }),
  "Clear every knob": ({ seed }) => (seed === undefined ? { ...STARTING_KNOBS } : { ...STARTING_KNOBS, seed }),
};

function apply(entry) {
  const before = applied[state.side]?.before ?? state.knobs[state.side];
  const after = ENTRIES[entry](before);
  applied[state.side] = { entry, before, after };
  replaceKnobs(after);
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
  menu.value = applied[state.side]?.entry ?? "";
  undoButton.hidden = !applied[state.side];
  const sameAsOther = [...menu.options].find(({ value }) => value === SAME_AS_OTHER);
  sameAsOther.hidden = !state.comparing;
  sameAsOther.disabled = !state.comparing;
}

export function buildPresets() {
  const heading = el("option", { value: "", hidden: true }, "Preset…");
  fill(menu, heading, ...Object.keys(ENTRIES).map((entry) => el("option", {}, entry)));
  menu.onchange = () => apply(menu.value);
  undoButton.onclick = undo;
  onChange(render);
}
