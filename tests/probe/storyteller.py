"""A scripted model with a language's logits: a few common words, a long tail, and near ties."""

import re
import zlib

import numpy as np

from tests.scripted import CERTAIN, scripted_model, small_tokenizer
from trimtab.cli.probe.trials import THINGS, TRAITS

_OPENINGS = ("The", "In", "Once", "A", "One", "Long", "Deep", "Far", "When", "Under", "Beyond", "Every", "At")
_COMMON = ("the", "a", "of", "and", "in", "to", "was", "it", "that", "had", "so", "with", "on", "by", "ran", "as")
_RARE = [first + second for first in ("bel", "cor", "dun", "fal", "gim", "hol", "mar", "tir") for second in _COMMON]
_WORDS = (*_OPENINGS, *(f" {word}" for word in (*_COMMON, *_RARE, *TRAITS, *THINGS)))
_TOKENIZER = small_tokenizer(_WORDS)
_FIRST = len(_TOKENIZER) - len(_WORDS)
_IS_OPENING = np.arange(len(_WORDS)) < len(_OPENINGS)
_ZIPF = 14 - np.log(np.concatenate([np.arange(1, len(_OPENINGS) + 1), np.arange(1, len(_WORDS) - len(_OPENINGS) + 1)]))
_LONGEST_REPLY = 400  # Characters.


def storyteller(*, sureness=1.0, rounding=0.0):
    """`sureness` scales the logits. `rounding` is noise that is new at each request, with bfloat16's ties."""
    model = scripted_model(tokenizer=_TOKENIZER, context=1024, chunk=256, draft="off")
    jitter = np.random.default_rng(0)

    def logits(tokens):
        text = _TOKENIZER.decode(tokens)
        prompt, _, reply = text.rpartition("assistant\n")
        row = np.zeros(len(_TOKENIZER))
        noise = np.random.default_rng(zlib.crc32(text.encode(errors="replace"))).normal(size=len(_WORDS))
        row[_FIRST:] = sureness * (_ZIPF + noise - 8 * (bool(reply) == _IS_OPENING))
        if (token := _dictated(prompt, reply)) is not None:
            row[token] = sureness * CERTAIN
        return np.round(8 * (row + jitter.normal(0, rounding, row.shape))) / 8 if rounding else row

    model.engine.logits = logits
    return model


def _dictated(prompt, reply):
    """It answers a sum at once, goes on with a loop, and ends in time."""
    if (reply and "What is" in prompt) or len(reply) > _LONGEST_REPLY:
        return _TOKENIZER.end_tokens[-1]
    loop = re.search("exactly:(.*?,)", prompt)
    if loop and (loop[1] * 9).startswith(reply):
        return _TOKENIZER.encode((loop[1] * 9)[len(reply) :])[0]
    return None
