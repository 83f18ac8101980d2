"""What to write in place of a value that has failed, where chance alone would seldom hit on it."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from trimtab.constraints.schemas.patterns import Pattern
from trimtab.constraints.schemas.reading import Document, Schema
from trimtab.constraints.schemas.shapes import Shape, identity


def repaired_string(pattern: Pattern, text: str) -> str | None:
    """The JSON of a string that satisfies the pattern's back-references, or of the start of one."""
    repaired = pattern.repaired(text)
    if repaired is None:
        return None
    spelt = json.dumps(repaired, ensure_ascii=False)
    return spelt if pattern.matches(repaired) else spelt.removesuffix('"')


def unused_item(document: Document, schema: Schema, items: list[Any], is_valid: Callable[[Any], bool]) -> str | None:
    """The JSON of a value that is not among the `items`: one that their schema lists, or an integer near its least."""
    shape = Shape(replace(document, deadline=math.inf), [schema])
    if shape.values is not None:
        values = list(shape.values.values())
    else:
        least = max((node.get("minimum", node.get("exclusiveMinimum", 0)) for node in shape.conjuncts), default=0)
        values = [math.floor(least) + step for step in range(len(items) + 1)]
    used = set(map(identity, items))
    unused = (value for value in values if identity(value) not in used and is_valid(value))
    return next((json.dumps(value, ensure_ascii=False) for value in unused), None)
