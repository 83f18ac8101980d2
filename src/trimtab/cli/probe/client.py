"""Asking an endpoint in its own API's words, within a budget."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from trimtab.apis.api import Api
from trimtab.apis.body import Json
from trimtab.apis.dialect import Dialect
from trimtab.apis.openai.knobs import COMPLETIONS_PATH
from trimtab.apis.rows import Field
from trimtab.apis.upstream import NOT_FOUND, UpstreamEvent, is_error
from trimtab.apis.writing import Translation, write_request
from trimtab.cli.endpoints import KEY_VARIABLE, NoReplyError, RemoteEndpoint, Response
from trimtab.cli.probe.findings import MAX_REQUESTS, MAX_TOKENS, ProbeExchange
from trimtab.core.request import Chat, Request
from trimtab.errors import RequestError, TrimtabError, UpstreamError
from trimtab.knobs import KNOBS, Knobs

_REFUSING = (400, 413, 422, 501)
_BUSY = 429
_GREETING = "Say hello."
_SHORTEST_SECRET = 8  # A shorter key is a dummy, and may be part of any word.
_LONGEST_QUOTE = 300


class RefusedError(TrimtabError):
    def __init__(self, message: str, knobs: Json) -> None:
        super().__init__(message)
        self.knobs = knobs


@dataclass
class ProbeBudget:
    max_requests: int = MAX_REQUESTS
    max_tokens: int = MAX_TOKENS
    requests: int = 0
    tokens: int = 0

    def reserve(self, tokens: int) -> None:
        if self.requests >= self.max_requests or self.tokens + tokens > self.max_tokens:
            raise TrimtabError(f"the budget of {self.max_requests} requests and {self.max_tokens} tokens ran out")
        self.requests += 1
        self.tokens += tokens


@dataclass(frozen=True)
class ProbeReply:
    """Of the first choice. A count is 0 if the server gives none."""

    reasoning: str
    answer: str
    is_cut: bool  # By the length limit.
    has_logprobs: bool
    choices: int
    prompt_tokens: int
    output_tokens: int
    reasoning_tokens: int

    @property
    def text(self) -> str:
        return self.reasoning + self.answer


class ProbeClient:
    """A question is asked once and remembered, so that experiments share their controls."""

    def __init__(self, endpoint: RemoteEndpoint, api: Api, budget: ProbeBudget, *, raw: bool) -> None:
        assert api.upstream is not None
        if raw and all(target.path != COMPLETIONS_PATH for target in api.targets):
            raise RequestError(f"raw prompts go to {COMPLETIONS_PATH}, so they need the dialect openai, vllm or sglang")
        self.api = api
        self.target = api.target(COMPLETIONS_PATH) if raw else api.target_for(Chat([]))
        self.upstream = api.upstream(api, self._fetch)
        self.budget = budget
        self.model: str | None = None
        self.accepted: set[str] = set()  # The knobs that have been in a request that was answered.
        self.exchanges: list[ProbeExchange] = []
        self._endpoint = endpoint
        self._raw = raw
        self._replies: dict[str, ProbeReply] = {}
        self._taken: dict[str, bool] = {}
        self._variables: Json = {}
        self._limit_field = "max_tokens" if api.name == "openai" else None  # More imitators know that name.
        self._template_tokens = 0

    async def begin(self, model: str | None) -> None:
        """Learn the name of the length limit, and turn reasoning off if it can be, since replies are short."""
        self.model = (await self.upstream.describe(model)).name
        try:
            reply = await self.ask(_GREETING, 4)
        except RefusedError as error:
            if "max_tokens" not in str(error):
                raise
            self._limit_field = None
            reply = await self.ask(_GREETING, 4)
        self._template_tokens = reply.prompt_tokens
        if not self._raw and not reply.answer.strip():
            self._variables = {"enable_thinking": False}
            if not await self.takes():
                self._variables = {}

    def field_of(self, knob: str) -> str:
        if knob == "max_output_tokens" and self._limit_field:
            return self._limit_field
        return _as_asked(self.target).knobs[knob].name

    def can_afford(self, prompt: str, limit: int) -> bool:
        return self.budget.tokens + self._most_tokens(prompt, limit) <= self.budget.max_tokens

    async def ask(self, prompt: str, limit: int, *, take: int = 0, stream: bool = False, **knobs: Any) -> ProbeReply:
        """Another `take` sends the same body again."""
        key = repr((prompt, limit, take, stream, sorted(knobs.items())))
        if key not in self._replies:
            self._replies[key] = await self._send(prompt, limit, knobs, stream=stream)
            self.accepted |= knobs.keys()
        reply = self._replies[key]
        shown = knobs | {"max_output_tokens": limit} | ({"stream": True} if stream else {})
        self.exchanges.append(ProbeExchange(_quoted(prompt), shown, _quoted(reply.text)))
        return reply

    async def takes(self, **knobs: Any) -> bool:
        key = repr(knobs)
        if key not in self._taken:
            try:
                await self._send(_GREETING, 1, knobs, stream=False)
                self._taken[key] = True
            except RefusedError:
                self._taken[key] = False
        return self._taken[key]

    async def _send(self, prompt: str, limit: int, knobs: Json, *, stream: bool) -> ProbeReply:
        outgoing = self._written(prompt, limit, knobs, stream=stream)
        reserved = self._most_tokens(prompt, limit * knobs.get("n", 1))
        self.budget.reserve(reserved)
        response = await self._endpoint.post(
            str(outgoing.route), outgoing.body, {}, lambda body: stream or isinstance(body, dict)
        )
        if response.status != 200 or is_error(response.data):
            self.budget.tokens -= reserved
            said = _quoted(response.error_message)
            if response.status in _REFUSING:
                raise RefusedError(f"the server refused a request: {said}", knobs)
            kind = TrimtabError if response.status == _BUSY else NoReplyError
            raise kind(f"the server answered {outgoing.route} with {response.status}: {said}")
        reply = self._read(outgoing, response, stream=stream)
        if reply.prompt_tokens:
            self.budget.tokens += reply.prompt_tokens + reply.output_tokens - reserved
        return reply

    def _most_tokens(self, prompt: str, limit: int) -> int:
        return self._template_tokens + len(prompt) + limit  # A token is a byte or more.

    def _written(self, prompt: str, limit: int, knobs: Json, *, stream: bool) -> Translation:
        chat = Chat([{"role": "user", "content": prompt}], variables=self._variables)
        request = Request(prompt if self._raw else chat, Knobs(max_output_tokens=limit, **knobs))
        body, _ = write_request(request, _as_asked(self.target))
        for knob in {"temperature", "top_p"} - knobs.keys():  # Some models refuse even their off values.
            body.pop(knob, None)
        if self._limit_field:
            body[self._limit_field] = body.pop(self.target.knobs["max_output_tokens"].name)
        if self.model and "model" in self.target.parts:
            body["model"] = self.model
        return Translation(self.target.path, body | {"stream": stream}, ())

    def _read(self, outgoing: Translation, response: Response, *, stream: bool) -> ProbeReply:
        try:
            payloads = _stream_payloads(response.data) if stream else _plain_payloads(response.body)
            events = [self.upstream.read(outgoing, payload) for payload in payloads]
        except (UpstreamError, TypeError, LookupError) as error:
            raise NoReplyError(f"a reply cannot be read as {self.api.title}'s: {_quoted(str(error))}") from None
        return _joined(events, choices=1 if stream else len(response.body.get("choices") or [response.body]))

    async def _fetch(self, path: str, body: Json | None) -> bytes:
        """For what the server says of its model, which is only ever a help."""
        response = await (self._endpoint.get(path) if body is None else self._endpoint.post(path, body, {}))
        if response.status != 200 or not isinstance(response.body, dict):
            raise UpstreamError(f"the server does not offer {path}", NOT_FOUND)
        return response.data


@cache
def _as_asked(target: Dialect) -> Dialect:
    """The API's spellings, without what Trimtab believes of its servers, and without an order of steps.

    A knob that the API lacks goes under its own name, as a client's extra field does.
    """
    rows = {knob: Field(knob) for knob in KNOBS}
    rows |= {knob: replace(row, caveats=()) for knob, row in target.knobs.items() if row.name}
    return replace(target, rows=tuple(rows.values()), derived=lambda knobs: {}, complete=lambda body: ())


def _stream_payloads(data: bytes) -> list[bytes]:
    lines = (line.removeprefix(b"data:").strip() for line in data.splitlines())
    payloads = [line for line in lines if line.startswith(b"{")]
    if any(map(is_error, payloads)):
        raise NoReplyError("the stream ended with an error")
    return payloads


def _plain_payloads(reply: Json) -> list[bytes]:
    """A plain reply as the events of a stream, which is what the APIs' readers take. Ollama's is one already."""
    events = [reply]
    if "choices" in reply:
        choice = reply["choices"][0]
        events = [reply | {"choices": [choice | {"delta": choice.get("message")}]}]
    elif "content" in reply:
        events = [{"delta": block} for block in reply["content"]]
        events.append({"delta": {"stop_reason": reply["stop_reason"]}, "usage": reply.get("usage", {})})
    elif "message" not in reply:
        raise LookupError("it holds no text")
    return [json.dumps(event).encode() for event in events]


def _joined(events: list[UpstreamEvent], choices: int) -> ProbeReply:
    reasoning = "".join(event.reasoning for event in events)
    answer = "".join(event.text for event in events)
    if answer.lstrip().startswith("<think>"):  # The server leaves reasoning in the text.
        reasoning, _, answer = answer.partition("</think>")
    return ProbeReply(
        reasoning,
        answer,
        is_cut=any(event.ending == "length" for event in events),
        has_logprobs=any(token.logprob is not None for event in events for token in event.tokens),
        choices=choices,
        prompt_tokens=max((event.prompt_tokens for event in events), default=0),
        output_tokens=max((event.output_tokens for event in events), default=0),
        reasoning_tokens=max((event.reasoning_tokens for event in events), default=0),
    )


def _quoted(text: str) -> str:
    """For a result, which may be published: short, and without the key."""
    key = os.environ.get(KEY_VARIABLE, "")
    if len(key) >= _SHORTEST_SECRET:
        text = text.replace(key, "[hidden]")
    return text[:_LONGEST_QUOTE] + "…" * (len(text) > _LONGEST_QUOTE)
