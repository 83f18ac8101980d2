"""OpenAI's names, ranges and defaults."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trimtab.apis.body import shape
from trimtab.apis.dialect import Dialect, Field, Sets, Unsupported
from trimtab.apis.schemas import object_of
from trimtab.apis.values import (
    ANY_OBJECT,
    BEST_OF,
    NO_BEAMS,
    NO_WATERMARK,
    ONLY_TEXT,
    flag,
    meaning,
    switched_logprobs,
    typed_constraint,
    unless_empty,
)
from trimtab.knobs import KNOBS

BAN = -100
COMPLETION_TOKENS = 16
_STRUCTURED = {
    "json": "json_schema",
    "json_object": "json_schema",
    "regex": "regex",
    "choice": "choice",
    "grammar": "grammar",
}


def _biases(value: object) -> Sets:
    biases = KNOBS["logit_bias"].check(value)
    if any(abs(bias) > -BAN for bias in biases.values()):
        raise ValueError(f"each bias must be in [{BAN}, {-BAN}]")
    banned = [token for token, bias in biases.items() if bias == BAN]
    return Sets(logit_bias={token: bias for token, bias in biases.items() if bias != BAN}, banned_tokens=banned or None)


def _response_format(form: Any) -> Any:
    kind = form.get("type") if isinstance(form, dict) else None
    if kind and form.get("value") is not None:
        return typed_constraint(form)
    if kind == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise ValueError('must be an object whose type is "text", "json_object" or "json_schema"')
    holder = form.get("json_schema") or form  # The Responses API and llama.cpp keep the schema beside the type.
    schema = holder.get("schema") if isinstance(holder, dict) else None
    if schema is None and kind == "json_schema":
        raise ValueError("must hold the schema, in json_schema.schema")
    return ANY_OBJECT if schema is None else schema


def _structured_outputs(options: Any) -> Sets:
    if not isinstance(options, dict):
        raise ValueError("must be an object")
    given = {key: value for key, value in options.items() if value is not None and value is not False}
    if others := [key for key in given if key not in _STRUCTURED]:
        raise ValueError(f"cannot honour {others[0]:.40}; give one of {', '.join(_STRUCTURED)}")
    if len(given) > 1:
        raise ValueError(f"holds {' and '.join(given)}; give at most one constraint")
    if "json_object" in given:
        return Sets(json_schema=flag(given["json_object"]) and ANY_OBJECT)
    return Sets({_STRUCTURED[key]: value for key, value in given.items()})


_FORMAT_TYPES = ["text", "json_object", "json_schema", "json", "regex"]  # The last two are TGI's.
RESPONSE_FORMAT = Field("json_schema", _response_format, schema=object_of("type", type={"enum": _FORMAT_TYPES}))
_SCHEMA_KEYS = ("name", "description", "schema", "strict")
FORMAT_SHAPE = shape("type", "value", *_SCHEMA_KEYS, json_schema=shape(*_SCHEMA_KEYS))
OPENAI = Dialect(
    "openai",
    fields={
        "top_k": Field("top_k", meaning(-1, 0)),
        "seed": Field("seed", meaning(-1, None)),
        "stop": Field("stop", unless_empty),
        "logit_bias": Field("logit_bias", _biases),
        "response_format": RESPONSE_FORMAT,
        "structured_outputs": Field("json_schema", _structured_outputs),
        "guided_json": Field("json_schema"),
        "guided_regex": Field("regex"),
        "guided_choice": Field("choice"),
        "guided_grammar": Field("grammar"),
        "bad_words": Field("banned_phrases"),
        "thinking_token_budget": Field("reasoning_budget_tokens", meaning(-1, None)),
    },
    harmless=(
        "user",
        "metadata",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "prediction",
        "request_id",
        "priority",
        "keep_alive",
        "guided_decoding_backend",
        "stream_options.include_obfuscation",
    ),
    unsupported={
        "store": Unsupported("replies are never stored", (False,)),
        "audio": ONLY_TEXT,
        "modalities": ONLY_TEXT._replace(off=(["text"],)),
        "web_search_options": Unsupported("there are no hosted tools"),
        "functions": Unsupported("send tools instead", ([],)),
        "function_call": Unsupported("send tool_choice instead", ("none",)),
        "verbosity": Unsupported("ask for it in the prompt", ("medium",)),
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


def for_chat(dialect: Dialect) -> Dialect:
    """An API's table, as its imitation of OpenAI's chat route reads it."""
    fields = {"logprobs": switched_logprobs("logprobs", "top_logprobs"), "response_format": RESPONSE_FORMAT}
    return replace(dialect, fields={**dialect.fields, **fields})


def for_completions(dialect: Dialect) -> Dialect:
    return replace(dialect, defaults=dialect.defaults.replace(max_output_tokens=COMPLETION_TOKENS))


CHAT, COMPLETIONS = for_chat(OPENAI), for_completions(OPENAI)
