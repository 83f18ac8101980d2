"""Ollama's own API, which has more knobs than its /v1."""

from __future__ import annotations

import re
import secrets
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from trimtab.apis.route import compact
from trimtab.apis.target import Loss
from trimtab.backends.gateway.failures import NOT_FOUND, broken
from trimtab.backends.gateway.upstreams.upstream import (
    Ending,
    Frame,
    Outgoing,
    Piece,
    Remote,
    Scored,
    Upstream,
    choose_model,
    ending_of,
    parse,
)
from trimtab.core.request import Request
from trimtab.engines.protocol import ModelInfo
from trimtab.errors import UpstreamError
from trimtab.text.tool_calls import CallDelta

_ENDINGS: dict[str, Ending] = {"stop": "end_token", "length": "length"}


class _Listed(BaseModel):
    name: str
    context_length: int | None = None


class _Models(Frame):
    models: list[_Listed] | None = None


class _Details(BaseModel):
    family: str = ""
    quantization_level: str = ""


class _Shown(Frame):
    parameters: str = ""
    capabilities: list[str] | None = None
    details: _Details = _Details()


class _Function(BaseModel):
    name: str
    arguments: dict[str, Any] | None = None


class _Call(BaseModel):
    id: str | None = None
    function: _Function


class _Message(BaseModel):
    content: str = ""
    thinking: str = ""
    tool_calls: list[_Call] | None = None


class _Chunk(Frame):
    response: str = ""
    message: _Message | None = None
    logprobs: list[Scored] | None = None
    done: bool = False
    done_reason: str = ""
    prompt_eval_count: int = 0
    eval_count: int = 0


class Ollama(Upstream):
    dialect, health_path = "ollama", "/api/version"
    forces_calls, continues_unasked = False, True

    async def describe(self, model: str | None) -> Remote:
        listed = (await self._fetch(_Models, "/api/tags")).models
        if listed == []:
            raise UpstreamError("the upstream has no model yet", NOT_FOUND)
        names = [entry.name for entry in listed or ()]
        tagged = choose_model(f"{model}:latest" if f"{model}:latest" in names else model, names)
        shown = await self._fetch(_Shown, "/api/show", {"model": tagged})
        # The context is the Modelfile's, or else the server's, which shows only while the model is loaded.
        loaded = {entry.name: entry.context_length for entry in (await self._fetch(_Models, "/api/ps")).models or ()}
        own = re.search(r"^num_ctx +(\d{1,9})$", shown.parameters, re.MULTILINE)
        return Remote(
            model or tagged,
            int(own[1]) if own else loaded.get(tagged or ""),
            knows_tools=shown.capabilities is None or "tools" in shown.capabilities,
            info=ModelInfo(shown.details.family, quantization=shown.details.quantization_level),
        )

    def write(self, request: Request, remote: Remote, markers: Sequence[str]) -> Outgoing:
        outgoing = self._translated(request, remote)
        if outgoing.body.get("prompt") == "":
            outgoing.losses.append(Loss("suffix", "impossible", "Ollama cannot fill in after an empty prefix"))
        # Otherwise it drops the start of a long prompt, and does not say so.
        outgoing.body |= {"truncate": False, "shift": False}
        return outgoing

    def read(self, outgoing: Outgoing, payload: bytes) -> Piece:
        chunk = parse(_Chunk, payload)
        piece = Piece(chunk.response, tokens=[scored.as_token() for scored in chunk.logprobs or ()])
        if message := chunk.message:
            piece.text, piece.reasoning = message.content, message.thinking
            # Each call comes whole, and older versions give it neither a number nor an id.
            piece.calls = [
                CallDelta(
                    0, compact(call.function.arguments or {}), call.id or secrets.token_hex(8), call.function.name
                )
                for call in message.tool_calls or ()
            ]
        if chunk.done:
            if not chunk.done_reason:
                raise broken("does not say why it ended")
            piece.ending, piece.closes = ending_of(chunk.done_reason, _ENDINGS), True
            piece.prompt_tokens, piece.output_tokens = chunk.prompt_eval_count, chunk.eval_count
        return piece

    async def count_prompt(self, outgoing: Outgoing) -> int:
        """It has no route that tokenizes; but the prompt is in its cache, so one more token costs little."""
        body = outgoing.body | {"stream": False, "options": outgoing.body["options"] | {"num_predict": 1}}
        return (await self._fetch(_Chunk, outgoing.path, body)).prompt_eval_count
