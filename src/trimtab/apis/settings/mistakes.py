"""Syntax errors in words that name the cause, for the mistakes that people make when they type or paste."""

from __future__ import annotations

import re

DECIMAL_COMMA = "a decimal comma is not read; write a point, as in 0.7"
_HERE = "\0"  # In the patterns, the place where the parser gave up.
_CAUSES = {
    r"\d\0,\d|\d,\0\d": DECIMAL_COMMA,
    r"\0```": "remove the Markdown fence",
    r"\0(//|/\*)": "// and /* do not start a comment here",
    r",\s*\0[]}]|\0,\s*[]}]": "remove the comma before the closing bracket",
    r"\0[“”‘’]": "write straight quotes",
    r"[:=]\0?\xa0": "a no-break space follows a key; write a plain space",
}


def invalid(syntax: str, said: str, text: str, line: int, column: int) -> ValueError:
    """`said` is the parser's own account. The text around the place is quoted, which shows its key."""
    padded = text + "\n" * line  # YAML also ends lines at other characters, so it may count more of them.
    *above, whole, below = padded.split("\n", line)
    at = column - 1
    before = "\n".join([*above[-2:], whole[:at]])[-200:]
    after = f"{whole[at:]}\n{below[:40]}"[:40]
    marked = before + _HERE + after
    cause = next((cause for pattern, cause in _CAUSES.items() if re.search(pattern, marked)), said[:200])
    around = whole[max(at - 40, 0) : at + 15].strip()
    near = f" near {around!r}" if around else ""
    return ValueError(f"line {line}: is not valid {syntax}{near}: {cause}")
