"""Tokens a second, time to the first token and memory, in the default mode, beside a stock llama-server.

Each round gives every server the same fresh prompts. A rate counts from the first request sent to the last token
received, prompts included.
"""

import itertools
import os
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from bench import report, servers
from bench.client import in_turn, timed
from bench.models import SMOL_1_7B, trained_model
from bench.servers import LLAMA, NO_DRAFTS, TRIMTAB
from tests.engines import tiny
from trimtab.local.engines.llamacpp.weights import Weights

TOKENS, SLOTS, CONTEXT = 48, 4, 2048
SHORT, LONG = 128, 2000
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "town": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "town", "age"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 10}  # So that no reply ends early.
DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
USUAL = "llama.cpp's defaults"
SETTINGS = {
    USUAL: DEFAULTS | {"ignore_eos": True},
    "top-p alone": DEFAULTS | {"top_k": 0, "min_p": 0.0, "ignore_eos": True},
    "JSON schema": DEFAULTS | {"json_schema": PEOPLE},
}


class Case(NamedTuple):
    prompt_tokens: int
    clients: int
    setting: str


CASES = [*itertools.starmap(Case, itertools.product([SHORT], (1, SLOTS), SETTINGS)), Case(LONG, 1, USUAL)]


class Prompts:
    """Stretches of Python's reference manual, none of which comes twice."""

    def __init__(self, model):
        words = " ".join(topics.values()).split()
        with closing(Weights([model], vocab_only=True)) as weights:
            self._tokens = iter(weights.encode(" ".join(word for word in words if word[0].isalnum()), False))

    def fresh(self, length):
        return list(itertools.islice(self._tokens, length))


def bodies(prompts, case, seed, tokens=TOKENS):
    knobs = {"seed": seed, "max_tokens": tokens, **SETTINGS[case.setting]}
    return [{"prompt": prompts.fresh(case.prompt_tokens), **knobs} for _ in range(case.clients)]


def measure(model, round_count):
    """The rounds of each case and server, and each server's memory afterwards."""
    prompts, rounds = Prompts(model), defaultdict(list)
    with ExitStack() as stack:
        commands = servers.commands(TRIMTAB, NO_DRAFTS, LLAMA, model=model, slots=SLOTS, context=CONTEXT)
        running = {name: stack.enter_context(servers.started(command)) for name, command in commands.items()}
        for server, setting in itertools.product(running.values(), SETTINGS):
            timed(server.url, bodies(prompts, Case(8, 1, setting), 0, tokens=8))
        for case in CASES:
            names = [name for name in running if name != NO_DRAFTS or case.setting == USUAL]
            for number in range(round_count if case.prompt_tokens == SHORT else max(round_count // 3, 1)):
                sent = bodies(prompts, case, number)
                for name in in_turn(names, number):
                    rounds[case, name].append(timed(running[name].url, sent))
        return rounds, {name: server.megabytes() for name, server in running.items()}


def python_megabytes():
    """What a server takes for a model of no size."""
    with TemporaryDirectory() as folder:
        model = tiny.write_gguf(Path(folder), "gemma2")
        with servers.started(servers.commands(TRIMTAB, model=model, slots=1, context=64)[TRIMTAB]) as server:
            timed(server.url, [{"prompt": "the", "max_tokens": 8, "ignore_eos": True, "regex": "[a-z ]{40}"}])
            return server.megabytes()


def show(title, rounds, memory, least, fixed_memory):
    def middle(case, name, figure):
        return median(map(figure, rounds[case, name])) if rounds[case, name] else None

    def ratios(case, name):
        return [ours.rate / theirs.rate for ours, theirs in zip(rounds[case, name], rounds[case, LLAMA], strict=False)]

    rows = []
    for case in CASES:
        rates = [middle(case, name, lambda each: each.rate) for name in (TRIMTAB, LLAMA)]
        waits = [middle(case, name, lambda each: 1000 * each.first_seconds) for name in (TRIMTAB, LLAMA)]
        leads = [report.with_error(ratios(case, name)) for name in (TRIMTAB, NO_DRAFTS)]
        rows.append([f"{case.prompt_tokens:,}", case.clients, case.setting, *rates, *leads, *waits])
    header = ["prompt", "clients", "sampling", "tokens/s", f"{LLAMA}'s", "ratio", "with drafts off"]
    report.table(f"{title}, on {servers.THREADS} threads", [*header, "first token, ms", f"{LLAMA}'s"], rows)
    print(f"Peak memory, MB: {', '.join(f'{name} {size:,.0f}' for name, size in memory.items())}\n")
    if LLAMA in memory:
        for case in (case for case in CASES if case.prompt_tokens == SHORT):
            label = f"{title}, {case.setting}, {case.clients} at once, over {LLAMA}"
            report.target(label, median(ratios(case, TRIMTAB)), at_least=least if case.setting == USUAL else 1.0)
        label = f"{title}, memory beyond Python's {fixed_memory:.0f} MB, over {LLAMA}'s"
        report.target(label, (memory[TRIMTAB] - fixed_memory) / memory[LLAMA], at_most=1.2)


def main():
    round_count = int(os.environ.get("BENCH_ROUNDS", "3"))
    fixed_memory = python_megabytes()
    show("SmolLM2-135M, Q8_0", *measure(servers.model_file(), 3 * round_count), 0.9, fixed_memory)
    show("SmolLM2-1.7B, Q4_K_M", *measure(trained_model(SMOL_1_7B), round_count), 0.95, fixed_memory)
