"""Every limit of the server. Flags, variables and the table in docs/server.md derive from these."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from trimtab.core.request import Chat, Request
from trimtab.errors import OverloadedError, RequestError, bad_field
from trimtab.knobs import CONSTRAINTS, Knobs
from trimtab.knobs.knobs import ID_KNOBS


def _limit(default: int, counts: str) -> Any:
    return field(default=default, metadata={"counts": counts})


@dataclass(frozen=True)
class Limits:
    body_bytes: int = _limit(8 * 2**20, "Bytes in a request's body.")
    held_bytes: int = _limit(128 * 2**20, "Bytes in the bodies of all unfinished requests.")
    stored_bytes: int = _limit(256 * 2**20, "Bytes of stored responses. Past it, the least recently used go.")
    json_depth: int = _limit(128, "Levels of nesting in a body, and so in a schema.")
    grammar_size: int = _limit(2**19, "Characters in a schema, regex, grammar or choice list, or in all tools.")
    grammar_seconds: int = _limit(2, "Seconds of processor time to compile one constraint.")
    stops: int = _limit(256, "Stop strings, and likewise DRY's sequence breakers.")
    phrases: int = _limit(16_384, "Banned phrases.")
    stop_length: int = _limit(1024, "Characters in one stop string, breaker or banned phrase.")
    token_ids: int = _limit(2**18, "Biases, and likewise the ids in any other knob.")
    messages: int = _limit(16_384, "Messages in a chat.")
    tokenize_size: int = _limit(2**20, "Characters to tokenize, or ids to detokenize, outside a plain prompt.")
    n: int = _limit(128, "Choices for one prompt.")
    prompts: int = _limit(512, "Prompts in one request.")
    texts: int = _limit(2048, "Texts to embed in one request.")
    choices: int = _limit(2048, "Choices in one request, over all of its prompts.")
    queue: int = _limit(1024, "Prompts waiting for a slot; in a gateway, requests in flight.")
    reply_tokens: int = _limit(
        2_000_000, "Tokens and their alternatives in a reply that is not streamed, or in an echo."
    )
    unread_tokens: int = _limit(100_000, "Tokens and their alternatives that a stream's reader may fall behind by.")
    stall_seconds: int = _limit(60, "Seconds for a client to send its headers, then its body, or to read on.")

    def __post_init__(self) -> None:
        for limit in fields(self):
            if type(value := getattr(self, limit.name)) is not int or value < 1:
                raise bad_field(flag_for(limit.name), value, "must be an integer ≥ 1")

    def hold(self, name: str, size: int, what: str, *, param: str | None = None, status: int = 400) -> None:
        """Raise if `size` is past the named limit. `what` says the size, as in "stop has {} entries"."""
        if size > (most := getattr(self, name)):
            message = f"{what.format(size)}; this server's limit is {most} ({flag_for(name)})"
            raise RequestError(message, param=param, code="limit_exceeded", status=status)

    def check_queue(self, prompts: int, *, waiting_prompts: int, waiting_requests: int) -> None:
        """A full queue still takes a request that asks for no more than an equal share, so batches shut nobody out."""
        share = self.queue // (waiting_requests + 1)
        if waiting_prompts >= self.queue and prompts > share:
            raise OverloadedError(f"the queue is full, at {self.queue} prompts ({flag_for('queue')})")

    def check(self, requests: Sequence[Request]) -> None:
        for knobs in {id(request.knobs): request.knobs for request in requests}.values():
            for each in (knobs, *map(knobs.for_stage, knobs.stages)):
                for knob, name, size, what in _sizes(each):
                    spelt = each.spelling(knob)
                    self.hold(name, size, f"{spelt} {what}", param=spelt)
        self.hold("choices", sum(request.knobs.n for request in requests), "the request has {} choices", param="n")
        for chat in (request.prompt for request in requests if isinstance(request.prompt, Chat)):
            self.hold("messages", len(chat.messages), "the chat has {} messages", param="messages")
            if chat.tools:
                self.hold("grammar_size", len(json.dumps(chat.tools.tools)), "tools have {} characters", param="tools")


def flag_for(limit: str) -> str:
    return f"--limit-{limit.replace('_', '-')}"


def _sizes(knobs: Knobs) -> Iterator[tuple[str, str, int, str]]:
    """Each knob that can be large: its name, its limit's name, its size, and words for that."""
    yield "n", "n", knobs.n, "asks for {} choices"
    for knob, name in (("stop", "stops"), ("dry_sequence_breakers", "stops"), ("banned_phrases", "phrases")):
        texts = getattr(knobs, knob)
        yield knob, name, len(texts), "has {} entries"
        yield knob, "stop_length", max(map(len, texts), default=0), "has an entry of length {}"
    for knob in ID_KNOBS:
        yield knob, "token_ids", len(getattr(knobs, knob) or ()), "has {} entries"
    for knob in CONSTRAINTS:
        if (value := getattr(knobs, knob)) is not None:
            yield knob, "grammar_size", len(value if isinstance(value, str) else json.dumps(value)), "has {} characters"


def nesting(value: object) -> int:
    """How many containers deep JSON goes."""
    depth, level = 0, [value]
    while containers := [each for each in level if type(each) in (list, dict)]:
        depth += 1
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]  # type: ignore[attr-defined]
    return depth
