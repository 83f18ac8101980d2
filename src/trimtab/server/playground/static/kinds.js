// How each kind of knob is typed: `read` turns typing into JSON text, and `show` turns it back.
// What cannot be read goes to the server as a string, to be refused there with the knob's own rule.

function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

/** The first of the readings that is JSON, or else what was typed, as a string. */
const json = (typed, ...readings) => readings.find(isJson) ?? JSON.stringify(typed);
const asTyped = (text) => (text.startsWith('"') ? JSON.parse(text) : text);
const withWholeDecimal = (number) => number.replace(/^(-?)\./, "$10.").replace(/\.$/, ""); // ".5" and "5."
const ESCAPES = { n: "\n", t: "\t", r: "\r", "\\": "\\" };
const unescaped = (line) => line.replace(/\\([ntr\\])/g, (_, letter) => ESCAPES[letter]);
const escaped = (text) => text.replace(/[\n\t\r\\]/g, (sign) => JSON.stringify(sign).slice(1, -1));

/** Only blanks change. Parsing the JSON would round long numbers, reorder some keys and drop repeated ones. */
export function indented(text) {
  let depth = 0;
  const newLine = () => "\n" + "  ".repeat(depth);
  const pieces = text.match(/"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s{}[\],:]+/g);
  const spaced = (piece) => {
    if (piece === "{" || piece === "[") depth++;
    if (piece === "}" || piece === "]") depth--;
    if (["{", "[", ","].includes(piece)) return piece + newLine();
    if (["}", "]"].includes(piece)) return newLine() + piece;
    return piece === ":" ? ": " : piece;
  };
  return pieces.map(spaced).join("");
}

export const KINDS = {
  number: { read: (typed) => json(typed, typed.trim(), withWholeDecimal(typed.trim())), show: asTyped },
  ids: {
    hint: "ids, such as 198, 30",
    read: (typed) => json(typed, `[${typed.match(/[^\s,[\]]+/g) ?? ""}]`),
    show: (text) => (text.startsWith("[") ? text.slice(1, -1).replace(/, ?/g, ", ") : asTyped(text)),
  },
  lines: {
    hint: "one on each line; \\n is a newline",
    read: (typed) => JSON.stringify(typed.split("\n").filter(Boolean).map(unescaped)),
    show: (text) => JSON.parse(text).map(escaped).join("\n"),
  },
  text: { read: JSON.stringify, show: JSON.parse },
  json: { hint: "JSON", read: (typed) => json(typed, typed), show: asTyped },
  biases: { hint: '{"198": -2.5}', read: (typed) => json(typed, typed), show: asTyped },
};
KINDS.schema = { ...KINDS.json, hint: "a JSON Schema" };
