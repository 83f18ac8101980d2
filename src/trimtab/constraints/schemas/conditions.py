"""`if` and the `dependent` keywords as unions: either the condition fails, or it holds and so does what follows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from trimtab.constraints.schemas.negation import negated, without_key
from trimtab.constraints.schemas.reading import Document, Node, Schema
from trimtab.constraints.schemas.shapes import Shape, identity

Rewrite = Callable[[Schema], Any]
_MOST_CONDITIONS = 5  # For one value. Each doubles the grammar.
_DEPENDENT = ("dependentRequired", "dependentSchemas")


class Conditions:
    """A schema's conditions are taken together with those in its `allOf`, which is where several have to stand."""

    def __init__(self, document: Document, rewrite: Rewrite, *, enabled: bool) -> None:
        self._document = document
        self._rewrite = rewrite
        self._switches: dict[Node, tuple[str, list[Node]]] = {}  # The key that they all test, and the conditions.
        self._switched: set[Node] = set()
        self._left: set[Node] = set() if enabled else set(document.nodes)
        for node in document.nodes if enabled else ():
            group = [each for each in (node, *node.get("allOf", ())) if isinstance(each, Node)]
            tests = [each for each in group if _has_if(each) and each not in self._switched]
            keys = {_tested_key(each["if"]) for each in tests}
            if len(tests) > 1 and len(keys) == 1 and (key := keys.pop()) is not None:
                self._switches[node] = (key, tests)
                self._switched.update(tests)
                tests = []
            if len(tests) + sum(len(each.get(name, ())) for each in group for name in _DEPENDENT) > _MOST_CONDITIONS:
                self._left.update(group)

    def unions(self, node: Node, leave: Callable[[Node, str], None]) -> Iterator[dict[str, Any]]:
        """Schemas for llguidance. `leave` is told of each keyword that they do not wholly enforce."""
        if node in self._switches:
            yield from self._switch(node, leave)
        if _has_if(node) and node not in self._switched:
            yield from self._if(node, leave)
        for keyword in _DEPENDENT:
            if keyword in node and node in self._left:
                leave(node, keyword)
                continue
            for name, needs in node.get(keyword, {}).items():
                consequence = {"required": needs} if isinstance(needs, list) else self._rewrite(needs)
                yield {"anyOf": [{"allOf": [{"required": [name]}, consequence]}, without_key(name)]}

    def _if(self, node: Node, leave: Callable[[Node, str], None]) -> Iterator[dict[str, Any]]:
        if node in self._left:
            leave(node, "if")
            return
        met = {"allOf": [self._rewrite(node["if"]), self._branch(node, holds=True)]}
        unmet = self._branch(node, holds=False)
        if (failing := negated(self._document, node["if"], Shape(self._document, [node]))) is None:
            leave(node, "if")
        else:
            unmet = {"allOf": [{"anyOf": failing}, unmet]}
        yield {"anyOf": [met, unmet]}

    def _branch(self, node: Node, *, holds: bool) -> Any:
        return self._rewrite(node.get("then" if holds else "else", True))

    def _switch(self, node: Node, leave: Callable[[Node, str], None]) -> Iterator[dict[str, Any]]:
        """Conditions on one key make one case for each of its values, and not one for each combination."""
        key, tests = self._switches[node]
        listed = [{identity(value): value for value in test["if"]["properties"][key]["enum"]} for test in tests]
        values = {name: value for each in listed for name, value in each.items()}

        def case(member: dict[str, Any], outcomes: list[bool]) -> dict[str, Any]:
            branches = [self._branch(test, holds=holds) for test, holds in zip(tests, outcomes, strict=True)]
            return {"allOf": [member, *(branch for branch in branches if branch is not True)]}

        def with_key(schema: dict[str, Any]) -> dict[str, Any]:
            return {"type": "object", "required": [key], "properties": {key: schema}}

        cases = []
        for name, value in values.items():
            self._document.check_time()
            cases.append(case(with_key({"enum": [value]}), [name in each for each in listed]))
        context = Shape(self._document, [node]).of_property(key)
        others = negated(self._document, Node(enum=list(values.values())), context)
        if others is None:
            leave(node, "allOf")
        cases.append(case(with_key({} if others is None else {"anyOf": others}), [False] * len(tests)))
        cases.append(case(without_key(key), ["required" not in test["if"] for test in tests]))
        yield {"anyOf": cases}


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
