// The server's verdict on each setting. No rule is repeated here.

import { call, coalesced, joined } from "./api.js";
import { requestFields, sides } from "./state.js";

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
  const verdict = await call("check", { request }).catch((error) => ({ advice: [], faults: faultsOf(error) }));
  const current = request === joined(requestFields(side)); // If not, another check is on its way.
  if (current) Object.assign(verdicts[side], { faults: [] }, verdict);
  return current;
}

export const check = coalesced(async () => {
  if ((await Promise.all(sides().map(checkSide))).every(Boolean)) announce();
});
