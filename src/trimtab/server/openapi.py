"""The OpenAPI document, from the routes and the declaration of the knobs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trimtab.apis.dialect import Dialect
from trimtab.apis.route import Json, Route
from trimtab.apis.schemas import any_of, object_of
from trimtab.knobs import KNOBS
from trimtab.knobs.names import SPELLINGS
from trimtab.version import VERSION

_RESPONSES = {
    "200": {"description": "The reply, whole or streamed, in this API's own shape."},
    "4XX": {"description": "The request is refused. The message names each field at fault, its value and its rule."},
    "5XX": {"description": "The engine or the upstream failed, or the server is shutting down."},
}


RouteTable = Mapping[tuple[str, str], Sequence[Route]]  # By method and path.


def document(routes: RouteTable) -> Json:
    paths: dict[str, Json] = {}
    for (method, path), alike in routes.items():
        operation: Json = {"summary": "; ".join(route.summary for route in alike), "responses": _RESPONSES}
        if method == "POST":
            schema = _body(alike[0]) if len(alike) == 1 else any_of(*map(_body, alike))
            operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
        paths.setdefault(path, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Trimtab", "version": VERSION},
        "paths": paths,
        "security": [{}, {"key": []}],
        "components": {
            "schemas": {name: knob.json_schema() for name, knob in KNOBS.items()},
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _body(route: Route) -> Json:
    knobs = _knobs(route.dialect) if route.dialect else {}
    if route.dialect and (holder := route.dialect.knobs_in):
        outer = {name: knobs.pop(name) for name in route.dialect.outer}
        knobs = outer | {holder: object_of(**knobs)}
    return object_of(*route.required, **knobs | dict(route.properties))


def _knobs(dialect: Dialect) -> Json:
    fields = {spelling: {"$ref": f"#/components/schemas/{knob}"} for spelling, (knob, _) in SPELLINGS.items()}
    for name, spec in dialect.fields.items():
        own = KNOBS[SPELLINGS[spec.knob][0]].json_schema()
        fields |= dict.fromkeys(spec.along, own)
        fields[name] = {**(spec.schema or _types(own)), "description": f"{dialect.name}'s form of {spec.knob}."}
    return {name: schema for name, schema in fields.items() if "." not in name and name not in dialect.unsupported}


def _types(schema: Json) -> Json:
    """Without the knob's range, since a field that a dialect adapts has its API's own."""
    types: Json = {key: schema[key] for key in ("type", "items", "additionalProperties") if key in schema}
    return any_of(*map(_types, schema["anyOf"])) if "anyOf" in schema else types
