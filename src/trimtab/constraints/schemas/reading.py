"""A schema of any draft, in one form: the keywords of 2020-12, no annotations, and one flat table of definitions."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

from referencing import Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT4, DRAFT6, DRAFT7, DRAFT202012, specification_with

from trimtab.constraints.schemas.patterns import Pattern
from trimtab.errors import brief

REFERENCE_PREFIX = "#/$defs/"
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
IN_PLACE = (*COMBINERS, "if", "then", "else", "dependentSchemas")  # These apply more schemas to the same value.

# The keywords that hold schemas: one, a list of them, or a map of them.
_HOLD_ONE = {
    *("items", "contains", "unevaluatedItems", "additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("not", "if", "then", "else"),
}
_HOLD_LIST = {"prefixItems", "allOf", "anyOf", "oneOf"}
_HOLD_MAP = {"properties", "patternProperties", "dependentSchemas"}

_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Contains", "Properties")}
# The keywords that say nothing about a value of any other type.
_KEYWORDS_OF_TYPE = {
    "number": _NUMBERS,
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {
        *("items", "prefixItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
        *("contains", "minContains", "maxContains"),
    },
    "object": {
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
        *("required", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
    },
}
_KEYWORDS = {"type", "enum", "$ref", *_HOLD_ONE, *_HOLD_LIST}.union(*_KEYWORDS_OF_TYPE.values())
_DYNAMIC_REFERENCES = ("$dynamicRef", "$recursiveRef")
_UNSUPPORTED = (*_DYNAMIC_REFERENCES, "disallow")


class SchemaError(ValueError):
    def __init__(self, path: str, problem: str) -> None:
        super().__init__(f"{path[-150:]} {problem}" if path else problem)


class Node(dict[str, Any]):
    """One schema object. It compares and hashes by identity, so that facts about it can be kept in a dict."""

    path = ""  # Where the caller wrote it, such as "properties.tags.items".

    def place_of(self, keyword: str) -> str:
        return _joined(self.path, keyword)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


Schema: TypeAlias = Node | bool


@dataclass(frozen=True)
class Document:
    root: Node
    definitions: dict[str, Schema]  # By the whole value of `$ref`.
    nodes: list[Node]
    deadline: float  # On this thread's clock, for all the work of preparing the schema.
    skipped: list[str]  # What is wrong with each keyword that a lenient reading has left out.
    pattern: Callable[[str], Pattern]  # Parses each source once.

    def check_time(self) -> None:
        if time.thread_time() > self.deadline:
            raise TimeoutError

    def children(self, node: Node) -> Iterator[tuple[str, Node]]:
        """The schema objects that `node` holds or refers to, each with the keyword that leads to it."""
        for keyword, value in node.items():
            if keyword == "$ref":
                schemas = [self.definitions[value]]
            elif keyword in _HOLD_MAP:
                schemas = list(value.values())
            elif keyword in _HOLD_LIST:
                schemas = value
            else:
                schemas = [value]
            yield from ((keyword, schema) for schema in schemas if isinstance(schema, Node))

    def conjuncts(self, node: Node) -> list[Schema]:
        """The schemas that must hold wherever `node` does."""
        referred = [self.definitions[node["$ref"]]] if "$ref" in node else []
        return [*node.get("allOf", ()), *referred]

    def applied_in_place(self, node: Node) -> list[Node]:
        """`node`, and then every schema that it may apply to the same value."""
        found = [node]
        seen = {node}
        for each in found:
            for keyword, child in self.children(each):
                if keyword in IN_PLACE and child not in seen:
                    seen.add(child)
                    found.append(child)
        return found

    def compile_patterns(self) -> None:
        for node in self.nodes:
            if "pattern" in node:
                self.compiled(node["pattern"], node.place_of("pattern"))
            for source in node.get("patternProperties", ()):
                self.compiled(source, node.place_of("patternProperties"))

    def compiled(self, source: str, place: str) -> Pattern:
        """Raises SchemaError, which names the place of a pattern that is malformed."""
        self.check_time()
        try:
            _ = self.pattern(source).compiled
        except ValueError as error:
            raise SchemaError(place, f"{brief(source)} {error}") from None
        return self.pattern(source)


def read(schema: Mapping[str, Any], deadline: float, *, lenient: bool = False) -> Document:
    """Raises SchemaError; or, if `lenient`, leaves out each keyword that cannot be understood."""
    return _Reader(json.loads(json.dumps(schema)), lenient).document(deadline)


class _Reader:
    def __init__(self, root: Mapping[str, Any], lenient: bool) -> None:
        self._root = root
        self._lenient = lenient
        self._skipped: list[str] = []
        self._draft = _draft_of(root)
        self._nodes: list[Node] = []
        self._references: dict[int, str] = {}  # By the identity of the target.
        self._unread: list[tuple[str, Any, str, Any]] = []  # A list and not recursion, since a chain can be long.

    def document(self, deadline: float) -> Document:
        resolver = Registry().resolver_with_root(self._draft.create_resource(_without_bad_id(self._root)))
        root = self._schema(self._root, "", resolver)
        assert isinstance(root, Node)
        definitions = {}
        while self._unread:
            reference, target, path, resolver = self._unread.pop()
            definitions[reference] = self._schema(target, path, resolver)
        return Document(root, definitions, self._nodes, deadline, self._skipped, cache(Pattern))

    @contextmanager
    def _skipping_faults(self) -> Iterator[None]:
        try:
            yield
        except SchemaError as error:
            if not self._lenient:
                raise
            self._skipped.append(f"{error}, so it is ignored")

    def _schema(self, given: Any, path: str, resolver: Any) -> Schema:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            with self._skipping_faults():
                raise SchemaError(path, f"must be a schema, not {brief(given)}")
            return True
        if "$ref" in given and self._draft in (DRAFT4, DRAFT6, DRAFT7):
            given = {"$ref": given["$ref"]}  # These drafts ignore what stands beside a reference.
        if path:
            resolver = resolver.in_subresource(self._draft.create_resource(_without_bad_id(given)))
        node = Node()
        node.path = path
        self._nodes.append(node)
        keywords = _modernised(given)
        for keyword in _DYNAMIC_REFERENCES:
            if self._lenient and keyword in keywords and "$ref" not in keywords:
                keywords["$ref"] = keywords.pop(keyword)  # They differ only in a schema that embeds others.
        if "type" in keywords:
            with self._skipping_faults():
                node["type"] = _types(keywords.pop("type"), node.place_of("type"))
        for keyword, value in keywords.items():
            if keyword in _UNSUPPORTED or (keyword in _KEYWORDS and _applies(keyword, node.get("type", TYPES))):
                with self._skipping_faults():
                    node[keyword] = self._value(keyword, value, node.place_of(keyword), resolver)
        return node

    def _value(self, keyword: str, value: Any, place: str, resolver: Any) -> Any:
        if keyword in _UNSUPPORTED:
            raise SchemaError(place, "is not supported")
        if expected := _expectation_missed(keyword, value):
            raise SchemaError(place, f"must be {expected}, not {brief(value)}")
        if self._lenient and keyword in ("pattern", "patternProperties"):
            _check_patterns([value] if keyword == "pattern" else value, place)
        if keyword == "$ref":
            return self._reference(value, place, resolver)
        if keyword in _HOLD_ONE:
            return self._schema(value, place, resolver)
        if keyword in _HOLD_LIST:
            return [self._schema(each, f"{place}[{index}]", resolver) for index, each in enumerate(value)]
        if keyword in _HOLD_MAP:
            return {name: self._schema(each, _joined(place, name), resolver) for name, each in value.items()}
        return int(value) if keyword in _COUNTS else value

    def _reference(self, uri: str, place: str, resolver: Any) -> str:
        try:
            resolved = resolver.lookup(uri)
        except (Unresolvable, ValueError, TypeError, AttributeError):  # The last three come of malformed schemas.
            reason = "is not in the schema" if uri.startswith("#") else "Trimtab does not fetch"
            raise SchemaError(place, f"names {brief(uri)}, which {reason}") from None
        target = resolved.contents
        if id(target) not in self._references:
            reference = self._references[id(target)] = f"{REFERENCE_PREFIX}{len(self._references)}"
            path = uri.partition("#")[2].strip("/").replace("/", ".")
            self._unread.append((reference, target, path, resolved.resolver))
        return self._references[id(target)]


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _check_patterns(sources: Iterable[str], place: str) -> None:
    try:
        for source in sources:
            _ = Pattern(source).compiled
    except ValueError as error:
        raise SchemaError(place, str(error)) from None


def _draft_of(root: Mapping[str, Any]) -> Specification[Any]:
    dialect = root.get("$schema")
    return specification_with(dialect, default=DRAFT202012) if isinstance(dialect, str) else DRAFT202012


def _without_bad_id(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """An `id` that is no string is a misplaced property, and so an annotation."""
    bad = [keyword for keyword in ("id", "$id") if not isinstance(schema.get(keyword, ""), str)]
    return {keyword: value for keyword, value in schema.items() if keyword not in bad} if bad else schema


def _modernised(given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of older drafts under today's names, and `const` as an `enum` of one."""
    keywords = {keyword: value for keyword, value in given.items() if value is not None}
    further = []  # Schemas that must hold as well.
    if "const" in given and "enum" in keywords:
        further.append({"enum": [given["const"]]})
    elif "const" in given:
        keywords["enum"] = [given["const"]]
    for keyword in _HOLD_MAP:
        if keywords.get(keyword) == []:  # PHP and Lua write an empty object so.
            keywords[keyword] = {}
    if isinstance(keywords.get("items"), list):
        keywords["prefixItems"] = keywords["items"]
        keywords["items"] = keywords.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(keywords.get(exclusive), bool) and keywords.pop(exclusive) and bound in keywords:
            keywords[exclusive] = keywords.pop(bound)
    if isinstance(keywords.get("dependencies"), dict):
        further += [_dependency(name, needs) for name, needs in keywords["dependencies"].items()]
    if isinstance(discriminator := keywords.get("discriminator"), dict) and "oneOf" in keywords:
        tag = discriminator.get("propertyName")  # OpenAPI requires it, and pydantic cannot read a value without it.
        further += [{"required": [tag]}] if isinstance(tag, str) else []
    further += _from_draft_3(keywords)
    if further and isinstance(keywords.get("allOf", []), list):
        keywords["allOf"] = [*keywords.get("allOf", []), *further]
    return keywords


def _dependency(name: str, needs: Any) -> dict[str, Any]:
    if isinstance(needs, str):
        needs = [needs]
    return {"dependentRequired" if isinstance(needs, list) else "dependentSchemas": {name: needs}}


def _from_draft_3(keywords: dict[str, Any]) -> list[Any]:
    """Removes what only that draft writes, and returns schemas that say the same."""
    further = []
    if keywords.get("type") == "any":
        del keywords["type"]
    if "divisibleBy" in keywords:
        further.append({"multipleOf": keywords["divisibleBy"]})
    if isinstance(bases := keywords.get("extends"), dict | list):
        further += bases if isinstance(bases, list) else [bases]
    if isinstance(keywords.get("required"), bool):
        del keywords["required"]  # The parent has read it.
    if isinstance(listed := keywords.get("properties"), dict):
        needed = [name for name, each in listed.items() if isinstance(each, dict) and each.get("required") is True]
        further += [{"required": needed}] if needed else []
    return further


def _types(given: Any, place: str) -> list[str]:
    types = given if isinstance(given, list) else [given]
    if not all(each in TYPES for each in types):
        raise SchemaError(place, f"must be one or more of {', '.join(TYPES)}, not {brief(given)}")
    return types


def _applies(keyword: str, types: list[str]) -> bool:
    for kind, keywords in _KEYWORDS_OF_TYPE.items():
        if keyword in keywords:
            return kind in types or (kind == "number" and "integer" in types)
    return True


def _expectation_missed(keyword: str, value: Any) -> str | None:
    """What a keyword's value should have been, if it is not that."""
    is_number = type(value) in (int, float)
    if keyword == "multipleOf":
        return None if is_number and value != 0 else "a number other than 0"
    if keyword in _NUMBERS:
        return None if is_number else "a number"
    if keyword in _COUNTS:
        return None if is_number and value >= 0 and value % 1 == 0 else "an integer ≥ 0"
    if keyword in ("$ref", "pattern", "format"):
        return None if isinstance(value, str) else "a string"
    if keyword == "enum" or keyword in _HOLD_LIST:
        return None if isinstance(value, list) else "a list"
    if keyword in _HOLD_MAP:
        return None if isinstance(value, dict) else "an object"
    if keyword == "required":
        return None if _is_names(value) else "a list of names"
    if keyword == "dependentRequired":
        return None if isinstance(value, dict) and all(map(_is_names, value.values())) else "a map to lists of names"
    return None


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)
