"""A stream's speed with the default threads, where it must share the cores."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from statistics import median

import httpx

from bench import report, servers
from bench.client import in_turn, timed
from tests.conftest import SMOL

SERVE = [sys.executable, "-m", "trimtab", "serve", "--draft", "off", SMOL]
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
BODY = {"prompt": "Rain falls", "max_tokens": 96, "ignore_eos": True}
ROUNDS, EMBEDDING_CLIENTS = 5, 64


def rate(url):
    return timed(url, [BODY]).decode_rate


@contextmanager
def a_busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def over_fixed_threads(threads, beside):
    """Each server is asked twice in a row, since to the other it is a busy process too."""
    with servers.running(SERVE) as default, servers.running([*SERVE, "--threads", threads]) as fixed, beside:
        rounds = [{url: [rate(url), rate(url)][1] for url in in_turn([default, fixed], n)} for n in range(ROUNDS)]
    return median(rates[default] / rates[fixed] for rates in rounds)


def share_beside_embeddings():
    done = threading.Event()

    def embed(client):
        while not done.is_set():
            client.post("/v1/embeddings", json={"model": EMBEDDER, "input": ["A kitten naps. " * 40] * 4})

    with servers.running([*SERVE, EMBEDDER]) as url, httpx.Client(base_url=url, timeout=None) as client:
        client.post("/v1/embeddings", json={"model": EMBEDDER, "input": "Hi"}).raise_for_status()
        alone = median(rate(url) for _ in range(3))
        with ThreadPoolExecutor(EMBEDDING_CLIENTS) as pool:
            for _ in range(EMBEDDING_CLIENTS):
                pool.submit(embed, client)
            try:
                time.sleep(1)
                return median(rate(url) for _ in range(3)) / alone
            finally:
                done.set()


def main():
    idle = over_fixed_threads(servers.THREADS, nullcontext())
    report.target("speed on idle cores, over a thread for each", idle, at_least=0.95)
    busy = over_fixed_threads(1, a_busy_process())
    report.target("speed beside a busy process, over one thread's", busy, at_least=0.9)
    share = share_beside_embeddings()
    report.target(f"share of its speed beside {EMBEDDING_CLIENTS} embedding clients", share, at_least=0.35)
