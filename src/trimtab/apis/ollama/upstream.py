"""Ollama as an upstream."""

from __future__ import annotations

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Required

from typing_extensions import TypedDict

from trimtab.apis.body import Json
from trimtab.apis.ollama.embeddings import EMBED_PATH, Embedded
from trimtab.apis.ollama.knobs import WITH_OWN_SAMPLER
from trimtab.apis.ollama.replies import OllamaCall, OllamaChunk
from trimtab.apis.openai.routes import MODELS_PATH
from trimtab.apis.openai.upstream import ModelList, server_of
from trimtab.apis.reply import compact, encoded, token_of
from trimtab.apis.schemas import describe_instead, hosted_parameters
from trimtab.apis.upstream import (
    NOT_FOUND,
    TRIMTAB,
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
from trimtab.core.models import ModelInfo
from trimtab.core.request import Request
from trimtab.errors import UpstreamError
from trimtab.text.tools import CallDelta

_ENDINGS: dict[str, Ending] = {"stop": "end_token", "length": "length"}
_REFUSES_LONG_PROMPTS_SINCE = (0, 12, 6)
_OWN_SAMPLER_UNTIL = (0, 30)
_OWN_SAMPLERS_FAMILIES = {
    *("deepseek2", "deepseekocr", "gemma3", "gemma3n", "gemma4", "glm4moelite", "glmocr", "gptoss", "gpt-oss"),
    *("laguna", "lfm2", "lfm2moe", "llama4", "mistral3", "mllama", "nemotron_h", "nemotron_h_moe", "nemotron_h_omni"),
    *("olmo3", "qwen25vl", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next", "qwen3vl", "qwen3vlmoe"),
}
_LEAST_CONTEXT = 2048
# It reads these keywords of a tool's parameter, and drops the rest without a word.
_READ = ("type", "description", "enum", "items", "anyOf", "properties", "required")
_NOT_MISSED = ("title", "additionalProperties")


@dataclass(frozen=True)
class _OllamaModel(UpstreamModel):
    has_own_sampler: bool = False
    cuts_prompts: bool = False  # Whatever it is told.


class _Version(TypedDict, total=False):
    version: str


class _Tag(TypedDict, total=False):
    name: Required[str]
    digest: str | None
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
    at_best = _OllamaModel()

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
        digests = {entry["name"]: entry.get("digest") for entry in listed or ()}
        version = (await self._fetch(_Version, self.health_path)).get("version", "")
        release = tuple(map(int, re.findall(r"\d{1,9}", version)[:3]))  # A build from source has 0.0.0.
        is_trimtab = server_of((await self._fetch(ModelList, MODELS_PATH)).get("data") or ()) == TRIMTAB
        has_own_sampler = details.get("family") in _OWN_SAMPLERS_FAMILIES and release < _OWN_SAMPLER_UNTIL
        return _OllamaModel(
            model or tagged,
            context=int(own[1]) if own else contexts.get(tagged or ""),
            # A context that comes and goes with the loading would change the fingerprint.
            setup={"upstream_version": version, "upstream_files": digests.get(tagged or ""), "context": None},
            server=TRIMTAB if is_trimtab else "",
            keeps_callers_apart=is_trimtab,
            has_own_sampler=has_own_sampler and not is_trimtab,
            cuts_prompts=any(release) and release < _REFUSES_LONG_PROMPTS_SINCE,
            knows_tools=capabilities is None or "tools" in capabilities,
            may_reason=capabilities is None or "thinking" in capabilities,
            info=ModelInfo(
                details.get("family", ""),
                quantization=details.get("quantization_level", ""),
                sees=None if capabilities is None else "vision" in capabilities,
            ),
        )

    def write(self, request: Request, remote: UpstreamModel, markers: Sequence[str]) -> Translation:
        assert isinstance(remote, _OllamaModel)
        target = self._api.target_for(request.prompt)
        outgoing = self._translated(
            request, remote, WITH_OWN_SAMPLER[target.path] if remote.has_own_sampler else target
        )
        if remote.cuts_prompts and _most_tokens(outgoing.body) > (remote.context or _LEAST_CONTEXT):
            why = "Ollama might cut one so long without a word, before version 0.12.6"
            outgoing = outgoing.losing(Loss("prompt", "impossible", why))
        if "tools" in outgoing.body and not remote.server:
            outgoing.body["tools"] = list(map(taken_tool, outgoing.body["tools"]))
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


def _most_tokens(body: Json) -> int:
    """A token is a byte or more."""
    return len(encoded(compact([body.get(part) for part in ("prompt", "suffix", "messages", "tools")])))


def _read_call(call: OllamaCall) -> CallDelta:
    """Each call comes whole, and older versions give it neither a number nor an id."""
    function = call["function"]
    arguments = compact(function.get("arguments") or {})
    return CallDelta(0, arguments, call.get("id") or secrets.token_hex(8), function["name"])


def taken_tool(tool: Json) -> Json:
    function = tool["function"]
    if "parameters" not in function:
        return tool
    parameters = hosted_parameters(function)
    description = f"{function.get('description', '')}\n{parameters.pop('description', '')}".strip()
    parameters["properties"] = _taken_properties(parameters["properties"])
    return {**tool, "function": {**function, "description": description, "parameters": parameters}}


def _taken_properties(properties: object) -> Json:
    return {name: _taken(schema) for name, schema in properties.items()} if isinstance(properties, dict) else {}


def _taken(schema: object) -> Json:
    if not isinstance(schema, dict):  # It refuses `true` and `false`.
        return {}
    describe_instead(schema, lambda keyword, _: keyword not in (*_READ, *_NOT_MISSED))
    if "properties" in schema:
        schema["properties"] = _taken_properties(schema["properties"])
    if isinstance(schema.get("anyOf"), list):
        schema["anyOf"] = list(map(_taken, schema["anyOf"]))
    return schema
