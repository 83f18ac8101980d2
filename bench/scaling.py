"""What Trimtab's own code costs as a request grows, over an engine and a tokenizer that do nothing."""

import time

import numpy as np

from bench import report
from trimtab import Knobs, Model, Tokenizer
from trimtab.core.models import ModelInfo, Runtime
from trimtab.local.engines.costs import ON_CPU

VOCABULARY = 49_152
USUAL = {"prompt": 1000, "output": 200, "stop list": 4, "bias list": 300}
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"


class IdleEngine:
    name, slots, context, chunk = "idle", 4, 2**17, 128
    sequences, cells = slots, slots * context
    runtime = Runtime(name, repeatability="batch-invariant")
    costs, vision, adapters = ON_CPU, None, ()
    info = ModelInfo(chat_template=TEMPLATE)

    def __init__(self):
        pieces = [b" w%d" % token for token in range(VOCABULARY)]
        self.tokenizer = Tokenizer(pieces, lambda text, _: list(text[::4].encode()), end_tokens=[0], special=[0])
        self.rows = 3 * np.random.default_rng(0).standard_normal((1, VOCABULARY), np.float32)
        self.rows[0, 0] = -np.inf

    def passes(self, runs):
        return [runs]

    def evaluate(self, runs):
        return [self.rows] * len(runs)

    def truncate(self, slot, length):
        return length

    def copy(self, source, target):
        pass

    def close(self):
        pass


def seconds_for(model, sizes, run):
    """From the knobs' check to the joined reply. `run` keeps the prompt out of the cache."""
    messages = [{"role": "user", "content": f"{run:04}"[::-1] * 4 + "word" * 96}] * (sizes["prompt"] // 100)
    stops = [f" w{index} x" for index in range(sizes["stop list"])]  # Each begins as tokens do, so text is held.
    biases = dict.fromkeys(range(1, 1 + sizes["bias list"]), 0.5)
    began = time.process_time()
    knobs = Knobs(seed=run, top_k=40, repetition_penalty=1.1, max_tokens=sizes["output"], stop=stops, logit_bias=biases)
    assert model.chat(messages, knobs).output_tokens == sizes["output"]
    return time.process_time() - began


def main():
    cases = {"usual": USUAL} | {name: USUAL | {name: 10 * size} for name, size in USUAL.items()}
    with Model(IdleEngine(), "idle") as model:
        runs = [
            [seconds_for(model, sizes, 10 * run + n) for n, sizes in enumerate(cases.values())] for run in range(15)
        ]
    best = dict(zip(cases, np.min(runs, axis=0).tolist(), strict=True))
    rows = [[*sizes.values(), 1000 * best[name], 1e6 * best[name] / sizes["output"]] for name, sizes in cases.items()]
    report.table("Trimtab's own cost, sampling included", [*USUAL, "ms", "µs a token"], rows)
    for name in USUAL:
        report.target(f"cost of ten times the {name}", best[name] / best["usual"], at_most=10)
