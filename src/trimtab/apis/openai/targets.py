"""Writing to OpenAI."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from trimtab.apis.dialect import Sets
from trimtab.apis.openai.fields import BAN, COMPLETION_TOKENS
from trimtab.apis.prompts import CHAT_PARTS, TEXT_PARTS, prompt_and_suffix
from trimtab.apis.target import Caveat, Sent, Target, approximate, at_most, default_length, impossible, same
from trimtab.apis.values import ANY_OBJECT
from trimtab.knobs.frozen import thaw
from trimtab.knobs.steps import DEFAULT_ORDER

CHAT_PATH, COMPLETIONS_PATH = "/v1/chat/completions", "/v1/completions"


def biases(bias: Mapping[int, float]) -> dict[str, float]:
    return {str(token): value for token, value in bias.items()}


def bans(bias: float) -> Sent:
    return Sent("logit_bias", write=lambda tokens: dict.fromkeys(map(str, tokens), bias))


def chat_logprobs(*caveats: Caveat) -> Sent:
    return Sent("top_logprobs", *caveats, write=lambda count: Sets(logprobs=True, top_logprobs=count))


def _is_strict(schema: Any) -> bool:
    """Whether every object in a schema requires all its properties and allows no others."""
    if not isinstance(schema, Mapping):
        return not isinstance(schema, Sequence) or isinstance(schema, str) or all(map(_is_strict, schema))
    if schema.get("type") == "object":
        required, properties = schema.get("required", ()), schema.get("properties", {})
        if schema.get("additionalProperties") is not False or not isinstance(required, tuple):
            return False
        if not isinstance(properties, Mapping) or any(name not in required for name in properties):
            return False
    return all(map(_is_strict, schema.values()))


def _is_enforced(schema: Mapping[str, Any]) -> bool:
    return schema == ANY_OBJECT or (schema.get("type") == "object" and _is_strict(schema))


def schema_format(schema: Mapping[str, Any], **options: object) -> dict[str, Any]:
    if schema == ANY_OBJECT:
        return {"type": "json_object"}
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": thaw(schema), **options}}


COMPLETION_LENGTH = Sent("max_tokens", default_length(COMPLETION_TOKENS))
SEED = Sent("seed", write=lambda seed: 2**63 - 1 if seed == -1 else seed)  # -1 would be random.
SCORING_PARTS = {
    "echo": Sent("echo"),
    "evaluate_only": Sent("max_tokens", write=lambda _: Sets(max_tokens=0, echo=True)),
}
# What vLLM takes just as OpenAI does.
SHARED = {
    **same("top_p", always=True),
    "temperature": Sent("temperature", at_most("temperature", 2), always=True),
    "seed": SEED,
    "logit_bias": Sent(
        "logit_bias",
        impossible(f"takes biases within ±{-BAN}", lambda knobs: any(abs(b) > -BAN for b in knobs.logit_bias.values())),
        write=biases,
    ),
    "banned_tokens": bans(BAN),
    "stop": Sent("stop", at_most("stop", 4)),
}
_COMMON = SHARED | same("frequency_penalty", "presence_penalty") | {"n": Sent("n", at_most("n", 128))}
_NOT_ENFORCED = approximate(
    "enforces a schema only if it is an object, and every object requires all its properties and allows no others",
    lambda knobs: knobs.json_schema is not None and not _is_enforced(knobs.json_schema),
)


def _template_variables(variables: Mapping[str, Any]) -> Any:
    return variables["reasoning_effort"]


TARGETS = (
    Target(
        "OpenAI",
        CHAT_PATH,
        CHAT_PARTS
        | {
            "chat_template_kwargs": Sent(
                "reasoning_effort",
                impossible("takes only reasoning_effort", lambda variables: [*variables] != ["reasoning_effort"]),
                write=_template_variables,
            )
        },
        _COMMON
        | {
            "max_output_tokens": Sent("max_completion_tokens"),
            "logprobs": chat_logprobs(),
            "json_schema": Sent(
                "response_format",
                _NOT_ENFORCED,
                write=lambda schema: schema_format(schema, strict=_is_enforced(schema)),
            ),
        },
        DEFAULT_ORDER,
    ),
    Target(
        "OpenAI",
        COMPLETIONS_PATH,
        TEXT_PARTS | SCORING_PARTS | {"suffix": Sent("suffix", write=prompt_and_suffix)},
        _COMMON | {"max_output_tokens": COMPLETION_LENGTH, "logprobs": Sent("logprobs", at_most("logprobs", 5))},
        DEFAULT_ORDER,
    ),
)
