// Where the replies of two settings part.

// A choice is compared as a list of units. Each has a `value`, and the `index` of its token.
const characters = ({ tokens }) => tokens.flatMap(({ text }, index) => [...text].map((value) => ({ value, index })));
const tokenIds = ({ tokens }) => tokens.map(({ trace }, index) => ({ value: trace?.id, index }));

/** Each side's token at the first unit that differs, undefined for a side that has ended. Null if none differs yet. */
function firstMismatch(left, right, unitsOf) {
  const leftUnits = unitsOf(left);
  const rightUnits = unitsOf(right);
  const shared = Math.min(leftUnits.length, rightUnits.length);
  let at = 0;
  while (at < shared && leftUnits[at].value === rightUnits[at].value) at++;
  if (at === shared) {
    const shorter = leftUnits.length < rightUnits.length ? left : right;
    if (leftUnits.length === rightUnits.length || !shorter.finishReason) return null;
  }
  return [leftUnits[at]?.index, rightUnits[at]?.index];
}

const earliest = (indexes) => Math.min(...indexes.filter((index) => index !== undefined));

/** Both tokens and text count: a stop can cut the same tokens to different texts. */
function firstDifference(left, right) {
  const inText = firstMismatch(left, right, characters);
  const traced = left.tokens[0]?.trace && right.tokens[0]?.trace;
  const inTokens = traced ? firstMismatch(left, right, tokenIds) : null;
  if (!inText || !inTokens) return inText ?? inTokens;
  return earliest(inTokens) <= earliest(inText) ? inTokens : inText;
}

/**
 * Compares two runs choice by choice. Returns `{ choice, indexes }` for the first choice that differs, `{}` if all
 * that both have are the same, and null while it is too early to tell.
 */
export function compareRuns(left, right) {
  const shared = Math.min(left.choices.length, right.choices.length);
  for (let choice = 0; choice < shared; choice++) {
    const pair = [left.choices[choice], right.choices[choice]];
    const indexes = firstDifference(...pair);
    if (indexes) return { choice, indexes };
    if (!pair.every(({ finishReason }) => finishReason)) return null;
  }
  return shared && !left.running && !right.running ? {} : null;
}
