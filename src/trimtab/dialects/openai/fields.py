"""OpenAI's names, ranges and defaults."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trimtab.dialects.dialect import Dialect, Field, Sets, Unsupported
from trimtab.dialects.values import meaning
from trimtab.errors import Fault, KnobError
from trimtab.knobs import KNOBS, Knobs

ANY_OBJECT = {"type": "object"}
_BAN = -100
_STRUCTURED = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}


def _biases(value: object) -> Sets:
    biases = KNOBS["logit_bias"].check(value)
    if any(abs(bias) > -_BAN for bias in biases.values()):
        raise ValueError(f"each bias must be in [{_BAN}, {-_BAN}]")
    banned = [token for token, bias in biases.items() if bias == _BAN]
    return Sets(
        logit_bias={token: bias for token, bias in biases.items() if bias != _BAN}, banned_tokens=banned or None
    )


def response_format(form: Any) -> Any:
    kind = form.get("type") if isinstance(form, dict) else None
    if kind == "text":
        return None
    if kind not in ("json_object", "json_schema"):
        raise ValueError('must be an object whose type is "text", "json_object" or "json_schema"')
    holder = form.get("json_schema", form)  # The Responses API and llama.cpp keep the schema beside the type.
    schema = holder.get("schema") if isinstance(holder, dict) else None
    if schema is None and kind == "json_schema":
        raise ValueError("must hold the schema, in json_schema.schema")
    return ANY_OBJECT if schema is None else schema


def _structured_outputs(options: Any) -> Sets:
    if not isinstance(options, dict):
        raise ValueError("must be an object")
    given = {key: value for key, value in options.items() if value is not None and value is not False}
    if given.get("json_object") is True and "json" not in given:
        given = {
            "json" if key == "json_object" else key: ANY_OBJECT if key == "json_object" else given[key] for key in given
        }
    if others := [key for key in given if key not in _STRUCTURED]:
        raise ValueError(f"cannot honour {others[0]:.40}; give one of {', '.join(_STRUCTURED)} or json_object")
    if len(given) > 1:
        raise ValueError(f"holds {' and '.join(given)}; give at most one constraint")
    return Sets({_STRUCTURED[key]: value for key, value in given.items()})


def _chat_logprobs(wanted: Any, alternatives: Any) -> Any:
    if wanted is True:
        return 0 if alternatives is None else alternatives
    if type(wanted) not in (int, bool, type(None)):
        raise ValueError("must be true or false")
    if alternatives and alternatives != wanted:
        raise KnobError([Fault("top_logprobs", alternatives, "needs logprobs to be true")])
    return None if wanted is False else wanted  # An integer is the core knob.


OPENAI = Dialect(
    "openai",
    fields={
        "top_k": Field("top_k", meaning(-1, 0)),
        "seed": Field("seed", meaning(-1, None)),
        "stop": Field("stop", lambda stop: None if stop == [] else stop),
        "logit_bias": Field("logit_bias", _biases),
        "response_format": Field("json_schema", response_format),
        "structured_outputs": Field("json_schema", _structured_outputs),
        "guided_json": Field("json_schema"),
        "guided_regex": Field("regex"),
        "guided_choice": Field("choice"),
        "guided_grammar": Field("grammar"),
        "bad_words": Field("banned_phrases"),
        "thinking_token_budget": Field("thinking_token_budget", meaning(-1, None)),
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
    ),
    unsupported={
        "store": Unsupported("replies are never stored", (False,)),
        "audio": Unsupported("only text is generated"),
        "modalities": Unsupported("only text is generated", (["text"],)),
        "web_search_options": Unsupported("there are no hosted tools"),
        "functions": Unsupported("send tools instead", ([],)),
        "function_call": Unsupported("send tool_choice instead", ("none",)),
        "verbosity": Unsupported("ask for it in the prompt", ("medium",)),
        "best_of": Unsupported("ask for n choices with logprobs, and pick one", (1,)),
        "use_beam_search": Unsupported("there is no beam search", (False,)),
        "length_penalty": Unsupported("there is no beam search", (1,)),
        "prompt_logprobs": Unsupported("use echo with logprobs, on /v1/completions"),
        "truncate_prompt_tokens": Unsupported("a prompt that is too long is refused"),
        "add_special_tokens": Unsupported("send token ids for a prompt without its BOS", (True,)),
        "chat_template": Unsupported("give it to the server, with --chat-template"),
        "guided_whitespace_pattern": Unsupported("JSON's whitespace is fixed"),
        "structural_tag": Unsupported("use a grammar, or tools"),
        "logits_processors": Unsupported("add a step in Python instead", ([],)),
    },
)
CHAT = replace(OPENAI, fields={**OPENAI.fields, "logprobs": Field("logprobs", _chat_logprobs, ("top_logprobs",))})
COMPLETIONS = replace(OPENAI, defaults=Knobs(max_output_tokens=16))
