"""The ids in an output of version 1. Users hold such files, so nothing here may change, and nothing here is sent."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trimtab.cli.batch.lines import CHAT, EMBEDDINGS, RESPONSES, Line
from trimtab.knobs import CONSTRAINTS
from trimtab.knobs.names import join_key, parse_key


def hashed_parts(line: Line, defaults: Mapping[str, Any], setting: Mapping[str, Any], model: str | None) -> list[Any]:
    expected = line.written.get("expected")
    answers = [] if expected is None else expected if isinstance(expected, list) else [expected]
    return [line.custom_id, line.path, hashed_body(line, defaults, setting, model), list(map(str, answers)), setting]


def hashed_body(line: Line, defaults: Mapping[str, Any], setting: Mapping[str, Any], model: str | None) -> Any:
    if not line.body:
        return {}
    bare = {key: value for key, value in line.written.items() if key not in ("custom_id", "expected")}
    given = bare["body"] if isinstance(bare.get("body"), dict) else bare
    body = {key: value for key, value in given.items() if key not in ("stream", "stream_options")}
    if model:
        body["model"] = model
    if line.path == EMBEDDINGS:
        return body
    if body.get("seed") == -1:
        del body["seed"]
    swept = set(map(_meaning, setting))
    body = {key: value for key, value in body.items() if value is not None and _meaning(key) not in swept}
    taken = swept | set(map(_meaning, body))
    added = {key: value for key, value in defaults.items() if _meaning(key) not in taken}
    return _as_fields(added, line.path) | body | _as_fields(setting, line.path)


def _meaning(key: str) -> str:
    parsed = parse_key(key)
    if key == "response_format" or (parsed and parsed.knob in CONSTRAINTS):
        return "constraint"
    return join_key(parsed.stage, parsed.knob) if parsed else key


def _as_fields(knobs: Mapping[str, Any], path: str) -> dict[str, Any]:
    fields = dict(knobs)
    if "max_output_tokens" in fields and path != RESPONSES:
        fields["max_tokens"] = fields.pop("max_output_tokens")
    if "logprobs" in fields and path == CHAT:
        fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
    return fields
