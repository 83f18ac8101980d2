"""Tokens a second and time to first token, streamed, beside llama.cpp's own servers and a bare decode loop.

Each round gives every server the same fresh prompts, one after another and in a turning order, so that a slow spell of
the machine falls on all alike. A rate counts from the first request sent to the last token received, prompts included.
"""

import asyncio
import itertools
import json
import time
from collections import defaultdict, deque
from contextlib import ExitStack, closing
from statistics import median

import aiohttp
from llama_cpp.llama_grammar import json_schema_to_gbnf

from bench import report, servers
from bench.servers import FAST, LLAMA, PYTHON, TRIMTAB
from trimtab.engines.llamacpp.context import Context
from trimtab.engines.llamacpp.weights import Weights
from trimtab.engines.protocol import Run

BARE, TOKENS = "bare loop", 48
ROUNDS = {1: 32, 8: 16}  # For each number of clients.
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "town": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "town", "age"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 10}  # So that no reply ends early.
DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
SETTINGS = {
    "llama.cpp's defaults": DEFAULTS | {"ignore_eos": True},
    "top-p alone": DEFAULTS | {"top_k": 0, "min_p": 0.0, "ignore_eos": True},
    "JSON schema": DEFAULTS | {"json_schema": PEOPLE},
}
_SETTLE = 0.03  # Seconds, in which the last one's threads stop spinning.
_serials = itertools.count(100)


def fresh_prompt():
    """The serial number comes first, its fastest digit leading, so that no cache has the prompt."""
    return f"{str(next(_serials))[::-1]}. The people of the valley, as they were listed in the parish records:"


def body_for(server, settings, prompt, seed):
    body = {"prompt": prompt, "seed": seed, "max_tokens": TOKENS, "stream": True, **settings}
    if server == PYTHON and "json_schema" in body:
        body["grammar"] = json_schema_to_gbnf(json.dumps(body.pop("json_schema")))
    return body | {"stream_options": {"include_usage": True}}


async def stream(session, body):
    """Only keeps what arrives, and when, since the client shares its cores with the server."""
    async with session.post("/v1/completions", json=body, raise_for_status=True) as reply:
        return [(time.perf_counter(), data) async for data in reply.content.iter_any()]


def read(arrivals):
    """How many tokens came, and when the first did."""
    texts, usage, rest = [], None, b""
    for moment, data in arrivals:
        *lines, rest = (rest + data).split(b"\n")
        for event in (json.loads(line[6:]) for line in lines if line.startswith(b"data: {")):
            usage = event.get("usage") or usage
            texts += [moment for choice in event["choices"] if choice["text"]]
    return usage["completion_tokens"] if usage else len(texts), texts[0]


async def serve_round(url, bodies):
    async with aiohttp.ClientSession(url) as session:
        began = time.perf_counter()
        replies = await asyncio.gather(*(stream(session, body) for body in bodies))
        seconds = time.perf_counter() - began
    counts, firsts = zip(*map(read, replies), strict=True)
    return sum(counts) / seconds, 1000 * (median(firsts) - began)


def bare_round(context, prompts):
    """The same evaluations with llama.cpp's default settings, and no sampling, text or HTTP."""
    began = time.perf_counter()
    context.evaluate([Run(row, 0, prompt) for row, prompt in enumerate(prompts)])
    first = time.perf_counter()
    for index in range(TOKENS - 1):
        context.evaluate([Run(row, len(prompt) + index, [100]) for row, prompt in enumerate(prompts)])
    seconds = time.perf_counter() - began
    for row in range(len(prompts)):
        context.truncate(row, 0)
    return len(prompts) * TOKENS / seconds, 1000 * (first - began)


def measure(urls, context, encode):
    """Each round's rate and first-token time, by clients, setting and server."""
    rounds = defaultdict(list)
    for clients, count in ROUNDS.items():
        for index, (setting, knobs) in itertools.product(range(count), SETTINGS.items()):
            prompts = [fresh_prompt() for _ in range(clients)]
            order = deque([BARE, *(server for server in urls if server != PYTHON)])
            order.rotate(index)
            for server in [*order, *({PYTHON} & urls.keys() if index < 3 / clients else ())]:  # That one is slow.
                bodies = [body_for(server, knobs, prompt, index + row) for row, prompt in enumerate(prompts)]
                time.sleep(_SETTLE)
                rounds[clients, setting, server].append(
                    bare_round(context, [*map(encode, prompts)])
                    if server == BARE
                    else asyncio.run(serve_round(urls[server], bodies))
                )
    return rounds


def show(rounds, names):
    cases = list(itertools.product(ROUNDS, SETTINGS))
    for part, title in enumerate(("Tokens a second", "Milliseconds to the first token")):
        rows = [[*case, *(median(each[part] for each in rounds[*case, name]) for name in names)] for case in cases]
        report.table(f"{title}, on {servers.THREADS} threads", ["clients", "sampling", *names], rows)

    def ratios(case, ours, theirs):
        return [a[0] / b[0] for a, b in zip(rounds[*case, ours], rounds[*case, theirs], strict=True)]

    def ratio(case, ours, theirs):
        return median(ratios(case, ours, theirs))

    pairs = [(ours, theirs) for theirs in (BARE, LLAMA) if theirs in names for ours in (FAST, TRIMTAB)]
    pairs.append((TRIMTAB, FAST))
    rows = [[*case, *(report.with_error(ratios(case, *pair)) for pair in pairs)] for case in cases]
    header = ["clients", "sampling", *(" ÷ ".join(pair) for pair in pairs)]
    report.table("Speed ratios within a round; the last is the cost of repeatability", header, rows)
    for case in cases:
        label, level = f"{FAST}, {case[1]}, {case[0]} at once", SETTINGS[case[1]] == DEFAULTS | {"ignore_eos": True}
        report.target(f"{label}, over the {BARE}", ratio(case, FAST, BARE), at_least=0.92)
        if LLAMA in names:
            report.target(f"{label}, over {LLAMA}", ratio(case, FAST, LLAMA), at_least=0.98 if level else 1.0)


def main():
    with ExitStack() as stack:
        commands = servers.commands(TRIMTAB, FAST, LLAMA, PYTHON)
        urls = {name: stack.enter_context(servers.running(command)) for name, command in commands.items()}
        weights = stack.enter_context(closing(Weights([servers.model_file()])))
        sizes = servers.SLOTS, servers.CONTEXT, 512, servers.THREADS
        context = stack.enter_context(closing(Context(weights, *sizes, separate=False)))
        bare_round(context, [weights.tokenizer.encode(fresh_prompt())])
        for (server, url), knobs in itertools.product(urls.items(), SETTINGS.values()):
            asyncio.run(serve_round(url, [body_for(server, knobs | {"max_tokens": 8}, fresh_prompt(), 0)]))
        show(measure(urls, context, weights.tokenizer.encode), [*urls, BARE])
