"""Whether a prompt past the context is cut without a word. The server's own count tells: a word is a token or more."""

from __future__ import annotations

import random
from string import ascii_lowercase

from trimtab.cli.probe.client import ProbeClient, RefusedError
from trimtab.cli.probe.findings import Finding

_CONTROL_WORDS = 100
_WORDS_PAST = 64
_COMMON_CONTEXT = 4096  # Tried where the real one is not known, or costs too much.


async def check_long_prompt(client: ProbeClient) -> Finding:
    """One trial, since it is costly and rounding has no part in it."""
    counts = (await client.ask(_prompt(_CONTROL_WORDS), 1)).prompt_tokens >= _CONTROL_WORDS
    context = (await client.upstream.describe(client.model)).context  # Ollama tells only once the model is loaded.
    prompt = _prompt((context or _COMMON_CONTEXT) + _WORDS_PAST)
    if not client.can_afford(prompt, 1):
        prompt = _prompt(_COMMON_CONTEXT + _WORDS_PAST)
    words = len(prompt.split())
    try:
        tokens = (await client.ask(prompt, 1)).prompt_tokens
    except RefusedError as error:
        return Finding("passed", f"for a prompt of {words} words, {error}")
    if not (counts and tokens):
        return Finding("unknown", "the server does not count a prompt's tokens")
    if tokens < words:
        return Finding("failed", f"a prompt of {words} words was cut to {tokens} tokens, with no error")
    return Finding("unknown", f"a prompt of {words} words was read whole, and no longer one was tried")


def _prompt(words: int) -> str:
    """Fresh each time, since some servers leave what they have cached out of the count."""
    return " ".join(random.choices(ascii_lowercase, k=words))
