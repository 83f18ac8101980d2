"""What the gateway adds to a request, and whether it holds 256 streams, against a stand-in for vLLM."""

import asyncio
import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from statistics import median, quantiles
from typing import NamedTuple

import aiohttp

from bench.report import table, target
from bench.upstream import MODEL

REQUESTS, SHORT = 1000, 16
STREAMS, LONG, GAP = 256, 100, 0.05


class Timed(NamedTuple):
    asked: float
    arrivals: list[float]
    delays: list[float]  # From the stand-in's sending each token.
    ended: float


@contextmanager
def _started(*command):
    """Yields the URL of a Python module that takes a port as its last argument."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with subprocess.Popen([sys.executable, "-m", *command, str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


async def _stream(session, url, tokens, gap=0.0):
    body = {"model": MODEL, "messages": [{"role": "user", "content": str(gap)}], "max_completion_tokens": tokens}
    body |= {"temperature": 0.7, "top_p": 0.9, "stop": ["\n\n"], "stream": True}
    asked, lines = time.time(), []
    async with session.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as response:
        async for line in response.content:
            lines.append((time.time(), line))
    ended = time.time()
    *events, last = ((at, line[6:]) for at, line in lines if line.startswith(b"data: "))
    texts = [(at, choice["delta"]["content"]) for at, data in events for choice in json.loads(data)["choices"]]
    texts = [(at, text) for at, several in texts for text in several.split()]
    assert (len(texts), last[1]) == (tokens, b"[DONE]\n")
    return Timed(asked, [at for at, _ in texts], [at - float(text) for at, text in texts], ended)


def _milliseconds(seconds):
    """The median and the 99th percentile."""
    return 1e3 * median(seconds), 1e3 * quantiles(seconds, n=100)[-1]


async def _latency(session, urls):
    rows, added = [], {}
    for tokens, title in ((1, "a whole reply of 1 token"), (SHORT, f"a whole reply of {SHORT} tokens, sent at once")):
        pairs = [[await _stream(session, url, tokens) for url in urls] for _ in range(50 + REQUESTS)][50:]
        direct, through = (_milliseconds([run.ended - run.asked for run in runs]) for runs in zip(*pairs, strict=True))
        added[title] = through[0] - direct[0]
        rows.append([title, *direct, *through, added[title]])
    header = ["ms", "direct, median", "p99", "gateway, median", "p99", "added, median"]
    table(f"Gateway: one streamed chat at a time, {REQUESTS} of each in turn", header, rows)
    for title, value in added.items():
        target(f"ms added to {title}", value, at_most=2)


async def _many(session, urls):
    rows = []
    for name, url in zip(("direct", "gateway"), urls, strict=True):
        runs = await asyncio.gather(*(_stream(session, url, LONG, GAP) for _ in range(STREAMS)))
        first_end = min(run.ended for run in runs)
        held = sum(run.arrivals[0] < first_end for run in runs)
        rate = STREAMS * LONG / (max(run.ended for run in runs) - min(run.asked for run in runs))
        rows.append([name, held, rate, *_milliseconds([delay for run in runs for delay in run.delays])])
    header = ["", "held at once", "tokens/s", "a token's delay, median ms", "p99"]
    table(f"Gateway: {STREAMS} streams of {LONG} tokens, {1e3 * GAP:.0f} ms apart", header, rows)
    target("streams held at once, each complete", held, at_least=STREAMS)
    target("ms by which a token is delayed, at the median", rows[-1][3], at_most=10)


async def _measure(*urls):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await _latency(session, urls)
        await _many(session, urls)


def main():
    with (
        _started("bench.upstream") as upstream,
        _started("trimtab", "serve", "--upstream", upstream, "--upstream-dialect", "vllm", "--port") as gateway,
    ):
        asyncio.run(_measure(upstream, gateway))
