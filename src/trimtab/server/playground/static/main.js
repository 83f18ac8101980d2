// The entry point. The page itself is imported late, since it cannot load until a model has described itself.

import { call, onReconnect, useModel } from "./api.js";
import { $, el, fill } from "./dom.js";
import { KINDS_OF_MODEL, showModels } from "./models.js";

const writes = ({ kind }) => kind === "language";

function select(models, name) {
  useModel(name);
  showModels(models, name);
}

async function start() {
  const { models } = await call("models");
  const asked = new URLSearchParams(location.search).get("model");
  const name = asked || (models.find(writes) ?? models[0]).name;
  select(models, name);
  const listed = models.find((model) => model.name === name);
  if (listed && !writes(listed)) return explain(name, listed.kind);

  fill($("#startup"), `Loading ${name}…`);
  const { server } = await import("./state.js");
  if (!listed) select(models, server.model); // The address has spelt its name another way.
  if (!writes(server)) return explain(server.model, server.kind);
  await import("./page.js");
  fill($("#startup"));
}

function explain(name, kind) {
  const { title, route } = KINDS_OF_MODEL[kind];
  fill($("#startup"), `${name} is ${title}: it answers at ${route}, and writes no text to show here.`);
}

// A browser may cache the page for Back despite no-store. It would then save its old prompt and knobs over newer ones.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

try {
  await start();
} catch (error) {
  const reload = () => location.reload();
  const again = el("button", { onclick: reload }, "Try again");
  fill($("#startup"), el("p.fault", {}, `The playground could not start: ${error.message}`), again);
  onReconnect(reload);
}
