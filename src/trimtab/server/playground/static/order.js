// The list of steps, which reorders by dragging, by its buttons, and by the arrow keys.

import { onVerdict, verdicts } from "./checks.js";
import { $, el, fill } from "./dom.js";
import { server, setKnob, staged, state } from "./state.js";

const list = $("#order ol");
const showAll = $("#order input");
const reset = $("#order .link");
let order = []; // Every step that has a place.
let on = [];
let greedy = false;
let known = false; // If not, the list is the last that was.
let dragged = null;

const shown = () => order.filter((name) => showAll.checked || on.includes(name));
const without = (name) => order.filter((each) => each !== name);

function setOrder(names) {
  order = names;
  setKnob(staged("order"), JSON.stringify(names));
  render();
}

/** Put one step where another is. */
function move(name, other) {
  if (other && other !== name) setOrder(without(name).toSpliced(order.indexOf(other), 0, name));
}

function button(label, sign, onclick) {
  return el("button.icon", { "aria-label": label, tabIndex: -1, onclick }, sign);
}

function item(name, index, names) {
  const neighbours = { ArrowUp: names[index - 1], ArrowDown: names[index + 1] };
  const removable = server.optional_steps.includes(name);
  const label = `${name}, step ${index + 1} of ${names.length}. The up and down arrows move it.`;
  const node = el(
    on.includes(name) ? "li" : "li.off",
    { tabIndex: 0, draggable: true, "aria-label": label },
    el("span", {}, name),
    removable && el("button.link", { onclick: () => setOrder(without(name)) }, "Remove"),
    button(`Move ${name} up`, "↑", () => move(name, neighbours.ArrowUp)),
    button(`Move ${name} down`, "↓", () => move(name, neighbours.ArrowDown)),
  );
  node.dataset.step = name;
  node.onkeydown = (event) => {
    if (!(event.key in neighbours)) return;
    event.preventDefault();
    move(name, neighbours[event.key]);
  };
  node.ondragstart = (event) => {
    dragged = name;
    event.dataTransfer.setData("text/plain", name);
  };
  node.ondragend = () => (dragged = null);
  node.ondragover = (event) => {
    if (dragged !== null) event.preventDefault(); // This allows the drop.
  };
  node.ondrop = (event) => {
    event.preventDefault();
    move(dragged, name);
    dragged = null;
  };
  return node;
}

/** A step without a knob runs only where the order names it. */
function unplaced(name) {
  const add = el("button.link", { "aria-label": `Add ${name}`, onclick: () => setOrder([...order, name]) }, "Add");
  const node = el("li.off", { tabIndex: -1 }, el("span", {}, name), add);
  node.dataset.step = name;
  return node;
}

function remark() {
  if (!known) return "Which steps are on is not known while there is an error.";
  if (greedy) return "Temperature 0 takes the best token, so no step that truncates is on.";
  return on.length ? "" : "No step is on.";
}

function render() {
  const focused = document.activeElement.closest("#order li")?.dataset.step;
  const others = showAll.checked ? server.optional_steps.filter((name) => !order.includes(name)) : [];
  fill(list, shown().map(item), others.map(unplaced));
  if (focused) $(`[data-step=${focused}]`, list)?.focus();
  list.inert = !known;
  $("#order p").textContent = remark();
  reset.hidden = !(staged("order") in state.knobs[state.side]);
}

export function buildOrder() {
  showAll.onchange = render;
  reset.onclick = () => setKnob(staged("order"), undefined);
  onVerdict(() => {
    const { steps, faults } = verdicts[state.side];
    ({ order, on, greedy } = steps?.[state.stage] ?? { order: [], on: [] });
    known = Boolean(steps) && !faults.length;
    render();
  });
}
