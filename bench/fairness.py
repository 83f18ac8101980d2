"""Beside a request at each documented limit: how long does a running stream pause, and a newcomer wait?

The model is real, and the server is a process of its own. A stream's usual gap is its median with the server to
itself, just before. A newcomer is a one-token request, sent once the large one holds its slots. Its wait is counted in
the stream's tokens, which are the scheduler's steps.
"""

import asyncio
import io
import itertools
import json
import random
import string
import time
from statistics import median

import aiohttp

from bench.models import SMOL_1_7B, trained_model
from bench.report import table, target
from bench.soak import gauges
from tests.conftest import SMOL
from tests.serving import serve_process
from trimtab.server.limits import Limits

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
LIMITS = Limits()
VOCABULARY = 49_152
LENGTH = 8  # Tokens in each choice of a large request, and so the most steps until a slot is free.
OWN_STEPS = 6  # To prefill the choice that holds a slot, and then the newcomer, and to send its reply.
WATCHED_SECONDS = 3  # For which a large request is watched, unless it ends sooner.
ROUNDS = 3  # The median round counts, since the machine has pauses of its own.
WATCHED_TO_THE_END = ("the context", "the context, scored")  # Their tokens grow dearer as they go.
ENGINE_BOUND = ("n", "prompts", "choices", *WATCHED_TO_THE_END)
# Common words at random, so that each step gives one token: no draft is accepted, and no character is split.
ENDLESS = {"prompt": "Hi", "allowed_tokens": list(range(1000, 2000)), "temperature": 5, "max_tokens": 100_000}


def words(chance, count, length):
    return ["".join(chance.choices(string.ascii_lowercase, k=length)) for _ in range(count)]


def large_requests(chance, context):
    """By the limit's name, what makes a route and a body that no cache has seen."""

    def ids(count):
        return [chance.randrange(1000, VOCABULARY) for _ in range(count)]

    def text(**fields):
        return TEXT, {"prompt": ids(8), "max_tokens": LENGTH, "ignore_eos": True, **fields}

    def prompts(length=8):
        return [ids(length) for _ in range(LIMITS.prompts)]

    def breakers():
        return {"dry_multiplier": 0.8, "dry_sequence_breakers": words(chance, LIMITS.stops, 3)}

    def biases():
        return {"logit_bias": {str(token): chance.choice((-1, 1)) for token in range(VOCABULARY)}}

    def chat(messages):
        return CHAT, {"messages": messages, "max_tokens": LENGTH}

    echoed = LIMITS.reply_tokens // (LIMITS.n * 21)
    return {
        "n": lambda: text(n=LIMITS.n),
        "n, one token each": lambda: text(n=LIMITS.n, max_tokens=1),
        "prompts": lambda: text(prompt=prompts()),
        "choices": lambda: text(prompt=prompts(), n=LIMITS.choices // LIMITS.prompts),
        "the context": lambda: text(prompt=ids(context - LENGTH)),
        "the context, scored": lambda: text(prompt=ids(context - LENGTH), echo=True, logprobs=5),
        "a reply": lambda: text(prompt=ids(echoed), echo=True, logprobs=20, n=LIMITS.n, max_tokens=0),
        "stops": lambda: text(stop=words(chance, LIMITS.stops, LIMITS.stop_length), n=LIMITS.n),
        "DRY breakers": lambda: text(**breakers(), n=LIMITS.n),
        "banned phrases": lambda: text(banned_phrases=words(chance, LIMITS.phrases, 8), n=LIMITS.n),
        "a bias on every token": lambda: text(**biases(), n=LIMITS.n),
        "breakers and biases, for every prompt": lambda: text(**breakers(), **biases(), prompt=prompts()),
        "a choice list": lambda: text(choice=words(chance, LIMITS.grammar_size // 128, 124), ignore_eos=False),
        "messages": lambda: chat([{"role": "user", "content": ""}] * LIMITS.messages),
        "tokenizing": lambda: ("/tokenize", {"content": " ".join(words(chance, LIMITS.tokenize_size // 8, 7))}),
        "a body": lambda: text(metadata="x" * (LIMITS.body_bytes - 1000)),
    }


class Watched:
    """A stream that keeps running. A fast one sends several tokens at once, so its gaps are between its deliveries."""

    def __init__(self):
        self.deliveries = []
        self.tokens = 0

    async def read(self, session):
        async with session.post(TEXT, json=ENDLESS | {"stream": True}) as reply:
            async for data in reply.content.iter_any():
                self.deliveries.append(time.perf_counter())
                self.tokens += data.count(b"data:")

    async def gaps(self, during):
        """Those that overlap the awaitable."""
        first = len(self.deliveries) - 1
        await during
        await self.delivers(1)
        return [later - earlier for earlier, later in itertools.pairwise(self.deliveries[first:])]

    async def delivers(self, count):
        wanted = len(self.deliveries) + count
        async with asyncio.timeout(120):
            while len(self.deliveries) < wanted:
                await asyncio.sleep(0.02)


async def post(session, path, data):
    async with session.post(path, data=data) as reply:
        text = await reply.text()
    assert reply.status == 200 or "context" in text, text  # 16,384 messages do not fit a small model.


async def beside(session, path, body, to_the_end):
    """The stream's usual gap, its longest pause in those, and the tokens that it got while a newcomer waited."""
    data = io.BytesIO(json.dumps(body).encode())
    stream = Watched()
    waited = []

    async def disturb():
        large = asyncio.create_task(post(session, path, data))
        await asyncio.wait([large], timeout=WATCHED_SECONDS / 2)
        before = stream.tokens
        await post(session, TEXT, json.dumps({"prompt": "Hi", "max_tokens": 1}))
        waited.append(stream.tokens - before)
        await asyncio.wait([large], timeout=None if to_the_end else WATCHED_SECONDS / 2)
        if not large.cancel():
            large.result()

    reader = asyncio.create_task(stream.read(session))
    await stream.delivers(5)
    usual = median(await stream.gaps(stream.delivers(20)))
    longest = max(await stream.gaps(disturb()))
    reader.cancel()
    while (now := await gauges(session))["trimtab_running"] + now["trimtab_waiting"]:
        await asyncio.sleep(0.05)
    return 1000 * usual, longest / usual, waited[0]


async def measure(url, requests):
    rows = []
    async with aiohttp.ClientSession(url) as session:
        for name, make in requests.items():
            results = [await beside(session, *make(), name in WATCHED_TO_THE_END) for _ in range(ROUNDS)]
            rows.append([name, *map(median, zip(*results, strict=True))])
    return rows


def show(title, model, context, names=None):
    requests = large_requests(random.Random(0), context)
    with serve_process(model=model, context=context) as (_, url):
        time.sleep(2)  # In its first lull, a server indexes the vocabulary for constraints.
        rows = asyncio.run(measure(url, {name: requests[name] for name in names or requests}))
    header = ["at the limit of", "usual gap, ms", "longest pause, in usual gaps", "newcomer's wait, in steps"]
    table(f"Beside a large request: {title}", header, rows)
    target(f"{title}: the longest pause, in usual gaps", max(row[2] for row in rows), at_most=5)
    target(f"{title}: a newcomer's longest wait, in steps", max(row[3] for row in rows), at_most=LENGTH + OWN_STEPS)


def main():
    show("SmolLM2-135M", SMOL, 4096)
    # The small model's tokens go out several at a time, which would hide a slow step.
    show("SmolLM2-1.7B, Q4_K_M", trained_model(SMOL_1_7B), 1024, ENGINE_BOUND)
