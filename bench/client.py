"""Timed streams against any server of OpenAI's API."""

import asyncio
import itertools
import json
import time
from collections import deque
from statistics import median
from typing import NamedTuple

import aiohttp

_SETTLE = 0.05  # Seconds, in which the last server's threads stop spinning.
_callers = itertools.count()


class Timed(NamedTuple):
    """Requests that were sent together."""

    texts: list[str]
    tokens: int
    seconds: float  # From sending them to the last token,
    first_seconds: float  # and to the median first token.

    @property
    def rate(self):
        return self.tokens / self.seconds

    @property
    def decode_rate(self):
        """For one request: tokens a second after the first."""
        return (self.tokens - 1) / (self.seconds - self.first_seconds)


def timed(url, bodies):
    """Each request is from a new user, so that no earlier reply serves as its draft."""
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    time.sleep(_SETTLE)
    return asyncio.run(_together(url, [body | streamed | {"user": str(next(_callers))} for body in bodies]))


def in_turn(names, number):
    """The order for a round. It turns, so that a slow spell of the machine falls on all alike."""
    order = deque(names)
    order.rotate(number)
    return list(order)


async def _together(url, bodies):
    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as session:
        began = time.perf_counter()
        replies = await asyncio.gather(*(_arrivals(session, body) for body in bodies))
        seconds = time.perf_counter() - began
    texts, counts, firsts = zip(*map(_read, replies), strict=True)
    return Timed(list(texts), sum(counts), seconds, median(firsts) - began)


async def _arrivals(session, body):
    """Only keeps what arrives, and when, since the client shares its cores with the server."""
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    async with session.post(path, json=body, raise_for_status=True) as reply:
        return [(time.perf_counter(), data) async for data in reply.content.iter_any()]


def _read(arrivals):
    """The text, its tokens, and when it began."""
    pieces, usage, rest = [], None, b""
    for moment, data in arrivals:
        *lines, rest = (rest + data).split(b"\n")
        for event in (json.loads(line[6:]) for line in lines if line.startswith(b"data: {")):
            usage = event.get("usage") or usage
            for choice in event["choices"]:
                if text := choice.get("text") or choice.get("delta", {}).get("content"):
                    pieces.append((moment, text))
    return "".join(text for _, text in pieces), usage["completion_tokens"], pieces[0][0]
