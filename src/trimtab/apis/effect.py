"""What makes a difference to the text, given all the knobs: which of them matter, and which steps commute."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import combinations

from trimtab.knobs import Knobs
from trimtab.knobs.steps import PENALTY_STEPS, SWITCHES

_TRUNCATIONS = {"top_n_sigma", "tail_free", "top_p", "min_p", "typical", "top_a", "epsilon", "eta", "xtc", "mirostat"}
# The knobs that only tune something else, and the steps of which one must be on.
TUNES = {
    "dynatemp_exponent": {"dynatemp"},
    "smoothing_curve": {"smoothing"},
    "mirostat_tau": {"mirostat"},
    "mirostat_eta": {"mirostat"},
    "adaptive_decay": {"adaptive_p"},
    "xtc_threshold": {"xtc"},
    "min_keep": _TRUNCATIONS,
    "penalize_prompt": {"repetition", "dry", "ngram"},
    "count_prompt": {"frequency"},
    "penalty_window": {"repetition", "frequency"},
    "protected_tokens": set(PENALTY_STEPS),
    "penalize_newline": set(PENALTY_STEPS),
    **dict.fromkeys(("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"), {"dry"}),  # noqa: RUF024
    "include_stop": {"stops"},
    "logprobs_mode": {"processed"},
}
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


def idle_tuning(knobs: Knobs, steps: Sequence[str]) -> set[str]:
    """The knobs that tune something that is off, such as `dry_base` without DRY. `steps` are `knobs.steps`."""
    on = {*steps, *(part for part, is_on in _OTHER_PARTS.items() if is_on(knobs))}
    return {knob for knob, parts in TUNES.items() if on.isdisjoint(parts)}


def swapped(knobs: Knobs, steps: Sequence[str], order: Sequence[str]) -> list[tuple[str, str]]:
    """The pairs of `steps` that `order` runs the other way round, where that changes the distribution."""
    pairs = combinations([step for step in steps if step in order], 2)
    return [
        pair
        for pair in pairs
        if order.index(pair[0]) > order.index(pair[1])
        and (frozenset(pair) not in _COMMUTING or ("temperature" in pair and knobs.dynatemp_range))
    ]
