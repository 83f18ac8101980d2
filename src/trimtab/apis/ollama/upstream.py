"""Ollama as an upstream."""

from __future__ import annotations

import re
import secrets
from collections.abc import Sequence
from typing import Required

from typing_extensions import TypedDict

from trimtab.apis.body import Json
from trimtab.apis.ollama.embeddings import EMBED_PATH, Embedded
from trimtab.apis.ollama.replies import OllamaCall, OllamaChunk
from trimtab.apis.reply import compact, token_of
from trimtab.apis.upstream import (
    NOT_FOUND,
    Ending,
    Upstream,
    UpstreamEvent,
    UpstreamModel,
    broken,
    choose_model,
    ending_of,
    parse,
)
from trimtab.apis.writing import Loss, Translation
from trimtab.core.embeddings import EmbeddingRequest
from trimtab.core.request import Request
from trimtab.engines.protocol import ModelInfo
from trimtab.errors import UpstreamError
from trimtab.text.tool_calls import CallDelta

_ENDINGS: dict[str, Ending] = {"stop": "end_token", "length": "length"}


class _Tag(TypedDict, total=False):
    name: Required[str]
    context_length: int | None


class _Tags(TypedDict, total=False):
    models: list[_Tag] | None


class _ModelDetails(TypedDict, total=False):
    family: str
    quantization_level: str


class _Shown(TypedDict, total=False):
    parameters: str
    capabilities: list[str] | None
    details: _ModelDetails


class Ollama(Upstream):
    health_path = "/api/version"
    forces_calls = False
    continues_unasked = True

    async def describe(self, model: str | None) -> UpstreamModel:
        listed = (await self._fetch(_Tags, "/api/tags")).get("models")
        if listed == []:
            raise UpstreamError("the upstream has no model yet", NOT_FOUND)
        names = [entry["name"] for entry in listed or ()]
        tagged = choose_model(f"{model}:latest" if f"{model}:latest" in names else model, names)
        shown = await self._fetch(_Shown, "/api/show", {"model": tagged})
        # The context is the Modelfile's, or else the server's, which shows only while the model is loaded.
        running = (await self._fetch(_Tags, "/api/ps")).get("models") or ()
        contexts = {entry["name"]: entry.get("context_length") for entry in running}
        own = re.search(r"^num_ctx +(\d{1,9})$", shown.get("parameters", ""), re.MULTILINE)
        capabilities = shown.get("capabilities")
        details = shown.get("details", {})
        return UpstreamModel(
            model or tagged,
            context=int(own[1]) if own else contexts.get(tagged or ""),
            knows_tools=capabilities is None or "tools" in capabilities,
            may_reason=capabilities is None or "thinking" in capabilities,
            info=ModelInfo(details.get("family", ""), quantization=details.get("quantization_level", "")),
        )

    def write(self, request: Request, remote: UpstreamModel, markers: Sequence[str]) -> Translation:
        outgoing = self._translated(request, remote)
        if outgoing.body.get("prompt") == "":
            outgoing = outgoing.losing(Loss("suffix", "impossible", "Ollama cannot fill in after an empty prefix"))
        if outgoing.body.get("think") and not remote.may_reason:  # It would refuse the request.
            del outgoing.body["think"]
            outgoing = outgoing.losing(Loss("thinking", "approximate", "Ollama's model does not reason"))
        # Otherwise it drops the start of a long prompt, and does not say so.
        outgoing.body.update({"truncate": False, "shift": False})
        return outgoing

    def read(self, outgoing: Translation, payload: bytes) -> UpstreamEvent:
        chunk = parse(OllamaChunk, payload)
        piece = UpstreamEvent(chunk.get("response", ""), tokens=list(map(token_of, chunk.get("logprobs") or ())))
        if message := chunk.get("message"):
            piece.text = message.get("content", "")
            piece.reasoning = message.get("thinking", "")
            piece.calls = list(map(_read_call, message.get("tool_calls") or ()))
        if chunk.get("done"):
            piece.closes = True
            piece.ending = ending_of(chunk.get("done_reason"), _ENDINGS)
            if piece.ending is None:
                raise broken("does not say why it ended")
            piece.prompt_tokens = chunk.get("prompt_eval_count", 0)
            piece.output_tokens = chunk.get("eval_count", 0)
        return piece

    def write_embedding(self, request: EmbeddingRequest) -> tuple[str, Json]:
        """By its own route, which alone can be told not to truncate."""
        return EMBED_PATH, {"input": list(request.texts), "truncate": request.truncate}

    def read_embedding(self, payload: bytes) -> tuple[Sequence[list[float] | str], int]:
        reply = parse(Embedded, payload)
        return reply.get("embeddings", ()), reply.get("prompt_eval_count", 0)

    async def count_prompt(self, outgoing: Translation) -> int:
        """It has no route that tokenizes; but the prompt is in its cache, so one more token costs little."""
        body = outgoing.body | {"stream": False, "options": outgoing.body["options"] | {"num_predict": 1}}
        return (await self._fetch(OllamaChunk, str(outgoing.route), body)).get("prompt_eval_count", 0)


def _read_call(call: OllamaCall) -> CallDelta:
    """Each call comes whole, and older versions give it neither a number nor an id."""
    function = call["function"]
    arguments = compact(function.get("arguments") or {})
    return CallDelta(0, arguments, call.get("id") or secrets.token_hex(8), function["name"])
