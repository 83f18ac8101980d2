"""Advice on settings that are valid, but cancel each other, do nothing, or are probably not what was meant."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations

from trimtab.errors import brief
from trimtab.knobs import Knobs
from trimtab.knobs.effect import SAMPLING_SWITCHES, TUNES, is_idle
from trimtab.knobs.names import ANSWER, REASONING, join_key
from trimtab.knobs.steps import SWITCHES, StepKind, steps_of_kind

Notes = Iterator[tuple[str, str]]  # A knob, and the rest of a sentence about it.
_MOST_STOPS = 64  # They are compared in pairs.


def advise(knobs: Knobs, spelling: Mapping[str, str]) -> list[str]:
    """Only the keys in `spelling`, which the user chose, get advice, and under those names."""
    by_stage = {stage: _notes(knobs.for_stage(stage)) for stage in knobs.stages}
    shared = _notes(knobs)
    advice = []
    for knob, note in shared.items():
        # A shared knob may be there for the sake of a stage.
        heirs = (notes for stage, notes in by_stage.items() if knob not in knobs.stage_keys(stage))
        if knob in spelling and all(knob in notes for notes in heirs):
            advice.append(f"{spelling[knob]} {note}")
    for stage, notes in by_stage.items():
        for knob, note in notes.items():
            if (key := join_key(stage, knob)) in spelling:
                advice.append(f"{spelling[key]} {note}")
            elif knob in spelling and knob not in shared:
                advice.append(f"in the stage {stage}, {spelling[knob]} {note}")
        if stage not in (REASONING, ANSWER):
            advice.append(
                f"the stage {stage} is for your own code, through Knobs.for_stage: a served model refuses it, "
                f"since it has at most the stages {REASONING} and {ANSWER}"
            )
    return advice


def _notes(knobs: Knobs) -> dict[str, str]:
    """The first note on each knob that is on."""
    notes: dict[str, str] = {}
    for find in (_idle, _tokens, _stops, _surprises):
        for knob, note in find(knobs):
            if not knobs.is_off(knob):
                notes.setdefault(knob, note)
    return notes


def _truncations(steps: Sequence[str]) -> list[str]:
    return [step for step in steps if step in steps_of_kind(StepKind.TRUNCATION)]


def _idle(knobs: Knobs) -> Notes:
    steps = knobs.steps
    yield from _without_a_choice(knobs)
    if knobs.xtc_threshold > 0.5:
        yield "xtc_probability", "does nothing, since no two tokens can pass an xtc_threshold above 0.5"
    if "top_k" in steps and knobs.min_keep >= knobs.top_k:
        for step in _truncations(steps[steps.index("top_k") + 1 :]):
            yield SWITCHES[step][0], "does nothing, since min_keep keeps all that top_k leaves"
    for knob in sorted(TUNES):
        if is_idle(knob, knobs, steps):
            yield knob, "does nothing, since what it tunes is off"


def _without_a_choice(knobs: Knobs) -> Notes:
    """The knobs that do nothing because the best token is always taken."""
    steps = knobs.steps
    single = next((step for step in steps if step in ("top_k", "min_p") and getattr(knobs, step) == 1), None)
    if knobs.temperature == 0:
        why = "temperature 0 takes the best token"
        moot = list(SAMPLING_SWITCHES)
    elif single == "top_k" or (single and knobs.min_keep <= 1):
        why = f"{single}=1 leaves only the best token"
        moot = [knob for step in _idle_beside(single, steps) for knob in SWITCHES.get(step, ())]
    else:
        return
    for knob in moot:
        yield knob, f"does nothing, since {why}"
    if "xtc" not in steps and "mirostat" not in steps:
        yield "seed", f"does nothing, since {why}"
        yield "n", f"gives the same choice each time, since {why}"


def _idle_beside(single: str, steps: Sequence[str]) -> Sequence[str]:
    """The steps that cannot matter, given that the step `single` leaves only the best token."""
    before = steps[: steps.index(single)]
    after = steps[steps.index(single) + 1 :]
    if {"typical", "xtc", "adaptive_p"} & set(before):
        return after  # These can drop the best token or put another first, so what comes before them matters.
    keeping_the_best = (*steps_of_kind(StepKind.SCALING), *steps_of_kind(StepKind.TRUNCATION))
    return [*(step for step in before if step in keeping_the_best), *after]


def _tokens(knobs: Knobs) -> Notes:
    def never_drawn(tokens: set[int]) -> set[int]:
        outside = set() if knobs.allowed_tokens is None else tokens - set(knobs.allowed_tokens)
        return outside | (tokens & set(knobs.banned_tokens))

    biased = set(knobs.logit_bias)
    for knob, tokens, why in (
        ("logit_bias", never_drawn(biased), "cannot be drawn"),
        ("logit_bias", biased & set(knobs.protected_tokens), "protected_tokens shields"),
        ("stop_token_ids", never_drawn(set(knobs.stop_token_ids)), "cannot be drawn"),
    ):
        if tokens:
            yield knob, f"does nothing for {brief(sorted(tokens))}, which {why}"


def _stops(knobs: Knobs) -> Notes:
    for stop in knobs.stop:
        if "\\n" in stop:
            yield "stop", f"holds a backslash and an n, in {brief(stop)}; for a new line, write a real one"
    for short, long in permutations(knobs.stop[:_MOST_STOPS], 2):
        if short in long[:-1] and not (knobs.min_output_tokens or knobs.constraint):
            yield "stop", f"never matches {brief(long)}, since {brief(short)} ends first"
    if knobs.constraint:
        yield "stop", f"ends the text only where {knobs.constraint} is already satisfied"
    if knobs.max_output_tokens is None and not (knobs.stop or knobs.stop_token_ids or knobs.constraint):
        yield "ignore_eos", "runs until the context is full, since there is no length limit and no stop"


def _surprises(knobs: Knobs) -> Notes:
    if knobs.repetition_penalty < 1:
        yield "repetition_penalty", "rewards repetition, since it is below 1"
    if knobs.no_repeat_ngram_size == 1:
        yield "no_repeat_ngram_size", "lets no token appear twice, not even a space or a comma"
    if truncations := _truncations(knobs.steps):
        yield "mirostat", f"may never reach its target, since {truncations[0]} truncates as well"
