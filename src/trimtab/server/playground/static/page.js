// Putting the parts together.

import { onReconnect } from "./api.js";
import { check } from "./checks.js";
import { buildCopy } from "./copy.js";
import { $, el, fill, options } from "./dom.js";
import { buildInspector } from "./inspector.js";
import { buildOrder } from "./order.js";
import { buildOutput } from "./output.js";
import { buildPanel } from "./panel.js";
import { buildPresets } from "./presets.js";
import { buildPrompt } from "./prompt.js";
import { change, compare, onChange, server, state } from "./state.js";

/** Another model has other defaults and stages, so the page loads again. What was typed outlasts that. */
function modelMenu() {
  const names = Object.fromEntries(server.models.map((name) => [name, name]));
  const menu = el("select", { "aria-label": "Model" }, options(names));
  menu.value = server.model;
  menu.onchange = () => (location.search = new URLSearchParams({ model: menu.value }));
  return menu;
}

fill($("#model"), server.models.length > 1 ? modelMenu() : server.model);
$("#compare").checked = state.comparing;
$("#compare").onchange = ({ target }) => compare(target.checked);
buildPrompt();
buildOutput();
buildInspector();
buildPanel();
buildPresets();
buildOrder();
buildCopy();
onChange(check);
onReconnect(check);
change();
$("main").hidden = false;
