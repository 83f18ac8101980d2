"""Values written without quotes, in YAML or a Modelfile. What readers disagree on is refused."""

from __future__ import annotations

import re

DECIMAL_COMMA = "a decimal comma is not read; write a point, as in 0.7"
_WORDS = {"true": True, "false": False, "null": None, "~": None}
_INTEGER = re.compile(r"[-+]?[0-9]+")
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.inf|\.nan")
_AMBIGUOUS = {
    r"yes|no|on|off": "it is text to some readers and a boolean to others; write true or false",
    r"[-+]?0[0-9]+": "it is octal to some readers; drop the leading zero",
    r"[-+]?0(x[0-9a-f]+|o[0-7]+|b[01]+)": "it is a number to some readers; write it in decimal",
    r"[-+]?[0-9]+(:[0-9]+)+(\.[0-9]*)?": "it is a number in base 60 to some readers",
    r"[-+]?[0-9]+_[0-9_.]*": "it is a number to some readers; drop the underscores",
    r"[-+]?[0-9]+,[0-9]+": f"{DECIMAL_COMMA}, with no separator between thousands",
}
_ANY_AMBIGUOUS = re.compile("|".join(_AMBIGUOUS))


def unquoted(text: str) -> object:
    """A number, boolean or null as YAML 1.2 reads it, so that `1e-3` is a number; else text. Raises ValueError."""
    lower = text.lower()
    if _ANY_AMBIGUOUS.fullmatch(lower):
        cause = next(cause for pattern, cause in _AMBIGUOUS.items() if re.fullmatch(pattern, lower))
        raise ValueError(f"{text:.40} is ambiguous: {cause} (for text, put it in quotes)")
    if lower in _WORDS:
        return _WORDS[lower]
    if _INTEGER.fullmatch(lower):
        return whole_number(lower)
    if _NOT_FINITE.fullmatch(lower):
        return float(lower.replace(".", ""))
    return float(lower) if _NUMBER.fullmatch(lower) else text


def whole_number(digits: str) -> int:
    try:
        return int(digits)
    except ValueError:
        raise ValueError(f"a number of {len(digits)} digits is too long") from None
