// Talking to the server: the API key, errors, and event streams.

import { $ } from "./dom.js";

const KEY = "trimtab.key";
let asking = null;

export const hasKey = () => sessionStorage.getItem(KEY) !== null;

/** An object whose values are already JSON text. Knobs travel so, since a JavaScript number cannot hold every seed. */
export const joined = (fields) => `{${Object.entries(fields).map(([key, text]) => `${JSON.stringify(key)}:${text}`)}}`;
export const asTexts = (fields) =>
  Object.fromEntries(Object.entries(fields).map(([key, value]) => [key, JSON.stringify(value)]));

const failure = (error) => Object.assign(new Error(error.message), error);

function askForKey(refusal) {
  const dialog = $("#key");
  return (asking ??= new Promise((resolve) => {
    $(".fault", dialog).textContent = sessionStorage.getItem(KEY) ? refusal : "";
    $("form", dialog).onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem(KEY, $("input", dialog).value.trim());
      dialog.close();
    };
    dialog.onclose = () => resolve((asking = null));
    dialog.showModal();
    $("input", dialog).select();
  }));
}

async function send(path, fields, signal) {
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
    const request = fields ? { method: "POST", body: joined(fields) } : {};
    const response = await fetch(path, { ...request, headers, signal }).catch((error) => {
      throw signal?.aborted ? error : new Error("the server cannot be reached");
    });
    if (response.ok) return response;
    const { error } = await response.json().catch(() => ({}));
    const refusal = failure(error?.message ? error : { message: `the server answered ${response.status}` });
    if (refusal.code !== "invalid_api_key") throw refusal;
    if (key === sessionStorage.getItem(KEY)) await askForKey(refusal.message);
  }
}

export const call = async (name, fields) => (await send(`playground/${name}`, fields)).json();

/** The chunks of one of OpenAI's streams. */
export async function* stream(path, fields, signal) {
  const reader = (await send(path, fields, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unread = ""; ;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("the connection closed before the reply was finished");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw failure(chunk.error);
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
    return (running ??= drain());
  };
}
