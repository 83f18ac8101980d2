// A reply's chunks as tokens, each with its text and its trace; and how a token is shown.

import { server } from "./state.js";

const VISIBLE_BLANKS = { " ": "·", "\n": "↵", "\r": "␍", "\t": "⇥" };
const REPLACEMENT = "\ufffd";

const hex = (character) => character.charCodeAt(0).toString(16).toUpperCase();

/** ASCII as it is, and each run of other bytes as in <F09F>. */
function byteText(bytes) {
  const latin1 = String.fromCharCode(...bytes);
  return latin1.replace(/[\x80-\xff]+/g, (run) => `<${[...run].map(hex).join("")}>`);
}

/** A token's text with its blanks made visible. One that holds part of a character is shown by its bytes. */
export function tokenLabel({ token, bytes }) {
  const text = bytes && token.includes(REPLACEMENT) ? byteText(bytes) : token;
  return text.replace(/[ \n\r\t]/g, (blank) => VISIBLE_BLANKS[blank]);
}

/** A candidate's probability after a step: null if it has been cut, and undefined if the trace lacks it. */
export function probabilityOf(trace, id, step) {
  const index = trace.candidates.findIndex((candidate) => candidate.id === id);
  return trace.steps.at(step).probabilities[index];
}

/** A gateway has only log probabilities, which make a trace of one step. A token's label stands in for its id. */
function traceOfLogprobs(drawn, alternatives) {
  const byLabel = new Map([...alternatives, drawn].map((entry) => [tokenLabel(entry), entry]));
  const candidates = [...byLabel].map(([id, { token, bytes }]) => ({ id, token, bytes }));
  const probabilities = [...byLabel.values()].map(({ logprob }) => Math.exp(logprob));
  const steps = [{ name: "model", probabilities }];
  return { id: tokenLabel(drawn), token: drawn.token, bytes: drawn.bytes, candidates, steps };
}

function tracesIn({ trace, logprobs }) {
  if (trace) return trace;
  if (!logprobs) return [];
  if (logprobs.content) return logprobs.content.map((entry) => traceOfLogprobs(entry, entry.top_logprobs));
  return logprobs.tokens.map((token, index) => {
    const top = Object.entries(logprobs.top_logprobs[index] ?? {});
    const alternatives = top.map(([token, logprob]) => ({ token, logprob }));
    return traceOfLogprobs({ token, logprob: logprobs.token_logprobs[index] }, alternatives);
  });
}

export class Choice {
  tokens = []; // Each has `text`, and may have `trace`, `reasoning` and `ending`.
  answer = "";
  finishReason = null;
  drafts = { drafted: 0, accepted: 0 };
  #unclaimed = ""; // Text that came out ahead of its token.
  #reasoning = false;

  /** The tokens' texts always join to the reply's own, which may split a token or leave some of one out. */
  read(part) {
    const thought = part.delta?.reasoning_content ?? "";
    const text = part.delta?.content ?? part.text ?? "";
    const traces = tracesIn(part);
    this.answer += text;
    this.#unclaimed += thought + text;
    if (thought || text) this.#reasoning = !text;
    for (const trace of traces) {
      if (this.#unclaimed.startsWith(trace.token)) this.#claim(trace.token.length, trace);
      else if (trace === traces.at(-1)) this.#claim(Infinity, trace);
      else this.#claim(0, trace);
    }
    const noTraceWillCome = part.finish_reason || (!server.traces && !traces.length);
    if (this.#unclaimed && noTraceWillCome) this.#claim(Infinity);
    if (part.end_trace && part.end_trace.moment !== this.tokens.at(-1)?.trace?.moment) {
      this.tokens.push({ text: "", trace: part.end_trace, ending: true });
    }
    this.drafts = part.drafts ?? this.drafts;
    this.finishReason = part.finish_reason;
  }

  #claim(length, trace) {
    this.tokens.push({ text: this.#unclaimed.slice(0, length), trace, reasoning: this.#reasoning });
    this.#unclaimed = this.#unclaimed.slice(length);
  }
}
