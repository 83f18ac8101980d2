"""The server on a GPU, with default knobs, beside a loop that only decodes and fetches the logits."""

import time
from contextlib import closing
from statistics import median

import numpy as np

from bench import report, servers
from bench.client import timed
from bench.gpu_model import OPTIONS, has_gpu, model_file
from trimtab.local.engines.llamacpp import offload
from trimtab.local.engines.llamacpp.context import Context
from trimtab.local.engines.llamacpp.library import llama
from trimtab.local.engines.llamacpp.weights import Weights

STREAMS = (1, 16, 64)
ROUNDS = 3
PROMPT = [1]  # One token, so that both sides only decode.


def rates(measure, tokens):
    """The median for each number of streams, after a round that warms up."""
    return [median([measure(streams, tokens) for _ in range(ROUNDS + 1)][1:]) for streams in STREAMS]


def bare_rates(path, tokens):
    def measure(streams, tokens):
        batch = llama.llama_batch_init(streams, 0, 1)
        batch.n_tokens = streams
        for slot in range(streams):
            context.truncate(slot, 0)
            batch.token[slot] = slot + 1
            batch.seq_id[slot][0] = slot
            batch.n_seq_id[slot] = batch.logits[slot] = 1
        positions = np.ctypeslib.as_array(batch.pos, (streams,))
        began = time.perf_counter()
        for position in range(tokens):
            positions[:] = position
            assert llama.llama_decode(context.handle, batch) == 0
            llama.llama_get_logits(context.handle)  # It waits for the pass.
        seconds = time.perf_counter() - began
        llama.llama_batch_free(batch)
        return streams * tokens / seconds

    fitted = offload.fit([path], OPTIONS, reserved=0)
    with (
        closing(Weights([path], fitted and fitted.placement)) as weights,
        closing(Context(weights, OPTIONS.slots, OPTIONS.slots * tokens, OPTIONS.slots, servers.THREADS)) as context,
    ):
        return weights.runtime(OPTIONS.device), rates(measure, tokens)


def served_rates(path, tokens):
    def measure(streams, tokens):
        return timed(url, [{"prompt": PROMPT, "max_tokens": tokens, "ignore_eos": True}] * streams).rate

    [command] = servers.commands(servers.TRIMTAB, model=path, slots=OPTIONS.slots, context=OPTIONS.context).values()
    with servers.running(command) as url:
        return rates(measure, tokens)


def main():
    path = model_file()
    tokens = 256 if has_gpu() else 16
    runtime, bare = bare_rates(path, tokens)
    rows = [[*row, row[2] / row[1]] for row in zip(STREAMS, bare, served_rates(path, tokens), strict=True)]
    title = f"Tokens a second of {path.stem} on {' + '.join(runtime.cards) or 'the CPU'}, {tokens} for each stream"
    report.table(title, ["streams", "bare loop", "server", "share"], rows)
    if has_gpu():
        report.target("layers left on the CPU", runtime.cpu_layers, at_most=0)
        report.target("the server's share of a bare loop, at its lowest", min(row[3] for row in rows), at_least=0.95)
