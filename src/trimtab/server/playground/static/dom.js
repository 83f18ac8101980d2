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
  const segment = ([value, label]) => {
    const radio = el("input", { type: "radio", name, value, checked: value === chosen, onchange: () => choose(value) });
    return el("label", {}, radio, el("span", {}, label));
  };
  fill(group, Object.entries(labels).map(segment));
}

export const options = (labels) => Object.entries(labels).map(([value, label]) => el("option", { value }, label));

export function percent(share) {
  if (share > 0 && share < 0.0001) return "<0.01%";
  if (share > 0.999 && share < 1) return ">99.9%";
  return `${(100 * share).toFixed(share < 0.01 ? 2 : 1)}%`;
}
