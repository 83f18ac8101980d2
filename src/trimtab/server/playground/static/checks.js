// The server's verdict on each setting. No rule is repeated here.

import { call, coalesced, joined } from "./api.js";
import { $ } from "./dom.js";
import { requestFields, sides } from "./state.js";

const PATIENCE_MILLISECONDS = 1000;
let stopper = null; // Of the check in progress.

/** By side: `faults`, and the rest of the last reply that had none. */
export const verdicts = { A: { faults: [] }, B: { faults: [] } };

const listeners = [];
export const onVerdict = (listener) => listeners.push(listener);

const announce = () => listeners.forEach((listener) => listener());
const faultsOf = (error) => error.faults ?? [{ key: error.param, message: error.message }];

/** Whether any fault stands in the way of a run. Those that do are marked, so that they are listed by the button. */
export function refuses() {
  const faults = sides().flatMap((side) => verdicts[side].faults);
  for (const fault of faults) fault.stoppedRun = true;
  announce();
  return faults.length > 0;
}

/** For a fault that only a run shows, as when a gateway's upstream lacks a knob. It stands until the next check. */
export function blame(side, error) {
  verdicts[side].faults = faultsOf(error);
  announce();
}

async function checkSide(side) {
  const request = joined(requestFields(side));
  const refusal = (error) => ({ advice: [], faults: faultsOf(error) });
  const verdict = await call("check", { request }, stopper.signal).catch(refusal);
  const current = !stopper.signal.aborted && request === joined(requestFields(side)); // If not, another follows.
  if (current) Object.assign(verdicts[side], { faults: [] }, verdict);
  return current;
}

export const check = coalesced(async () => {
  stopper = new AbortController();
  const patience = setTimeout(() => ($("#waiting").hidden = false), PATIENCE_MILLISECONDS);
  const current = await Promise.all(sides().map(checkSide));
  clearTimeout(patience);
  $("#waiting").hidden = true;
  if (current.every(Boolean)) announce();
});

/** Ends when the verdicts are current, or on `signal`. A check that hangs is then begun afresh. */
export function checkUntil(signal) {
  return new Promise((resolve) => {
    signal.onabort = () => {
      stopper.abort();
      check();
      resolve();
    };
    check().then(() => {
      signal.onabort = null;
      resolve();
    });
  });
}
