"""A reranking beside llama-server's, on one GGUF file. llama-server gives all its tokens the first segment."""

import time
from contextlib import ExitStack
from statistics import median

import httpx

import trimtab
from bench import report, servers
from bench.servers import LLAMA, TRIMTAB
from tests.embedding.rerank_reference import MS_MARCO

ROUNDS = 9
SENTENCE = "The harbour was quiet at dawn, and the fishermen sat on the wall, mending their nets. "
CASES = {"1 document of 20 tokens": (1, 1), "50 of 20": (50, 1), "20 of 100": (20, 5), "8 of 400": (8, 20)}


def milliseconds(client, url, count, sentences):
    body = {"query": "Who mends the nets?", "documents": [f"{n}. {SENTENCE * sentences}" for n in range(count)]}
    began = time.perf_counter()
    client.post(f"{url}/v1/rerank", json=body).raise_for_status()
    return 1000 * (time.perf_counter() - began)


def main(rounds=ROUNDS):
    with trimtab.load_reranker(MS_MARCO) as reranker:
        [file] = reranker.engine.info.files
    commands = servers.commands(TRIMTAB, LLAMA, model=file, slots=4, context=512)
    if LLAMA in commands:
        commands[LLAMA].append("--reranking")
    rows = []
    with ExitStack() as stack:
        client = stack.enter_context(httpx.Client(timeout=None, trust_env=False))
        urls = [stack.enter_context(servers.running(command)) for command in commands.values()]
        for name, case in CASES.items():
            _, *timed = [[milliseconds(client, url, *case) for url in urls] for _ in range(1 + rounds)]
            rows.append([name, *map(median, zip(*timed, strict=True))])
    report.table(f"Milliseconds for a reranking, on {servers.THREADS} threads", ["documents", *commands], rows)
    if LLAMA in commands:
        for name, ours, theirs in rows:
            report.target(f"{name}, over {LLAMA}", ours / theirs, at_most=1)
