"""Rows of logits from the real model."""

import numpy as np

from tests.engines.calls import prefill

TEXT = """\
The harbour pilot climbed aboard at dawn. She had guided ships through the strait for twenty years, and she knew \
that the tide would turn at six. "Keep her steady," she said. The captain nodded, and the ship moved on. The captain \
nodded, and the ship moved on.

def area(width, height):
    return width * height

Things to pack: a map, two lemons, wool socks, chalk, a spare key. Why does bread go stale? Perhaps"""


def real_rows(engine):
    """The text's tokens, and the logits after each. Leaves the engine's last slot empty."""
    tokens, slot = engine.tokenizer.encode(TEXT), engine.slots - 1
    engine.truncate(slot, 0)
    starts = range(0, len(tokens), engine.chunk)
    rows = [prefill(engine, slot, at, tokens[at : at + engine.chunk], every_row=True).copy() for at in starts]
    engine.truncate(slot, 0)
    return tokens, np.concatenate(rows)
