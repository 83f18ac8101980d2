"""Which stages a served model has, and which knobs each of them can set for itself."""

from __future__ import annotations

from collections.abc import Sequence

from trimtab.errors import Fault
from trimtab.knobs import CONSTRAINTS, Knobs
from trimtab.knobs.names import ANSWER, REASONING

_WHOLE_REPLY = (
    *("n", "logprobs", "logprobs_mode", "trace", "token_healing", "stop_at_suffix"),
    *("ignore_eos", "skip_special_tokens", "reasoning_budget_tokens", "template_date"),
)
# Reasoning ends at its marker or its budget, and is never constrained.
ANSWER_ONLY = (*CONSTRAINTS, "stop", "stop_token_ids", "include_stop", "min_output_tokens")


def stage_faults(knobs: Knobs, stages: Sequence[str]) -> list[Fault]:
    faults = []
    for stage in knobs.stages:
        for knob, key in knobs.stage_keys(stage).items():
            if stage not in stages:
                listed = f"its stages are {', '.join(stages)}" if stages else "it has no stages"
                faults.append(knobs.fault(key, f"sets {knob} for the stage {stage}, which this model lacks; {listed}"))
            elif knob in _WHOLE_REPLY:
                faults.append(knobs.fault(key, f"cannot differ by stage; set {knob}"))
            elif stage == REASONING and knob in ANSWER_ONLY:
                faults.append(knobs.fault(key, f"{knob} applies to the answer only"))
    return faults


def stage_begun_by(reply: bytes, marker: bytes) -> str | None:
    """A model reasons if its reply begins with the opening marker, blanks aside. None while it may yet do so."""
    text = reply.lstrip()
    if text.startswith(marker):
        return REASONING
    return None if marker.startswith(text) else ANSWER


def total_limit(knobs: Knobs) -> int | None:
    """`max_output_tokens` is for the stages together, until one has its own. Then each is limited by itself."""
    return None if _limited_by_stage(knobs) else knobs.max_output_tokens


def reasoning_budget(knobs: Knobs) -> int | None:
    """The stage's own length limit is a budget too, and the smaller holds."""
    own = knobs.for_stage(REASONING).max_output_tokens if _limited_by_stage(knobs) else None
    return min((limit for limit in (own, knobs.reasoning_budget_tokens) if limit is not None), default=None)


def _limited_by_stage(knobs: Knobs) -> bool:
    return any("max_output_tokens" in knobs.stage_keys(stage) for stage in knobs.stages)
