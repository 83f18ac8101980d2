"""`oneOf`, `not`, `if` and the `dependent` keywords, each as the `anyOf` that llguidance can enforce.

A condition either fails, or it holds and so does what follows. That narrows a schema: the value is taken for an object.
"""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Any

from trimtab.constraints.schemas.keywords import Concession, Rewrite, Rewritten
from trimtab.constraints.schemas.negation import MOST_OPTIONS, Options, negated, without_key
from trimtab.constraints.schemas.reading import Document, Node, Schema
from trimtab.constraints.schemas.shapes import Shape, identity

if TYPE_CHECKING:
    from trimtab.constraints.schemas.rewriting import Rewriter

_MOST_COMPARED = 128  # Branches, which are compared in pairs.
_MOST_CONDITIONS = 5  # For one value. Each doubles the grammar.
_DEPENDENT = ("dependentRequired", "dependentSchemas")


def one_of(rewriter: Rewriter, node: Node) -> Rewrite:
    """It is an `anyOf`, once its branches exclude each other."""
    exclusions = _exclusions(rewriter.document, node)
    narrowed = any(exclusions or ())
    if narrowed and rewriter.concedes(Concession.REWRITES):
        exclusions = None
    branches = list(map(rewriter.schema, node["oneOf"]))
    if exclusions is not None:
        pairs = zip(branches, exclusions, strict=True)
        branches = [{"allOf": [branch, *further]} if further else branch for branch, further in pairs]
    elif not rewriter.concedes(Concession.OVERLAPPING_BRANCHES):
        return Rewrite(narrowed=narrowed)  # llguidance may yet see that the branches are disjoint.
    union = {"anyOf": branches}
    if "anyOf" in node:
        return Rewrite(instead={}, further=[union], checked=exclusions is None, narrowed=narrowed)
    return Rewrite(instead=union, checked=exclusions is None, narrowed=narrowed)


def _exclusions(document: Document, node: Node) -> list[list[dict[str, Any]]] | None:
    """For each branch, further schemas under which no other branch can match. None if some branch has none."""
    branches: list[Schema] = node["oneOf"]
    siblings = Node({keyword: value for keyword, value in node.items() if keyword != "oneOf"})
    shapes = [Shape(document, [siblings, branch]) for branch in branches]
    if _list_distinct_values(shapes):
        return [[] for _ in branches]
    if len(branches) > _MOST_COMPARED:
        return None
    found = []
    for index, shape in enumerate(shapes):
        own_keys = Shape(document, [branches[index]]).listed
        conditions: list[Options] = []
        for rival, rival_shape in zip(branches, shapes, strict=True):
            if rival_shape is shape or shape.excludes(rival_shape):
                continue
            options = _by_tag(shape, rival_shape)
            if options is None:
                options = negated(document, rival, shape)
            if options is None:
                options = _by_missing_key(shape, rival_shape, own_keys)
            if options is None:
                return None
            if options not in conditions:
                conditions.append(options)
        if prod(map(len, conditions)) > MOST_OPTIONS:  # llguidance multiplies them out.
            return None
        found.append([{"anyOf": options} for options in conditions])
    return found


def _list_distinct_values(shapes: list[Shape]) -> bool:
    """The common way to give each value of an enum a title, which can run to thousands of branches."""
    values = [value for shape in shapes for value in shape.values or ()]
    return all(shape.values is not None for shape in shapes) and len(set(values)) == len(values)


def _by_tag(shape: Shape, rival: Shape) -> Options | None:
    """A tag with a default need not be written. Written, it tells the branches apart."""
    tags = [name for name in shape.listed if shape.of_property(name).values and name in rival.listed]
    tag = shape.telling_key(rival, tags) if "object" in shape.kinds else None
    return None if tag is None else [{"type": "object", "required": [tag]}]


def _by_missing_key(shape: Shape, rival: Shape, own_keys: dict[str, None]) -> Options | None:
    """Leave out a key that the rival needs, and that this branch has no use for."""
    foreign = [name for name in rival.required if name not in shape.required and name not in own_keys]
    is_for_objects = shape.kinds == {"object"} or ("object" in shape.kinds and (shape.listed or shape.required))
    return [without_key(foreign[0])] if foreign and is_for_objects else None


def not_(rewriter: Rewriter, node: Node) -> Rewrite:
    if rewriter.concedes(Concession.REWRITES):
        return Rewrite(checked=True)
    options = negated(rewriter.document, node["not"], Shape(rewriter.document, [node]))
    return Rewrite(checked=True) if options is None else Rewrite(further=[{"anyOf": options}])


class Conditions:
    """How each condition is to be enforced. A schema's are counted with those in its `allOf`, where several stand."""

    def __init__(self, document: Document, *, conceded: bool) -> None:
        self.switches: dict[Node, tuple[str, list[Node]]] = {}  # The key that they all test, and the conditions.
        self.switched: set[Node] = set()
        self.checked: set[Node] = set(document.nodes) if conceded else set()
        for node in () if conceded else document.nodes:
            group = [each for each in (node, *node.get("allOf", ())) if isinstance(each, Node)]
            tests = [each for each in group if _has_if(each) and each not in self.switched]
            keys = {_tested_key(each["if"]) for each in tests}
            if len(tests) > 1 and len(keys) == 1 and (key := keys.pop()) is not None:
                self.switches[node] = (key, tests)
                self.switched.update(tests)
                tests = []
            if len(tests) + sum(len(each.get(name, ())) for each in group for name in _DEPENDENT) > _MOST_CONDITIONS:
                self.checked.update(group)


def dependent(keyword: str, rewriter: Rewriter, node: Node) -> Rewrite:
    if node in rewriter.conditions.checked:
        return Rewrite(checked=True)
    unions = []
    for name, needs in node[keyword].items():
        consequence = {"required": needs} if isinstance(needs, list) else rewriter.schema(needs)
        unions.append({"anyOf": [{"allOf": [{"required": [name]}, consequence]}, without_key(name)]})
    return Rewrite(further=unions, narrowed=bool(unions))


def if_(rewriter: Rewriter, node: Node) -> Rewrite:
    if not _has_if(node) or node in rewriter.conditions.switched:
        return Rewrite()
    if node in rewriter.conditions.checked:
        return Rewrite(checked=True)
    met = {"allOf": [rewriter.schema(node["if"]), _branch(rewriter, node, holds=True)]}
    unmet = _branch(rewriter, node, holds=False)
    failing = negated(rewriter.document, node["if"], Shape(rewriter.document, [node]))
    if failing is not None:
        unmet = {"allOf": [{"anyOf": failing}, unmet]}
    return Rewrite(further=[{"anyOf": [met, unmet]}], checked=failing is None, narrowed=True)


def switch(rewriter: Rewriter, node: Node) -> Rewrite:
    """Conditions on one key make one case for each of its values, and not one for each combination."""
    if node not in rewriter.conditions.switches:
        return Rewrite()
    document = rewriter.document
    key, tests = rewriter.conditions.switches[node]
    listed = [{identity(value): value for value in test["if"]["properties"][key]["enum"]} for test in tests]
    values = {name: value for each in listed for name, value in each.items()}

    def case(member: dict[str, Any], outcomes: list[bool]) -> dict[str, Any]:
        document.check_time()
        branches = [_branch(rewriter, test, holds=holds) for test, holds in zip(tests, outcomes, strict=True)]
        return {"allOf": [member, *(branch for branch in branches if branch is not True)]}

    def with_key(schema: dict[str, Any]) -> dict[str, Any]:
        return {"type": "object", "required": [key], "properties": {key: schema}}

    cases = [case(with_key({"enum": [value]}), [name in each for each in listed]) for name, value in values.items()]
    others = negated(document, Node(enum=list(values.values())), Shape(document, [node]).of_property(key))
    cases.append(case(with_key({} if others is None else {"anyOf": others}), [False] * len(tests)))
    cases.append(case(without_key(key), ["required" not in test["if"] for test in tests]))
    return Rewrite(further=[{"anyOf": cases}], checked=others is None, narrowed=True)


def _branch(rewriter: Rewriter, node: Node, *, holds: bool) -> Rewritten:
    return rewriter.schema(node.get("then" if holds else "else", True))


def _has_if(node: Node) -> bool:
    return "if" in node and ("then" in node or "else" in node)


def _tested_key(condition: Schema) -> str | None:
    """The key, if all that a condition asks is that one key holds one of some values."""
    if isinstance(condition, bool) or len(condition.get("properties", ())) != 1:
        return None
    key: str
    [(key, schema)] = condition["properties"].items()
    asks_no_more = (
        condition.keys() <= {"properties", "required", "type"}
        and condition.get("required", [key]) == [key]
        and "object" in condition.get("type", ["object"])
    )
    return key if asks_no_more and isinstance(schema, Node) and schema.keys() == {"enum"} else None
