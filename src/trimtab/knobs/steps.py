"""The one table of the sampler's steps, and the steps that users add."""

from __future__ import annotations

import re
from collections.abc import Callable
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class StepKind(Enum):
    PENALTY = auto()  # Changes particular tokens' logits. Greedy decoding runs only these.
    SCALING = auto()  # Changes every logit, and keeps their ranking.
    TRUNCATION = auto()  # Removes tokens, by the distribution alone.
    DYNAMIC = auto()  # Acts by chance, or on what it has learned from earlier draws.


class Step(NamedTuple):
    kind: StepKind
    switches: tuple[str, ...]  # The knobs that turn it on, by leaving their defaults.
    tuning: tuple[str, ...] = ()  # The knobs that matter only while it is on.


_EXEMPTIONS = ("protected_tokens", "penalize_newline")
_DRY_TUNING = ("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers")

# In the default order. Each has a method of its name in `ReferenceSampler`, and a `@step` kernel of its name.
STEPS = {
    "bias": Step(StepKind.PENALTY, ("logit_bias",), _EXEMPTIONS),
    "repetition": Step(StepKind.PENALTY, ("repetition_penalty",), ("penalize_prompt", "penalty_window", *_EXEMPTIONS)),
    "frequency": Step(
        StepKind.PENALTY, ("frequency_penalty", "presence_penalty"), ("count_prompt", "penalty_window", *_EXEMPTIONS)
    ),
    "dry": Step(StepKind.PENALTY, ("dry_multiplier",), ("penalize_prompt", *_EXEMPTIONS, *_DRY_TUNING)),
    "temperature": Step(StepKind.SCALING, ("temperature", "dynatemp_range")),
    "smoothing": Step(StepKind.SCALING, ("smoothing_factor",), ("smoothing_curve",)),
    "top_n_sigma": Step(StepKind.TRUNCATION, ("top_n_sigma",), ("min_keep",)),
    "top_k": Step(StepKind.TRUNCATION, ("top_k",)),
    "tail_free": Step(StepKind.TRUNCATION, ("tail_free_z",), ("min_keep",)),
    "top_p": Step(StepKind.TRUNCATION, ("top_p",), ("min_keep",)),
    "min_p": Step(StepKind.TRUNCATION, ("min_p",), ("min_keep",)),
    "typical": Step(StepKind.TRUNCATION, ("typical_p",), ("min_keep",)),
    "top_a": Step(StepKind.TRUNCATION, ("top_a",), ("min_keep",)),
    "epsilon": Step(StepKind.TRUNCATION, ("epsilon_cutoff",), ("min_keep",)),
    "eta": Step(StepKind.TRUNCATION, ("eta_cutoff",), ("min_keep",)),
    "xtc": Step(StepKind.DYNAMIC, ("xtc_probability",), ("xtc_threshold", "min_keep")),
    "mirostat": Step(StepKind.DYNAMIC, ("mirostat",), ("mirostat_tau", "mirostat_eta", "min_keep")),
    "adaptive_p": Step(StepKind.DYNAMIC, ("adaptive_target",), ("adaptive_decay",)),
}
INFILL = "infill"  # It has no knob, so it runs only where `order` names it.


def steps_of_kind(kind: StepKind) -> tuple[str, ...]:
    return tuple(name for name, step in STEPS.items() if step.kind is kind)


DEFAULT_ORDER = tuple(STEPS)
SWITCHES = {name: step.switches for name, step in STEPS.items()}
PENALTY_STEPS = steps_of_kind(StepKind.PENALTY)


class History(NamedTuple):
    """The token ids so far, as read-only arrays."""

    prompt: NDArray[np.int32]
    output: NDArray[np.int32]


CustomStep: TypeAlias = "Callable[[NDArray[np.float32], History], NDArray[np.floating] | None]"
CUSTOM_STEPS: dict[str, CustomStep] = {}
_Step = TypeVar("_Step", bound=CustomStep)


def register_step(name: str, *, override: bool = False) -> Callable[[_Step], _Step]:
    """Add a step that runs wherever `order` names it.

    The function gets the logits so far, with -inf for each token already cut, and the `History`.
    It changes the logits in place or returns new ones. It cannot bring back a token that was cut.
    """
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError(f"a step's name is lower-case letters, digits and underscores, not {name!r}")
    if name in STEPS or name == INFILL:
        raise ValueError(f"{name!r} is a built-in step")
    if name in CUSTOM_STEPS and not override:
        raise ValueError(f"a step named {name!r} is already registered; pass override=True to replace it")

    def register(step: _Step) -> _Step:
        CUSTOM_STEPS[name] = step
        return step

    return register


def check_step_names(order: tuple[str, ...]) -> tuple[str, ...]:
    known = [*DEFAULT_ORDER, INFILL, *CUSTOM_STEPS]
    for index, name in enumerate(order):
        if name not in known:
            raise ValueError(f"{name[:40]!r} is not one of {', '.join(known)}")
        if name in order[:index]:
            raise ValueError(f"{name!r} appears twice")
    return order
