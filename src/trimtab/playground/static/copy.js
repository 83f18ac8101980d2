// The request as code, in any dialect, with what that engine would lose.

import { asTexts, call, coalesced, hasKey, joined } from "./api.js";
import { $, el, fill, options, segments } from "./dom.js";
import { requestFields, server, state } from "./state.js";

const dialog = $("#copy");
const [dialect, code, copyButton] = ["select", "pre", "#copy-now"].map((selector) => $(selector, dialog));
const KINDS = { approximate: "is only approximated", impossible: "is lost" };
let language = "curl";

function show(snippets, ...notes) {
  const languages = Object.keys(snippets);
  const chosen = languages.includes(language) ? language : languages[0];
  const showCode = (name) => {
    code.textContent = snippets[name] ?? "";
    copyButton.textContent = "Copy";
  };
  segments($(".segments", dialog), Object.fromEntries(languages.map((name) => [name, name])), chosen, (name) =>
    showCode((language = name)),
  );
  showCode(chosen);
  code.hidden = copyButton.disabled = !chosen;
  fill($("#losses"), ...notes);
}

const refresh = coalesced(async () => {
  const where = { dialect: dialect.value, url: new URL(".", location).href, keyed: hasKey() };
  const title = server.dialects[dialect.value];
  try {
    const { snippets, losses } = await call("code", { request: joined(requestFields(state.side)), ...asTexts(where) });
    const line = ({ knob, kind, why }) => el("p.note", {}, el("code", {}, knob), ` ${KINDS[kind]}: ${why}`);
    show(snippets, losses.map(line), !losses.length && el("p.quiet", {}, `${title} loses nothing of this request.`));
  } catch (error) {
    show({}, el("p.fault", {}, error.message));
  }
});

async function copy() {
  try {
    await navigator.clipboard.writeText(code.textContent);
    copyButton.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(code); // Only HTTPS and localhost may write to the clipboard.
    copyButton.textContent = "Now press Ctrl+C";
  }
}

export function buildCopy() {
  fill(dialect, options(server.dialects)).onchange = refresh;
  copyButton.onclick = copy;
  $("#copy-close").onclick = () => dialog.close();
  $("#copy-open").onclick = async () => {
    $("#copy-title").textContent = state.comparing ? `Copy ${state.side} as code` : "Copy as code";
    await refresh();
    dialog.showModal();
  };
}
