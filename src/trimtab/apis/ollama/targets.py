"""Writing to Ollama."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from trimtab.apis.dialect import Sets
from trimtab.apis.llamacpp.targets import SEED, window
from trimtab.apis.ollama.fields import OLLAMA
from trimtab.apis.prompts import ENVELOPE
from trimtab.apis.target import UNSENT, Sent, Target, approximate, impossible, same
from trimtab.core.messages import Message

# Its names for a message's fields, and the chat templates'.
MESSAGE_KEYS = {"thinking": "reasoning_content", "tool_name": "name"}
_ITS_KEYS = {ours: its for its, ours in MESSAGE_KEYS.items()}


def _messages(messages: Sequence[Message]) -> list[Message]:
    return [{_ITS_KEYS.get(key, key): value for key, value in message.items()} for message in messages]


def _think(variables: Mapping[str, Any]) -> Any:
    return variables.get("reasoning_effort", variables.get("enable_thinking"))


_ENVELOPE = ENVELOPE | same("stream", always=True)  # It streams unless told not to.
_GENERATE = Target(
    "Ollama",
    "/api/generate",
    _ENVELOPE
    | {
        "prompt": Sent("prompt", write=lambda text: Sets(prompt=text, raw=True)),
        "suffix": Sent(
            "suffix",
            approximate("takes an empty one for none, so a newline is sent", lambda infill: not infill.suffix),
            write=lambda infill: Sets(prompt=infill.prefix, suffix=infill.suffix or "\n"),
        ),
    },
    {
        # The Modelfile can change the default of any of these.
        **same("temperature", "top_k", "top_p", "min_p", "frequency_penalty", "presence_penalty", always=True),
        **same("typical_p", "stop"),
        "repetition_penalty": Sent("repeat_penalty", always=True),
        "penalty_window": window("repeat_last_n"),
        "seed": SEED,
        "max_output_tokens": Sent("num_predict"),
        "logprobs": Sent(".top_logprobs", write=lambda count: Sets({".logprobs": True, ".top_logprobs": count})),
        "json_schema": Sent(".format"),
    },
    OLLAMA.defaults.order,
    fixed={"count_prompt": True},
    knobs_in=OLLAMA.knobs_in,
)
_ONLY_THINKING = impossible(
    "takes only enable_thinking and reasoning_effort", lambda names: {*names} - {"enable_thinking", "reasoning_effort"}
)
TARGETS = (
    _GENERATE,
    replace(
        _GENERATE,
        path="/api/chat",
        parts=_ENVELOPE
        | {
            "messages": Sent("messages", write=_messages),
            "tools": Sent("tools"),
            "continue_final_message": UNSENT,  # It always continues a last message of the assistant's.
            "chat_template_kwargs": Sent("think", _ONLY_THINKING, write=_think),
        },
    ),
)
