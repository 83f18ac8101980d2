// One request through OpenAI's routes, and the choices that it has given so far.

import { stream } from "./api.js";
import { promptFields, sameFields, server, state } from "./state.js";
import { Choice } from "./tokens.js";

const CANDIDATES = "10";
const STREAMED = { stream: "true", stream_options: '{"include_usage":true}' };

export class Run {
  choices = [];
  warnings = [];
  running = true;
  mode = state.mode;
  compared = state.comparing;
  prompt = promptFields();

  /** `seed` is JSON text, or absent for the server to draw one. */
  constructor(side, seed) {
    this.side = side;
    this.seed = seed;
    this.knobs = { ...state.knobs[side] };
  }

  /** Whether the page's prompt is still the one that this run answered. */
  get promptIsCurrent() {
    return sameFields(this.prompt, promptFields());
  }

  /** `knobs` with this run's seed, unless they have since been given another. */
  seeded(knobs) {
    const hasNewSeed = knobs.seed !== undefined && knobs.seed !== this.knobs.seed;
    return this.seed === undefined || hasNewSeed ? knobs : { ...knobs, seed: this.seed };
  }

  /** This run's prompt and seed under some knobs, with the trace that the chart needs. */
  fields(knobs = this.knobs) {
    const fields = { ...this.prompt, ...this.seeded(knobs) };
    if (server.traces && !Number(knobs.trace)) fields.trace = CANDIDATES;
    return fields;
  }

  #chunks(signal, more) {
    return stream(server.modes[this.mode].path, { ...more, ...this.fields(), ...STREAMED }, signal);
  }

  async #read(signal, onProgress, more) {
    for await (const chunk of this.#chunks(signal, more)) {
      this.model ??= chunk.model;
      if ("seed" in chunk) this.seed ??= String(chunk.seed);
      this.warnings = [...new Set([...this.warnings, ...(chunk.warnings ?? [])])];
      this.tokenCount = chunk.usage?.completion_tokens;
      for (const part of chunk.choices) {
        while (this.choices.length <= part.index) this.choices.push(new Choice()); // They may begin in any order.
        this.choices[part.index].read(part);
      }
      onProgress();
    }
  }

  /**
   * A gateway has no traces, so log probabilities colour its text. The user asked neither for those nor for the seed
   * of a comparison, so the run goes without whichever its upstream refuses.
   */
  async #readFromGateway(signal, onProgress, more = { logprobs: "5" }) {
    try {
      await this.#read(signal, onProgress, more);
    } catch (error) {
      if (this.choices.length) throw error;
      if (more.logprobs && error.message.includes("logprobs")) return this.#readFromGateway(signal, onProgress, {});
      if (!this.seed || this.knobs.seed || !error.message.includes("seed")) throw error;
      this.seed = undefined;
      this.warnings.push("The upstream takes no seed, so the two texts may differ by chance alone.");
      return this.#readFromGateway(signal, onProgress, more);
    }
  }

  async generate(signal, onProgress) {
    const began = performance.now();
    try {
      if (server.traces) await this.#read(signal, onProgress);
      else await this.#readFromGateway(signal, onProgress);
    } catch (error) {
      if (signal.aborted) this.stopped = true;
      else this.error = error;
    }
    this.running = false;
    this.seconds = (performance.now() - began) / 1000;
    onProgress();
  }

  /** Repeat the request as far as a position, so that the server remembers it again. */
  async revisit(moment) {
    const stop = new AbortController();
    try {
      for await (const { choices } of this.#chunks(stop.signal)) {
        const traces = choices.flatMap((part) => [...(part.trace ?? []), part.end_trace]);
        if (traces.some((trace) => trace?.moment === moment)) return;
      }
      throw new Error("the server no longer gives this text; run it again");
    } finally {
      stop.abort();
    }
  }
}
