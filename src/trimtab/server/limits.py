"""Every limit of the server. Flags, variables and their help derive from these."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from trimtab.constraints import COMPILE_SECONDS
from trimtab.core.request import Chat, Request
from trimtab.errors import RequestError, bad_field
from trimtab.knobs import CONSTRAINTS, Knobs
from trimtab.knobs.knobs import ID_KNOBS

_LIMITS_OF_TEXT_LISTS = {"stop": "stops", "dry_sequence_breakers": "stops", "banned_phrases": "phrases"}


def _limit(default: int, counts: str) -> Any:
    return field(default=default, metadata={"counts": counts})


@dataclass(frozen=True)
class Limits:
    body_bytes: int = _limit(32 * 2**20, "Bytes in a request's body.")
    held_bytes: int = _limit(128 * 2**20, "Bytes in the bodies of all unfinished requests.")
    stored_bytes: int = _limit(256 * 2**20, "Bytes of stored responses. Past it, the least recently used go.")
    json_depth: int = _limit(128, "Levels of nesting in a body, and so in a schema.")
    grammar_size: int = _limit(2**19, "Characters in a schema, regex, grammar or choice list, or in all tools.")
    grammar_seconds: int = _limit(COMPILE_SECONDS, "Seconds of processor time to compile one constraint.")
    stops: int = _limit(256, "Stop strings, and likewise DRY's sequence breakers.")
    phrases: int = _limit(16_384, "Banned phrases.")
    stop_length: int = _limit(1024, "Characters in one stop string, breaker or banned phrase.")
    token_ids: int = _limit(2**18, "Biases, and likewise the ids in any other knob.")
    messages: int = _limit(16_384, "Messages in a chat.")
    pictures: int = _limit(100, "Pictures in a prompt.")
    pixels: int = _limit(2**26, "Pixels in one picture.")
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
            value = getattr(self, limit.name)
            if type(value) is not int or value < 1:
                raise bad_field(flag_for(limit.name), value, "must be an integer ≥ 1")

    def enforce(self, name: str, size: int, what: str, *, param: str | None = None, status: int = 400) -> None:
        """Raise if `size` is past the named limit. `what` says the size, as in "stop has {} entries"."""
        most = getattr(self, name)
        if size > most:
            message = f"{what.format(size)}; this server's limit is {most} ({flag_for(name)})"
            raise RequestError(message, param=param, code="limit_exceeded", status=status)

    def check(self, requests: Sequence[Request]) -> None:
        distinct_knobs = {id(request.knobs): request.knobs for request in requests}  # Prompts often share theirs.
        for knobs in distinct_knobs.values():
            self._check_knobs(knobs)
            for stage in knobs.stages:
                self._check_knobs(knobs.for_stage(stage))
        choices = sum(request.knobs.n for request in requests)
        self.enforce("choices", choices, "the request has {} choices", param="n")
        for request in requests:
            if isinstance(request.prompt, Chat):
                self._check_chat(request.prompt)
            self.enforce("pictures", len(request.pictures), "the prompt has {} pictures", param="messages")
            for picture in request.pictures:
                what = f"the picture at {picture.where} has {{}} pixels"
                self.enforce("pixels", picture.pixel_count, what, param=picture.where)

    def _check_knobs(self, knobs: Knobs) -> None:
        def enforce(limit: str, knob: str, size: int, what: str) -> None:
            spelt = knobs.spelling(knob)
            self.enforce(limit, size, f"{spelt} {what}", param=spelt)

        for knob in knobs.given:
            value = getattr(knobs, knob)
            if knob == "n":
                enforce("n", knob, value, "asks for {} choices")
            elif knob in _LIMITS_OF_TEXT_LISTS:
                enforce(_LIMITS_OF_TEXT_LISTS[knob], knob, len(value), "has {} entries")
                enforce("stop_length", knob, max(map(len, value), default=0), "has an entry of length {}")
            elif knob in ID_KNOBS:
                enforce("token_ids", knob, len(value), "has {} entries")
            elif knob in CONSTRAINTS:
                text = value if isinstance(value, str) else json.dumps(value)
                enforce("grammar_size", knob, len(text), "has {} characters")

    def _check_chat(self, chat: Chat) -> None:
        self.enforce("messages", len(chat.messages), "the chat has {} messages", param="messages")
        if chat.tools:
            self.enforce("grammar_size", len(json.dumps(chat.tools.tools)), "tools have {} characters", param="tools")


def is_past_share(asked: int, room: int, other_requests: int) -> bool:
    """A full queue still takes a request that asks for no more than an equal share, so batches shut nobody out."""
    return asked > room // (other_requests + 1)


def flag_for(limit: str) -> str:
    return f"--limit-{limit.replace('_', '-')}"


def nesting(value: object) -> int:
    """How many containers deep JSON goes."""
    depth = 0
    level = [value]
    while containers := [item for item in level if isinstance(item, (list, dict))]:
        depth += 1
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    return depth
