"""`Body`: the fields of a request that are not knobs, checked against the `TypedDict` that declares them.

OpenAPI's schemas come from the same declarations, through pydantic. The check here does without it, because
`translate` and `explain` must start quickly, and because it also has to name unknown fields at any depth.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Required, TypeAlias, TypeVar, Union, get_args, get_origin, get_type_hints

from typing_extensions import TypedDict, is_typeddict

from trimtab.errors import RequestError, bad_field, brief

Json: TypeAlias = dict[str, Any]
Declared = TypeVar("Declared")
MOST_NAMED = 32  # Unknown fields past this many are only counted, since looking for a near miss is slow.
_WORDS = {
    str: "a string",
    bool: "true or false",
    int: "an integer",
    float: "a number",
    list: "a list",
    dict: "an object",
}
_BOUNDS = {"minimum": "ge", "maximum": "le"}  # JSON Schema's names, and pydantic's.
_TAGS = ("type", "role")  # The fields that tell the objects of a union apart.


@dataclass(frozen=True, eq=False)
class Requirement:
    """Narrows a type, inside `Annotated`. `schema` says the same as `holds`, in JSON Schema."""

    rule: str
    holds: Callable[[Any], object]
    schema: Json

    def __get_pydantic_json_schema__(self, core_schema: object, handler: Callable[[object], Json]) -> Json:
        return handler(core_schema) | self.schema

    def __get_pydantic_core_schema__(self, source: object, handler: Callable[[object], Json]) -> Json:
        """pydantic reads an upstream's replies, and so checks their bounds."""
        bounds = {name: self.schema[keyword] for keyword, name in _BOUNDS.items() if keyword in self.schema}
        return handler(source) | bounds


def at_least(least: int) -> Requirement:
    return Requirement(f"must be a 64-bit integer ≥ {least}", lambda value: least <= value < 2**63, {"minimum": least})


NOT_EMPTY = Requirement("must not be empty", len, {"minItems": 1})
TokenIds: TypeAlias = Annotated[list[int], NOT_EMPTY]
_TYPED = Requirement("must have a type", lambda value: isinstance(value.get("type"), str), {"required": ["type"]})
OtherKind: TypeAlias = Annotated[Json, _TYPED]  # In a union, it takes the objects whose type no other form has.


class OpenObject(TypedDict):
    """The dialect reads its fields, by their dotted paths."""


class ModelBody(TypedDict, total=False):
    model: str


class GeneratingBody(ModelBody, total=False):
    stream: bool
    return_knobs: bool  # Trimtab's own, which the server reads.


class Body:
    """Remembers what has not been read, so that the dialect gets all the rest and nothing goes unnoticed.

    `stages` are those of the model that it is sent to, if there is one.
    """

    def __init__(self, fields: Mapping[str, Any], stages: tuple[str, ...] | None = None) -> None:
        self.fields = fields
        self.stages = stages
        self.warnings: list[str] = []
        self.known_names: set[str] = set()
        self.unread = {key: value for key, value in fields.items() if value is not None}

    def read(self, declaration: type[Declared]) -> Declared:
        """The declared fields that are not null. Undeclared ones stay unread, by their dotted paths."""
        self.unread = {}
        fields: Declared = self.check(self.fields, declaration, "")
        return fields

    def take_unread(self) -> Json:
        unread = self.unread
        self.unread = {}
        return unread

    def all_warnings(self) -> list[str]:
        """For a route that takes no knobs, to which any unread field is unknown."""
        return [*self.warnings, *map(ignored, islice(self.unread, MOST_NAMED))]

    def check(self, value: Any, annotation: object, where: str) -> Any:
        """`value` without its null and undeclared fields. `where` is its place in the body."""
        return self._check(value, _forms_of(annotation), where)

    def _check(self, value: Any, forms: _Forms, where: str) -> Any:
        fitting = [form for form in forms if form.fits(value)]
        if not fitting:
            if hasattr(value, "model_dump"):  # A reply from a client library, passed to `translate` as it came.
                return self._check(value.model_dump(), forms, where)
            raise bad_field(where, value, f"must be {_in_words(forms)}")
        if fitting[0].kind is dict and (len(fitting) > 1 or fitting[0].tags):
            fitting = [_form_by_tag(value, fitting, where)]
        for form in fitting[:-1]:
            with suppress(RequestError):
                return self._check_form(value, form, where)
        return self._check_form(value, fitting[-1], where)

    def _check_form(self, value: Any, form: _Form, where: str) -> Any:
        for requirement in form.requirements:
            if not requirement.holds(value):
                raise bad_field(where, value, requirement.rule)
        if form.fields is not None:
            return self._check_object(value, form.fields, form.required, where)
        if form.kind is not list:
            return value
        if {*map(type, value)} <= _plain_types(form.items):  # A million token ids take no longer than this.
            return list(value)
        return [self._check(item, form.items, f"{where}[{index}]") for index, item in enumerate(value)]

    def _check_object(self, value: Json, fields: Mapping[str, _Forms], required: tuple[str, ...], where: str) -> Json:
        prefix = f"{where}." if where else ""
        if "[" not in where:
            self.known_names.update(fields)
        for key in required:
            if value.get(key) is None:
                raise bad_field(prefix + key, None, f"must be {_in_words(fields[key])}")
        checked = {}
        for key, given in value.items():
            if given is None:
                continue
            if key not in fields:
                # The items of a list share one path, so a key that every message holds is named once.
                self.unread[re.sub(r"\[\d+\]", "[]", prefix) + str(key)] = given
            elif type(given) in _plain_types(fields[key]):
                checked[key] = given
            else:
                checked[key] = self._check(given, fields[key], prefix + key)
        return checked


def ignored(key: str) -> str:
    return f"the unknown field {brief(key)} was ignored"


@dataclass(frozen=True, eq=False)
class _Form:
    """One of the forms that a type allows: a kind of JSON value, and what narrows it."""

    kind: type
    choices: tuple[object, ...] = ()
    items: _Forms = ()  # Of a list.
    fields: Mapping[str, _Forms] | None = None
    required: tuple[str, ...] = ()
    requirements: tuple[Requirement, ...] = ()
    tags: Mapping[str, tuple[object, ...]] = field(default_factory=dict)

    def fits(self, value: object) -> bool:
        if self.kind is list:
            return isinstance(value, (list, tuple))
        if self.kind is dict:
            return isinstance(value, (dict, Mapping))
        if self.kind is float:
            return type(value) in (int, float)
        return self.kind is object or (type(value) is self.kind and (not self.choices or value in self.choices))


_Forms: TypeAlias = tuple[_Form, ...]


@cache
def _plain_types(forms: _Forms) -> set[type]:
    """Any value of one of these passes, with no further look."""
    plain = (form for form in forms if not form.choices and not form.requirements)
    return {form.kind for form in plain if form.kind not in (list, dict)}


@cache
def _forms_of(annotation: Any) -> _Forms:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Union, UnionType):
        return tuple(form for option in arguments for form in _forms_of(option))
    if origin is Required:
        return _forms_of(arguments[0])
    if origin is Annotated:
        return tuple(replace(form, requirements=arguments[1:]) for form in _forms_of(arguments[0]))
    if origin is Literal:
        return (_Form(str, choices=arguments),)
    if origin is list:
        return (_Form(list, items=_forms_of(arguments[0])),)
    if is_typeddict(annotation):
        hints = declared_fields(annotation)
        required = tuple(name for name, hint in hints.items() if getattr(hint, "__origin__", None) is Required)
        fields = {name: _forms_of(hint) for name, hint in hints.items()}
        choices = {tag: fields[tag][0].choices for tag in _TAGS if tag in fields}
        tags = {tag: values for tag, values in choices.items() if values}
        return (_Form(dict, fields=fields, required=required, tags=tags),)
    return (_Form(object if annotation is Any else origin or annotation),)


def declared_fields(declaration: type) -> Json:
    return get_type_hints(declaration, include_extras=True)


def _form_by_tag(value: Mapping[str, Any], forms: list[_Form], where: str) -> _Form:
    """A plain `Json` among the forms takes the objects whose tag no other has."""
    for tag in _TAGS:
        if not any(tag in form.tags for form in forms):
            continue
        given = value.get(tag)
        if given is None:
            allowing = [form for form in forms if form.fields is not None and tag not in form.required]
        else:
            allowing = [form for form in forms if given in form.tags.get(tag, ())]
            allowing = allowing or [form for form in forms if tag not in form.tags]
        if not allowing:
            choices = tuple(choice for form in forms for choice in form.tags.get(tag, ()))
            raise bad_field(f"{where}.{tag}", given, f"must be {_in_words((_Form(str, choices),))}")
        forms = allowing
    return forms[0]


def _in_words(forms: _Forms) -> str:
    words: list[str] = []
    for form in forms:
        if form.kind is not NoneType:
            words += [f'"{choice}"' for choice in form.choices] or [_WORDS[form.kind]]
    *others, last = dict.fromkeys(words)
    return f"{', '.join(others)} or {last}" if others else last
