// One request through OpenAI's routes, gathered into tokens that carry their text and their trace.

import { stream } from "./api.js";
import { promptFields, server, state } from "./state.js";

const CANDIDATES = "10";
const STREAMED = { stream: "true", stream_options: '{"include_usage":true}' };

/** A trace of the one step that log probabilities show, for a gateway. `top` holds pairs of text and logprob. */
function untraced(token, logprob, top) {
  const shares = new Map([...top, [token, logprob]].map(([text, logprob]) => [text, Math.exp(logprob)]));
  const candidates = [...shares.keys()].map((text) => ({ id: text, token: text }));
  return { id: token, token, candidates, steps: [{ name: "model", probabilities: [...shares.values()] }] };
}

function tracesIn({ trace, logprobs }) {
  if (trace || !logprobs) return trace ?? [];
  const pairs = (top) => top.map((other) => [other.token, other.logprob]);
  if (logprobs.content)
    return logprobs.content.map((each) => untraced(each.token, each.logprob, pairs(each.top_logprobs)));
  const { tokens, token_logprobs, top_logprobs } = logprobs;
  return tokens.map((token, at) => untraced(token, token_logprobs[at], Object.entries(top_logprobs[at] ?? {})));
}

/** A candidate's probability after a step, if the trace has it. */
export const shareOf = (trace, id, step) =>
  trace.steps.at(step).probabilities[trace.candidates.findIndex((each) => each.id === id)];

class Choice {
  tokens = []; // Each has `text`, and may have `trace`, `reasoning` and `ending`.
  answer = "";
  finished = null;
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
      const length = this.#unclaimed.startsWith(trace.token)
        ? trace.token.length
        : trace === traces.at(-1)
          ? Infinity
          : 0;
      this.#claim(length, trace);
    }
    if (this.#unclaimed && (part.finish_reason || (!server.traces && !traces.length))) this.#claim(Infinity);
    if (part.end_trace && part.end_trace.moment !== this.tokens.at(-1)?.trace?.moment) {
      this.tokens.push({ text: "", trace: part.end_trace, ending: true });
    }
    this.finished = part.finish_reason;
  }

  #claim(length, trace) {
    this.tokens.push({ text: this.#unclaimed.slice(0, length), trace, reasoning: this.#reasoning });
    this.#unclaimed = this.#unclaimed.slice(length);
  }
}

export class Run {
  choices = [];
  warnings = [];
  running = true;
  mode = state.mode;
  prompt = promptFields();

  /** `seed` is JSON text, or absent for the server to draw one. */
  constructor(side, seed) {
    Object.assign(this, { side, seed, knobs: { ...state.knobs[side] } });
  }

  /** This run's prompt and seed under some knobs, with what the chart needs. */
  fields(knobs = this.knobs) {
    const traced = server.traces && { trace: Number(knobs.trace) ? knobs.trace : CANDIDATES };
    const seeded = this.seed && (knobs.seed === undefined || knobs.seed === this.knobs.seed) && { seed: this.seed };
    return { ...this.prompt, ...knobs, ...traced, ...seeded };
  }

  #chunks(signal, more) {
    return stream(server.modes[this.mode].path, { ...more, ...this.fields(), ...STREAMED }, signal);
  }

  async generate(signal, onProgress) {
    const began = performance.now();
    const read = async (more) => {
      for await (const chunk of this.#chunks(signal, more)) {
        if ("seed" in chunk) this.seed ??= String(chunk.seed);
        this.warnings.push(...(chunk.warnings ?? []).filter((warning) => !this.warnings.includes(warning)));
        this.count = chunk.usage?.completion_tokens;
        for (const part of chunk.choices) (this.choices[part.index] ??= new Choice()).read(part);
        onProgress();
      }
    };
    try {
      // Without a trace, log probabilities colour the text, if the upstream has them.
      await read(server.traces ? {} : { logprobs: "5" }).catch((error) => {
        if (server.traces || this.choices.length || !error.message.includes("logprobs")) throw error;
        return read({});
      });
    } catch (error) {
      if (!signal.aborted) this.error = error;
    }
    Object.assign(this, { running: false, seconds: (performance.now() - began) / 1000 });
    onProgress();
  }

  /** Repeat the request as far as a position, so that the server remembers it again. */
  async revisit(moment) {
    const stop = new AbortController();
    try {
      for await (const { choices } of this.#chunks(stop.signal)) {
        if (choices.some((part) => [...(part.trace ?? []), part.end_trace].some((trace) => trace?.moment === moment)))
          return;
      }
      throw new Error("the server no longer gives this text; run it again");
    } finally {
      stop.abort();
    }
  }
}

/** The index of the token at which each of two choices first departs from the other, or null if none does yet. */
export function firstDifference(left, right) {
  // Without traces the pieces are only as the network cut them, so characters are compared.
  const traced = [left, right].every((choice) => choice.tokens[0]?.trace);
  const units = ({ tokens }) =>
    tokens.flatMap(({ trace, text }, at) => (traced ? [trace?.id] : [...text]).map((unit) => ({ unit, at })));
  const [ours, theirs] = [units(left), units(right)];
  const shared = Math.min(ours.length, theirs.length);
  let index = 0;
  while (index < shared && ours[index].unit === theirs[index].unit) index++;
  const settled =
    index < shared || (ours.length < theirs.length ? left : ours.length > theirs.length ? right : {}).finished;
  return settled ? [ours[index]?.at, theirs[index]?.at] : null;
}
