"""What is sent for each line: its body, with the command's knobs, a seed, and each setting of a sweep."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from trimtab.batch.lines import CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES, InputFile, Line
from trimtab.knobs import CONSTRAINTS, Knobs
from trimtab.knobs.names import join_key, parse_key

Setting = Mapping[str, Any]  # One value for each knob that is swept.
ID_PREFIX = "batch_req_1_"  # The number is the version of how an id is derived.
_ANY_SEED = -1
_LOWEST_SEED = -(2**63)
_SEEDS = 2**64


@dataclass(frozen=True)
class Task:
    """One line of the output. `id` is a hash of all that decides it, so a later run knows its own work."""

    id: str
    line: Line
    setting: Setting
    body: dict[str, Any]
    names_model: bool  # Whether the command has named the model, and not the line.


@dataclass(frozen=True)
class Batch:
    """`knobs` rank below a line's own, and `sweep` above. `model`, if given, replaces the one that a line names."""

    lines: InputFile
    knobs: Knobs = field(default_factory=Knobs)
    sweep: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    model: str | None = None

    @cached_property
    def settings(self) -> list[Setting]:
        """Every combination. Without a sweep there is one, which is empty."""
        return [dict(zip(self.sweep, values, strict=True)) for values in itertools.product(*self.sweep.values())]

    def tasks(self) -> Iterator[Task]:
        """A line's settings follow each other, so that they share its prompt's evaluation."""
        for line in self.lines:
            if self.sweep and line.path not in (CHAT, COMPLETIONS):
                line = replace(line, fault=f"a sweep takes only {CHAT} and {COMPLETIONS}")
            for setting in self.settings:
                body = {} if line.fault else self._body(line, setting)
                decisive = json.dumps([line.custom_id, line.path, body, line.expected, setting])
                identity = ID_PREFIX + hashlib.sha256(decisive.encode()).hexdigest()[:24]
                yield Task(identity, line, setting, body, names_model=bool(self.model))

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        return self.knobs.to_dict()

    def _body(self, line: Line, setting: Setting) -> dict[str, Any]:
        body = {key: value for key, value in line.body.items() if key not in ("stream", "stream_options")}
        if self.model:
            body["model"] = self.model
        if line.path == EMBEDDINGS:
            return body
        if body.get("seed") == _ANY_SEED:
            del body["seed"]
        swept = set(map(_meaning, setting))
        body = {key: value for key, value in body.items() if value is not None and _meaning(key) not in swept}
        taken = swept | set(map(_meaning, body))
        defaults = self._defaults | {"seed": self._seed(line)}
        if self.sweep:
            defaults.setdefault("logprobs", 0)  # For the mean logprob.
        added = {key: value for key, value in defaults.items() if _meaning(key) not in taken}
        return _as_fields(added, line.path) | body | _as_fields(setting, line.path)

    def _seed(self, line: Line) -> int:
        """Each line has its own, so that a prompt that is repeated is sampled anew. It wraps as an int64 does."""
        return ((self.knobs.seed or 0) + line.index - _LOWEST_SEED) % _SEEDS + _LOWEST_SEED


def _meaning(key: str) -> str:
    """The same for all keys that set one thing: a knob's aliases, and every kind of constraint."""
    parsed = parse_key(key)
    if key == "response_format" or (parsed and parsed.knob in CONSTRAINTS):
        return "constraint"
    return join_key(parsed.stage, parsed.knob) if parsed else key


def _as_fields(knobs: Mapping[str, Any], path: str) -> dict[str, Any]:
    """A knob is a field of its own name, except for two that OpenAI spells otherwise."""
    fields = dict(knobs)
    if "max_output_tokens" in fields and path != RESPONSES:
        fields["max_tokens"] = fields.pop("max_output_tokens")
    if "logprobs" in fields and path == CHAT:
        fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
    return fields
