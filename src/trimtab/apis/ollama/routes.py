"""Ollama's routes."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from typing import Any

from trimtab.apis.api import Api
from trimtab.apis.body import Body, shape
from trimtab.apis.extras import leftovers
from trimtab.apis.ollama.fields import OLLAMA
from trimtab.apis.ollama.replies import OllamaReply, error_shape, timestamp
from trimtab.apis.ollama.targets import MESSAGE_KEYS, TARGETS
from trimtab.apis.openai.routes import CALL_SHAPE, TOOL_SHAPE
from trimtab.apis.route import Call, Json, Route, ServedModel, compact
from trimtab.apis.schemas import ENVELOPE, FLAG, MESSAGE, TEXT, TOOLS, list_of
from trimtab.apis.writing import write_knobs
from trimtab.core.messages import checked_messages
from trimtab.core.request import Chat, Prompt
from trimtab.errors import bad_field
from trimtab.text.infill.prompt import Infill
from trimtab.text.tools import Toolset

_VERSION = "0.24.0"  # Clients look at it to decide which of the API's features to use.
_BARE_TEMPLATE = re.compile(r"\{\{-? *\.Prompt *-?\}\}")
_MESSAGE_SHAPE = shape("role", "content", "images", "tool_call_id", *MESSAGE_KEYS, tool_calls=CALL_SHAPE)


def _chats(served: ServedModel) -> bool:
    """A gateway must suppose so."""
    return served.tokenizer is None or served.info.chat_template is not None


def _thinking(body: Body, served: ServedModel) -> dict[str, Any]:
    think = body.raw("think")
    if isinstance(think, str):
        return {"enable_thinking": True, "reasoning_effort": think}
    if not isinstance(think, bool | None):
        raise bad_field("think", think, 'must be true, false or a level such as "low"')
    never_reasons = served.tokenizer is not None and not served.stages
    return {} if think is None or (think is False and never_reasons) else {"enable_thinking": think}


def _call(body: Body, served: ServedModel, prompt: Prompt, *, chat: bool) -> Call:
    body.take("model", str)
    stream, wanted = body.take("stream", bool, True), body.inner("options").peek("num_ctx")
    if served.context and type(wanted) in (int, float) and wanted > served.context:
        body.warnings.append(f"num_ctx cannot raise the context past the server's {served.context} tokens")
    return Call(OLLAMA.read(body).requests([prompt]), OllamaReply(served.name, chat=chat), stream)


def _generate(body: Body, served: ServedModel) -> Call:
    text, suffix, template = body.take("prompt", str, ""), body.take("suffix", str), body.take("template", str)
    if template and not _BARE_TEMPLATE.fullmatch(template):
        raise bad_field("template", template, "is not supported, except for {{ .Prompt }}; render it, and set raw")
    raw, system = body.take("raw", bool, False) or bool(template), body.take("system", str)
    variables = _thinking(body, served)
    # Ollama's Go client sends every string, empty or not; so its empty suffix is no cursor at the end of a file.
    fills = bool(suffix) or (suffix == "" and template is None and not raw and served.infill_template is not None)
    prompt: Prompt
    if fills and raw:
        raise bad_field("suffix", suffix, "cannot be combined with raw or template")
    if fills or raw or not _chats(served):
        prompt = Infill(text, suffix or "") if fills else text
        unused = [name for name in ("system", "think") if body.fields.get(name)]
        body.warnings += [f"{name} does nothing, since no chat template is applied" for name in unused]
    else:
        turns = [{"role": "system", "content": system}] if system else []
        prompt = Chat([*turns, {"role": "user", "content": text}], None, variables)
    return _call(body, served, prompt, chat=False)


def _chat(body: Body, served: ServedModel) -> Call:
    given = body.raw("messages", _MESSAGE_SHAPE)
    messages = checked_messages(list(map(_message, given)) if isinstance(given, list) else given)
    tools = Toolset.checked(body.raw("tools", TOOL_SHAPE))
    continuing = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    return _call(body, served, Chat(messages, tools, _thinking(body, served), continuing), chat=True)


def _message(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    renamed = {MESSAGE_KEYS.get(key, key): value for key, value in message.items() if value not in (None, "")}
    role = renamed.get("role")
    return {"content": "", **renamed, "role": role.lower() if isinstance(role, str) else role}


def _or_load(
    handle: Callable[[Body, ServedModel], Call], *prompt_fields: str
) -> Callable[[Body, ServedModel], Call | Json]:
    """A request without a prompt asks for the model to be loaded, which it always is."""

    def answer(body: Body, served: ServedModel) -> Call | Json:
        if any(body.fields.get(name) not in (None, "", []) for name in prompt_fields):
            return handle(body, served)
        chat = handle is _chat
        rest = Body({**body.fields, "messages": [{"role": "user"}]}) if chat else body
        rest.warnings = body.warnings
        warnings = list(handle(rest, served).requests[0].warnings)
        return OllamaReply(served.name, chat=chat).loaded() | ({"warnings": warnings} if warnings else {})

    return answer


def _details(served: ServedModel) -> Json:
    info, billions = served.info, served.info.parameters / 1e9
    return {
        "parent_model": "",
        "format": "gguf" if served.engine == "llamacpp" else served.engine,
        "family": info.architecture,
        "families": [info.architecture],
        "parameter_size": f"{billions:.1f}B" if billions >= 1 else f"{1000 * billions:.0f}M" if billions else "",
        "quantization_level": info.quantization,
    }


def _tags(body: Body, served: ServedModel) -> Json:
    digest = hashlib.sha256(served.name.encode()).hexdigest()  # Clients want one, as a key.
    entry = {"name": served.name, "model": served.name, "modified_at": timestamp(served.created), "size": 0}
    return {"models": [entry | {"digest": digest, "details": _details(served)}]}


def _show(body: Body, served: ServedModel) -> Json:
    body.take("model", str)
    for field in ("name", "verbose", "system", "template", "options"):  # Ollama's Go client always sends them.
        body.raw(field)
    options = write_knobs(served.defaults.over(OLLAMA.defaults), TARGETS[0]).body["options"]
    lines = [
        f"{name} {compact(value)}"
        for name, values in options.items()
        for value in (values if isinstance(values, list) else [values])
    ]
    family, inserts = served.info.architecture, served.infill_template is not None
    able = {"completion": True, "tools": _chats(served), "insert": inserts, "thinking": bool(served.stages)}
    return {
        "modelfile": "".join([f"FROM {served.name}\n", *(f"PARAMETER {line}\n" for line in lines)]),
        "parameters": "\n".join(lines),
        # Clients search it for `.Suffix` and `.Tools`, to learn what they may send.
        "template": "{{ .Tools }}" * able["tools"] + "{{ .Prompt }}" + "{{ .Suffix }}" * inserts,
        "details": _details(served),
        "model_info": {
            "general.architecture": family,
            "general.parameter_count": served.info.parameters,
            f"{family}.context_length": served.context,
        },
        "capabilities": [name for name, has in able.items() if has],
        "modified_at": timestamp(served.created),
        **leftovers(body),
    }


_PROMPT = dict.fromkeys(("prompt", "suffix", "system"), TEXT) | {"raw": FLAG}
ROUTES = (
    Route(
        "POST",
        "/api/generate",
        _or_load(_generate, "prompt", "suffix"),
        error_shape,
        "Answer a prompt, or fill in before a suffix, as Ollama does",
        OLLAMA,
        ENVELOPE | _PROMPT,
    ),
    Route(
        "POST",
        "/api/chat",
        _or_load(_chat, "messages"),
        error_shape,
        "Reply to a conversation, as Ollama does",
        OLLAMA,
        ENVELOPE | {"messages": list_of(MESSAGE), "tools": TOOLS},
    ),
    Route("GET", "/api/tags", _tags, error_shape, "The model that is served, as Ollama lists it"),
    Route(
        "POST",
        "/api/show",
        _show,
        error_shape,
        "The model's details and defaults",
        properties={"model": TEXT},
        model_fields=("model", "name"),
    ),
    Route(
        "GET", "/api/version", lambda body, served: {"version": _VERSION}, error_shape, "The version of Ollama's API"
    ),
)
API = Api(OLLAMA, {"messages": _chat, "prompt": _generate}, TARGETS)
