// The prompt, in each of the three modes.

import { $, el, fill, options, segments } from "./dom.js";
import { readPicture, thumbnail } from "./pictures.js";
import { change, endsWithAssistant, server, state } from "./state.js";

const ROLES = { system: "system", user: "user", assistant: "assistant" };
const removed = []; // Each message or picture that can be put back: its `list`, its `index` there, and the `item`.

/** A text box that edits `holder[key]`. */
function box(tag, label, holder, key) {
  const oninput = ({ target }) => {
    holder[key] = target.value;
    change();
  };
  return el(tag, { value: holder[key], rows: 2, "aria-label": label, placeholder: label, oninput });
}

/** Show the chat after an edit, with the focus in one of its messages. */
function edited(entry = state.messages.at(-1)) {
  change();
  render();
  $("#prompt").querySelectorAll(".message textarea")[state.messages.indexOf(entry)]?.focus();
}

function remove(list, index) {
  removed.push({ list, index, item: list.splice(index, 1)[0] });
  edited();
}

function putBack() {
  const { list, index, item } = removed.pop();
  list.splice(index, 0, item);
  edited();
}

async function addPictures(entry, files) {
  const faults = [];
  for (const file of files) {
    try {
      const picture = await readPicture(file);
      (entry.pictures ??= []).push(picture);
    } catch {
      faults.push(`${file.name} is not a picture that this browser can read`);
    }
  }
  edited(entry);
  faults.forEach(showFault);
}

const showFault = (message) => $("#prompt").append(el("p.fault", { role: "alert" }, message));

/** Files that are pasted or dropped go to the user's message that they land on, or else to the last one. */
function takeFiles(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  const landedOn = state.messages[event.target.closest(".message")?.dataset.index];
  const entry = [...state.messages, landedOn].findLast((entry) => entry?.role === "user");
  render();
  if (!server.sees) showFault(`${server.model} cannot see pictures`);
  else if (state.mode !== "chat" || !entry) showFault("a picture needs a chat, with a message of the user's");
  else addPictures(entry, [...files]);
}

function pictureRow(entry) {
  const { role, pictures = [] } = entry;
  const chooser = el("input", { type: "file", accept: "image/*", multiple: true, hidden: true });
  chooser.onchange = () => addPictures(entry, [...chooser.files]);
  const add = el("button.link", { onclick: () => chooser.click(), title: "Or paste or drop one" }, "Add a picture");
  const thumbnails = pictures.map((picture, at) => thumbnail(picture, () => remove(pictures, at)));
  return el("div.pictures", {}, thumbnails, server.sees && role === "user" && [add, chooser]);
}

function message(entry, index) {
  const role = el("select", { "aria-label": `Role of message ${index + 1}` }, options(ROLES));
  role.value = entry.role;
  role.onchange = () => {
    entry.role = role.value;
    change();
    render();
    $(`[data-index="${index}"] select`).focus();
  };
  const text = box("textarea", `Message ${index + 1}`, entry, "content");
  const cross = el("button.icon", { "aria-label": `Remove message ${index + 1}` }, "×");
  cross.disabled = state.messages.length === 1;
  cross.onclick = () => remove(state.messages, index);
  const node = el("div.message", {}, role, text, cross, pictureRow(entry));
  node.dataset.index = index;
  return node;
}

function addMessage() {
  state.messages.push({ role: state.messages.at(-1).role === "user" ? "assistant" : "user", content: "" });
  edited();
}

/** Go on with the conversation after a reply. */
export function keepReply(content) {
  if (endsWithAssistant() && state.continuing) state.messages.at(-1).content += content;
  else state.messages.push({ role: "assistant", content });
  addMessage();
}

function chatActions() {
  const continuing = el("input", { type: "checkbox", checked: state.continuing });
  continuing.onchange = () => change({ continuing: continuing.checked });
  return el(
    "div.row.quiet",
    {},
    el("button.link", { onclick: addMessage }, "Add a message"),
    removed.length > 0 && el("button.link", { onclick: putBack }, "Undo remove"),
    endsWithAssistant() &&
      el("label.check.push", { title: "continue_final_message" }, continuing, "Continue the final message"),
  );
}

const EDITORS = {
  chat: () => [...state.messages.map(message), chatActions()],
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
  addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  addEventListener("drop", (event) => takeFiles(event, event.dataTransfer));
  addEventListener("paste", (event) => {
    // Text that is copied from a document may come with a picture of itself.
    const isDocument = ["text/plain", "text/html"].every((type) => event.clipboardData.types.includes(type));
    if (!isDocument) takeFiles(event, event.clipboardData);
  });
}
