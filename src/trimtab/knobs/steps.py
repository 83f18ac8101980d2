"""The names of the sampler's steps, their default order, and the steps that users add."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Each step, and the knobs that turn it on by leaving their defaults.
SWITCHES: dict[str, tuple[str, ...]] = {
    "bias": ("logit_bias",),
    "repetition": ("repetition_penalty",),
    "frequency": ("frequency_penalty", "presence_penalty"),
    "dry": ("dry_multiplier",),
    "temperature": ("temperature", "dynatemp_range"),
    "smoothing": ("smoothing_factor",),
    "top_n_sigma": ("top_n_sigma",),
    "top_k": ("top_k",),
    "tail_free": ("tail_free_z",),
    "top_p": ("top_p",),
    "min_p": ("min_p",),
    "typical": ("typical_p",),
    "top_a": ("top_a",),
    "epsilon": ("epsilon_cutoff",),
    "eta": ("eta_cutoff",),
    "xtc": ("xtc_probability",),
    "mirostat": ("mirostat",),
    "adaptive_p": ("adaptive_target",),
}
DEFAULT_ORDER = tuple(SWITCHES)
PENALTY_STEPS = ("bias", "repetition", "frequency", "dry")  # All that greedy decoding runs, beside users' steps.
INFILL = "infill"  # It has no knob, so it runs only where `order` names it.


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
    if name in SWITCHES or name == INFILL:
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
