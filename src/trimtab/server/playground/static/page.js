// Putting the parts together.

import { onReconnect } from "./api.js";
import { check } from "./checks.js";
import { buildCopy } from "./copy.js";
import { $ } from "./dom.js";
import { buildInspector } from "./inspector.js";
import { buildOrder } from "./order.js";
import { buildOutput } from "./output.js";
import { buildPanel } from "./panel.js";
import { buildPresets } from "./presets.js";
import { buildPrompt } from "./prompt.js";
import { change, compare, onChange, state } from "./state.js";

// A double click means what its first click does, since the second may land on what has taken the button's place.
addEventListener("click", (event) => event.detail > 1 && event.target.closest("button") && event.stopPropagation(), {
  capture: true,
});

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
