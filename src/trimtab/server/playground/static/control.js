// One knob's control, built from its declaration.

import { el, options } from "./dom.js";
import { indented, KINDS } from "./kinds.js";
import { server, setKnob, staged, state } from "./state.js";

const EXAMPLE_SCHEMA = `{
  "type": "object",
  "properties": {
    "name": {"type": "string", "maxLength": 24},
    "mood": {"enum": ["calm", "stormy"]}
  },
  "required": ["name", "mood"],
  "additionalProperties": false
}`;

/** What a knob holds where it is not set: the value for all stages, else the server's, else its own default. */
function fallback(knob) {
  const defaults = server.modes[state.mode].defaults;
  const shared = state.stage ? state.knobs[state.side][knob.name] : undefined;
  return shared ?? defaults[staged(knob.name)] ?? defaults[knob.name] ?? knob.default;
}

// Each of these returns its input, what goes below the label, and `show(text, fallback)`.

function flag(knob, set) {
  const input = el("input", { type: "checkbox", onchange: () => set(String(input.checked)) });
  return { input, inline: true, show: (text, otherwise) => (input.checked = (text ?? otherwise) === "true") };
}

function choice(knob, set) {
  const labels = Object.fromEntries(knob.words.map((word) => [JSON.stringify(word), word]));
  const input = el("select", { onchange: () => set(input.value) }, options(labels));
  return { input, inline: true, show: (text, otherwise) => (input.value = text ?? otherwise) };
}

function typed(knob, set, input = el("textarea.code")) {
  const kind = KINDS[knob.kind];
  const read = () => (input.value === "" ? undefined : kind.read(input.value));
  Object.assign(input, { spellcheck: false, autocapitalize: "off", autocomplete: "off", oninput: () => set(read()) });
  function show(text, otherwise) {
    if (read() !== text) input.value = text === undefined ? "" : kind.show(text);
    input.rows = input.value.split("\n").length; // For browsers without field-sizing.
    input.placeholder = (otherwise && kind.show(otherwise)) || (kind.hint ?? "");
  }
  return { input, show };
}

function number(knob, set) {
  const box = typed(knob, set, el("input.number", { type: "text" }));
  const range = knob.slider && el("input", { type: "range", ...knob.slider, "aria-label": `${knob.name} slider` });
  if (range) range.oninput = () => set(range.value);
  function show(text, otherwise) {
    box.show(text, otherwise);
    box.input.placeholder ||= "none";
    if (!range || Number.isNaN(Number(text ?? otherwise))) return;
    range.value = text ?? otherwise;
    range.style.setProperty("--at", (range.value - range.min) / (range.max - range.min));
  }
  return { input: box.input, inline: true, below: range, show };
}

function schema(knob, set) {
  const box = typed(knob, set);
  const example = el("button.link", { onclick: () => set(EXAMPLE_SCHEMA) }, "Start from an example");
  const tidy = el("button.link", { onclick: () => set(indented(box.input.value)) }, "Indent");
  function show(text, otherwise) {
    box.show(text, otherwise);
    example.hidden = text !== undefined;
    tidy.hidden = !text?.trimStart().startsWith("{");
  }
  return { input: box.input, below: el("div.quiet", {}, example, tidy), show };
}

const EDITORS = { flag, choice, number, schema };

export function control(knob) {
  const set = (text) => setKnob(staged(knob.name), text);
  const current = () => state.knobs[state.side][staged(knob.name)];
  const editor = EDITORS[knob.kind] ?? typed;
  const { input, inline, below, show } = editor(knob, set);
  const id = `knob-${knob.name}`;
  input.id = id;
  const fault = el("p.fault", { id: `${id}-fault`, "aria-live": "polite" });
  const help = el("p.help", { id: `${id}-help` }, knob.description);
  const unset = el("button.icon.unset", { "aria-label": `Unset ${knob.name}`, title: "Unset" }, "×");
  unset.onclick = () => {
    set(undefined);
    input.focus();
  };
  input.setAttribute("aria-describedby", `${fault.id} ${help.id}`);
  const head = el("div.row", {}, el("label", { htmlFor: id }, knob.name), unset, inline && input);
  const node = el("div.knob", {}, head, !inline && input, below, fault, help);

  return {
    knob,
    node,
    isSet: () => current() !== undefined,
    showValue() {
      const text = current();
      show(text, fallback(knob));
      unset.hidden = text === undefined;
      node.classList.toggle("set", text !== undefined);
    },
    showFaults(faults) {
      const message = faults.map((fault) => fault.message).join("; ");
      if (fault.textContent !== message) fault.textContent = message;
      input.setAttribute("aria-invalid", faults.length > 0);
    },
  };
}
