"""Seeded random traffic on an engine, whose every row of logits must be the one that a plain prefill gives."""

import random

import numpy as np

from trimtab.local.engines.protocol import Run

SIZES = (1, 1, 1, 2, 3, 4, 5, 7, 8, 9, 16, 17, 33, 64, 70)  # Around each count at which ggml changes its kernel.


def prefilled(engine, text):
    starts = range(0, len(text), engine.chunk)
    chunks = [text[start : start + engine.chunk] for start in starts]
    rows = [engine.evaluate([Run(0, *each, len(each[1]))])[0].copy() for each in zip(starts, chunks, strict=True)]
    engine.truncate(0, 0)
    return np.concatenate(rows)


def assert_batch_invariant(engine, *, seed=0, length=150, passes=60, sizes=SIZES):
    """Slots follow either of two texts that begin alike. They copy each other, go astray, and are cut back."""
    assert engine.runtime.repeatability in ("portable", "batch-invariant")
    chance = random.Random(seed)
    vocabulary = range(1, len(engine.tokenizer))
    first = chance.choices(vocabulary, k=length)
    texts = [first, first[: length // 4] + chance.choices(vocabulary, k=length - length // 4)]
    expected = [prefilled(engine, text) for text in texts]
    assert np.isfinite(expected).all()
    follows = [slot % 2 for slot in range(engine.slots)]
    held = [0] * engine.slots
    for _ in range(passes):
        slot, other = chance.choices(range(engine.slots), k=2)
        if chance.random() < 0.15:
            engine.copy(other, slot)
            follows[slot] = follows[other]
            held[slot] = held[other]
        if held[slot] == length or chance.random() < 0.15:
            held[slot] = engine.truncate(slot, chance.randint(0, held[slot]))
        runs, strays, room = [], [], engine.chunk
        for slot in chance.sample(range(engine.slots), chance.randint(1, engine.slots)):
            tokens = texts[follows[slot]][held[slot] :][: min(chance.choice(sizes), room)]
            stray = chance.choice((0, 0, 1, 3)) if engine.runtime.rewinds and len(tokens) + 3 <= room else 0
            if tokens:
                given = tokens + chance.choices(vocabulary, k=stray)
                runs.append(Run(slot, held[slot], given, stray + chance.randint(1, len(tokens))))
                strays.append(stray)
                room -= len(given)
        results = [rows.copy() for rows in engine.evaluate(runs)] if runs else []
        for run, stray, rows in zip(runs, strays, results, strict=True):
            end = run.start + len(run.tokens) - stray
            right = rows[: len(rows) - stray]
            np.testing.assert_array_equal(right, expected[follows[run.slot]][end - len(right) : end], str(runs))
            held[run.slot] = engine.truncate(run.slot, end)
            assert held[run.slot] == end
    for slot in range(engine.slots):
        engine.truncate(slot, 0)
