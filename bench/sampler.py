"""`Sampler.sample` beside llama.cpp's chain, transformers' processors and one read of the row."""

import os
from pathlib import Path
from statistics import fmean, geometric_mean

import numpy as np

from bench.chart import dot_chart
from bench.logits import KINDS, WIDE, rows_of, time_llamacpp, time_on_row, time_transformers, time_trimtab
from bench.report import table, target
from trimtab import Knobs

SIZES = (49_152, WIDE, 262_144)
SETTINGS = {
    "greedy": Knobs(temperature=0),
    "T 1": Knobs(),
    "T 0.8, top-p 0.95": Knobs(temperature=0.8, top_p=0.95),
    "T 0.8, top-k 40, top-p 0.95, min-p 0.05": Knobs(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05),
    "T 1, min-p 0.05": Knobs(min_p=0.05),
    "T 1.5, top-p 0.95": Knobs(temperature=1.5, top_p=0.95),
}


def compare(size):
    """Prints one vocabulary's table. Returns each setting's times, and its worst kind of row in reads."""
    rows, lines, times, worst = rows_of(size), [], {}, {}
    for name, knobs in SETTINGS.items():
        read = time_on_row(np.ndarray.max, rows)
        by_kind = [time_trimtab(knobs, rows_of(size, (kind,))) for kind in KINDS]
        ours, llama, hf = fmean(by_kind), time_llamacpp(knobs, rows), time_transformers(knobs, rows[::3])
        times[name] = {"row.max()": read, "Trimtab": ours, "llama.cpp": llama, "transformers": hf}
        worst[name] = max(by_kind) / read
        lines.append([name, read, *by_kind, ours, llama, hf, llama / ours])
    header = ["knobs", "`row.max()`", *KINDS, "Trimtab (mean)", "llama.cpp", "transformers", "llama.cpp / Trimtab"]
    table(f"Microseconds a token, {size:,} logits, one thread", header, lines)
    return times, worst


def main():
    times, worst = {size: compare(size) for size in SIZES}[WIDE]
    ratios = [line["llama.cpp"] / line["Trimtab"] for line in times.values()]
    target(f"times faster than llama.cpp at {WIDE:,}, geometric mean", geometric_mean(ratios), at_least=20)
    target("times faster on the closest setting", min(ratios), at_least=3)
    target("reads of the row, on the slowest setting and kind of row", max(worst.values()), at_most=12)
    if path := os.environ.get("BENCH_CHART"):
        Path(path).write_text(dot_chart(f"Microseconds to sample a token from {WIDE:,} logits", times), "utf-8")
