"""llama.cpp's routes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trimtab.apis.api import Api
from trimtab.apis.body import Body, shape
from trimtab.apis.extras import leftovers
from trimtab.apis.llamacpp.fields import LLAMACPP, with_vocabulary
from trimtab.apis.llamacpp.replies import CompletionReply, error_shape, settings
from trimtab.apis.llamacpp.targets import TARGETS
from trimtab.apis.openai import routes as openai
from trimtab.apis.openai.fields import OPENAI, for_chat
from trimtab.apis.route import Call, Json, Route, ServedModel
from trimtab.apis.schemas import COUNT, ENVELOPE, FLAG, PROMPTS, TEXT, list_of, object_of
from trimtab.core.request import Prompt
from trimtab.errors import bad_field
from trimtab.text.infill.prompt import File, Infill
from trimtab.version import VERSION

_MOST_FIELDS = 256  # More than a reply has. Each is looked up for every choice.


def _call(body: Body, served: ServedModel, prompts: Sequence[Prompt]) -> Call:
    body.take("model", str)
    fields = body.take("response_fields", list, [])
    if len(fields) > _MOST_FIELDS or not all(isinstance(path, str) and len(path) < 100 for path in fields):
        raise bad_field("response_fields", fields, f"must be a list of at most {_MOST_FIELDS} paths into the reply")
    reply = CompletionReply(served, return_tokens=body.take("return_tokens", bool, False), fields=fields)
    milliseconds = body.count("t_max_predict_ms", least=-1) or 0
    options = {
        "reuse_cache": body.take("cache_prompt", bool, True),
        "min_indent": body.count("n_indent") or 0,
        "time_limit": milliseconds / 1000 if milliseconds > 0 else None,
    }
    stream = body.take("stream", bool, False)
    return Call(with_vocabulary(served.tokenizer).read(body).requests(prompts, **options), reply, stream)


def _completion(body: Body, served: ServedModel) -> Call:
    prompt = body.raw("prompt")
    if not _is_mixed(prompt):
        return _call(body, served, openai.prompts_in(body, "prompt", served))
    tokenizer = served.vocabulary("prompt", sum(len(part) if isinstance(part, str) else 1 for part in prompt))
    runs = [tokenizer.encode(part, parse_special=True) if isinstance(part, str) else [part] for part in prompt]
    tokens = [token for run in runs for token in run]
    return _call(body, served, [tokenizer.start(tokens) if isinstance(prompt[0], str) else tokens])


def _is_mixed(prompt: Any) -> bool:
    """Texts and ids in one list are one prompt."""
    return isinstance(prompt, list) and {*map(type, prompt)} == {str, int}


def _infill(body: Body, served: ServedModel) -> Call:
    """`prompt` is the cursor's line, up to the cursor."""
    prefix, suffix = body.require("input_prefix", str) + body.take("prompt", str, ""), body.require("input_suffix", str)
    body.peek("input_extra", shape("text", "filename", "time"))
    files = []
    for index, chunk in enumerate(body.take("input_extra", list, [])):
        if not isinstance(chunk, dict):
            raise bad_field(f"input_extra[{index}]", chunk, "must be an object")
        fields = Body(chunk, f"input_extra[{index}].")
        files.append(File(fields.take("filename", str) or "file", fields.require("text", str)))
    return _call(body, served, [Infill(prefix, suffix, tuple(files))])


def chat(body: Body, served: ServedModel) -> Call:
    body.raw("response_fields")  # As there, it does nothing on this route.
    own = with_vocabulary(served.tokenizer)
    dialect = replace(
        own, harmless=(*own.harmless, *OPENAI.harmless), unsupported={**OPENAI.unsupported, **own.unsupported}
    )
    return openai.chat(body, served, for_chat(dialect))


def _tokenize(body: Body, served: ServedModel) -> Json:
    text = body.require("content", str)
    tokenizer = served.vocabulary("/tokenize", len(text))
    body.take("model", str)
    tokens = tokenizer.encode(text, parse_special=body.take("parse_special", bool, True))
    if body.take("add_special", bool, False):
        tokens = tokenizer.start(tokens)
    if not body.take("with_pieces", bool, False):
        return {"tokens": tokens, **leftovers(body)}
    return {"tokens": [{"id": token, "piece": _piece(tokenizer.pieces[token])} for token in tokens], **leftovers(body)}


def _piece(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


def _detokenize(body: Body, served: ServedModel) -> Json:
    tokens = body.require("tokens", list)
    tokenizer = served.vocabulary("/detokenize", len(tokens))
    body.take("model", str)
    tokenizer.check_ids(tokens, "tokens")
    text = tokenizer.decode(tokens)
    return {"content": text, "prompt": text, **leftovers(body)}  # vLLM takes the same body, and names it `prompt`.


def _props(body: Body, served: ServedModel) -> Json:
    defaults = {"n_ctx": served.context, "params": settings(served.defaults.over(LLAMACPP.defaults))}
    return {
        "default_generation_settings": defaults,
        "total_slots": served.slots,
        "model_alias": served.name,
        "model_path": served.name,
        "modalities": {"vision": False, "audio": False},
        "chat_template": served.info.chat_template or "",
        **{name: served.info.template_tokens.get(name, "") for name in ("bos_token", "eos_token")},
        "build_info": f"trimtab-{VERSION}",
        "infill_template": served.infill_template,
    }


_COMMON = ENVELOPE | {
    "n_indent": COUNT,
    "t_max_predict_ms": COUNT | {"minimum": -1},
    "cache_prompt": FLAG,
    "return_tokens": FLAG,
    "response_fields": list_of(TEXT),
}
_INFILL = dict.fromkeys(("input_prefix", "input_suffix", "prompt"), TEXT) | {
    "input_extra": list_of(object_of("text", filename=TEXT, text=TEXT))
}
_TOKENIZE = {"content": TEXT} | dict.fromkeys(("add_special", "parse_special", "with_pieces"), FLAG)
ROUTES = (
    *(
        Route(
            "POST",
            path,
            _completion,
            error_shape,
            "Continue text, as llama.cpp does",
            LLAMACPP,
            _COMMON | {"prompt": PROMPTS},
            ["prompt"],
        )
        for path in ("/completion", "/completions")
    ),
    Route(
        "POST",
        "/infill",
        _infill,
        error_shape,
        "Fill in at a cursor",
        LLAMACPP,
        _COMMON | _INFILL,
        ["input_prefix", "input_suffix"],
    ),
    Route(
        "POST", "/tokenize", _tokenize, error_shape, "Tokenize text, as llama.cpp does", None, _TOKENIZE, ["content"]
    ),
    Route(
        "POST",
        "/detokenize",
        _detokenize,
        error_shape,
        "The text of token ids",
        None,
        {"tokens": list_of(COUNT)},
        ["tokens"],
    ),
    Route("GET", "/props", _props, error_shape, "The model and its defaults, as llama.cpp gives them"),
)
API = Api(
    LLAMACPP,
    {"input_prefix": _infill, "messages": chat, "prompt": _completion},
    TARGETS,
)
