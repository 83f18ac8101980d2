// Talking to the server: the API key, errors, event streams, and noticing that it is back after an outage.

import { $ } from "./dom.js";

const KEY = "trimtab.key";
const PROBE_MILLISECONDS = 1000;
const PROXY_FAILURES = [502, 503, 504];
const reconnectListeners = [];
let model = {}; // As a request's fields.
let keyPrompt = null;
let probing = false;

/** Every later request names it, so that no other model can answer unremarked. */
export const useModel = (name) => (model = { model: name });

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

/** The JSON of an object whose values are already JSON text. A JavaScript number cannot hold every seed. */
export function joined(fields) {
  const members = Object.entries(fields).map(([key, text]) => `${JSON.stringify(key)}:${text}`);
  return `{${members.join(",")}}`;
}

export const asTexts = (fields) =>
  Object.fromEntries(Object.entries(fields).map(([key, value]) => [key, JSON.stringify(value)]));

const asError = (error) => Object.assign(new Error(error.message), error);

/** `listener` is called when the server answers again, after a request has failed to reach it. */
export const onReconnect = (listener) => reconnectListeners.push(listener);

async function probeUntilBack() {
  if (probing) return;
  probing = true;
  let response = null;
  while (!response?.ok) {
    await new Promise((resolve) => setTimeout(resolve, PROBE_MILLISECONDS));
    response = await fetch("health", { cache: "no-store" }).catch(() => null);
  }
  probing = false;
  for (const listener of reconnectListeners) listener();
}

function unreachable() {
  probeUntilBack();
  return asError({ message: "the server cannot be reached", code: "unreachable" });
}

async function errorOf(response) {
  const { error } = await response.json().catch(() => ({}));
  if (error?.message) return asError(error);
  if (PROXY_FAILURES.includes(response.status)) return unreachable();
  return new Error(`the server answered ${response.status}`);
}

/** Requests that are refused together share one dialog. */
function askForKey(refusal) {
  const dialog = $("#key");
  keyPrompt ??= new Promise((resolve) => {
    $(".fault", dialog).textContent = hasKey() ? refusal : "";
    $("form", dialog).onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(KEY, $("input", dialog).value.trim());
      dialog.close();
    };
    dialog.onclose = () => {
      keyPrompt = null;
      resolve();
    };
    dialog.showModal();
    $("input", dialog).select();
  });
  return keyPrompt;
}

async function send(path, fields, signal) {
  const request = fields ? { method: "POST", body: joined({ ...asTexts(model), ...fields }) } : {};
  const url = fields ? path : `${path}?${new URLSearchParams(model)}`;
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const headers = { "content-type": "application/json" };
    if (key) headers.authorization = `Bearer ${key}`;
    const response = await fetch(url, { ...request, headers, signal }).catch((error) => {
      throw signal?.aborted ? error : unreachable();
    });
    if (response.ok) return response;
    const error = await errorOf(response);
    if (error.code !== "invalid_api_key") throw error;
    if (key === sessionStorage.getItem(KEY)) await askForKey(error.message);
  }
}

export async function call(name, fields, signal) {
  const response = await send(`playground/${name}`, fields, signal);
  return response.json();
}

/** The chunks of one of OpenAI's streams. */
export async function* stream(path, fields, signal) {
  const response = await send(path, fields, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("the connection closed before the reply was finished");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw asError(chunk.error);
      yield chunk;
    }
  }
}

/** Run `work` now, or once more after the run in progress, so that a dragged slider never queues requests. */
export function coalesced(work) {
  let running = null;
  let again = false;
  async function drain() {
    try {
      while (again) {
        again = false;
        await work();
      }
    } finally {
      running = null;
    }
  }
  return () => {
    again = true;
    running ??= drain();
    return running;
  };
}
