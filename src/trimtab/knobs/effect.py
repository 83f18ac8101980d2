"""What makes a difference to the text, given all the knobs: which of them matter, and which steps commute."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import combinations

from trimtab.knobs import KNOBS, Knobs
from trimtab.knobs.names import parse_key
from trimtab.knobs.steps import PENALTY_STEPS, STEPS, SWITCHES

# The knobs that tune each step, and each of the other parts below.
_TUNING = {
    **{name: step.tuning for name, step in STEPS.items()},
    "dynatemp": ("dynatemp_exponent",),
    "ngram": ("penalize_prompt",),
    "stops": ("include_stop",),
    "processed": ("logprobs_mode",),
}
# The knobs that only tune something else, and the parts of which one must be on.
TUNES = {knob: parts for knob in KNOBS if (parts := {part for part, knobs in _TUNING.items() if knob in knobs})}
_OTHER_PARTS: dict[str, Callable[[Knobs], object]] = {
    "dynatemp": lambda knobs: knobs.dynatemp_range and knobs.temperature,
    "ngram": lambda knobs: knobs.no_repeat_ngram_size,
    "stops": lambda knobs: knobs.stop or knobs.stop_token_ids,
    "processed": lambda knobs: knobs.logprobs is not None,
}
SAMPLING_SWITCHES = tuple(
    knob for step, knobs in SWITCHES.items() if step not in PENALTY_STEPS for knob in knobs if knob != "temperature"
)

# Sums commute. Top-k goes by rank, which scaling keeps; min-p goes by a ratio, which cutting the tail keeps.
_COMMUTING = {
    *map(frozenset, combinations(("bias", "frequency", "dry"), 2)),
    *(frozenset(("top_k", other)) for other in ("temperature", "smoothing", "min_p")),
    *(frozenset(("temperature", other)) for other in ("top_n_sigma", "repetition")),
}


def is_idle(knob: str, knobs: Knobs, steps: Sequence[str]) -> bool:
    """Whether a knob tunes only what is off, as `dry_base` does without DRY. `steps` are `knobs.steps`."""
    if knob not in TUNES:
        return False
    return not any(_OTHER_PARTS[part](knobs) if part in _OTHER_PARTS else part in steps for part in TUNES[knob])


def cannot_matter(key: str, knobs: Knobs) -> bool:
    """Whether `knobs` make `key` moot by what they set, since defaults may turn on whatever they leave unset."""
    parsed = parse_key(key)
    assert parsed is not None
    switches = {switch for step in TUNES.get(parsed.knob, ()) for switch in SWITCHES.get(step, ())}
    for stage in (knobs, *map(knobs.for_stage, knobs.stages)):
        is_greedy = stage.temperature == 0 and parsed.knob in SAMPLING_SWITCHES
        is_turned_off = switches <= stage.to_dict().keys() and is_idle(parsed.knob, stage, stage.steps)
        if not is_greedy and not is_turned_off:
            return False
    return True


def swapped(knobs: Knobs, steps: Sequence[str], order: Sequence[str]) -> list[tuple[str, str]]:
    """The pairs of `steps` that `order` runs the other way round, where that changes the distribution."""
    pairs = combinations([step for step in steps if step in order], 2)
    return [
        pair
        for pair in pairs
        if order.index(pair[0]) > order.index(pair[1])
        and (frozenset(pair) not in _COMMUTING or ("temperature" in pair and knobs.dynatemp_range))
    ]
