// The model's name, and the menu of the others. Another model has other defaults and stages, so each is a link to
// a page of its own. What was typed outlasts the move.

import { $, el, fill } from "./dom.js";

/** Those that generate no text. */
export const KINDS_OF_MODEL = {
  embedding: { title: "an embedding model", route: "/v1/embeddings" },
  reranker: { title: "a reranker", route: "/v1/rerank" },
};

function link({ name, kind }, current) {
  const title = KINDS_OF_MODEL[kind]?.title;
  const properties = { href: `?${new URLSearchParams({ model: name })}`, "aria-current": name === current };
  return el("a", properties, name, title && el("span.quiet", {}, ` ${title}`));
}

function moveFocus(event) {
  const stops = [...document.querySelectorAll("#model button, #models a")];
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (!step) return;
  event.preventDefault();
  $("#models").showPopover();
  stops[stops.indexOf(event.target) + step]?.focus();
}

export function showModels(models, current) {
  const button = $("#model button");
  button.textContent = current;
  button.disabled = models.length === 1;
  button.hidden = false;
  const links = models.map((model) => link(model, current));
  fill($("#models"), links);
  $("#model").onkeydown = moveFocus;
}
