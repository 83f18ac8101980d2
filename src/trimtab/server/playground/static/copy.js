// The request as code: for this server, or for another engine with what that would lose.

import { asTexts, call, coalesced, hasKey, joined, onReconnect } from "./api.js";
import { $, el, fill, options, segments } from "./dom.js";
import { shownRun } from "./output.js";
import { promptFields, sameFields, server, state } from "./state.js";

const OWN_DIALECT = "trimtab";
const LOSSES = { approximate: "is only approximated", impossible: "is lost" };
const dialog = $("#copy");
const dialect = $("select", dialog);
const code = $("pre", dialog);
const copyButton = $("#copy-now");
let language = "curl";

/** The side's knobs, with the seed of the text that it shows. */
function knobsToCopy() {
  const knobs = state.knobs[state.side];
  return shownRun(state.side)?.seeded(knobs) ?? knobs;
}

function whatItGives() {
  const run = shownRun(state.side);
  if (!run) return "This is the request that Run would send to this server.";
  if (!run.promptIsCurrent || !sameFields(knobsToCopy(), run.seeded(run.knobs))) {
    return "The prompt or the knobs have changed since the last run, so this may not give the text on the page.";
  }
  if (run.error) return "This is the request of the last run, which failed.";
  if (run.running || run.stopped) return "This is the last run's request. The page has only the start of its text.";
  if (run.seed === undefined) return "This is the last run's request. It has no seed, so its text may be another.";
  return "This is the request that gave the text on the page, with its seed.";
}

function notesForOtherEngine(losses) {
  const title = server.dialects[dialect.value];
  const meantFor = `This is for ${title} itself, not for this server, and will not give the text on the page.`;
  const lossNote = ({ knob, kind, why }) => el("p.note", {}, el("code", {}, knob), ` ${LOSSES[kind]}: ${why}`);
  const nothingLost = el("p.quiet", {}, `${title} has every knob that is set.`);
  return [el("p", {}, meantFor), ...(losses.length ? losses.map(lossNote) : [nothingLost])];
}

function show(snippets, notes) {
  const languages = Object.keys(snippets);
  const shown = languages.includes(language) ? language : languages[0];
  const showCode = (name) => {
    code.textContent = snippets[name] ?? "";
    copyButton.textContent = "Copy";
  };
  const labels = Object.fromEntries(languages.map((name) => [name, name]));
  segments($(".segments", dialog), labels, shown, (name) => {
    language = name;
    showCode(name);
  });
  showCode(shown);
  code.hidden = !shown;
  copyButton.disabled = !shown;
  fill($("#copy-notes"), notes);
}

const refresh = coalesced(async () => {
  const isOwn = dialect.value === OWN_DIALECT;
  const address = isOwn ? { url: new URL(".", location).href, keyed: hasKey() } : {};
  const request = joined({ ...promptFields(), ...knobsToCopy() });
  try {
    const { snippets, losses } = await call("code", { request, ...asTexts({ dialect: dialect.value, ...address }) });
    show(snippets, isOwn ? el("p", {}, whatItGives()) : notesForOtherEngine(losses));
  } catch (error) {
    show({}, el("p.fault", {}, error.message));
  }
});

/** No code stays on show that is not for what was asked. */
function ask() {
  show({}, el("p.quiet", {}, "Waiting for the server…"));
  refresh();
}

async function copy() {
  try {
    await navigator.clipboard.writeText(code.textContent);
    copyButton.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(code); // Only HTTPS and localhost may write to the clipboard.
    copyButton.textContent = "Now press Ctrl+C";
  }
}

function open() {
  $("#copy-title").textContent = state.comparing ? `Copy ${state.side} as code` : "Copy as code";
  dialect.value = OWN_DIALECT;
  dialog.showModal();
  ask();
}

export function buildCopy() {
  fill(dialect, options({ ...server.dialects, [OWN_DIALECT]: "This server" }));
  dialect.onchange = ask;
  copyButton.onclick = copy;
  $("#copy-open").onclick = open;
  $("#copy-close").onclick = () => dialog.close();
  onReconnect(() => {
    if (dialog.open) refresh();
  });
}
