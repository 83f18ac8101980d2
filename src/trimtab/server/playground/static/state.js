// What the user has set, which outlasts a reload. Each knob is kept as JSON text, under its key.

import { asTexts, call } from "./api.js";

const SAVED = "trimtab.playground.1";
const SHARED = "seed"; // Two settings are compared on one seed.

export const server = await call("declaration");
export const STARTING_KNOBS = { max_output_tokens: "128" };
export const state = {
  mode: server.first_mode,
  messages: [{ role: "user", content: "Describe a lighthouse at night, in two sentences." }],
  text: "The old keeper opened the door and",
  prefix: "def mean(values):\n    return ",
  suffix: "\n\n\nprint(mean([1, 2, 3]))\n",
  knobs: { A: { ...STARTING_KNOBS }, B: null },
  comparing: false,
  side: "A",
  ...JSON.parse(sessionStorage.getItem(SAVED)),
  stage: "",
};

const listeners = [];
export const onChange = (listener) => listeners.push(listener);

export function change(changes = {}) {
  Object.assign(state, changes);
  for (const listener of listeners) listener();
  sessionStorage.setItem(SAVED, JSON.stringify(state));
}

export const sides = () => (state.comparing ? ["A", "B"] : ["A"]);
export const staged = (name) => (state.stage ? `${state.stage}_${name}` : name);

/** Whether two sets of knobs, or of other fields, hold the same. */
export const sameFields = (left, right) => Object.keys({ ...left, ...right }).every((key) => left[key] === right[key]);

/** Set a knob of the side being edited, or unset it. */
export function setKnob(key, text) {
  for (const side of key === SHARED ? ["A", "B"] : [state.side]) {
    const knobs = state.knobs[side];
    if (!knobs) continue;
    if (text === undefined) delete knobs[key];
    else knobs[key] = text;
  }
  change();
}

/** Give the side being edited these knobs, and no others. */
export function replaceKnobs(knobs) {
  state.knobs[state.side] = { ...knobs };
  change();
}

export function compare(comparing) {
  state.knobs.B ??= { ...state.knobs.A };
  change({ comparing, side: comparing ? "B" : "A" });
}

/** The fields of OpenAI's request that hold the prompt. */
export function promptFields() {
  const { mode, messages, text, prefix, suffix } = state;
  return asTexts({ chat: { messages }, completion: { prompt: text }, infill: { prompt: prefix, suffix } }[mode]);
}

export const requestFields = (side) => ({ ...promptFields(), ...state.knobs[side] });
