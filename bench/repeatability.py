"""What repeatable logits cost in the engine, by the length of the text and the type of the weights."""

import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from itertools import pairwise
from pathlib import Path
from statistics import median

from bench import report, servers
from tests.conftest import SMOL
from tests.engines.tiny import quantize
from trimtab.engines.llamacpp.context import Context
from trimtab.engines.llamacpp.sources import gguf_for
from trimtab.engines.llamacpp.weights import Weights
from trimtab.engines.protocol import Run

LENGTHS, ROUNDS, CHUNK = (32, 512, 1792), 5, 128
SHAPES = {"a token": (1, 1), "a token in each of 8 slots": (servers.SLOTS, 1), "128 tokens of a prompt": (1, CHUNK)}


def fill(context, held, length):
    """Each slot gets cells of its own, as unlike texts would have."""
    for start in range(held, length, CHUNK):
        context.evaluate([Run(0, start, range(100 + start, 100 + min(start + CHUNK, length)))])
    state = context.save(0)
    for slot in range(1, servers.SLOTS):
        context.restore(slot, state)


def seconds(context, length, slots, tokens):
    """Lone tokens are timed in a second pass, since the first builds the graph."""
    for _ in range(2 if tokens == 1 else 1):
        began = time.perf_counter()
        context.evaluate([Run(slot, length, [100] * tokens) for slot in range(slots)])
        elapsed = time.perf_counter() - began
        for slot in range(slots):
            context.truncate(slot, length)
    return elapsed


def ratios(path):
    """For each length and shape, the repeatable speed over the other, within a round."""
    with ExitStack() as stack:
        contexts, sizes = [], (servers.SLOTS, servers.CONTEXT, CHUNK, servers.THREADS)
        for repeatable in (True, False):
            weights = stack.enter_context(closing(Weights([path], repack=not repeatable)))
            contexts.append(stack.enter_context(closing(Context(weights, *sizes, separate=repeatable))))
        for held, length in pairwise((0, *LENGTHS)):
            rounds = defaultdict(list)
            for context in contexts:
                fill(context, held, length)
            for name in [*SHAPES] * ROUNDS:
                repeatable, other = (seconds(context, length, *SHAPES[name]) for context in contexts)
                rounds[name].append(other / repeatable)
            yield [f"{length:,}", *map(median, rounds.values())]


def main():
    rows = [["Q8_0", *row] for row in ratios(servers.model_file())]
    with tempfile.TemporaryDirectory() as folder:
        path = quantize(*gguf_for(SMOL, "float16"), Path(folder, "Q4_0.gguf"), "Q4_0")
        rows += [["Q4_0", *row] for row in ratios(path)]
    report.table("Repeatable ÷ not repeatable, in speed", ["weights", "tokens so far", *SHAPES], rows)
