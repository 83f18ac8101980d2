"""Whether a GPU's logits depend on the batch, and its speed in each: one text, against itself a token at a time."""

import time
from contextlib import closing
from typing import NamedTuple

import numpy as np

from bench import report
from bench.gpu_model import OPTIONS, has_gpu, model_file
from tests.engines.tiny import tokens
from trimtab.local.engines import open_engine
from trimtab.local.engines.protocol import Run

LONGEST_OTHER = 300  # Another slot then starts again, so that the pool holds them all and their lengths differ.


class Case(NamedTuple):
    size: int = 1  # The text's tokens in each pass,
    others: tuple[int, ...] = ()  # and those of each other slot.
    copied: bool = False  # Whether it moves to another slot halfway.


CASES = {
    **{f"a batch of {size}": Case(others=(1,) * (size - 1)) for size in (2, 3, 4, 5, 8, 16, 17, 24, 25, 32, 64)},
    **{f"chunks of {size}": Case(size) for size in (2, 4, 5, 16, 17, 25, 64, 128, 512)},
    "beside a prompt": Case(others=(100,)),
    "beside drafts": Case(others=(4, 2, 1)),
    "a prompt beside 15 streams": Case(100, (1,) * 15),
    "a copied prefix": Case(copied=True),
}


def evaluated(engine, text, case):
    """The text's logits, and the tokens a second of all slots."""
    rows, seconds, count = [], 0, 0
    held = [0] * len(case.others)
    slot = engine.slots - 1
    for start in range(0, len(text), case.size):
        if case.copied and start == len(text) // 2:
            engine.copy(slot, 0)
            slot = 0
        given = text[start : start + case.size]
        runs = [Run(slot, start, given, len(given))]
        for other, size in enumerate(case.others):
            if held[other] + size > LONGEST_OTHER:
                held[other] = engine.truncate(other, 0)
            runs.append(Run(other, held[other], tokens(size, seed=start + other, vocab_size=len(engine.tokenizer))))
            held[other] += size
        began = time.perf_counter()
        logits = engine.evaluate(runs)[0]
        seconds += time.perf_counter() - began
        count += sum(len(run.tokens) for run in runs)
        rows.append(logits.copy())
    for each in range(engine.slots):
        engine.truncate(each, 0)
    return np.concatenate(rows), count / seconds


def main():
    path = model_file()
    with closing(open_engine(str(path), OPTIONS)) as engine:
        text = tokens(600 if has_gpu() else 60, vocab_size=len(engine.tokenizer))  # Kernels change at every 256 keys.
        alone, _ = evaluated(engine, text, Case())
        rows = []
        for name, case in {"alone, again": Case(), **CASES}.items():
            logits, rate = evaluated(engine, text, case)
            rows.append([name, int((logits != alone).any(axis=1).sum()), f"{np.abs(logits - alone).max():.2g}", rate])
    header = ["passes", f"rows of {len(text)} that differ", "largest difference", "tokens a second"]
    report.table(f"{path.stem} on {engine.runtime}", header, rows)
    if has_gpu():
        report.target("rows that depend on the batch", sum(row[1] for row in rows), at_most=0)
