"""2,000 mixed requests, a third of them dropped at a random moment: is memory flat, and every slot free?

The model is real, and the server is a process of its own, so that its memory is its alone.
"""

import asyncio
import random
import time
from collections import Counter

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from bench.report import table, target
from tests.serving import serve_process

REQUESTS, ROUNDS, CLIENTS = 2000, 5, 8
CHAT = [{"role": "user", "content": "Name a tree."}]


def some_request(rng):
    prompt, stream, length = f"Item {rng.randrange(50)} is", rng.random() < 0.5, rng.randint(1, 4)
    common = {"max_tokens": length, "stream": stream}
    return rng.choice(
        [
            ("/v1/completions", {"prompt": prompt, "top_p": 0.9, "logprobs": 5, **common}),
            ("/v1/completions", {"prompt": prompt, "n": 2, "stop": ["."], "dry_multiplier": 0.8, **common}),
            ("/v1/completions", {"prompt": prompt, "regex": f"[a-z]{{{rng.randint(1, 20)}}}", **common}),
            ("/v1/completions", {"prompt": prompt, "top_p": 0, **common}),
            ("/v1/chat/completions", {"messages": CHAT, "response_format": {"type": "json_object"}, **common}),
            ("/completion", {"prompt": prompt, "n_predict": length, "stream": stream}),
            ("/api/chat", {"messages": CHAT, "options": {"num_predict": length}, "stream": stream}),
            ("/generate", {"text": prompt, "sampling_params": {"max_new_tokens": length}, "stream": stream}),
        ]
    )


async def send(session, rng, outcomes):
    path, body = some_request(rng)
    patience = rng.uniform(0.001, 0.3) if rng.random() < 1 / 3 else 120
    try:
        async with asyncio.timeout(patience), session.post(path, json=body) as reply:
            await reply.read()
            outcomes[reply.status] += 1
    except TimeoutError:
        outcomes["dropped"] += 1


async def gauges(session):
    async with session.get("/metrics") as reply:
        families = text_string_to_metric_families(await reply.text())
    return {sample.name: sample.value for family in families for sample in family.samples}


async def soak(url):
    rng, outcomes, rows = random.Random(0), Counter(), []
    async with aiohttp.ClientSession(url) as session:

        async def client():
            for _ in range(REQUESTS // ROUNDS // CLIENTS):
                await send(session, rng, outcomes)

        for _ in range(ROUNDS):
            began = time.monotonic()
            await asyncio.gather(*(client() for _ in range(CLIENTS)))
            await asyncio.sleep(0.5)
            now = await gauges(session)
            busy = int(now["trimtab_running"] + now["trimtab_waiting"])
            memory = now.get("process_resident_memory_bytes", float("nan")) / 2**20
            rows.append([outcomes.total(), outcomes["dropped"], memory, busy, time.monotonic() - began])
    return rows, outcomes


def main():
    with serve_process(context=512) as (_, url):
        rows, outcomes = asyncio.run(soak(url))
    table("Soak", ["requests", "dropped", "resident MiB", "slots busy or awaited", "seconds"], rows)
    target("MiB gained after the first round", rows[-1][2] - rows[0][2], at_most=16)
    target("slots still busy", sum(row[3] for row in rows), at_most=0)
    target(
        "replies other than 200 and 400",
        outcomes.total() - sum(outcomes[key] for key in (200, 400, "dropped")),
        at_most=0,
    )
