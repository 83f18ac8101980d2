// Building elements. A string child is always a text node, so nothing that a model or a user writes becomes markup.

export const $ = (selector, within = document) => within.querySelector(selector);

/** `tag` may carry classes, as in "p.quiet". Children that are false or absent are left out. */
export function el(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = document.createElement(name);
  node.classList.add(...classes);
  for (const [key, value] of Object.entries(properties)) {
    if (key === "role" || key.startsWith("aria-")) node.setAttribute(key, value);
    else node[key] = value;
  }
  return fill(node, ...children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat().filter(Boolean));
  return node;
}

/** Fill a radio group from `labels`, by value. */
export function segments(group, labels, chosen, choose) {
  const name = group.getAttribute("aria-label");
  const radio = (value) =>
    el("input", { type: "radio", name, value, checked: value === chosen, onchange: () => choose(value) });
  fill(
    group,
    Object.entries(labels).map(([value, label]) => el("label", {}, radio(value), el("span", {}, label))),
  );
}

export const options = (labels) => Object.entries(labels).map(([value, label]) => el("option", { value }, label));

/** A token's text with its blanks made visible. */
export const spelt = (text) =>
  text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\r", "␍").replaceAll("\t", "⇥");

export function percent(share) {
  if (share > 0 && share < 0.0001) return "<0.01%";
  return `${(100 * share).toFixed(share < 0.01 ? 2 : 1)}%`;
}
