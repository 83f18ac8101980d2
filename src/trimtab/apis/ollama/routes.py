"""Ollama's routes and their bodies."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Sequence
from typing import Any, Required

from typing_extensions import TypedDict

from trimtab.apis.body import Body, GeneratingBody, Json, ModelBody
from trimtab.apis.ollama.context import read_context
from trimtab.apis.ollama.knobs import GENERATE
from trimtab.apis.ollama.replies import OllamaLine, OllamaReply, error_shape
from trimtab.apis.openai.chat_tools import FunctionTool
from trimtab.apis.openai.routes import AnyMessage, Parts, ends_with_assistant_text
from trimtab.apis.pictures import illustrated
from trimtab.apis.reply import compact, timestamp
from trimtab.apis.route import Call, Route, ServedModel
from trimtab.apis.writing import write_knobs
from trimtab.core.content import IMAGE, Content, note_for
from trimtab.core.messages import checked_messages, with_instruction
from trimtab.core.pictures import Picture
from trimtab.core.request import Chat, Prompt
from trimtab.errors import bad_field
from trimtab.text.infill.prompt import Infill
from trimtab.text.messages import Message
from trimtab.text.tools import Toolset

_VERSION = "0.24.0"  # Clients look at it to decide which of the API's features to use.
_PICTURE_MARKER = r"\[img-\d+\]"
_BARE_TEMPLATE = re.compile(r"\{\{-? *\.Prompt *-?\}\}")


class LoadingOptions(TypedDict, total=False):
    """The options that are not knobs."""

    num_ctx: float


class _OllamaBody(GeneratingBody, total=False):
    options: LoadingOptions
    think: bool | str


class OllamaGenerateBody(_OllamaBody, total=False):
    prompt: str
    suffix: str
    system: str
    template: str
    raw: bool
    context: list[int]
    images: list[str]


class OllamaMessage(AnyMessage, total=False):
    role: Required[str]
    content: str | Parts
    tool_name: str


class OllamaChatBody(_OllamaBody, total=False):
    messages: list[OllamaMessage]
    tools: list[FunctionTool]
    system: str  # Some front ends send it beside the same text as a message.


class ShowBody(ModelBody, total=False):
    name: str
    # Ollama's Go client always sends these.
    verbose: Any
    system: Any
    template: Any
    options: Any


def generate(body: Body, served: ServedModel) -> Call:
    fields = body.read(OllamaGenerateBody)
    text = fields.get("prompt", "")
    suffix = fields.get("suffix")
    template = fields.get("template")
    if template and not _BARE_TEMPLATE.fullmatch(template):
        raise bad_field("template", template, "is not supported, except for {{ .Prompt }}; render it, and set raw")
    raw = fields.get("raw") or bool(template)
    # Ollama's Go client sends every string, empty or not; so its empty suffix is no cursor at the end of a file.
    at_end_of_file = suffix == "" and template is None and not raw and served.infill_template is not None
    fills = bool(suffix) or at_end_of_file
    if fills and raw:
        raise bad_field("suffix", suffix, "cannot be combined with raw or template")
    for name in ("system", "context") if fields.get("raw") else ():
        if value := fields.get(name):
            raise bad_field(name, value, "cannot be combined with raw, whose prompt is all that the model is shown")
    is_chat = not (fills or raw) and _chats(served)
    images = fields.get("images", [])
    if images and (fills or served.info.sees is False):
        raise bad_field("images", images, "cannot be combined with suffix" if fills else "the model is text only")
    pictures = served.new_pictures()
    turns = _turns(fields, images if is_chat else [], pictures)
    prompt: Prompt
    if not is_chat:
        earlier = "".join(turn["content"] + ("\n\n" if turn["role"] == "system" else "") for turn in turns[:-1])
        prompt = Infill(earlier + text, suffix or "") if fills else earlier + text
        if images:
            markers = "" if re.search(_PICTURE_MARKER, text) else "[img-0]" * len(images)
            prompt = illustrated(earlier + markers + text, _PICTURE_MARKER, images, "images", served)
    else:
        prompt = Chat(turns, None, _thinking(fields, served), pictures=pictures or ())
    if fields.get("think") and not isinstance(prompt, Chat):
        body.warnings.append("think does nothing, since no chat template is applied")
    reply = OllamaReply(served.name, chat=False, turns=() if fills or raw else _remembered(turns, pictures or ()))
    return _call(body, fields, served, prompt, reply)


def _turns(fields: OllamaGenerateBody, images: list[str], pictures: list[Picture] | None) -> list[Message]:
    """The context's, and then the prompt. Clients repeat `system` at every turn, so it replaces the context's."""
    turns = read_context(fields.get("context", ()))
    if system := fields.get("system"):
        turns = [{"role": "system", "content": system}, *(turn for turn in turns if turn["role"] != "system")]
    content = Content()
    for index, image in enumerate(images):
        content.add_picture(Picture(image, f"images[{index}]"), f"images[{index}]", image)
    content.add(fields.get("prompt"), "prompt")
    return checked_messages([*turns, {"role": "user", "content": content}], pictures=pictures)


def _remembered(turns: list[Message], pictures: Sequence[Picture]) -> list[Message]:
    """As in Ollama, a `context` holds no pictures."""
    text = turns[-1]["content"]
    for picture in pictures:
        text = text.replace(picture.mark, note_for(IMAGE))
    return [*turns[:-1], {"role": "user", "content": text}]


def chat(body: Body, served: ServedModel) -> Call:
    fields = body.read(OllamaChatBody)
    pictures = served.new_pictures()
    messages = checked_messages(list(map(_message, fields.get("messages", []))), body.warnings, pictures)
    if not any(fields.get("system", "") in message["content"] for message in messages):
        messages = with_instruction(messages, fields["system"])
    continuing = ends_with_assistant_text(messages)
    prompt = Chat(messages, Toolset.checked(fields.get("tools")), _thinking(fields, served), continuing, pictures or ())
    return _call(body, fields, served, prompt, OllamaReply(served.name, chat=True))


def _generate_or_load(body: Body, served: ServedModel) -> Call | Json:
    """A request without a prompt only asks for the model to be loaded."""
    call = generate(body, served)
    if any(map(body.fields.get, ("prompt", "suffix", "images"))):
        return call
    return OllamaReply(served.name, chat=False).loaded()


def _chat_or_load(body: Body, served: ServedModel) -> Call | Json:
    if body.fields.get("messages"):
        return chat(body, served)
    body.read(OllamaChatBody)  # The other fields are still checked.
    GENERATE.read(body)
    return OllamaReply(served.name, chat=True).loaded()


def _message(message: OllamaMessage) -> Json:
    given = {key: value for key, value in message.items() if value != ""}
    return {"content": "", **given, "role": message["role"].lower()}


def _chats(served: ServedModel) -> bool:
    """A gateway must suppose so."""
    is_gateway = served.loaded and served.tokenizer is None and served.kind == "language"
    return is_gateway or served.info.chat_template is not None


def _thinking(fields: _OllamaBody, served: ServedModel) -> Json:
    think = fields.get("think")
    if isinstance(think, str):
        return {"enable_thinking": True, "reasoning_effort": think}
    never_reasons = served.tokenizer is not None and not served.stages
    if think is None or (think is False and never_reasons):
        return {}
    return {"enable_thinking": think}


def _call(body: Body, fields: _OllamaBody, served: ServedModel, prompt: Prompt, reply: OllamaReply) -> Call:
    if served.context and fields.get("options", {}).get("num_ctx", 0) > served.context:
        body.warnings.append(f"num_ctx cannot raise the context past the server's {served.context} tokens")
    return Call(GENERATE.read(body).requests([prompt]), reply, fields.get("stream", True))


def _details(served: ServedModel) -> Json:
    info = served.info
    return {
        "parent_model": served.base or "",
        "format": "gguf" if served.engine == "llamacpp" else "".join(path.suffix[1:] for path in info.files[:1]),
        "family": info.architecture,
        "families": [info.architecture] if info.architecture else [],
        "parameter_size": _parameter_size(info.parameters),
        "quantization_level": info.quantization,
    }


def _parameter_size(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f}B"
    return f"{count / 1e6:.0f}M" if count else ""


def listed(served: ServedModel) -> Json:
    weights = f"{served.setup.get('weights')}{served.setup.get('adapter', '')}"
    return {
        "name": served.name,
        "model": served.name,
        "modified_at": timestamp(served.created),
        "size": served.size,
        # Clients take it as a key, and as the sign that a name has come to mean other weights.
        "digest": hashlib.sha256(f"{served.name} {weights}".encode()).hexdigest(),
        "details": _details(served),
    }


def _tags(body: Body, served: ServedModel) -> Json:
    return {"models": list(map(listed, served.all_models()))}


def _show(body: Body, served: ServedModel) -> Json:
    body.read(ShowBody)
    defaults, _ = write_knobs(served.defaults.over(GENERATE.defaults), GENERATE)
    lines = [
        f"{name} {compact(value)}"
        for name, values in defaults["options"].items()
        for value in (values if isinstance(values, list) else [values])
    ]
    family = served.info.architecture
    inserts = served.infill_template is not None
    able = {"completion": True, "tools": _chats(served), "insert": inserts, "thinking": bool(served.stages)}
    able["vision"] = bool(served.info.sees)
    if served.kind != "language":
        able = dict.fromkeys(able, False) | {
            "embedding": served.kind == "embedding",
            "rerank": served.kind == "reranker",
        }
    # Clients search the template for these words, to learn what they may send.
    template = {"{{ .Tools }}": able["tools"], "{{ .Prompt }}": True, "{{ .Suffix }}": inserts}
    return {
        "modelfile": "".join([f"FROM {served.name}\n", *(f"PARAMETER {line}\n" for line in lines)]),
        "parameters": "\n".join(lines),
        "template": "".join(words for words, offered in template.items() if offered),
        "details": _details(served),
        "model_info": {
            "general.architecture": family,
            "general.parameter_count": served.info.parameters,
            f"{family}.context_length": served.context,
            **({f"{family}.embedding_length": served.dimensions} if served.dimensions else {}),
        },
        "capabilities": [name for name, has in able.items() if has],
        "modified_at": timestamp(served.created),
    }


def _version(body: Body, served: ServedModel) -> Json:
    return {"version": _VERSION}


ROUTES = (
    Route(
        "POST",
        "/api/generate",
        _generate_or_load,
        error_shape,
        "Answer a prompt, or fill in before a suffix, as Ollama does",
        body=OllamaGenerateBody,
        dialect=GENERATE,
        reply=OllamaLine,
    ),
    Route(
        "POST",
        "/api/chat",
        _chat_or_load,
        error_shape,
        "Reply to a conversation, as Ollama does",
        body=OllamaChatBody,
        dialect=GENERATE,
        reply=OllamaLine,
    ),
    Route(
        "POST",
        "/api/show",
        _show,
        error_shape,
        "A model's details",
        body=ShowBody,
        model_fields=("model", "name"),
        only_describes=True,
    ),
    Route("GET", "/api/tags", _tags, error_shape, "The models, as Ollama lists them", needs_model=False),
    Route("GET", "/api/version", _version, error_shape, "The version of Ollama's API", needs_model=False),
)
