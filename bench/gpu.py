"""The Triton sampler beside FlashInfer's, vLLM's and PyTorch's, where there is a GPU and they are installed."""

import os
import statistics
import sys
import time
from importlib.util import find_spec

import numpy as np
import torch

from bench.logits import rows_of
from bench.report import table, target
from trimtab import Knobs, Sampler, sample_batch
from trimtab.sampling import gpu

VOCABULARY = 131_072
CASES = {
    "top-p": Knobs(temperature=0.8, top_p=0.95),
    "top-k": Knobs(temperature=0.8, top_k=40),
    "top-k, top-p": Knobs(temperature=0.8, top_k=40, top_p=0.95),
    "min-p": Knobs(min_p=0.05),
    "top-p, hot": Knobs(temperature=1.5, top_p=0.9),
}
PENALISED = Knobs(temperature=0.8, top_p=0.95, repetition_penalty=1.1, frequency_penalty=0.2)
REPEATS = 60


def each_row(logits, value, dtype=torch.float32):
    """A server has a value for each request, so the peers are given one."""
    return torch.full((len(logits),), value, dtype=dtype, device=logits.device)


def filters(knobs, logits):
    top_k = each_row(logits, knobs.top_k, torch.int32) if knobs.top_k else None
    return top_k, each_row(logits, knobs.top_p) if knobs.top_p < 1 else None


def flashinfer(knobs, logits):
    from flashinfer import sampling

    top_k, top_p = filters(knobs, logits)
    min_p = each_row(logits, knobs.min_p)
    if knobs.min_p:
        return lambda: sampling.min_p_sampling_from_probs(logits.softmax(-1), min_p)
    if top_k is None:
        return lambda: sampling.top_p_sampling_from_probs(logits.softmax(-1), top_p)
    if top_p is None:
        return lambda: sampling.top_k_sampling_from_probs(logits.softmax(-1), top_k)
    return lambda: sampling.top_k_top_p_sampling_from_logits(logits, top_k, top_p, top_k_max=knobs.top_k)


def vllm(knobs, logits):
    """What it runs for a batch with a seeded request. Its filter works in place, so `logits` is put back untimed."""
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
    from vllm.v1.worker.gpu.sample.min_p import apply_min_p

    top_k, top_p = filters(knobs, logits)
    min_p = each_row(logits, knobs.min_p)
    ones = each_row(logits, 1)
    rows = torch.arange(len(logits), device=logits.device)

    def sample():
        if knobs.min_p:
            apply_min_p(logits, rows, min_p)
        kept = apply_top_k_top_p(logits, top_k, top_p, has_topp_only_rows=top_k is None)
        return gumbel_sample(kept, rows, ones, rows, rows, apply_temperature=False, is_drafting=False)

    return sample


def pytorch(knobs, logits):
    def sample():
        ranked, ids = logits.topk(knobs.top_k) if knobs.top_k else logits.sort(descending=True)
        shares = ranked.softmax(-1)
        cut = (shares.cumsum(-1) - shares >= knobs.top_p) | (shares < knobs.min_p * shares[:, :1])
        return ids.gather(1, (shares.masked_fill(cut, 0) / torch.empty_like(shares).exponential_()).argmax(-1, True))

    return sample


def samplers_for(knobs, logits, first_seed=0):
    prompt = np.random.default_rng(0).integers(5000, size=1000)
    return [Sampler(knobs.replace(seed=first_seed + row), VOCABULARY, prompt) for row in range(len(logits))]


def kernels(knobs, logits):
    """A batch waits for its unluckiest row, so each call has other noise."""
    from trimtab.sampling.gpu import launch, layout
    from trimtab.sampling.gpu.batch import Jobs

    jobs = Jobs(samplers_for(knobs, logits), logits.device)

    def sample():
        jobs.words[:, layout.PROMPT_LENGTH.value] -= 1
        return launch.draw(logits, jobs.words, edits=jobs.has_edits)

    return sample


def device_time(make, knobs, given):
    """Mean microseconds of the GPU's own time. The logits have just been written, as after a forward pass."""
    logits = given.clone()
    sample = make(knobs, logits)
    sample()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPEATS)]
    for start, end in events:
        torch.cuda._sleep(2_000_000)  # Lets the host queue ahead, as a forward pass does.
        logits.copy_(given)
        start.record()
        sample()
        end.record()
    torch.cuda.synchronize()
    return statistics.mean(start.elapsed_time(end) for start, end in events) * 1000


def wall_time(call):
    """Median microseconds until the tokens are a Python list."""
    times = []
    for _ in range(REPEATS):
        torch.cuda.synchronize()
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e6


def logits_of(count):
    rows = rows_of(VOCABULARY, ("peaked", "flat"))
    return torch.from_numpy(rows[np.arange(count) % len(rows)]).cuda()


def main():
    if not torch.cuda.is_available():
        if os.environ.get("TRIMTAB_DEVICE") == "cuda":
            sys.exit(f"\nPyTorch {torch.__version__} finds no GPU.")
        print("\nThe GPU's benchmark is left out: PyTorch finds none.")
        return
    os.environ[gpu.SWITCH] = "1"
    peers = [peer for peer in (flashinfer, vllm) if find_spec(peer.__name__)] + [pytorch]
    lines = []
    for count in (1, 64, 128, 512):
        logits = logits_of(count)
        for name, knobs in CASES.items():
            scaled = logits / knobs.temperature  # Untimed, in the peers' favour.
            times = [device_time(kernels, knobs, logits), *(device_time(peer, knobs, scaled) for peer in peers)]
            lines.append([count, name, *times])
        lines.append([count, "top-p, penalties", device_time(kernels, PENALISED, logits), *[None] * len(peers)])
    title = f"µs of {torch.cuda.get_device_name()} for rows of {VOCABULARY:,}"
    table(title, ["rows", "knobs", "Trimtab", *(peer.__name__ for peer in peers)], lines)
    if flashinfer in peers:
        ratios = [line[3] / line[2] for line in lines if line[0] in (64, 128) and line[3]]
        target("FlashInfer's time over Trimtab's at 64 and 128 rows, at its lowest", min(ratios), at_least=1)

    lines = []
    for count in (1, 64, 128):
        logits = logits_of(count)
        knobs = CASES["top-p"]
        samplers = samplers_for(knobs, logits)
        peer = peers[0](knobs, logits / knobs.temperature)
        calls = (
            lambda: sample_batch(samplers, logits),  # noqa: B023
            lambda: sample_batch(samplers, logits.cpu(), threads=2),  # noqa: B023
            lambda: peer().tolist(),  # noqa: B023
        )
        lines.append([count, *map(wall_time, calls)])
    header = ["rows", "`sample_batch`", "copied to the host, two threads", peers[0].__name__]
    table("µs until top-p's tokens are a Python list", header, lines)
