// One run's text, as tokens that are coloured by probability and can be chosen by pointer or by arrow keys.

import { el, fill, percent, spelt } from "./dom.js";
import { keepReply } from "./prompt.js";
import { shareOf } from "./run.js";
import { setKnob } from "./state.js";

const FULL_COLOUR = Math.log(0.002); // The tint follows surprise, down to this probability.
const ENDINGS = { length: "cut at the length limit" };
let made = 0;

function tokenNode({ text, trace, reasoning, ending }) {
  const gap = /^ \S/.test(text) ? " " : ""; // Left untinted, so that words stand apart.
  const node = el(
    "span.token",
    { id: `token-${made++}`, role: "option" },
    gap,
    el("span", {}, ending ? "end" : text.slice(gap.length)),
  );
  node.classList.toggle("reasoning", Boolean(reasoning));
  node.classList.toggle("ending", Boolean(ending));
  node.classList.toggle("break", text.startsWith("\n"));
  const share = trace && shareOf(trace, trace.id, 0);
  if (typeof share === "number") {
    node.style.setProperty("--surprise", Math.min(Math.log(share) / FULL_COLOUR, 1));
    node.title = `${spelt(trace.token)} ${percent(share)}`;
  }
  return node;
}

export class Pane {
  /** `choose(pane, choice, index)` hears of each token that the user picks. */
  constructor(run, choose) {
    Object.assign(this, { run, choose, texts: [], head: el("div.row.head"), body: el("div"), foot: el("div.foot") });
    this.node = el("article.pane", {}, this.head, this.body, this.foot);
    this.node.dataset.side = run.side;
  }

  tokenAt(choice, index) {
    return this.texts[choice]?.children[index];
  }

  #text(choice) {
    const node = el("div.text", { tabIndex: 0, role: "listbox", "aria-orientation": "horizontal" });
    node.setAttribute("aria-label", `Tokens of ${this.run.side}${choice ? `, choice ${choice + 1}` : ""}`);
    node.classList.toggle("code", this.run.mode === "infill");
    const indexOf = (token) => [...node.children].indexOf(token);
    node.onclick = ({ target }) => target === node || this.choose(this, choice, indexOf(target.closest(".token")));
    node.onkeydown = (event) => {
      const [at, last] = [indexOf(node.querySelector("[aria-selected]")), node.children.length - 1];
      const next = { ArrowLeft: at - 1, ArrowUp: at - 1, ArrowRight: at + 1, ArrowDown: at + 1, Home: 0, End: last }[
        event.key
      ];
      if (next === undefined || last < 0 || event.altKey || event.metaKey) return;
      event.preventDefault();
      this.choose(this, choice, Math.max(0, Math.min(next, last)));
    };
    this.body.append(node);
    return node;
  }

  /** Add what has come since the last call. */
  update() {
    const { run } = this;
    run.choices.forEach(({ tokens }, choice) => {
      const text = (this.texts[choice] ??= this.#text(choice));
      text.append(...tokens.slice(text.children.length).map(tokenNode));
    });
    this.node.setAttribute("aria-busy", run.running);
    if (!run.running) fill(this.foot, this.#notes(), el("div.row.quiet", {}, this.#facts()));
  }

  #notes() {
    const { error, warnings } = this.run;
    return [
      error && el("p.fault", { role: "alert" }, error.message),
      ...warnings.map((warning) => el("p.note", {}, warning)),
    ];
  }

  #facts() {
    const { count, seconds, seed, choices, error, mode } = this.run;
    const ending = choices[0]?.finished ? ENDINGS[choices[0].finished] : !error && "stopped";
    const facts = [count !== undefined && `${count} token${count === 1 ? "" : "s"} in ${seconds.toFixed(1)} s`, ending];
    const pin = { title: "Keep this seed for the next runs", onclick: () => setKnob("seed", seed) };
    return [
      el("span", {}, facts.filter(Boolean).join(", ")),
      seed && el("button.link", pin, `seed ${seed}`),
      mode === "chat" &&
        choices[0]?.answer &&
        el("button.link.push", { onclick: () => keepReply(choices[0].answer) }, "Add to chat"),
    ];
  }
}
