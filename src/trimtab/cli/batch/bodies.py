"""A line's body with the command's knobs in it. `Knobs.over` says which wins, and the route what a field means."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import lru_cache, reduce
from typing import Any, NamedTuple

from trimtab.apis import foreign
from trimtab.apis.body import Body, Json
from trimtab.apis.dialect import Dialect
from trimtab.apis.openai import API
from trimtab.apis.openai.knobs import CHAT as CHAT_DIALECT
from trimtab.cli.batch.lines import CHAT, RESPONSES
from trimtab.errors import RequestError
from trimtab.knobs import CONSTRAINTS, Knobs
from trimtab.knobs.names import join_key, parse_key

_DIALECTS = {route.path: route.dialect for route in API.routes if route.dialect}
_NO_KNOBS = Knobs()


class _Said(NamedTuple):
    """What a line says of one knob."""

    knob: str  # Empty for a seed of -1, which leaves the choice to the batch.
    fields: tuple[str, ...]
    values: Knobs  # Empty for an off value, such as `stop: []`, and for one that only the server can judge.


def with_knobs(body: Json, path: str, *, below: Knobs, above: Knobs) -> tuple[Json, set[str]]:
    """The body to send, and the knobs that were added to it. The line's own fields stay as it spelt them."""
    said = list(_said_in(body, path))
    merged = above.over(_together(said).over(_without_turned_off(below, said))).to_dict()
    lost = [each for each in said if _loses_to(above, each)]
    held = _together([each for each in said if each not in lost]).to_dict()
    added = {knob: value for knob, value in merged.items() if held.get(knob) != value}
    dropped = {name for each in lost for name in each.fields}
    kept = {name: value for name, value in body.items() if name not in dropped}
    return kept | _as_fields(added, path, kept), set(added)


def _said_in(body: Json, path: str) -> Iterator[_Said]:
    dialect = _DIALECTS[path]
    fields = dict(body)
    if isinstance(text := body.get("text"), dict) and text.get("format"):
        fields["text.format"] = text["format"]
    groups: dict[str, Json] = {}
    for name, value in fields.items():
        groups.setdefault(dialect.main_fields.get(name, name), {})[name] = value
    for name, group in groups.items():
        if knob := _knob_of(name, dialect):
            values = _read(path, json.dumps(group))
            is_any_seed = knob == "seed" and group[name] == -1
            yield _Said("" if is_any_seed else knob, tuple(group), values)


def _knob_of(name: str, dialect: Dialect) -> str | None:
    if row := dialect.fields.get(name) or foreign.FIELDS.get(name):
        return row.knob
    key = parse_key(name)
    return key and join_key(key.stage, key.knob)


@lru_cache(maxsize=64)
def _read(path: str, fields: str) -> Knobs:
    try:
        return _DIALECTS[path].read(Body(json.loads(fields))).knobs
    except RequestError:
        return _NO_KNOBS


def _together(said: list[_Said]) -> Knobs:
    return reduce(Knobs.over, (each.values for each in said), _NO_KNOBS)


def _without_turned_off(knobs: Knobs, said: list[_Said]) -> Knobs:
    """To `Knobs.over`, an off value that reads as no value would be a gap to fill."""
    off = {each.knob for each in said if each.knob and not each.values.to_dict()}
    if not off.isdisjoint(CONSTRAINTS):
        off.update(CONSTRAINTS)
    return knobs.replace(**dict.fromkeys(off)) if off else knobs


def _loses_to(above: Knobs, said: _Said) -> bool:
    own = said.values.to_dict()
    if not own:
        return not said.knob or said.knob in above.to_dict()
    left = above.over(said.values).to_dict()
    return any(left.get(knob) != value for knob, value in own.items())


def _as_fields(knobs: Json, path: str, body: Json) -> Json:
    """A knob is a field of its own name, unless OpenAI has another for it on that route."""
    fields: dict[str, Any] = dict(knobs)
    if "max_output_tokens" in fields and path != RESPONSES:
        fields["max_tokens"] = fields.pop("max_output_tokens")
    if "logprobs" in fields and path == CHAT:
        fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
    if "logprobs" in fields and path == RESPONSES:
        fields["top_logprobs"] = fields.pop("logprobs")
        fields["include"] = body.get("include", ["message.output_text.logprobs"])
    if "json_schema" in fields and path == CHAT:
        fields["response_format"] = _response_format(fields.pop("json_schema"))
    if "json_schema" in fields and path == RESPONSES and isinstance(text := body.get("text", {}), dict):
        form = _response_format(fields.pop("json_schema"))
        fields["text"] = text | {"format": form.pop("json_schema", {}) | form}
    return fields


def _response_format(schema: Json) -> Json:
    write = CHAT_DIALECT.knobs["json_schema"].write
    assert write is not None
    form: Json = write(Knobs(json_schema=schema).json_schema)
    return form
