"""TGI's names, ranges and defaults."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trimtab.apis.dialect import Dialect, Field, Reading
from trimtab.apis.schemas import object_of
from trimtab.apis.values import (
    BEST_OF,
    DO_SAMPLE,
    NO_ADAPTERS,
    NO_WATERMARK,
    ONE_CHOICE,
    meaning,
    signed_seed,
    typed_constraint,
    unless_empty,
)
from trimtab.knobs import Knobs
from trimtab.knobs.steps import PENALTY_STEPS


def _settle(reading: Reading, fields: Mapping[str, Any]) -> Reading:
    """It samples if told to, or if any step past the penalties is on; and then reports what those steps leave."""
    knobs = reading.knobs
    if knobs.temperature == 0:
        return reading
    if fields.get("do_sample") or any(step not in PENALTY_STEPS for step in knobs.steps):
        return reading.assuming(logprobs_mode="processed")
    if "do_sample" not in fields and "temperature" not in fields:
        return reading.assuming(temperature=0)
    if "do_sample" in fields:
        return replace(reading, knobs=knobs.replace(temperature=0))
    return reading.overriding({"temperature": 0}, "TGI is greedy at 1 unless do_sample is true")


TGI = Dialect(
    "tgi",
    fields={
        "do_sample": DO_SAMPLE,
        "seed": Field("seed", signed_seed),
        "stop": Field("stop", unless_empty),
        "top_n_tokens": Field("logprobs", meaning(0, None)),
        "grammar": Field("json_schema", typed_constraint, schema=object_of("type", "value")),
    },
    defaults=Knobs(include_stop=True, count_prompt=True),
    unsupported={"best_of": BEST_OF, "watermark": NO_WATERMARK, "adapter_id": NO_ADAPTERS, "n": ONE_CHOICE},
    knobs_in="parameters",
    settle=_settle,
)
