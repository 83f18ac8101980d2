"""What a model does right with a cache, found by comparing it with one plain forward pass.

Architectures differ and do not say so. Mamba drops its state when it is given several more tokens, RecurrentGemma
keeps state outside the cache, and BART counts padding as position. Each would give wrong logits and no error.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from trimtab.local.engines.protocol import Engine, Run

PROBE_LENGTH = 12
_PROBE = "The ship left the harbour at dawn, and by noon the wind had turned against it."
_SHORT = 2  # The lengths of the two slots' prompts.
_LONG = 9


@dataclass(frozen=True)
class Abilities:
    caches: bool = False
    extends: bool = False  # Adds several tokens at once to a cache that holds some.
    batches: bool = False  # Decodes rows of unlike lengths together.


def find_abilities(engine_with: Callable[[Abilities], Engine], tolerance: float) -> Abilities:
    """`engine_with` makes an engine of two slots. `tolerance` is for rounding, as a share of the largest logit."""
    plain = engine_with(Abilities())
    tokens = (plain.tokenizer.start(plain.tokenizer.encode(_PROBE)) * PROBE_LENGTH)[:PROBE_LENGTH]
    [expected] = plain.evaluate([Run(0, 0, tokens, len(tokens))])

    def passes(abilities: Abilities, trial: Callable[[Engine], NDArray[np.float32]], positions: list[int]) -> bool:
        try:
            engine = engine_with(abilities)
            engine.evaluate([Run(0, 0, tokens[:_SHORT]), Run(1, 0, tokens[:_LONG])])
            return bool(np.abs(trial(engine) - expected[positions]).max() <= tolerance * np.abs(expected).max())
        except Exception:  # Whatever the architecture raises, it lacks the ability.
            return False

    def decode(engine: Engine) -> NDArray[np.float32]:
        both = np.concatenate(engine.evaluate([Run(0, _SHORT, [tokens[_SHORT]]), Run(1, _LONG, [tokens[_LONG]])]))
        return np.concatenate([both, *engine.evaluate([Run(0, _SHORT + 1, [tokens[_SHORT + 1]])])])

    def extend(engine: Engine) -> NDArray[np.float32]:
        return engine.evaluate([Run(1, _LONG, tokens[_LONG:], PROBE_LENGTH - _LONG)])[0]

    for abilities in (Abilities(caches=True, batches=True), Abilities(caches=True)):
        if passes(abilities, decode, [_SHORT, _LONG, _SHORT + 1]):
            extending = replace(abilities, extends=True)
            return extending if passes(extending, extend, list(range(_LONG, PROBE_LENGTH))) else abilities
    return Abilities()
