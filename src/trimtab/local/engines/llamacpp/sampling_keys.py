"""The sampling settings that a GGUF file recommends, under the names that llama-server gives them in a request."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_RENAMED = {"temp": "temperature", "penalty_last_n": "repeat_last_n", "penalty_repeat": "repeat_penalty"}
_NUMBERS = (
    *_RENAMED,
    *("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold", "mirostat", "mirostat_tau", "mirostat_eta"),
)


def sampling_fields(metadata: Callable[[str], str | None], suppressed: list[int]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key in _NUMBERS:
        if text := metadata(f"general.sampling.{key}"):
            fields[_RENAMED.get(key, key)] = text  # Whoever reads the fields says what is wrong with it.
            with suppress(ValueError):
                fields[_RENAMED.get(key, key)] = json.loads(text)
    if sequence := metadata("general.sampling.sequence"):
        fields["samplers"] = [name.strip() for name in sequence.split(";") if name.strip()]
    if suppressed:
        fields["logit_bias"] = [[token, False] for token in suppressed]
    return fields
