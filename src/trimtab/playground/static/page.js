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
import { change, compare, onChange, server, state } from "./state.js";

$("#model").textContent = server.model;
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
