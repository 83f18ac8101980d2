"""Making the branches of a `oneOf` exclude each other, so that it can be enforced as an `anyOf`."""

from __future__ import annotations

from math import prod
from typing import Any

from trimtab.constraints.schemas.negation import MOST_OPTIONS, Options, negated, without_key
from trimtab.constraints.schemas.reading import Document, Node, Schema
from trimtab.constraints.schemas.shapes import Shape

_MOST_COMPARED = 128  # Branches, which are compared in pairs.


def exclusions(document: Document, node: Node) -> list[list[dict[str, Any]]] | None:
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
