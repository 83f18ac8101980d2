// The entry point. The rest is imported late, since it cannot load until the server has described itself.

import { onReconnect } from "./api.js";
import { $ } from "./dom.js";

try {
  await import("./page.js");
} catch (error) {
  $("#failure").textContent = `The playground could not start: ${error.message}`;
  onReconnect(() => location.reload());
}
