// The entry point. The page itself is imported late, since it cannot load until a model has described itself.

import { call, onReconnect, useModel } from "./api.js";
import { $, el, fill } from "./dom.js";
import { KINDS_OF_MODEL, showModels } from "./models.js";

async function start() {
  const { models } = await call("models");
  const name = new URLSearchParams(location.search).get("model") || models[0].name;
  useModel(name);
  showModels(models, name);
  $("#startup").textContent = `Loading ${name}…`;

  const { server } = await import("./state.js");
  useModel(server.model); // A server with one model answers to any name.
  const described = (model) => (model.name === server.model ? { ...model, kind: server.kind } : model);
  showModels(models.map(described), server.model);
  if (server.kind === "language") {
    await import("./page.js");
    fill($("#startup"));
  } else {
    const { title, route } = KINDS_OF_MODEL[server.kind];
    fill($("#startup"), `${server.model} is ${title}: it answers at ${route}, and writes no text to show here.`);
  }
}

// A page that Back restores from the browser's cache would save its old prompt and knobs over the newer ones.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

try {
  await start();
} catch (error) {
  const reload = () => location.reload();
  const again = el("button", { onclick: reload }, "Try again");
  fill($("#startup"), el("p.fault", {}, `The playground could not start: ${error.message}`), again);
  onReconnect(reload);
}
