"""Which values of an output have to be checked, since the grammar leaves out some keyword that applies to them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import partial

from trimtab.constraints.schemas.reading import Document, Node, Schema
from trimtab.constraints.schemas.shapes import Shape, schema_of_item, schemas_of_property

# Through these, it is plain which values a schema inside applies to. Through any other, such as `then`, it is not.
_PLAIN_WAYS = {"properties", "patternProperties", "additionalProperties", "items", "prefixItems", "allOf", "$ref"}
_UNIONS = ("anyOf", "oneOf")


class Checks:
    """Shared by all the outputs of one schema. `checked` are the nodes that have a keyword which the grammar lacks."""

    def __init__(self, document: Document, checked: Iterable[Node], tool: str | None) -> None:
        from trimtab.constraints.schemas.validation import Validator  # It is slow to load, and few schemas need it.

        self.validator = partial(Validator, document)  # Makes one for an output.
        self.label = "" if tool is None else f"the tool {tool}"
        self._document = document
        self._checked = set(checked)
        self._leading = self._leading_to(self._checked)
        self._kinds: dict[Schema, frozenset[str]] = {}  # Of each branch of a union that leads to a check.
        for node in self._leading:
            for keyword, child in self._document.children(node):
                if keyword in _UNIONS:
                    self._kinds[child] = Shape(self._document, [child]).kinds
                elif keyword not in _PLAIN_WAYS and child in self._leading:
                    self._checked.add(node)
        self.roots = self._relevant([self._document.root])

    def applying(self, nodes: list[Node], kinds: set[str]) -> list[Node] | None:
        """Of the schemas that apply to a value along with `nodes`, those with a check further in.

        None if the value itself is to be checked. `kinds` are what its first character allows it to be.
        """
        found = list(nodes)
        for node in found:
            if node in self._checked:
                return None
            others = self._document.conjuncts(node)
            for keyword in _UNIONS:
                possible = [branch for branch in node.get(keyword, ()) if kinds & self._kinds.get(branch, kinds)]
                if len(possible) > 1 and self._relevant(possible):
                    return None  # Which branch the value takes is known only at its end.
                others += possible
            found += [other for other in self._relevant(others) if other not in found]
        return found

    def of_item(self, nodes: list[Node], index: int) -> list[Node]:
        return self._relevant([schema_of_item(node, index) for node in nodes])

    def of_property(self, nodes: list[Node], name: str) -> list[Node]:
        return self._relevant([each for node in nodes for each in schemas_of_property(self._document, node, name)])

    def _relevant(self, schemas: list[Schema]) -> list[Node]:
        return [schema for schema in dict.fromkeys(schemas) if isinstance(schema, Node) and schema in self._leading]

    def _leading_to(self, targets: set[Node]) -> set[Node]:
        parents = defaultdict(list)
        for node in self._document.nodes:
            for _, child in self._document.children(node):
                parents[child].append(node)
        found = set(targets)
        unvisited = list(targets)
        while unvisited:
            fresh = set(parents[unvisited.pop()]) - found
            found |= fresh
            unvisited += fresh
        return found
