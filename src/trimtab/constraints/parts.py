"""A constraint as llguidance's grammars, not yet compiled."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from trimtab.constraints.gbnf import is_gbnf, literal, to_lark
from trimtab.knobs import Knobs

# llguidance would ignore it.
_RULE_TEMPERATURE = re.compile(r"^[ \t]*+[\w?!-]++ *+\[[^\]\n]*\btemperature *+=", re.MULTILINE)

Part = dict[str, Any]  # One of llguidance's grammars: {"lark_grammar": …} or {"json_schema": …}, maybe with a "name".


class GrammarError(ValueError):
    """A grammar is malformed, too complex, or asks for something that cannot be enforced."""


class TooComplexError(GrammarError):
    """Compiling it would stall or crash the process."""


def schema_part(schema: Mapping[str, Any], tool: str | None = None, *, lenient: bool = False) -> Part:
    """For the answer, or for some or all of a tool's arguments.

    Only a part's "whole" schemas are checked: that of the answer (None), and those of the tools that are named there.
    "by_argument" is set if the grammar also writes those arguments one by one, and so follows the schema more loosely.
    If it is `lenient`, a keyword that cannot be read is left out, with a warning.
    """
    whole = [] if tool else [None]
    return {"json_schema": schema, "tool": tool, "whole": whole, "by_argument": False, "lenient": lenient}


def parts_of(knobs: Knobs) -> list[Part]:
    """The knobs' constraint, or no parts."""
    if knobs.json_schema is not None:
        return [schema_part(knobs.json_schema)]
    if knobs.regex is not None:
        if (len(knobs.regex) - len(knobs.regex.rstrip("\\"))) % 2:
            raise GrammarError("it ends with a lone backslash")
        return [{"lark_grammar": f"start: /{regex_to_lark(knobs.regex, 'dw')}/"}]
    if knobs.choice is not None:
        return [{"lark_grammar": "start: CHOICE\nCHOICE: " + " | ".join(map(literal, knobs.choice))}]
    return [] if knobs.grammar is None else [{"lark_grammar": _as_lark(knobs.grammar)}]


def _as_lark(grammar: str) -> str:
    if not is_gbnf(grammar):
        if _RULE_TEMPERATURE.search(grammar):
            raise GrammarError("a rule's temperature is not supported; use the knob")
        return grammar
    try:
        return to_lark(grammar)
    except ValueError as error:
        raise GrammarError(str(error)) from None
