"""What to give llguidance for each keyword of a string, an array or an object that it cannot take as it stands."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from enum import Enum
from itertools import combinations
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from trimtab.constraints.schemas.formats import CHECKED_FORMATS, FORMATS
from trimtab.constraints.schemas.patterns import ANY_CHARACTER
from trimtab.constraints.schemas.reading import IN_PLACE, Document, Node
from trimtab.constraints.schemas.shapes import Shape
from trimtab.errors import brief

if TYPE_CHECKING:
    from trimtab.constraints.schemas.rewriting import Rewriter

Rewritten: TypeAlias = dict[str, Any] | bool

_MOST_OTHER_ITEMS = 7  # That may come before the last of those that `contains` asks for.
_MOST_PLACEMENTS = 128
_LONGEST_KEYS = 1000  # Characters in the listed keys that one pattern is compared with.


class Concession(Enum):
    """What to leave to the checks after all, once llguidance has refused a schema. They are tried in this order.

    It refuses these only in some schemas, and tells which only in words. So each value is a pattern for the refusals
    that the concession may answer. A test holds them, and the two below, to the installed llguidance.
    """

    OVERLAPPING_BRANCHES = "oneOf constraints are not supported"
    PROPERTY_COUNTS = "min/maxProperties"
    INNER_ANCHORS = "lookarounds not supported"
    OVERLAPPING_PATTERNS = "not disjoint"
    RECURSIVE_INTERSECTIONS = "circular references"
    REWRITES = ""  # Any refusal: one can be too large, or narrow the schema down to nothing.
    INTERSECTIONS = "not disjoint|circular references"


UNSATISFIABLE = "Unsatisfiable"
BAD_PATTERN = "regex"


class Rewrite(NamedTuple):
    """What one keyword comes to."""

    keywords: Mapping[str, Any] = {}  # To be set in the same schema.
    further: Sequence[Rewritten] = ()  # Schemas that must hold as well.
    instead: Mapping[str, Any] | None = None  # For a keyword that is otherwise passed on: those that take its place.
    checked: bool = False  # Whether invalid values get through, so that each must be checked as it closes.
    narrowed: bool = False  # Whether some valid values may be ruled out.
    warning: str = ""


def pattern(rewriter: Rewriter, node: Node) -> Rewrite:
    (first, *others), exact = _for_grammar(rewriter, node["pattern"])
    return Rewrite({"pattern": first}, further=[{"pattern": other} for other in others], checked=not exact)


def _for_grammar(rewriter: Rewriter, source: str) -> tuple[list[str], bool]:
    inner_anchors = not rewriter.concedes(Concession.INNER_ANCHORS)
    return rewriter.document.pattern(source).for_grammar(inner_anchors=inner_anchors)


def format_(rewriter: Rewriter, node: Node) -> Rewrite:
    name = node["format"]
    if name in CHECKED_FORMATS:
        return Rewrite(checked=True)
    if name in FORMATS:
        return Rewrite(further=[FORMATS[name]] if FORMATS[name] else [])
    if "pattern" in node or "enum" in node:  # zod spells its formats out.
        return Rewrite()
    return Rewrite(warning=f"{brief(name)} is not known, so any string is allowed")


def unique_items(rewriter: Rewriter, node: Node) -> Rewrite:
    if node["uniqueItems"] is not True or node.get("maxItems", 2) <= 1:
        return Rewrite()
    values = Shape(rewriter.document, [node.get("items", True)]).values
    if values is None or "prefixItems" in node:
        return Rewrite(checked=True)
    return Rewrite(further=[{"maxItems": len(values)}], checked=True)  # After the last, a comma would lead nowhere.


def contains(rewriter: Rewriter, node: Node) -> Rewrite:
    """A check alone would wait for the model to hit on such items by chance, so they are placed near the start."""
    least = node.get("minContains", 1)
    has_most = "maxContains" in node
    if rewriter.concedes(Concession.REWRITES) or not 0 < least <= _MOST_PLACEMENTS:
        return Rewrite(checked=has_most or least > 0)
    wanted = rewriter.schema(node["contains"])
    lengths = range(least, least + _MOST_OTHER_ITEMS + 1)
    length = max(each for each in lengths if math.comb(each, least) <= _MOST_PLACEMENTS)
    arrays = []
    for places in combinations(range(length), least):
        items = [wanted if place in places else True for place in range(places[-1] + 1)]
        arrays.append({"prefixItems": items, "minItems": len(items)})
    return Rewrite(further=[{"anyOf": arrays}], checked=has_most, narrowed=True)


def unevaluated_items(rewriter: Rewriter, node: Node) -> Rewrite:
    """With no other schema for the same value, it is `items`."""
    if node["unevaluatedItems"] is True or "items" in node:
        return Rewrite()
    if node.keys() & {*IN_PLACE, "contains"}:
        return Rewrite(checked=True)
    return Rewrite({"items": rewriter.schema(node["unevaluatedItems"])})


def unevaluated_properties(rewriter: Rewriter, node: Node) -> Rewrite:
    """With no other schema for the same value, it is `additionalProperties`."""
    if node["unevaluatedProperties"] is True or "additionalProperties" in node:
        return Rewrite()
    rest = rewriter.schema(node["unevaluatedProperties"])
    if node.keys().isdisjoint(IN_PLACE):
        return Rewrite({"additionalProperties": rest})
    applied = rewriter.document.applied_in_place(node)
    if rewriter.concedes(Concession.REWRITES) or any(map(_evaluates_every_key, applied[1:])):
        return Rewrite(checked=True)
    # No other key can be evaluated, whichever of the branches hold.
    listed = {name: True for each in applied for name in each.get("properties", ())}
    sources = [source for each in applied for source in each.get("patternProperties", ())]
    patterns = {rewriter.document.pattern(source).for_grammar()[0][0]: True for source in sources}
    by_pattern = {"patternProperties": patterns} if patterns else {}
    return Rewrite(further=[{"properties": listed, **by_pattern, "additionalProperties": rest}], checked=True)


def _evaluates_every_key(node: Node) -> bool:
    return any(node.get(keyword, False) is not False for keyword in ("additionalProperties", "unevaluatedProperties"))


def min_properties(rewriter: Rewriter, node: Node) -> Rewrite:
    unnamed = node["minProperties"] - len(set(node.get("required", ())))
    if unnamed <= 0:
        return Rewrite()
    if rewriter.concedes(Concession.PROPERTY_COUNTS):
        return Rewrite(checked=True)
    is_open = node.get("additionalProperties") is not False or "patternProperties" in node
    may_repeat_a_key = is_open and unnamed > 1  # The grammar would count it twice.
    return Rewrite({"minProperties": node["minProperties"]}, checked=may_repeat_a_key)


def max_properties(rewriter: Rewriter, node: Node) -> Rewrite:
    if rewriter.concedes(Concession.PROPERTY_COUNTS):
        return Rewrite(checked=True)
    return Rewrite({"maxProperties": node["maxProperties"]})


def pattern_properties(rewriter: Rewriter, node: Node) -> Rewrite:
    listed = {name: rewriter.schema(schema) for name, schema in node.get("properties", {}).items()}
    by_pattern = {}
    checked = False
    for source, schema in node["patternProperties"].items():
        if names := _exhausting_keys(rewriter.document, node, source):
            # llguidance would offer one more key, and then find that there is none.
            listed |= {name: {"allOf": [listed.get(name, True), rewriter.schema(schema)]} for name in names}
        else:
            (first, *others), exact = _for_grammar(rewriter, source)
            by_pattern[first] = rewriter.schema(schema)
            checked |= bool(others) or not exact
    if len(by_pattern) > 1 and rewriter.concedes(Concession.OVERLAPPING_PATTERNS):
        by_pattern = {"|".join(by_pattern): {"anyOf": list(by_pattern.values())}}
        checked = True
    keywords = {"properties": listed, "patternProperties": by_pattern}
    return Rewrite({keyword: schemas for keyword, schemas in keywords.items() if schemas}, checked=checked)


def _exhausting_keys(document: Document, node: Node, source: str) -> list[str]:
    """The keys that a pattern matches, if the schema names every one of them."""
    named = dict.fromkeys([*node.get("properties", ()), *node.get("required", ())])
    if not named or "$" not in source:
        return []
    compiled = document.compiled(source, node.place_of("patternProperties"))
    names = []
    for name in named:
        document.check_time()
        names += [name] if compiled.matches(name) else []
    return names if 0 < sum(map(len, names)) <= _LONGEST_KEYS and compiled.matches_only(names) else []


def property_names(rewriter: Rewriter, node: Node) -> Rewrite:
    shape = Shape(rewriter.document, [node["propertyNames"]])
    rules = [item for each in shape.conjuncts for item in each.items() if item[0] not in ("type", "$ref", "allOf")]
    if "string" not in shape.kinds:
        return Rewrite(further=[{"additionalProperties": False}])
    if not rules:
        return Rewrite()
    if shape.values is not None:
        listed = {name: True for name in shape.values.values() if isinstance(name, str)}
        says_more = any(keyword != "enum" for keyword, _ in rules)
        return Rewrite(further=[{"properties": listed, "additionalProperties": False}], checked=says_more)
    source = _name_pattern(rules)
    if not source or "patternProperties" in node or rewriter.concedes(Concession.REWRITES):
        return Rewrite(checked=True)
    (first, *others), exact = _for_grammar(rewriter, source)
    matching = {"patternProperties": {first: True}, "additionalProperties": False}
    return Rewrite(further=[matching], checked=bool(others) or not exact)


def _name_pattern(rules: list[tuple[str, Any]]) -> str | None:
    """One pattern that says all that some keywords do about a key, if there is one."""
    keywords = dict(rules)
    if len(keywords) < len(rules):
        return None
    if keywords.keys() <= {"minLength", "maxLength"}:
        return f"^{ANY_CHARACTER}{{{keywords.get('minLength', 0)},{keywords.get('maxLength', '')}}}$"
    if keywords.keys() == {"format"}:
        keywords = FORMATS.get(keywords["format"], {})
    return keywords["pattern"] if keywords.keys() == {"pattern"} else None
