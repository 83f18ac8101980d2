"""The engine's speed on each kind of weights, without drafts, over a stock llama-server's."""

from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from bench import report, servers
from bench.client import in_turn, timed
from bench.end_to_end import SHORT, USUAL, Case, Prompts, bodies
from bench.models import trained_model
from bench.servers import LLAMA, NO_DRAFTS
from tests.engines.tiny import quantize

MODEL = "ibm-granite/granite-4.0-350m"  # The smallest at hand whose width suits K-quants.
KINDS = ("Q2_K", "Q4_0", "IQ4_NL", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "F16")
ROUNDS, TOKENS = 5, 24


def compare(model):
    prompts, speeds = Prompts(model), defaultdict(list)
    with ExitStack() as stack:
        commands = servers.commands(NO_DRAFTS, LLAMA, model=model, slots=4, context=256)
        urls = {name: stack.enter_context(servers.running(command)) for name, command in commands.items()}
        for number in range(ROUNDS):
            alone, together = (bodies(prompts, Case(*shape, USUAL), number, TOKENS) for shape in ((SHORT, 1), (4, 4)))
            for name in in_turn(urls, number):
                one = timed(urls[name], alone)
                speeds[name].append((1 / one.first_seconds, one.decode_rate, timed(urls[name], together).rate))
    pairs = list(zip(speeds[NO_DRAFTS], speeds[LLAMA], strict=False))
    return [report.with_error([ours[part] / theirs[part] for ours, theirs in pairs]) for part in range(3)]


def main():
    source, rows = trained_model(MODEL, "F16"), []
    for kind in KINDS:
        with TemporaryDirectory() as folder:
            rows.append([kind, *compare(quantize(source, Path(folder, "model.gguf"), kind))])
    header = ["weights", f"a prompt of {SHORT}", "decoding", "four clients decoding"]
    report.table(f"Granite 4.0 350M: speed over {LLAMA}'s", header, rows)
