"""The OpenAPI document, from the routes' types and the declaration of the knobs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from trimtab.apis.body import Json
from trimtab.apis.dialect import Dialect
from trimtab.apis.route import Route
from trimtab.knobs import KNOBS
from trimtab.knobs.names import SPELLINGS
from trimtab.version import VERSION

RouteTable = Mapping[tuple[str, str], Sequence[Route]]  # By method and path.
_COMPONENT = "#/components/schemas/{model}"
_FAILURES = {
    "4XX": {"description": "The request is refused. The message names each field at fault, its value and its rule."},
    "5XX": {"description": "The engine or the upstream failed, or the server is shutting down."},
}


def document(routes: RouteTable) -> Json:
    schemas = _Schemas()
    paths: dict[str, Json] = {}
    for (method, path), alike in routes.items():
        if described := [route for route in alike if route.summary]:
            paths.setdefault(path, {})[method.lower()] = _operation(method, described, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Trimtab", "version": VERSION},
        "paths": paths,
        "security": [{}, {"key": []}],
        "components": {"schemas": schemas.named, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


class _Schemas:
    """JSON schemas of types. `named` gathers those that others refer to."""

    def __init__(self) -> None:
        self.named: Json = {name: knob.json_schema() for name, knob in KNOBS.items()}

    def of(self, annotation: Any) -> Json:
        from pydantic import TypeAdapter  # Here, so that a server starts without it.

        schema = TypeAdapter(annotation).json_schema(ref_template=_COMPONENT)
        self.named |= schema.pop("$defs", {})
        return schema


def _operation(method: str, routes: Sequence[Route], schemas: _Schemas) -> Json:
    success: Json = {"description": "The reply, whole or streamed, in this API's own shape."}
    if all(route.reply for route in routes):
        success["content"] = _content([schemas.of(route.reply) for route in routes])
    operation: Json = {
        "summary": "; ".join(route.summary for route in routes),
        "responses": {"200": success, **_FAILURES},
    }
    if parameter := routes[0].path.removesuffix("}").partition("{")[2]:
        operation["parameters"] = [{"name": parameter, "in": "path", "required": True, "schema": {"type": "string"}}]
    if method == "POST":
        operation["requestBody"] = {"required": True, "content": _content([_body(route, schemas) for route in routes])}
    return operation


def _content(options: list[Json]) -> Json:
    return {"application/json": {"schema": options[0] if len(options) == 1 else {"anyOf": options}}}


def _body(route: Route, schemas: _Schemas) -> Json:
    schema = schemas.of(route.body)
    dialect = route.dialect
    if dialect is None:
        return schema
    knobs = _knobs(dialect, schemas)
    if dialect.knobs_in is None:
        return schema | {"properties": knobs | schema["properties"]}
    outer = {name: knobs.pop(name) for name in dialect.outer}
    holder = schema["properties"].get(dialect.knobs_in, {}) | {"type": "object", "properties": knobs}
    return schema | {"properties": outer | schema["properties"] | {dialect.knobs_in: holder}}


def _knobs(dialect: Dialect, schemas: _Schemas) -> Json:
    fields = {spelling: {"$ref": _COMPONENT.format(model=knob)} for spelling, (knob, _) in SPELLINGS.items()}
    for name, row in dialect.fields.items():
        own = KNOBS[row.knob].json_schema()
        fields |= dict.fromkeys(row.companions, own)
        schema = schemas.of(row.type) if row.type else _without_range(own)
        fields[name] = schema | {"description": f"{dialect.title}'s form of {row.knob}."}
    return {name: schema for name, schema in fields.items() if "." not in name and name not in dialect.unsupported}


def _without_range(schema: Json) -> Json:
    """A field that a dialect adapts has its API's own."""
    if "anyOf" in schema:
        return {"anyOf": list(map(_without_range, schema["anyOf"]))}
    return {key: schema[key] for key in ("type", "items", "additionalProperties") if key in schema}
