"""Turning knobs into the list of steps that a sampler runs. Steps that are off are left out, once."""

from __future__ import annotations

from dataclasses import dataclass

from trimtab.errors import KnobError
from trimtab.knobs import Knobs
from trimtab.knobs.steps import CUSTOM_STEPS, INFILL, CustomStep
from trimtab.sampling.infill_step import InfillStep
from trimtab.sampling.kernels.dispatch import MASKS, OPS
from trimtab.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Program:
    """Step names in order. The kernels run all but those in `in_python`, which is keyed by index."""

    names: tuple[str, ...]
    in_python: dict[int, CustomStep]
    deferred: int  # A top-p after which nothing is cut, so the draw can apply it without finding its edge; or -1.

    @property
    def ops(self) -> list[int]:
        return [0 if index in self.in_python else OPS.index(name) for index, name in enumerate(self.names)]


def program_for(knobs: Knobs, tokenizer: Tokenizer | None, *, constrained: bool) -> Program:
    is_on = {
        "allowed_tokens": knobs.allowed_tokens,
        "grammar": constrained,
        "banned_tokens": knobs.banned_tokens,
        "min_output_tokens": knobs.min_output_tokens,
        "no_repeat_ngram": knobs.no_repeat_ngram_size,
    }
    names = [*(name for name in MASKS if is_on[name]), *knobs.steps]
    if knobs.temperature == 0:
        names.append("greedy")

    in_python = {index: CUSTOM_STEPS[name] for index, name in enumerate(names) if name in CUSTOM_STEPS}
    if INFILL in names:
        if tokenizer is None:
            raise KnobError([knobs.fault("order", "the infill step needs the Sampler's tokenizer")])
        in_python[names.index(INFILL)] = InfillStep(tokenizer)

    deferred = names.index("top_p") if "top_p" in names and knobs.min_keep <= 1 else -1
    harmless = [] if knobs.dynatemp_range else ["temperature"]
    if names[deferred + 1 :] not in ([], harmless):
        deferred = -1
    return Program(tuple(names), in_python, deferred)
