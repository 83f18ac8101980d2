// One run's text, as tokens that are coloured by probability and can be chosen by pointer or by arrow keys.

import { el, fill, percent } from "./dom.js";
import { keepReply } from "./prompt.js";
import { setKnob } from "./state.js";
import { probabilityOf, tokenLabel } from "./tokens.js";

const FULL_COLOUR = Math.log(0.002); // The tint follows surprise, down to this probability.
let nodeCount = 0;

function tokenNode({ text, trace, reasoning, ending }) {
  const gap = /^ \S/.test(text) ? " " : ""; // Left untinted, so that words stand apart.
  const tinted = el("span", {}, ending ? "end" : text.slice(gap.length));
  const node = el("span.token", { id: `token-${nodeCount++}`, role: "option" }, gap, tinted);
  node.classList.toggle("reasoning", Boolean(reasoning));
  node.classList.toggle("ending", Boolean(ending));
  node.classList.toggle("break", text.startsWith("\n"));
  const probability = trace && probabilityOf(trace, trace.id, 0);
  if (typeof probability === "number") {
    node.style.setProperty("--surprise", Math.min(Math.log(probability) / FULL_COLOUR, 1));
    node.title = `${tokenLabel(trace)} ${percent(probability)}`;
  }
  return node;
}

export class Pane {
  texts = []; // An element for each choice.
  head = el("div.row.head");
  #body = el("div");
  #foot = el("div.foot");
  #offers = []; // Each choice's "Add to chat".
  #outdated = el("p.quiet", { hidden: true }, "This reply is to an earlier prompt.");
  #choose;

  /** `choose(pane, choice, index)` hears of each token that the user picks. */
  constructor(run, choose) {
    this.run = run;
    this.#choose = choose;
    this.node = el("article.pane", {}, this.head, this.#outdated, this.#body, this.#foot);
    this.node.dataset.side = run.side;
  }

  tokenAt(choice, index) {
    return this.texts[choice]?.children[index];
  }

  /** Add what has come since the last call. */
  update() {
    const { run } = this;
    run.choices.forEach(({ tokens }, choice) => {
      this.texts[choice] ??= this.#newText(choice);
      const text = this.texts[choice];
      text.append(...tokens.slice(text.children.length).map(tokenNode));
    });
    this.node.setAttribute("aria-busy", run.running);
    if (run.running) return;
    run.choices.forEach((choice, index) => this.texts[index].after(this.#closing(choice)));
    this.followPrompt();
    fill(this.#foot, this.#notes(), el("div.row.quiet", {}, this.#summary(), this.#seedButton()));
  }

  /** A reply can be added only to the chat that it answers, and so only once. */
  followPrompt() {
    const { mode, promptIsCurrent } = this.run;
    this.#outdated.hidden = promptIsCurrent;
    for (const offer of this.#offers) offer.hidden = !(mode === "chat" && promptIsCurrent);
  }

  /** The line under a choice's text. */
  #closing({ answer, finishReason }) {
    const offer = answer && el("button.link.push", { onclick: () => keepReply(answer) }, "Add to chat");
    if (offer) this.#offers.push(offer);
    const cut = answer ? "cut at the length limit" : "cut at the length limit, before any answer";
    return el("div.row.quiet.closing", {}, finishReason === "length" && el("span", {}, cut), offer);
  }

  #newText(choice) {
    const node = el("div.text", { tabIndex: 0, role: "listbox", "aria-orientation": "horizontal" });
    node.setAttribute("aria-label", `Tokens of ${this.run.side}${choice ? `, choice ${choice + 1}` : ""}`);
    node.classList.toggle("code", this.run.mode === "infill");
    const indexOf = (token) => [...node.children].indexOf(token);
    node.onclick = ({ target }) => {
      if (target !== node) this.#choose(this, choice, indexOf(target.closest(".token")));
    };
    node.onkeydown = (event) => {
      const at = indexOf(node.querySelector("[aria-selected]"));
      const last = node.children.length - 1;
      const moves = { ArrowLeft: at - 1, ArrowUp: at - 1, ArrowRight: at + 1, ArrowDown: at + 1, Home: 0, End: last };
      if (!(event.key in moves) || last < 0 || event.altKey || event.metaKey) return;
      event.preventDefault();
      this.#choose(this, choice, Math.max(0, Math.min(moves[event.key], last)));
    };
    this.#body.append(node);
    return node;
  }

  #notes() {
    const { error, warnings } = this.run;
    const notes = warnings.map((warning) => el("p.note", {}, warning));
    if (!error) return notes;
    // The pane outlasts an outage, so it speaks of one in the past.
    const message = error.code === "unreachable" ? "this run did not reach the server" : error.message;
    return [el("p.fault", { role: "alert" }, message), ...notes];
  }

  #summary() {
    const { model, tokenCount, seconds, choices, stopped } = this.run;
    const facts = model ? [model] : [];
    const noun = tokenCount === 1 ? "token" : "tokens";
    if (tokenCount !== undefined) facts.push(`${tokenCount} ${noun} in ${seconds.toFixed(1)} s`);
    const total = (count) => choices.reduce((sum, { drafts }) => sum + drafts[count], 0);
    if (total("drafted")) facts.push(`${total("accepted")} of ${total("drafted")} drafted tokens accepted`);
    if (stopped) facts.push("stopped");
    return el("span", {}, facts.join(", "));
  }

  #seedButton() {
    const { seed } = this.run;
    const onclick = () => setKnob("seed", seed);
    return seed && el("button.link", { title: "Keep this seed for the next runs", onclick }, `seed ${seed}`);
  }
}
