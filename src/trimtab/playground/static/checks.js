// The server's verdict on each setting. No rule is repeated here.

import { call, coalesced, joined } from "./api.js";
import { requestFields, sides } from "./state.js";

/** By side: `faults`, and the rest of the last reply that had none. */
export const verdicts = { A: { faults: [] }, B: { faults: [] } };

const listeners = [];
export const onVerdict = (listener) => listeners.push(listener);

const announce = () => listeners.forEach((listener) => listener());
const faultsOf = (error) => error.faults ?? [{ key: error.param, message: error.message }];

/** For a fault that only a run shows, as when a gateway's upstream lacks a knob. It stands until the next check. */
export function blame(side, error) {
  verdicts[side].faults = faultsOf(error);
  announce();
}

async function checkSide(side) {
  try {
    verdicts[side] = { ...(await call("check", { request: joined(requestFields(side)) })), faults: [] };
  } catch (error) {
    verdicts[side] = { ...verdicts[side], advice: [], faults: faultsOf(error) };
  }
}

export const check = coalesced(async () => {
  await Promise.all(sides().map(checkSide));
  announce();
});
