"""The knobs that list tokens or texts, in the form that samplers read.

Making these takes time that grows with the knobs and the vocabulary. A server makes them once for a request, before
it reaches the engine's thread, and all of its prompts and choices share them.
"""

from __future__ import annotations

import numpy as np

from trimtab.knobs import Knobs
from trimtab.knobs.knobs import ID_KNOBS
from trimtab.sampling.breakers import Breakers, breakers_of
from trimtab.sampling.kernels.layout import BREAKER, PROTECTED
from trimtab.sampling.native import as_ids, bits_for
from trimtab.text.tokenizer import Tokenizer


class TokenTables:
    """Nothing changes them. Raises KnobError."""

    def __init__(self, knobs: Knobs, vocab_size: int, tokenizer: Tokenizer | None) -> None:
        knobs.check_ids(vocab_size)
        self.vocab_size = vocab_size
        self.stop_tokens = frozenset(knobs.stop_token_ids)
        self.never_forced = self.stop_tokens.union(knobs.banned_tokens)
        self.stop_ids = as_ids(self.stop_tokens, vocab_size, "stop_token_ids")
        self.stop_bits = bits_for(self.stop_tokens, vocab_size)
        self.banned = as_ids(set(knobs.banned_tokens), vocab_size, "banned_tokens")
        self.allowed_bits = bits_for(knobs.allowed_tokens or (), vocab_size)
        self.bias_tokens = as_ids(knobs.logit_bias, vocab_size, "logit_bias")
        self.bias_values = np.array(list(knobs.logit_bias.values()), np.float64)

        self.exempt = np.zeros(vocab_size, np.uint8)
        self.exempt[list(knobs.protected_tokens)] = PROTECTED
        if tokenizer and not knobs.penalize_newline:
            self.exempt[list(tokenizer.newlines)] = PROTECTED
        self.breakers: Breakers | None = None
        if knobs.dry_multiplier and knobs.dry_sequence_breakers:
            self.breakers = breakers_of(knobs, tokenizer)
            self.exempt[self.breakers.ids] |= BREAKER

    def __deepcopy__(self, memo: object) -> TokenTables:
        return self

    @property
    def arrays(self) -> list[object]:
        return [value for value in vars(self).values() if isinstance(value, np.ndarray)]

    @staticmethod
    def sources(knobs: Knobs) -> list[object]:
        """All that the tables take from the knobs."""
        breakers = knobs.dry_sequence_breakers if knobs.dry_multiplier else ()
        return [*(getattr(knobs, name) for name in ID_KNOBS), breakers, knobs.penalize_newline]
