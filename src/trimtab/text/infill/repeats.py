"""The texts by which a completion is seen to have run on into its suffix."""

from __future__ import annotations

import re

_TELLING = 8  # Characters, blanks aside. Fewer, such as a closing bracket, may well belong to the completion too.
_LONGEST = 200
_MOST_BLANK_LINES = 3


def suffix_repeats(suffix: str) -> list[str]:
    """The suffix's first lines, as far as it takes to be telling. Blank lines before them may differ in number."""
    body = suffix.lstrip()
    lead = suffix[: len(suffix) - len(body)]
    opening = ""
    for line in body[:_LONGEST].splitlines(keepends=True):
        opening += line
        if _weight(opening) >= _TELLING:
            break
    opening = opening.rstrip()
    line_break = re.search(r"\r?\n", lead)
    if not opening:
        return []
    if line_break is None:
        return [lead + opening] if _weight(opening) >= _TELLING else []
    # At the start of a line and with the same indent, even a lone bracket is the suffix's.
    indented = lead.rpartition("\n")[2] + opening
    return [line_break[0] * (1 + blank_lines) + indented for blank_lines in range(_MOST_BLANK_LINES + 1)]


def _weight(text: str) -> int:
    return len("".join(text.split()))
