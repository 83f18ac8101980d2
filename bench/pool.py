"""The pool of KV cache, with default settings: what it takes at rest, what it keeps, and what a full one changes."""

import sys
from concurrent.futures import ThreadPoolExecutor

import httpx

from bench import report, servers
from bench.models import GRANITE
from tests.conftest import SMOL

SERVE = [sys.executable, "-m", "trimtab", "serve"]
CONVERSATIONS = 12
SYSTEM = {"role": "system", "content": "You are a careful assistant, who answers in one sentence. " * 12}
SMALL_POOL = ["--memory", "145M", "--context", 256]  # What the weights leave of it holds one context.


def post(url, path, **body):
    return httpx.post(url + path, json=body, timeout=None, trust_env=False).raise_for_status().json()


def shares_reused(url):
    """For each conversation's second turn, how much of its first prompt needed no evaluation."""
    chats = [[SYSTEM, {"role": "user", "content": f"{n} is a number. Describe it."}] for n in range(CONVERSATIONS)]
    firsts = [post(url, "/v1/chat/completions", messages=chat, max_tokens=8) for chat in chats]
    for chat, first in zip(chats, firsts, strict=True):
        messages = [*chat, first["choices"][0]["message"], {"role": "user", "content": "Go on."}]
        usage = post(url, "/v1/chat/completions", messages=messages, max_tokens=1)["usage"]
        yield usage["prompt_tokens_details"]["cached_tokens"] / first["usage"]["prompt_tokens"]


def texts_that_changed(url):
    """Four requests at once, each of which fills the pool."""

    def text(seed):
        reply = post(url, "/v1/completions", prompt=f"Tale {seed}.", seed=seed, max_tokens=256, ignore_eos=True)
        return reply["choices"][0]["text"]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(text, range(4)))
    return sum(crowded != text(seed) for seed, crowded in enumerate(together))


def main():
    rows = []
    for model in (GRANITE, SMOL):
        with servers.started([*SERVE, model]) as server:
            context = httpx.get(f"{server.url}/v1/models", trust_env=False).json()["data"][0]["max_model_len"]
            rows.append([model, context, server.megabytes()])
            if model == SMOL:
                least_reused = min(shares_reused(server.url))
    report.table("At rest", ["model", "context", "MB"], rows)
    report.target("MB at rest, for the 135M", rows[-1][-1], at_most=500)
    report.target(f"least share of a prefix reused, of {CONVERSATIONS} on four slots", least_reused, at_least=1)
    with servers.running([*SERVE, SMOL, *SMALL_POOL]) as url:
        report.target("texts that a pool overcommitted four times changed", texts_that_changed(url), at_most=0)
