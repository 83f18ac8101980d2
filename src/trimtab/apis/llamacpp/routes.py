"""llama.cpp's routes and their bodies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Required

from typing_extensions import TypedDict

from trimtab.apis.body import NOT_EMPTY, Body, GeneratingBody, Json, ModelBody, Requirement, at_least
from trimtab.apis.embedding_options import EmbeddingOptions, read_request, texts_in
from trimtab.apis.llamacpp.knobs import CHAT, COMPLETION, INFILL, with_vocabulary
from trimtab.apis.llamacpp.replies import LlamaCppMessage, LlamaCppReply, error_shape, settings
from trimtab.apis.openai import routes as openai
from trimtab.apis.pictures import illustrated
from trimtab.apis.route import Call, EmbeddingCall, Route, ServedModel, with_any_of
from trimtab.core.embeddings import Embeddings
from trimtab.core.request import Prompt
from trimtab.text.infill.prompt import File, Infill
from trimtab.version import VERSION

_MEDIA_MARKER = "<__media__>"
_MOST_FIELDS = 256  # More than a reply has. Each is looked up for every choice.
_FEW_PATHS = Requirement(
    f"must be a list of at most {_MOST_FIELDS} paths into the reply",
    lambda paths: len(paths) <= _MOST_FIELDS and all(len(str(path)) < 100 for path in paths),
    {"maxItems": _MOST_FIELDS},
)


class _Options(GeneratingBody, total=False):
    n_indent: Annotated[int, at_least(0)]
    t_max_predict_ms: Annotated[int, at_least(-1)]
    cache_prompt: bool
    return_tokens: bool
    response_fields: Annotated[list[str], _FEW_PATHS]


class IllustratedPrompt(TypedDict, total=False):
    prompt_string: Required[str]
    multimodal_data: list[str]


class CompletionBody(_Options, total=False):
    """Texts and ids in one list are one prompt."""

    prompt: Required[Annotated[list[str | int], NOT_EMPTY] | openai.Prompts | IllustratedPrompt]


class ExtraFile(TypedDict, total=False):
    text: Required[str]
    filename: str
    time: Any


class InfillBody(_Options, total=False):
    """`prompt` is the cursor's line, up to the cursor."""

    input_prefix: Required[str]
    input_suffix: Required[str]
    prompt: str
    input_extra: list[ExtraFile]


class TokenizeBody(ModelBody, total=False):
    content: Required[str]
    add_special: bool
    parse_special: bool
    with_pieces: bool


class DetokenizeBody(ModelBody, total=False):
    tokens: Required[list[int]]


class ContentBody(EmbeddingOptions, total=False):
    content: str | list[Any]
    input: str | list[Any]


def completion(body: Body, served: ServedModel) -> Call:
    fields = body.read(CompletionBody)
    prompt: Any = fields["prompt"]
    if isinstance(prompt, dict) and (files := prompt.get("multimodal_data")):
        prompt = illustrated(prompt["prompt_string"], _MEDIA_MARKER, files, "prompt.multimodal_data", served)
        return _call(body, fields, served, [prompt])
    if isinstance(prompt, dict):
        prompt = prompt["prompt_string"]
    if isinstance(prompt, list) and {*map(type, prompt)} == {str, int}:
        return _call(body, fields, served, [_mixed_prompt(prompt, served)])
    return _call(body, fields, served, openai.listed_prompts(prompt, served))


def _mixed_prompt(parts: list[str | int], served: ServedModel) -> list[int]:
    tokenizer = served.vocabulary("prompt", sum(len(part) if isinstance(part, str) else 1 for part in parts))
    runs = [tokenizer.encode(part, parse_special=True) if isinstance(part, str) else [part] for part in parts]
    tokens = [token for run in runs for token in run]
    return tokenizer.start(tokens) if isinstance(parts[0], str) else tokens


def infill(body: Body, served: ServedModel) -> Call:
    fields = body.read(InfillBody)
    prefix = fields["input_prefix"] + fields.get("prompt", "")
    files = tuple(File(extra.get("filename") or "file", extra["text"]) for extra in fields.get("input_extra", ()))
    return _call(body, fields, served, [Infill(prefix, fields["input_suffix"], files)])


def _call(body: Body, fields: _Options, served: ServedModel, prompts: Sequence[Prompt]) -> Call:
    milliseconds = fields.get("t_max_predict_ms", 0)
    parsed = with_vocabulary(COMPLETION, served.tokenizer).read(body)
    requests = parsed.requests(
        prompts,
        reuse_cache=fields.get("cache_prompt", True),
        min_indent=fields.get("n_indent", 0),
        time_limit=milliseconds / 1000 if milliseconds > 0 else None,
    )
    wanted = fields.get("response_fields", ())
    reply = LlamaCppReply(served, return_tokens=fields.get("return_tokens", False), fields=wanted)
    return Call(requests, reply, fields.get("stream", False))


def chat(body: Body, served: ServedModel) -> Call:
    return openai.chat(body, served, with_vocabulary(CHAT, served.tokenizer), continues_unasked=True)


def _embed(body: Body, served: ServedModel) -> EmbeddingCall:
    fields: Json = {**body.read(ContentBody)}
    field = "input" if "input" in fields else "content"
    if field == "input" and "content" in fields:
        body.unread["content"] = fields["content"]  # It is refused, as any second text is.
    return EmbeddingCall(read_request(body, fields, texts_in(fields.get(field, []), served, field), field), _vectors)


def _vectors(embeddings: Embeddings) -> list[Json]:
    """Each text has a list of vectors, since llama-server can give one for each token."""
    return [{"index": index, "embedding": [vector.tolist()]} for index, vector in enumerate(embeddings.vectors)]


def _tokenize(body: Body, served: ServedModel) -> Json:
    fields = body.read(TokenizeBody)
    tokenizer = served.vocabulary("/tokenize", len(fields["content"]))
    tokens = tokenizer.encode(fields["content"], parse_special=fields.get("parse_special", True))
    if fields.get("add_special"):
        tokens = tokenizer.start(tokens)
    if fields.get("with_pieces"):
        return {"tokens": [{"id": token, "piece": _piece(tokenizer.pieces[token])} for token in tokens]}
    return {"tokens": tokens}


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def _detokenize(body: Body, served: ServedModel) -> Json:
    tokens = body.read(DetokenizeBody)["tokens"]
    tokenizer = served.vocabulary("/detokenize", len(tokens))
    tokenizer.check_ids(tokens, "tokens")
    text = tokenizer.decode(tokens)
    return {"content": text, "prompt": text}  # vLLM takes the same body, and names it `prompt`.


def _props(body: Body, served: ServedModel) -> Json:
    defaults = {"n_ctx": served.context, "params": settings(served.defaults.over(COMPLETION.defaults))}
    return {
        "default_generation_settings": defaults,
        "total_slots": served.slots,
        "model_alias": served.name,
        "model_path": served.name,
        "modalities": {"vision": bool(served.info.sees), "audio": False},
        "media_marker": _MEDIA_MARKER,
        "chat_template": served.info.chat_template or "",
        **{name: served.info.template_tokens.get(name, "") for name in ("bos_token", "eos_token")},
        "build_info": f"trimtab-{VERSION}",
        "infill_template": served.infill_template,
    }


def _adapters(body: Body, served: ServedModel) -> Any:
    """None applies unless a request asks for it."""
    return [{"id": index, "path": name, "scale": 0.0} for index, name in enumerate(served.adapters)]


_COMPLETION = Route(
    "POST",
    "/completion",
    completion,
    error_shape,
    "Continue text, as llama.cpp does",
    body=CompletionBody,
    dialect=COMPLETION,
    reply=LlamaCppMessage | list[LlamaCppMessage],
)
ROUTES = (
    _COMPLETION,
    replace(_COMPLETION, path="/completions"),
    replace(_COMPLETION, path="/infill", handle=infill, summary="Fill in at a cursor", body=InfillBody, dialect=INFILL),
    # Only llama.cpp's clients send `samplers`, as llama.vim does when it is asked for an edit.
    replace(openai.CHAT_ROUTE, handle=chat, summary="", dialect=CHAT, claims=with_any_of("samplers")),
    Route(
        "POST", "/embedding", _embed, error_shape, "Embed texts, as llama.cpp does", body=ContentBody, kind="embedding"
    ),
    Route("POST", "/tokenize", _tokenize, error_shape, "Tokenize text, as llama.cpp does", body=TokenizeBody),
    Route("POST", "/detokenize", _detokenize, error_shape, "The text of token ids", body=DetokenizeBody),
    Route("GET", "/lora-adapters", _adapters, error_shape, "The model's adapters, as llama.cpp lists them"),
    Route("GET", "/props", _props, error_shape, "The model and its defaults, as llama.cpp gives them"),
)
