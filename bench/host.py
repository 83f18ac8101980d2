"""The most tokens a second that the host allows: llama.cpp as on a GPU, with a forward pass that takes no time."""

import ctypes
import logging
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import trimtab
from bench import client, report, servers
from bench.gpu_model import write_tokenizer
from bench.logits import rows_of
from tests.engines import tiny
from trimtab.cli.commands import application
from trimtab.local.engines import costs
from trimtab.local.engines.llamacpp import engine
from trimtab.local.engines.llamacpp.library import llama

VOCABULARY = 128_256
STREAMS = (1, 4, 16, 64)
TOKENS, ROUNDS = 400, 7
MOST_ROWS, STARTS = 256, 32
CASES = {"defaults": {}, "T 0.8, top-p 0.9": {"temperature": 0.8, "top_p": 0.9}}


def write_model(folder):
    tiny.write_llama(folder, vocab_size=VOCABULARY)
    write_tokenizer(folder, VOCABULARY)
    return folder


def stub_out_passes():
    """A pass's logits are a random stretch of real rows, so that replies do not repeat."""
    real = rows_of(VOCABULARY, ("peaked", "flat"))
    chance = random.Random(0)
    rows = np.array([np.roll(chance.choice(real), chance.randrange(VOCABULARY)) for _ in range(MOST_ROWS + STARTS)])
    rows[:, 0] = -np.inf  # The end token.
    starts = [row.ctypes.data_as(ctypes.POINTER(ctypes.c_float)) for row in rows[:STARTS]]
    llama.llama_process = lambda *_: 0
    llama.llama_get_logits = lambda _: chance.choice(starts)
    engine.ON_CPU = costs.ON_GPU
    logging.disable(logging.WARNING)  # That such logits do not repeat.


def prompts(count):
    return [tiny.tokens(32, random.getrandbits(32), VOCABULARY) for _ in range(count)]


def in_process(model, streams, tokens, knobs):
    began = time.perf_counter()
    results = model.complete(prompts(streams), max_output_tokens=tokens, **knobs)
    assert sum(result.output_tokens for result in results) == streams * tokens
    return time.perf_counter() - began


def over_http(url, streams, tokens, knobs):
    return client.timed(url, [{"prompt": each, "max_tokens": tokens, **knobs} for each in prompts(streams)]).seconds


def rates(measure, subject):
    """Of decoding alone: the time of replies of four tokens is taken off."""

    def rate(streams, knobs):
        return streams * TOKENS / (measure(subject, streams, TOKENS + 4, knobs) - measure(subject, streams, 4, knobs))

    return {
        name: [median(rate(streams, knobs) for _ in range(ROUNDS)) for streams in STREAMS]
        for name, knobs in CASES.items()
    }


def main():
    stub_out_passes()
    with tempfile.TemporaryDirectory() as folder:
        path = write_model(Path(folder))
        with trimtab.load(path, slots=max(STREAMS)) as model:
            library = rates(in_process, model)
        command = [sys.executable, "-m", "bench.host", "serve", path, "--slots", max(STREAMS)]
        with servers.running(command) as url:
            served = rates(over_http, url)
    rows = [
        [way, name, *each]
        for way, table in {"library": library, "HTTP": served}.items()
        for name, each in table.items()
    ]
    report.table("Tokens a second with the forward pass stubbed out, by streams", ["", "knobs", *STREAMS], rows)
    report.target("tokens a second at 64 streams", library["defaults"][-1], at_least=25_000)


if __name__ == "__main__":
    stub_out_passes()
    application()()
