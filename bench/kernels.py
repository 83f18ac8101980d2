"""The engine's speed on each kind of weights, without drafts, over a stock llama-server's; and each kernel's peak.

For other kernels than this processor's best, build both servers with the same CMAKE_ARGS, or take a wheel's by
TRIMTAB_CPU. BENCH_MARCH names the processor for the peaks, such as haswell.
"""

import os
import subprocess
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from bench import report, servers
from bench.client import in_turn, timed
from bench.end_to_end import SHORT, USUAL, Case, Prompts, bodies
from bench.models import GRANITE, SMOL_1_7B, trained_model
from bench.servers import LLAMA, NO_DRAFTS
from bench.source import PEERS, llama_cpp_source
from engine import source
from tests.engines.tiny import quantize

KINDS = os.environ.get("BENCH_KINDS", "Q2_K Q4_0 IQ4_NL Q4_K_M Q5_K_M Q6_K Q8_0 F16 BF16").split()
ROUNDS, TOKENS = int(os.environ.get("BENCH_ROUNDS", "5")), 48
PROMPT, LONG_PROMPT, STREAM, CHATS = PARTS = "a prompt of 256", "of 4,000", "one stream's decoding", "four chats"
PEAKS = PEERS / "peaks"


def peaks(*arguments):
    return subprocess.check_output([PEAKS, *map(str, arguments)], text=True)


def show_peaks():
    flags = ["-std=c++17", "-O3", "-ffp-contract=off", f"-march={os.environ.get('BENCH_MARCH', 'native')}"]
    flags += [f"-I{source.HERE / 'kernels'}", f"-I{llama_cpp_source() / 'ggml' / 'src'}"]
    subprocess.run(["c++", *flags, Path(__file__).with_name("peaks.cpp"), "-o", PEAKS], check=True)
    rates = [(name, float(rate), float(most)) for name, rate, most in map(str.split, peaks().splitlines())]
    rows = [[name, rate, most, f"{rate / most:.0%}"] for name, rate, most in rates]
    report.table("Billions of multiply-adds a second, on one thread", ["weights", "kernel", "peak", "share"], rows)


def measure(model, *, with_long_prompt):
    """Each server's tokens a second in each round, by the part. A chat's rate includes its prompt."""
    prompts, rates = Prompts(model), defaultdict(list)

    def run(part, number, case, tokens, figure):
        sent = bodies(prompts, case, number, tokens)
        for name in in_turn(urls, number):
            rates[part, name].append(figure(timed(urls[name], sent)))

    with ExitStack() as stack:
        commands = servers.commands(NO_DRAFTS, LLAMA, model=model, slots=4, context=4096)
        urls = {name: stack.enter_context(servers.running(command)) for name, command in commands.items()}
        run("warming up", 0, Case(8, 1, USUAL), 4, lambda each: each.rate)
        for number in range(ROUNDS):
            run(PROMPT, number, Case(256, 1, USUAL), 1, lambda each: 256 / each.first_seconds)
            run(STREAM, number, Case(8, 1, USUAL), TOKENS, lambda each: each.decode_rate)
            rates["bandwidth"].append(1e9 * float(peaks(servers.THREADS)))  # It moves with the machine's other guests.
            run(CHATS, number, Case(SHORT, 4, USUAL), TOKENS, lambda each: each.rate)
        if with_long_prompt:
            run(LONG_PROMPT, 0, Case(4000, 1, USUAL), 1, lambda each: 4000 / each.first_seconds)
    return rates


def ratios(rates, part):
    return [ours / theirs for ours, theirs in zip(rates[part, NO_DRAFTS], rates[part, LLAMA], strict=False)]


def cell(rates, part):
    """Our rate, and then the ratio."""
    if not (each := ratios(rates, part)):
        return None
    return f"{median(rates[part, NO_DRAFTS]):.0f}; {report.with_error(each) if each[1:] else round(each[0], 2)}"


def main():
    show_peaks()
    large = trained_model(SMOL_1_7B)
    found = {"1.7B, Q4_K_M": (of_large := measure(large, with_long_prompt=True))}
    for kind in KINDS:  # Granite is the smallest at hand whose width suits K-quants.
        with TemporaryDirectory() as folder:
            model = quantize(trained_model(GRANITE, "F16"), Path(folder, "model.gguf"), kind)
            found[f"Granite, {kind}"] = measure(model, with_long_prompt=kind in ("Q8_0", "F16"))
    rows = [[name, *(cell(rates, part) for part in PARTS)] for name, rates in found.items()]
    report.table(f"Tokens a second, and their ratio to {LLAMA}'s", ["model", *PARTS], rows)
    bandwidth = median(of_large["bandwidth"])
    share = median(of_large[STREAM, NO_DRAFTS]) * large.stat().st_size / bandwidth
    print(f"One stream of the 1.7B reads {share:.0%} of the memory's {bandwidth / 1e9:.0f} GB/s.\n")

    least = {"1.7B, Q4_K_M": (2, 2, 1.1 if share < 0.9 else 0, 2)}
    least |= dict.fromkeys(("Granite, Q8_0", "Granite, F16"), (1.3, 1.3, 1, 1))
    for name in filter(least.get, found):
        for part, bar in zip(PARTS, least[name], strict=True):
            if each := ratios(found[name], part):
                report.target(f"{name}, {part}, over {LLAMA}", median(each), at_least=bar)
