// The prompt, in each of the three modes.

import { $, el, fill, options, segments } from "./dom.js";
import { change, server, state } from "./state.js";

const ROLES = { system: "system", user: "user", assistant: "assistant" };

/** A text box that edits `holder[key]`. */
function box(tag, label, holder, key) {
  const oninput = ({ target }) => {
    holder[key] = target.value;
    change();
  };
  return el(tag, { value: holder[key], rows: 2, "aria-label": label, placeholder: label, oninput });
}

function setMessages(messages) {
  change({ messages });
  render();
  $("#prompt .message:last-of-type textarea")?.focus();
}

function message(entry, index) {
  const role = el("select", { "aria-label": `Role of message ${index + 1}` }, options(ROLES));
  role.value = entry.role;
  role.onchange = () => {
    entry.role = role.value;
    change();
  };
  const remove = el(
    "button.icon",
    { "aria-label": `Remove message ${index + 1}`, disabled: state.messages.length === 1 },
    "×",
  );
  remove.onclick = () => setMessages(state.messages.toSpliced(index, 1));
  return el("div.message", {}, role, box("textarea", `Message ${index + 1}`, entry, "content"), remove);
}

function addMessage() {
  const role = state.messages.at(-1).role === "user" ? "assistant" : "user";
  setMessages([...state.messages, { role, content: "" }]);
}

/** Go on with the conversation after a reply. */
export function keepReply(content) {
  setMessages([...state.messages, { role: "assistant", content }, { role: "user", content: "" }]);
}

const EDITORS = {
  chat: () => [...state.messages.map(message), el("button.link", { onclick: addMessage }, "Add a message")],
  completion: () => [box("textarea.tall", "Text to continue", state, "text")],
  infill: () => [
    box("textarea.code", "Text before the gap", state, "prefix"),
    el("p.gap", {}, "the model fills in here"),
    box("textarea.code", "Text after the gap", state, "suffix"),
  ],
};

const render = () => fill($("#prompt"), EDITORS[state.mode]());

export function buildPrompt() {
  const labels = Object.fromEntries(Object.entries(server.modes).map(([mode, { title }]) => [mode, title]));
  segments($("#modes"), labels, state.mode, (mode) => {
    change({ mode });
    render();
  });
  render();
}
