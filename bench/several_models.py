"""Two models on one server against a server for each, and the memory that unloading gives back."""

import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import httpx

from bench import report, servers

TOKENS = 96
ROUNDS = 7
CYCLES = 10


def serving(*names):
    models = [f"{name}={servers.model_file()}" for name in names]
    flags = ["--context", servers.CONTEXT, "--threads", servers.THREADS]
    return servers.running([sys.executable, "-m", "trimtab", "serve", *models, *flags])


def rate(client, *targets):
    """Tokens a second in all, with one request to each (URL, model) at once. A fixed seed's reply would be drafted."""

    def ask(target):
        body = {"model": target[1], "prompt": "Once upon a time", "max_tokens": TOKENS, "ignore_eos": True}
        client.post(f"{target[0]}/v1/completions", json=body).raise_for_status()

    began = time.perf_counter()
    with ThreadPoolExecutor() as pool:
        list(pool.map(ask, targets))
    return len(targets) * TOKENS / (time.perf_counter() - began)


def megabytes_unloaded(client, url):
    for keep_alive in (60, 0):
        client.post(f"{url}/api/generate", json={"model": "b", "keep_alive": keep_alive}).raise_for_status()
    resident = re.search(r"^process_resident_memory_bytes (\S+)", client.get(f"{url}/metrics").text, re.MULTILINE)
    return float(resident[1]) / 2**20 if resident else None


def main():
    with (
        httpx.Client(trust_env=False, timeout=600) as client,
        serving("a", "b") as both,
        serving("a") as first,
        serving("b") as second,
    ):
        cases = {
            "a server's only model": [(first, "a")],
            "one of two models": [(both, "a")],
            "two models at once, on one server": [(both, "a"), (both, "b")],
            "two models at once, on two servers": [(first, "a"), (second, "b")],
        }
        rate(client, (both, "a"), (both, "b"))  # Loads them.
        rounds = [[rate(client, *targets) for targets in cases.values()] for _ in range(ROUNDS)]
        rows = [
            (name, median(each[index] for each in rounds), median(each[index] / each[0] for each in rounds))
            for index, name in enumerate(cases)
        ]
        report.table("Tokens a second, in all", ["", "tokens/s", "share of the first"], rows)
        memory = [(cycle + 1, megabytes_unloaded(client, both)) for cycle in range(CYCLES)]
        report.table("Resident memory after a model is unloaded", ["cycle", "MB"], [memory[0], memory[-1]])
