"""Writing to TGI, which refuses the off value of every truncation and has no default for any."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from trimtab.apis.dialect import Sets
from trimtab.apis.openai.targets import CHAT_PATH, chat_logprobs
from trimtab.apis.target import (
    TEMPERATURE_IF_SAMPLING,
    UNSENT,
    Sent,
    Target,
    any_of,
    approximate,
    at_most,
    impossible,
    same,
    unsigned,
)
from trimtab.apis.tgi.fields import TGI
from trimtab.core.messages import Message
from trimtab.knobs.frozen import thaw
from trimtab.knobs.steps import DEFAULT_ORDER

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


def _constraints(name: str) -> dict[str, Sent]:
    needs_properties = impossible(
        "takes only a schema with properties", lambda k: k.json_schema is not None and "properties" not in k.json_schema
    )
    return {
        "json_schema": Sent(name, needs_properties, write=lambda schema: {"type": "json", "value": thaw(schema)}),
        "regex": Sent(name, write=lambda regex: {"type": "regex", "value": regex}),
        "choice": Sent(name, write=lambda choices: {"type": "regex", "value": any_of(choices)}),
    }


def _message(message: Message) -> Message:
    """It reads a message's calls only if there is no content, and wants an id on each."""
    if "tool_calls" not in message:
        return message
    calls = [{"id": f"call_{index}", **call} for index, call in enumerate(message["tool_calls"])]
    return {key: value for key, value in message.items() if value != ""} | {"tool_calls": calls}


def _tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    return {**tool, "function": {"parameters": {"type": "object", "properties": {}}, **tool["function"]}}


_KNOBS = {
    **same("top_p"),
    "frequency_penalty": Sent("frequency_penalty", approximate("divides each count by the length of the text")),
    "seed": Sent("seed", write=unsigned),
    "stop": Sent("stop", at_most("stop", 4), approximate("misses a stop that ends inside a token")),
    "logprobs_mode": UNSENT,
}
_GENERATE = Target(
    "TGI",
    "/generate",
    {"prompt": Sent("inputs"), "echo": Sent("parameters.decoder_input_details")},
    _KNOBS
    | same("top_k", "typical_p", "repetition_penalty")
    | _constraints("grammar")
    | {
        "temperature": TEMPERATURE_IF_SAMPLING,
        "max_output_tokens": Sent("max_new_tokens"),
        "logprobs": Sent(
            "top_n_tokens", *_LOGPROBS, write=lambda count: Sets(details=True, top_n_tokens=count or None)
        ),
    },
    DEFAULT_ORDER,
    fixed=TGI.defaults.to_dict(),
    knobs_in=TGI.knobs_in,
    stream_path="/generate_stream",
)
TARGETS = (
    _GENERATE,
    # Its chat route turns `presence_penalty` into a repetition penalty, so that is never sent.
    replace(
        _GENERATE,
        path=CHAT_PATH,
        # It would take a model's name for an adapter's.
        parts=same("stream", "tool_choice")
        | {
            "messages": Sent("messages", _CALLS_LOST, write=lambda messages: list(map(_message, messages))),
            "tools": Sent("tools", write=lambda tools: list(map(_tool, tools))),
            "continue_final_message": UNSENT,  # It always continues a last message of the assistant's.
        },
        knobs=_KNOBS
        | same("temperature", always=True)
        | _constraints("response_format")
        | {"max_output_tokens": Sent("max_tokens"), "logprobs": chat_logprobs(*_LOGPROBS)},
        knobs_in=None,
        stream_path=None,
    ),
)
