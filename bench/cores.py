"""A stream's speed with the default threads, where it must share the cores."""

import secrets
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


def share_beside(model, clients, path, body):
    """Of the stream's speed, while so many clients keep a second model busy."""
    done = threading.Event()

    def ask(client):
        client.post(path, json=body | {"model": "other", "cache_salt": secrets.token_hex()}).raise_for_status()

    def keep_asking(client):
        while not done.is_set():
            ask(client)

    with servers.running([*SERVE, f"other={model}"]) as url, httpx.Client(base_url=url, timeout=None) as client:
        ask(client)
        alone = median(rate(url) for _ in range(3))
        with ThreadPoolExecutor(clients) as pool:
            asking = [pool.submit(keep_asking, client) for _ in range(clients)]
            try:
                time.sleep(1)
                beside = median(rate(url) for _ in range(3))
            finally:
                done.set()
    for future in asking:
        future.result()
    return beside / alone


def main():
    idle = over_fixed_threads(servers.THREADS, nullcontext())
    report.target("speed on idle cores, over a thread for each", idle, at_least=0.95)
    busy = over_fixed_threads(1, a_busy_process())
    report.target("speed beside a busy process, over one thread's", busy, at_least=0.9)
    share = share_beside(EMBEDDER, EMBEDDING_CLIENTS, "/v1/embeddings", {"input": ["A kitten naps. " * 40] * 4})
    report.target(f"share of its speed beside {EMBEDDING_CLIENTS} embedding clients", share, at_least=0.35)
    share = share_beside(SMOL, 1, "/v1/completions", {"prompt": " rain" * 1500, "max_tokens": 1})
    report.target("share of its speed beside another model's long prompts", share, at_least=0.35)
