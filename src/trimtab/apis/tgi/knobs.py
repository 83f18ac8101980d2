"""TGI's names, ranges and defaults. It refuses the off value of every truncation, and has no default for any."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trimtab.apis.body import Json
from trimtab.apis.dialect import Dialect
from trimtab.apis.openai import knobs as openai
from trimtab.apis.pictures import with_image_urls
from trimtab.apis.reading import ParsedKnobs
from trimtab.apis.rows import Field, Several, approximate, implied, impossible, only_read, same
from trimtab.apis.values import (
    BEST_OF,
    DO_SAMPLE,
    NO_ADAPTERS,
    NO_WATERMARK,
    ONE_CHOICE,
    TEMPERATURE_IF_SAMPLING,
    at_most,
    meaning,
    regex_of,
    signed_seed,
    switched_logprobs,
    typed_constraint,
    unless_empty,
    unsigned,
)
from trimtab.knobs import Knobs
from trimtab.knobs.frozen import thaw
from trimtab.knobs.steps import PENALTY_STEPS
from trimtab.text.messages import Message

_DEFAULTS = Knobs(include_stop=True, count_prompt=True)
_CALLS_LOST = approximate(
    "drops the tool calls of a message that also has content",
    lambda messages: any(message["content"] and "tool_calls" in message for message in messages),
)
_LOGPROBS = (
    at_most("logprobs", 5),
    approximate(
        "reports them after all its steps", lambda k: k.logprobs is not None and k.logprobs_mode == "raw" and k.steps
    ),
)
_NEEDS_PROPERTIES = impossible(
    "takes only a schema with properties", lambda k: k.json_schema is not None and "properties" not in k.json_schema
)


def _greedy_unless_sampling(parsed: ParsedKnobs, fields: Json) -> ParsedKnobs:
    """It samples if told to, or if any step past the penalties is on; and then reports what those steps leave."""
    knobs = parsed.knobs
    if knobs.temperature == 0:
        return parsed
    if fields.get("do_sample") or any(step not in PENALTY_STEPS for step in knobs.steps):
        return parsed.assuming(logprobs_mode="processed")
    if "do_sample" not in fields and "temperature" not in fields:
        return parsed.assuming(temperature=0)
    if "do_sample" in fields:
        return replace(parsed, knobs=knobs.replace(temperature=0))
    return parsed.overriding({"temperature": 0}, "TGI is greedy at 1 unless do_sample is true")


def _constraint_rows(schema_row: Field) -> tuple[Field, ...]:
    """One field carries all three, each with its type."""
    name = schema_row.name
    return (
        replace(schema_row, write=lambda schema: {"type": "json", "value": thaw(schema)}, caveats=[_NEEDS_PROPERTIES]),
        Field(name, "regex", read=None, write=lambda regex: {"type": "regex", "value": regex}),
        Field(name, "choice", read=None, write=lambda choices: {"type": "regex", "value": regex_of(choices)}),
    )


def _message(message: Message) -> Json:
    """It reads a message's calls only if there is no content, and wants an id on each."""
    if "tool_calls" not in message:
        return with_image_urls(message)
    calls = [{"id": f"call_{index}", **call} for index, call in enumerate(message["tool_calls"])]
    return {key: value for key, value in with_image_urls(message).items() if value != ""} | {"tool_calls": calls}


def _tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    return {**tool, "function": {"parameters": {"type": "object", "properties": {}}, **tool["function"]}}


_SHARED_ROWS = (
    Field("top_p"),
    Field("frequency_penalty", caveats=[approximate("divides each count by the length of the text")]),
    Field("seed", read=signed_seed, write=unsigned),
    Field(
        "stop", read=unless_empty, caveats=[at_most("stop", 4), approximate("misses a stop that ends inside a token")]
    ),
    implied("logprobs_mode"),
)
GENERATE = Dialect(
    "tgi",
    "TGI",
    "/generate",
    rows=(
        *_SHARED_ROWS,
        *same("top_k", "typical_p", "repetition_penalty"),
        DO_SAMPLE,
        TEMPERATURE_IF_SAMPLING,
        Field("max_new_tokens", "max_output_tokens"),
        Field(
            "top_n_tokens",
            "logprobs",
            read=meaning(0, None),
            write=lambda count: Several(details=True, top_n_tokens=count or None),
            caveats=_LOGPROBS,
        ),
        *_constraint_rows(Field("grammar", "json_schema", read=typed_constraint, type=Json)),
    ),
    defaults=_DEFAULTS,
    knobs_in="parameters",
    unsupported={"best_of": BEST_OF, "watermark": NO_WATERMARK, "adapter_id": NO_ADAPTERS, "n": ONE_CHOICE},
    adjust=_greedy_unless_sampling,
    prompt_rows=(Field("inputs", "prompt"), Field("parameters.decoder_input_details", "echo")),
    fixed=_DEFAULTS.to_dict(),
    stream_path="/generate_stream",
)
# Its chat route turns `presence_penalty` into a repetition penalty, and takes a model's name for an adapter's.
# So neither is ever sent.
CHAT = replace(
    openai.CHAT,
    name="tgi",
    title="TGI",
    rows=(
        *only_read(openai.CHAT.rows),
        *_SHARED_ROWS,
        Field("temperature", always=True),
        Field("max_tokens", "max_output_tokens"),
        switched_logprobs(*_LOGPROBS),
        *_constraint_rows(openai.response_format()),
    ),
    defaults=_DEFAULTS,
    prompt_rows=(
        *same("stream", "tool_choice"),
        Field("messages", write=lambda messages: list(map(_message, messages)), caveats=[_CALLS_LOST]),
        Field("tools", write=lambda tools: list(map(_tool, tools))),
        implied("continue_final_message"),  # It always continues a last message of the assistant's.
    ),
    fixed=GENERATE.fixed,
)
