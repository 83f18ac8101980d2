"""OpenAI's names, ranges and defaults."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, Required

from typing_extensions import TypedDict

from trimtab.apis import foreign
from trimtab.apis.body import Json
from trimtab.apis.callers import END_USER_FIELDS
from trimtab.apis.dialect import Dialect
from trimtab.apis.openai.strict import hosted_tool, is_strict
from trimtab.apis.prompts import CHAT_PARTS, PREDICTION, SCORING_PARTS, SUFFIX, TEXT_PARTS
from trimtab.apis.rows import Field, Several, Unsupported, alias, approximate, impossible, same
from trimtab.apis.values import (
    ANY_OBJECT,
    BEST_OF,
    NO_ADAPTERS,
    NO_BEAMS,
    NO_WATERMARK,
    ONLY_TEXT,
    ONLY_THINKING,
    at_most,
    bans_as_biases,
    biases_by_text_id,
    default_length,
    flag,
    meaning,
    switched_logprobs,
    typed_constraint,
    unless_empty,
)
from trimtab.knobs import KNOBS, Knobs
from trimtab.knobs.frozen import thaw

CHAT_PATH = "/v1/chat/completions"
COMPLETIONS_PATH = "/v1/completions"
COMPLETION_TOKENS = 16
_MOST_BIAS = 100  # Its negative bans.
_STRUCTURED = {
    "json": "json_schema",
    "json_object": "json_schema",
    "regex": "regex",
    "choice": "choice",
    "grammar": "grammar",
}


class NamedSchema(TypedDict, total=False):
    name: Any
    description: Any
    schema: Any
    strict: Any


class ResponseFormat(NamedSchema, total=False):
    """The Responses API and llama.cpp keep the schema beside the type. `value` and the last two types are TGI's."""

    type: Required[Literal["text", "json_object", "json_schema", "json", "regex"]]
    json_schema: NamedSchema
    value: Any


def _biases(value: object) -> Several:
    biases = KNOBS["logit_bias"].check(value)
    if _exceeds_range(biases):
        raise ValueError(f"each bias must be in [{-_MOST_BIAS}, {_MOST_BIAS}]")
    banned = [token for token, bias in biases.items() if bias == -_MOST_BIAS]
    others = {token: bias for token, bias in biases.items() if bias != -_MOST_BIAS}
    return Several(logit_bias=others, banned_tokens=banned or None)


def _exceeds_range(biases: Mapping[int, float]) -> bool:
    return any(abs(bias) > _MOST_BIAS for bias in biases.values())


def format_description(form: object) -> str | None:
    """What a response format says to the model, which is not shown the schema.

    A name alone says nothing, and nearly every client sends one, so it comes only with a description.
    """
    holder = form.get("json_schema") or form if isinstance(form, dict) else None
    if not isinstance(holder, dict) or not holder.get("description"):
        return None
    name = f" {holder['name']}" if holder.get("name") else ""
    return f"Reply in the JSON format{name}: {holder['description']}"


def _response_format(form: Any) -> Any:
    kind = form.get("type") if isinstance(form, dict) else None
    if kind and form.get("value") is not None:
        return typed_constraint(form)
    if kind == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise ValueError('must be an object whose type is "text", "json_object" or "json_schema"')
    holder = form.get("json_schema") or form
    schema = holder.get("schema") if isinstance(holder, dict) else None
    if schema is None and kind == "json_schema":
        raise ValueError("must hold the schema, in json_schema.schema")
    return ANY_OBJECT if schema is None else schema


def schema_format(schema: Mapping[str, Any], **options: object) -> Json:
    if schema == ANY_OBJECT:
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": thaw(schema), **options}}


def response_format(name: str = "response_format", **writing: Any) -> Field:
    """`writing` are the row's `write` and `caveats`."""
    return Field(name, "json_schema", read=_response_format, type=ResponseFormat, **writing)


def _structured_outputs(options: Any) -> Several:
    if not isinstance(options, dict):
        raise ValueError("must be an object")
    given = {key: value for key, value in options.items() if value is not None and value is not False}
    if others := [key for key in given if key not in _STRUCTURED]:
        raise ValueError(f"cannot honour {others[0]:.40}; give one of {', '.join(_STRUCTURED)}")
    if len(given) > 1:
        raise ValueError(f"holds {' and '.join(given)}; give at most one constraint")
    if "json_object" in given:
        return Several(json_schema=flag(given["json_object"]) and ANY_OBJECT)
    return Several({_STRUCTURED[key]: value for key, value in given.items()})


def _effort(variables: Mapping[str, Any]) -> Any:
    if variables.get("enable_thinking") is False:
        return "none"
    return variables.get("reasoning_effort", "medium")


def _is_enforced(schema: Mapping[str, Any]) -> bool:
    return schema == ANY_OBJECT or is_strict(schema)


_NOT_ENFORCED = approximate(
    "enforces only a strict schema: of closed objects that require all their properties, and of the simpler keywords",
    lambda knobs: knobs.json_schema is not None and not _is_enforced(knobs.json_schema),
)
_BIAS_RANGE = impossible(f"takes biases within ±{_MOST_BIAS}", lambda knobs: _exceeds_range(knobs.logit_bias))

# What all of its routes have in common.
OPENAI = Dialect(
    "openai",
    "OpenAI",
    rows=(
        Field("top_p", always=True),
        Field("temperature", caveats=[at_most("temperature", 2)], always=True),
        Field("seed", read=meaning(-1, None), write=lambda seed: 2**63 - 1 if seed == -1 else seed),  # -1 is random.
        Field("logit_bias", read=_biases, write=biases_by_text_id, caveats=[_BIAS_RANGE]),
        bans_as_biases(-_MOST_BIAS),
        Field("stop", read=unless_empty, caveats=[at_most("stop", 4)]),
        *same("frequency_penalty", "presence_penalty"),
        Field("n", caveats=[at_most("n", 128)]),
        response_format(write=None),
        *(alias(name, "max_output_tokens", meaning(-1, None)) for name in ("max_completion_tokens", "max_tokens")),
        # vLLM's extensions, which clients send to any server of this API.
        alias("top_k", read=meaning(-1, 0)),
        alias("structured_outputs", "json_schema", _structured_outputs),
        *(foreign.FIELDS[name] for name in ("guided_json", "guided_regex", "guided_choice")),
        alias("guided_grammar", "grammar"),
        alias("bad_words", "banned_phrases"),
        alias("thinking_token_budget", "reasoning_budget_tokens", meaning(-1, None)),
    ),
    harmless=(
        *END_USER_FIELDS,
        "service_tier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "prompt_cache_options",
        "request_id",
        "priority",
        "keep_alive",
        "guided_decoding_backend",
        "stream_options.include_obfuscation",
    ),
    unsupported={
        "store": Unsupported("only /v1/responses stores replies", (False,), optional=True),
        "audio": ONLY_TEXT,
        "modalities": ONLY_TEXT._replace(off=(["text"],)),
        "web_search_options": Unsupported("there are no hosted tools", optional=True),
        "functions": Unsupported("send tools instead", ([],)),
        "function_call": Unsupported("send tool_choice instead", ("none",)),
        "verbosity": Unsupported("ask for it in the prompt", ("medium",), optional=True),
        **dict.fromkeys(("lora", "lora_path"), NO_ADAPTERS),
        "best_of": BEST_OF,
        "use_beam_search": Unsupported(NO_BEAMS, (False,)),
        "length_penalty": Unsupported(NO_BEAMS, (1,)),
        "prompt_logprobs": Unsupported("use echo with logprobs, on /v1/completions"),
        "truncate_prompt_tokens": Unsupported("a prompt that is too long is refused"),
        "add_special_tokens": Unsupported("send token ids for a prompt without its BOS", (True,)),
        "chat_template": Unsupported("give it to the server, with --chat-template"),
        "guided_whitespace_pattern": Unsupported("JSON's whitespace is fixed"),
        "structural_tag": Unsupported("use a grammar, or tools"),
        "watermarking": NO_WATERMARK,
        "repetition_detection": Unsupported("use DRY, or the n-gram ban"),
        "logprob_token_ids": Unsupported("only the likeliest tokens are reported", ([],)),
        "logits_processors": Unsupported("add a step in Python instead", ([],)),
    },
)
CHAT_LENGTH = Field("max_completion_tokens", "max_output_tokens", read=meaning(-1, None))
# As other servers speak it. `CHAT` adds the rules of OpenAI's own.
IMITATED_CHAT = OPENAI.with_rows(
    CHAT_LENGTH,
    switched_logprobs(),
    response_format(write=schema_format),
    path=CHAT_PATH,
    prompt_rows=(
        *CHAT_PARTS,
        PREDICTION,
        Field("reasoning_effort", "chat_template_kwargs", write=_effort, caveats=[ONLY_THINKING]),
    ),
)
CHAT = IMITATED_CHAT.with_rows(
    response_format(write=lambda schema: schema_format(schema, strict=_is_enforced(schema)), caveats=[_NOT_ENFORCED]),
    prompt_rows=(*IMITATED_CHAT.prompt_rows, Field("tools", write=lambda tools: list(map(hosted_tool, tools)))),
    picture_roles=("user",),
)
COMPLETION_LENGTH = Field(
    "max_tokens", "max_output_tokens", read=meaning(-1, None), caveats=[default_length(COMPLETION_TOKENS)]
)
COMPLETIONS = OPENAI.with_rows(
    COMPLETION_LENGTH,
    Field("logprobs", caveats=[at_most("logprobs", 5)]),
    path=COMPLETIONS_PATH,
    prompt_rows=(*TEXT_PARTS, *SCORING_PARTS, SUFFIX),
    defaults=Knobs(max_output_tokens=COMPLETION_TOKENS),
)
