"""From a schema to one that llguidance compiles.

Each keyword is passed on, or is replaced by some that allow the same values or fewer, or is left out and noted in
`unenforced`, to be checked as the value closes.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from enum import Enum, auto
from itertools import combinations
from typing import Any, TypeAlias

from trimtab.constraints.schemas.conditions import Conditions
from trimtab.constraints.schemas.formats import CHECKED_FORMATS, FORMATS
from trimtab.constraints.schemas.negation import negated
from trimtab.constraints.schemas.patterns import ANY_CHARACTER, Pattern
from trimtab.constraints.schemas.reading import REFERENCE_PREFIX, Document, Node, Schema, SchemaError
from trimtab.constraints.schemas.shapes import Shape
from trimtab.constraints.schemas.unions import exclusions
from trimtab.errors import brief

Rewritten: TypeAlias = dict[str, Any] | bool


class Concession(Enum):
    """What to leave to the checks after all, once llguidance has refused a schema."""

    OVERLAPPING_BRANCHES = auto()
    PROPERTY_COUNTS = auto()
    OVERLAPPING_PATTERNS = auto()
    INNER_ANCHORS = auto()
    RECURSIVE_INTERSECTIONS = auto()
    REWRITES = auto()  # One can be too large, or narrow the schema down to nothing.
    INTERSECTIONS = auto()


_PASSED_ON = {"type", "required", "minLength", "maxLength", "minItems", "maxItems", "multipleOf"}
_OUTWARD = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_EXACT = 2**53  # llguidance holds every number as a float64.
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
IN_PLACE = (*_COMBINERS, "if", "then", "else", "dependentSchemas")  # These apply more schemas to the same value.
_MOST_OTHER_ITEMS = 7  # That may come before the last of those that `contains` asks for.
_MOST_PLACEMENTS = 128
_LONGEST_KEYS = 1000  # Characters in the listed keys that one pattern is compared with.


class Rewriter:
    def __init__(self, document: Document, concessions: Collection[Concession] = ()) -> None:
        self.document = document
        self.unenforced: dict[Node, list[str]] = {}
        self.warnings: list[str] = []
        self.narrowed = False  # Whether some valid values may have been ruled out.
        self._concessions = concessions
        self._rewrites = Concession.REWRITES not in concessions
        self._patterns: dict[str, Pattern] = {}
        self._done: dict[Node, dict[str, Any]] = {}
        self._conditions = Conditions(document, self._schema, enabled=self._rewrites)

    def rewritten(self) -> dict[str, Any]:
        """Raises SchemaError."""
        definitions = self.document.definitions.items()
        table = {name.removeprefix(REFERENCE_PREFIX): self._schema(schema) for name, schema in definitions}
        root = self._schema(self.document.root)
        assert isinstance(root, dict)
        return {**root, "$defs": table}

    def leave_combinations(self) -> None:
        """For a grammar that knows little but each argument's own keywords: leave all else to the checks."""
        root = self.document.root
        assert isinstance(root, Node)
        for node in self._applied_in_place(root):
            for keyword in node.keys() - {"type", "properties", "required", "additionalProperties", *_COMBINERS}:
                self._leave(root, keyword)
        for node in self.document.nodes:
            combiners = [keyword for keyword in _COMBINERS if keyword in node]
            if "oneOf" in node or (combiners and len(node.keys() - {"type"}) > 1):
                self._leave(node, combiners[0])

    def pattern(self, source: str) -> Pattern:
        if source not in self._patterns:
            self._patterns[source] = Pattern(source)
        return self._patterns[source]

    def compile_patterns(self) -> None:
        """Raises SchemaError, which names the place of one that is malformed."""
        for node in self.document.nodes:
            if "pattern" in node:
                self._compiled(node["pattern"], node.place_of("pattern"))
            for source in node.get("patternProperties", ()):
                self._compiled(source, node.place_of("patternProperties"))

    def _compiled(self, source: str, place: str) -> Pattern:
        self.document.check_time()
        try:
            _ = self.pattern(source).compiled
        except ValueError as error:
            raise SchemaError(place, f"{brief(source)} {error}") from None
        return self.pattern(source)

    def _leave(self, node: Node, keyword: str) -> None:
        self.unenforced.setdefault(node, []).append(keyword)

    def _schema(self, schema: Schema) -> Rewritten:
        if isinstance(schema, bool):
            return schema
        if schema not in self._done:
            self._done[schema] = self._node(schema)
        return self._done[schema]

    def _node(self, node: Node) -> dict[str, Any]:
        """Keywords keep their order, which gives that of an object's keys."""
        self.document.check_time()
        result: dict[str, Any] = {}
        for keyword, value in node.items():
            if keyword in _PASSED_ON or keyword == "$ref":
                result[keyword] = value
            elif keyword in ("items", "additionalProperties"):
                result[keyword] = self._schema(value)
            elif keyword in ("prefixItems", "allOf", "anyOf", "oneOf"):
                result[keyword] = list(map(self._schema, value))
            elif keyword == "properties":
                result[keyword] = {name: self._schema(schema) for name, schema in value.items()}
            elif keyword in _OUTWARD:
                result[keyword] = _exact_bound(node, keyword)
            elif keyword == "enum":
                result[keyword] = _exact_values(node)
        if "$ref" in node and self.document.definitions[node["$ref"]] is False:
            return {"enum": []}  # llguidance refuses a reference to nothing, even where it is optional.
        self._pattern_properties(node, result)
        if self._is_too_hard_to_intersect(node):
            return self._one_part(node, result)
        self._property_counts(node, result)
        conditions = list(self._conditions.unions(node, self._leave))
        self.narrowed |= bool(conditions)  # They take the value for an object.
        further = [
            *self._strings(node, result),
            *self._one_of(node, result),
            *self._not(node),
            *conditions,
            *self._arrays(node),
            *self._property_names(node),
            *self._unevaluated(node, result),
        ]
        if further:
            result["allOf"] = [*result.pop("allOf", []), *further]
        return result

    def _strings(self, node: Node, result: dict[str, Any]) -> Iterator[Rewritten]:
        if "pattern" in node:
            result["pattern"], *others = self._grammar_patterns(node, "pattern", node["pattern"])
            yield from ({"pattern": other} for other in others)
        name = node.get("format")
        if name in CHECKED_FORMATS:
            self._leave(node, "format")
        elif name in FORMATS:
            yield from filter(None, [FORMATS[name]])
        elif name is not None and "pattern" not in node and "enum" not in node:  # zod spells its formats out.
            self.warnings.append(f"{node.place_of('format')} {brief(name)} is not known, so any string is allowed")

    def _grammar_patterns(self, node: Node, keyword: str, source: str) -> list[str]:
        inner_anchors = Concession.INNER_ANCHORS not in self._concessions
        patterns, exact = self.pattern(source).for_grammar(inner_anchors=inner_anchors)
        if not exact or (keyword != "pattern" and len(patterns) > 1):
            self._leave(node, keyword)
        return patterns

    def _pattern_properties(self, node: Node, result: dict[str, Any]) -> None:
        by_pattern = {}
        for source, schema in node.get("patternProperties", {}).items():
            if names := self._exhausting_keys(node, source):
                # llguidance would offer one more key, and then find that there is none.
                listed = result.setdefault("properties", {})
                listed |= {name: {"allOf": [listed.get(name, True), self._schema(schema)]} for name in names}
            else:
                by_pattern[self._grammar_patterns(node, "patternProperties", source)[0]] = self._schema(schema)
        if len(by_pattern) > 1 and Concession.OVERLAPPING_PATTERNS in self._concessions:
            self._leave(node, "patternProperties")
            by_pattern = {"|".join(by_pattern): {"anyOf": list(by_pattern.values())}}
        if by_pattern:
            result["patternProperties"] = by_pattern

    def _exhausting_keys(self, node: Node, source: str) -> list[str]:
        """The keys that a pattern matches, if the schema names every one of them."""
        named = dict.fromkeys([*node.get("properties", ()), *node.get("required", ())])
        if not named or "$" not in source:
            return []
        pattern = self._compiled(source, node.place_of("patternProperties"))
        names = []
        for name in named:
            self.document.check_time()
            names += [name] if pattern.matches(name) else []
        return names if 0 < sum(map(len, names)) <= _LONGEST_KEYS and pattern.matches_only(names) else []

    def _property_counts(self, node: Node, result: dict[str, Any]) -> None:
        required = len(set(node.get("required", ())))
        counts = {keyword: node[keyword] for keyword in ("minProperties", "maxProperties") if keyword in node}
        if counts.get("minProperties", required + 1) <= required:
            del counts["minProperties"]
        is_open = node.get("additionalProperties") is not False or "patternProperties" in node
        if is_open and counts.get("minProperties", 0) > required + 1:
            self._leave(node, "minProperties")  # The grammar would count a key that is repeated.
        if Concession.PROPERTY_COUNTS not in self._concessions:
            result |= counts
        else:
            for keyword in counts:
                self._leave(node, keyword)

    def _one_of(self, node: Node, result: dict[str, Any]) -> Iterator[Rewritten]:
        if "oneOf" not in node:
            return
        conditions = exclusions(self.document, node)
        if conditions is not None and any(conditions):
            self.narrowed = True
            conditions = conditions if self._rewrites else None
        if conditions is None and Concession.OVERLAPPING_BRANCHES not in self._concessions:
            return  # llguidance may yet see that the branches are disjoint.
        branches = result["oneOf"]
        if conditions is None:
            self._leave(node, "oneOf")
        else:
            pairs = zip(branches, conditions, strict=True)
            branches = [{"allOf": [branch, *further]} if further else branch for branch, further in pairs]
        if "anyOf" in result:
            del result["oneOf"]
            yield {"anyOf": branches}
        else:
            renamed = [("anyOf", branches) if item[0] == "oneOf" else item for item in result.items()]
            result.clear()
            result.update(renamed)

    def _not(self, node: Node) -> Iterator[Rewritten]:
        if "not" not in node:
            return
        options = negated(self.document, node["not"], Shape(self.document, [node])) if self._rewrites else None
        if options is None:
            self._leave(node, "not")
        else:
            yield {"anyOf": options}

    def _arrays(self, node: Node) -> Iterator[Rewritten]:
        if node.get("uniqueItems") is True and node.get("maxItems", 2) > 1:
            self._leave(node, "uniqueItems")
            values = Shape(self.document, [node.get("items", True)]).values
            if values is not None and "prefixItems" not in node:
                yield {"maxItems": len(values)}  # After the last of them, a comma would lead nowhere.
        if "contains" not in node:
            return
        least = node.get("minContains", 1)
        is_placed = self._rewrites and 0 < least <= _MOST_PLACEMENTS
        if "maxContains" in node or (least and not is_placed):
            self._leave(node, "contains")
        if is_placed:  # A check alone would wait for the model to hit on such items by chance.
            self.narrowed = True
            yield {"anyOf": _placements(self._schema(node["contains"]), least)}

    def _property_names(self, node: Node) -> Iterator[Rewritten]:
        if "propertyNames" not in node:
            return
        shape = Shape(self.document, [node["propertyNames"]])
        rules = [item for each in shape.conjuncts for item in each.items() if item[0] not in ("type", "$ref", "allOf")]
        if "string" not in shape.kinds:
            yield {"additionalProperties": False}
            return
        if not rules:
            return
        if shape.values is not None:
            names = [name for name in shape.values.values() if isinstance(name, str)]
            yield {"properties": dict.fromkeys(names, True), "additionalProperties": False}
            enforced = {"enum"}
        elif (source := _name_pattern(rules)) and "patternProperties" not in node and self._rewrites:
            pattern = self._grammar_patterns(node, "propertyNames", source)[0]
            yield {"patternProperties": {pattern: True}, "additionalProperties": False}
            return
        else:
            enforced = set()
        if any(keyword not in enforced for keyword, _ in rules):
            self._leave(node, "propertyNames")

    def _unevaluated(self, node: Node, result: dict[str, Any]) -> Iterator[Rewritten]:
        """With no other schema for the same value, these are `items` and `additionalProperties`."""
        combined = any(keyword in node for keyword in IN_PLACE)
        if node.get("unevaluatedItems", True) is not True and "items" not in node:
            if combined or "contains" in node:
                self._leave(node, "unevaluatedItems")
            else:
                result["items"] = self._schema(node["unevaluatedItems"])
        if node.get("unevaluatedProperties", True) is True or "additionalProperties" in node:
            return
        rest = self._schema(node["unevaluatedProperties"])
        if not combined:
            result["additionalProperties"] = rest
            return
        others = self._applied_in_place(node)
        self._leave(node, "unevaluatedProperties")
        if self._rewrites and not any(map(_evaluates_every_key, others[1:])):
            # No other key can be evaluated, whichever of the branches hold.
            names = [name for each in others for name in each.get("properties", ())]
            sources = [source for each in others for source in each.get("patternProperties", ())]
            patterns = [self.pattern(source).for_grammar()[0][0] for source in sources]
            by_pattern = {"patternProperties": dict.fromkeys(patterns, True)} if patterns else {}
            yield {"properties": dict.fromkeys(names, True), **by_pattern, "additionalProperties": rest}

    def _applied_in_place(self, node: Node) -> list[Node]:
        """`node`, and then every schema that it may apply to the same value."""
        found = [node]
        seen = {node}
        for each in found:
            for keyword, child in self.document.children(each):
                if keyword in IN_PLACE and child not in seen:
                    seen.add(child)
                    found.append(child)
        return found

    def _is_too_hard_to_intersect(self, node: Node) -> bool:
        """llguidance cannot intersect a definition with anything while inside it, nor patterns that overlap."""
        if node.keys().isdisjoint(_COMBINERS) or (len(node) == 1 and len(node.get("allOf", ())) <= 1):
            return False
        if Concession.INTERSECTIONS in self._concessions:
            return True
        is_conceded = Concession.RECURSIVE_INTERSECTIONS in self._concessions
        return is_conceded and any("$ref" in each for each in self._applied_in_place(node))

    def _one_part(self, node: Node, result: dict[str, Any]) -> dict[str, Any]:
        keyword = next(keyword for keyword in _COMBINERS if keyword in node)
        self._leave(node, keyword)
        if "properties" in node:
            return {name: value for name, value in result.items() if name not in _COMBINERS}
        if keyword == "allOf":
            return {"allOf": result["allOf"][:1]}
        return {"anyOf" if keyword == "oneOf" else keyword: result[keyword]}


def _placements(wanted: Rewritten, count: int) -> list[Rewritten]:
    """Arrays with so many `wanted` items near their start: one for each way to place them, as far as those are few."""
    lengths = range(count, count + _MOST_OTHER_ITEMS + 1)
    length = max(each for each in lengths if math.comb(each, count) <= _MOST_PLACEMENTS)
    arrays: list[Rewritten] = []
    for places in combinations(range(length), count):
        items = [wanted if place in places else True for place in range(places[-1] + 1)]
        arrays.append({"prefixItems": items, "minItems": len(items)})
    return arrays


def _evaluates_every_key(node: Node) -> bool:
    return any(node.get(keyword, False) is not False for keyword in ("additionalProperties", "unevaluatedProperties"))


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


def _exact_bound(node: Node, keyword: str) -> float:
    bound: float = node[keyword]
    if abs(bound) <= _EXACT:
        return bound
    if bound * _OUTWARD[keyword] < 0:
        raise SchemaError(node.place_of(keyword), "allows only numbers past 2^53")
    return _OUTWARD[keyword] * _EXACT


def _exact_values(node: Node) -> list[Any]:
    values = [value for value in node["enum"] if not _holds_inexact_integer(value)]
    if node["enum"] and not values:
        raise SchemaError(node.path, "has a const or enum that holds only integers past 2^53")
    return values


def _holds_inexact_integer(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_inexact_integer, value.values() if isinstance(value, dict) else value))
    return type(value) is int and abs(value) > _EXACT
