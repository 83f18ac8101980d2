"""The pool of KV cache, with default settings: what it takes at rest, what it keeps, and what a full one changes."""

import sys
from concurrent.futures import ThreadPoolExecutor

import httpx

from bench import report, servers
from bench.models import GRANITE, SMOL_3, trained_model
from tests.conftest import SMOL
from trimtab.local.engines.account import OWN_BYTES
from trimtab.local.engines.needs import language_need
from trimtab.local.engines.protocol import EngineOptions

SERVE = [sys.executable, "-m", "trimtab", "serve"]
CONVERSATIONS = 12
SYSTEM = {"role": "system", "content": "You are a careful assistant, who answers in one sentence. " * 12}
LONG_PROMPT = 1024
SMOL_3_TOKEN_MB = 36 * 4 * 128 * 2 * 2 / 1e6  # Layers, heads and their size, for keys and values of 16 bits.


def post(url, path, **body):
    return httpx.post(url + path, json=body, timeout=None, trust_env=False).raise_for_status().json()


def context_of(url):
    return httpx.get(f"{url}/v1/models", trust_env=False).json()["data"][0]["max_model_len"]


def memory_for(context, models=1):
    """Flags under which so many copies of the 135M fit, each with a pool of one context."""
    need = language_need(SMOL, EngineOptions(context=context))
    return ["--context", context, "--memory", OWN_BYTES + int(models * need.size)]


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


def long_context(tokens=LONG_PROMPT):
    file = trained_model(SMOL_3, "Q4_0")
    with servers.started([*SERVE, file]) as server:
        context = context_of(server.url)
        post(server.url, "/v1/completions", prompt="Hi", max_tokens=1)  # It reads all the weights.
        before = server.megabytes()
        post(server.url, "/v1/completions", prompt=list(range(1000, 1000 + tokens)), max_tokens=1)
        growth = server.megabytes() - before
    beyond_weights = before - file.stat().st_size / 1e6
    header = ["context", "its cache when full", "taken beyond the weights", f"and for {tokens} tokens"]
    report.table(f"{SMOL_3}, in MB", header, [[context, context * SMOL_3_TOKEN_MB, beyond_weights, growth]])
    report.target("its default context", context, at_least=65_536)
    report.target("MB beyond the weights, before a prompt", beyond_weights, at_most=500)
    report.target("MB that the prompt takes beyond its keys and values", growth - tokens * SMOL_3_TOKEN_MB, at_most=64)


def within_a_limit(context=LONG_PROMPT):
    """Three models take turns in the memory for two, and each fills its pool."""
    flags = memory_for(context, models=2.05)
    with servers.started([*SERVE, *(f"{name}={SMOL}" for name in "abc"), *flags]) as server:
        for name in "abca":
            post(server.url, "/v1/completions", model=name, prompt=list(range(1000, 999 + context)), max_tokens=1)
        loaded = httpx.get(f"{server.url}/api/ps", trust_env=False).json()["models"]
        peak, limit = server.megabytes(), flags[-1] / 1024e3
    report.table("Three models in the memory for two", ["--memory, MB", "peak", "loaded"], [[limit, peak, len(loaded)]])
    report.target("peak memory over the limit", peak / limit, at_most=1)


def main():
    rows = []
    for model in (GRANITE, SMOL):
        with servers.started([*SERVE, model]) as server:
            rows.append([model, context_of(server.url), server.megabytes()])
            if model == SMOL:
                least_reused = min(shares_reused(server.url))
    report.table("At rest", ["model", "context", "MB"], rows)
    report.target("MB at rest, for the 135M", rows[-1][-1], at_most=500)
    report.target(f"least share of a prefix reused, of {CONVERSATIONS} on four slots", least_reused, at_least=1)
    with servers.running([*SERVE, SMOL, *memory_for(256)]) as url:
        report.target("texts that a pool overcommitted four times changed", texts_that_changed(url), at_most=0)
    long_context()
    within_a_limit()
