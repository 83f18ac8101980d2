"""Each step beside llama.cpp's, long histories, logprobs, grammar masks and batches."""

import timeit

import numpy as np

from bench.logits import WIDE, recorded, rows_of, time_llamacpp, time_on_row, time_trimtab, timed
from bench.report import table, target
from trimtab import Knobs, Sampler, Tokenizer, sample_batch

DRY = {"dry_multiplier": 0.8, "dry_sequence_breakers": []}
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1, "count_prompt": True}
STEPS = {
    "bias": {"logit_bias": dict.fromkeys(range(100, 2100, 100), 1.0)},
    "penalties": PENALTIES,
    "DRY": DRY,
    "temperature": {"temperature": 0.8},
    "dynamic temperature": {"dynatemp_range": 0.5},
    "top-n-sigma": {"top_n_sigma": 1.5},
    "top-k 1,000": {"top_k": 1000},
    "top-p": {"top_p": 0.95},
    "min-p": {"min_p": 0.05},
    "typical": {"typical_p": 0.9},
    "XTC": {"xtc_probability": 1.0},
    "mirostat 1": {"mirostat": 1},
    "mirostat 2": {"mirostat": 2},
    "adaptive-p": {"adaptive_target": 0.3},
}
NOT_IN_LLAMACPP = {
    "tail-free": {"tail_free_z": 0.95},
    "smoothing": {"smoothing_factor": 0.3},
    "top-a": {"top_a": 0.2},
    "epsilon": {"epsilon_cutoff": 3e-4},
    "eta": {"eta_cutoff": 3e-4},
}
UNMASKED = ("peaked", "flat")  # Some of llama.cpp's steps give NaN on a masked row.


def history(length):
    """Token ids as frequent as words are, by Zipf's law."""
    return (WIDE ** np.random.default_rng(0).random(length)).astype(int).tolist()


def each_step():
    rows, prompt, lines, ratios = rows_of(WIDE, UNMASKED)[::2], history(4000), [], []
    for name, values in (STEPS | NOT_IN_LLAMACPP).items():
        line = [name]
        for knobs in (Knobs(**values), Knobs(**values).replace(top_k=40, order=["top_k"])):
            ours = time_trimtab(knobs, rows, prompt)
            theirs = time_llamacpp(knobs, rows, prompt) if name in STEPS else None
            line += [ours, theirs]
            ratios += [theirs / ours] if theirs else []
        lines.append(line)
    header = ["step", "Trimtab", "llama.cpp", "Trimtab, after top-k 40", "llama.cpp, after top-k 40"]
    table(f"Microseconds for a step and the draw, {WIDE:,} logits, 4,000 tokens of history", header, lines)
    target("times faster than llama.cpp on the closest step", min(ratios), at_least=1)


def dry_scaling():
    """On a small vocabulary, so that the history is nearly all of the cost."""
    rows, knobs, lines = rows_of(WIDE, UNMASKED)[:, :256].copy(), Knobs(**DRY), []
    for name, tokens in (("text", np.mod(history(32_000), 256).tolist()), ("one token repeated", [5] * 32_000)):
        short, long = (time_without_growth(knobs, rows, tokens[-length:]) for length in (3200, 32_000))
        lines.append([name, short, long, long / short])
    table("Microseconds for DRY, 256 logits", ["history", "3,200 tokens", "32,000 tokens", "ratio"], lines)
    target("DRY's cost for ten times the history", max(line[-1] for line in lines), at_most=10)


def time_without_growth(knobs, rows, prompt):
    """Every draw is the first after the prompt."""
    sampler, buffer = Sampler(knobs.replace(seed=0), rows.shape[1], prompt), np.empty_like(rows[0])

    def prepare(row):
        sampler.rewind(len(sampler.tokens))
        np.copyto(buffer, row)

    return timed(prepare, lambda: sampler.sample(buffer), rows)


def wide_tokenizer():
    """SmolLM2's pieces, and then random pairs of them."""
    real, rng = recorded()[0], np.random.default_rng(0)
    pairs = rng.integers(len(real.special), 8000, (WIDE - len(real), 2))
    pieces = [*real.pieces, *(real.pieces[first] + real.pieces[second] for first, second in pairs)]
    return Tokenizer(pieces, lambda text, _: real.encode(text), end_tokens=real.end_tokens, special=real.special)


def extras():
    rows, tokenizer, base = (
        rows_of(WIDE, UNMASKED),
        wide_tokenizer(),
        Knobs(temperature=0.8, top_p=0.95, ignore_eos=True, seed=0),
    )
    cases = {
        "nothing": {},
        "three penalties over 4,000 tokens": PENALTIES,
        "DRY with its text breakers": {"dry_multiplier": 0.8},
        "top-20 logprobs": {"logprobs": 20},
        "a grammar that allows most tokens": {"regex": r'[^"\\\x00-\x1f\x7f]+'},
        "a grammar that allows few": {"regex": "[0-9]+"},
    }
    read, lines = time_on_row(np.ndarray.max, rows), []
    for name, values in cases.items():
        cost = time_on_row(Sampler(base.replace(**values), WIDE, history(4000), tokenizer=tokenizer).draw, rows)
        lines.append([name, cost, cost / read])
    table(f"`Sampler.draw` at T 0.8 and top-p 0.95, {WIDE:,} logits", ["with", "microseconds", "reads"], lines)
    target("reads of the row, with the dearest of these", max(line[-1] for line in lines), at_most=12)


def time_batches(rows):
    """Median times, and the median speed-up within a round: a shared core's own speed moves between rounds."""
    mixed, prompt = [*STEPS.values(), {"temperature": 0}, {"top_k": 40}], np.mod(history(500), rows.shape[1])
    knobs = [Knobs(**mixed[row % len(mixed)], seed=row) for row in range(len(rows))]
    samplers = [Sampler(each, rows.shape[1], prompt) for each in knobs]

    def microseconds(draw):
        seconds = timeit.timeit(draw, number=1)
        for sampler in samplers:
            sampler.rewind(1)
        return seconds * 1e6

    ways = (
        lambda: [sampler.sample(row) for sampler, row in zip(samplers, rows, strict=True)],
        lambda: sample_batch(samplers, rows),
        lambda: sample_batch(samplers, rows, threads=2),
    )
    rounds = np.array([list(map(microseconds, ways)) for _ in range(300)])
    return [*np.median(rounds, axis=0).tolist(), float(np.median(rounds[:, 1] / rounds[:, 2]))]


def batches():
    rows = np.resize(rows_of(WIDE), (64, WIDE))
    lines = [[f"{size:,}", *time_batches(rows[:, :size].copy())] for size in (49_152, WIDE)]
    header = ["logits", "`sample` in a loop", "`sample_batch`", "`sample_batch`, two threads", "speed-up"]
    table("Microseconds for 64 rows with mixed knobs", header, lines)
    target(f"speed-up on two threads at {WIDE:,}", lines[-1][-1], at_least=1.7)


def main():
    each_step()
    dry_scaling()
    extras()
    batches()
