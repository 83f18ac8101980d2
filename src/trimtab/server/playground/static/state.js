// What the user has set, which outlasts a reload. Each knob is kept as JSON text, under its key.

import { asTexts, call } from "./api.js";
import { $ } from "./dom.js";

const SAVED = "trimtab.playground.1";
const SHARED = "seed"; // Two settings are compared on one seed.

export const server = await call("declaration");
export const STARTING_KNOBS = { max_output_tokens: "128" };
export const state = {
  mode: server.first_mode,
  messages: [{ role: "user", content: "Describe a lighthouse at night, in two sentences." }],
  continuing: true, // Whether a last message of the assistant's is continued, or answered by another.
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

function save() {
  try {
    sessionStorage.setItem(SAVED, JSON.stringify(state));
    $("#unsaved").hidden = true;
  } catch {
    $("#unsaved").hidden = false;
  }
}

export function change(changes = {}) {
  Object.assign(state, changes);
  for (const listener of listeners) listener();
  save();
}

export const sides = () => (state.comparing ? ["A", "B"] : ["A"]);
export const otherSide = () => (state.side === "A" ? "B" : "A");
export const staged = (name) => (state.stage ? `${state.stage}_${name}` : name);

/** The stage that a key is for, or "" for all, and its knob's name. */
export function parseKey(key) {
  const name = server.knobs.some((knob) => knob.name === key) ? key : key.slice(key.indexOf("_") + 1);
  return { stage: name === key ? "" : key.split("_")[0], name };
}

/** Whether two sets of knobs, or of other fields, hold the same. */
export const sameFields = (left, right) => Object.keys({ ...left, ...right }).every((key) => left[key] === right[key]);

function withKnob(knobs, key, text) {
  const changed = { ...knobs, [key]: text };
  if (text === undefined) delete changed[key];
  return changed;
}

/** Give the side being edited these knobs, and no others. */
export function replaceKnobs(knobs) {
  state.knobs[state.side] = { ...knobs };
  state.knobs[otherSide()] &&= withKnob(state.knobs[otherSide()], SHARED, knobs[SHARED]);
  change();
}

/** Set a knob of the side being edited, or unset it. */
export const setKnob = (key, text) => replaceKnobs(withKnob(state.knobs[state.side], key, text));

export function compare(comparing) {
  state.knobs.B ??= { ...state.knobs.A };
  change({ comparing, side: comparing ? "B" : "A" });
}

export const endsWithAssistant = () => state.messages.at(-1).role === "assistant";

function asSent({ role, content, pictures = [] }) {
  if (!pictures.length) return { role, content };
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return { role, content: content ? [...parts, { type: "text", text: content }] : parts };
}

/** The fields of OpenAI's request that hold the prompt. */
export function promptFields() {
  const { mode, messages, continuing, text, prefix, suffix } = state;
  const chat = { messages: messages.map(asSent), ...(endsWithAssistant() && { continue_final_message: continuing }) };
  return asTexts({ chat, completion: { prompt: text }, infill: { prompt: prefix, suffix } }[mode]);
}

export const requestFields = (side) => ({ ...promptFields(), ...state.knobs[side] });
