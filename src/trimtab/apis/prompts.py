"""The parts of a request other than its knobs, and the ways of writing them that several APIs share."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from trimtab.apis.dialect import Sets
from trimtab.apis.target import Sent, same
from trimtab.core.messages import Message
from trimtab.core.request import Chat, Prompt, Request
from trimtab.text.infill.prompt import Infill
from trimtab.text.tools import AUTO

# What an API lacks when it lacks a part. Without the last four, it still does much the same.
LACKS = {
    "prompt": "takes no raw text on this route",
    "token_ids": "takes no token ids",
    "messages": "takes no chat",
    "suffix": "takes no suffix",
    "tools": "takes no tools",
    "tool_choice": "cannot be made to call a tool",
    "chat_template_kwargs": "passes no variables to the chat template",
    "continue_final_message": "cannot continue a message",
    "echo": "cannot echo or score the prompt",
    "evaluate_only": "cannot evaluate a prompt without continuing it",
    "parallel_tool_calls": "may make several calls",
    "files": "takes no other files as context",
    "n_indent": "does not stop at a line that is indented less",
    "t_max_predict_ms": "has no time limit",
}
DISPENSABLE = tuple(LACKS)[-4:]


def kind_of(prompt: Prompt) -> str:
    """The name of the part that is the prompt itself."""
    kinds = {str: "prompt", Chat: "messages", Infill: "suffix"}
    return kinds.get(type(prompt), "token_ids")


def parts_of(request: Request) -> dict[str, Any]:
    """The parts that a request has, by name."""
    prompt = request.prompt
    options: dict[str, Any] = {
        "echo": request.echo,
        "evaluate_only": request.evaluate_only,
        "n_indent": request.min_indent,
        "t_max_predict_ms": request.time_limit and max(round(request.time_limit * 1000), 1),
    }
    if isinstance(prompt, Infill):
        options["files"] = prompt.files
    if not isinstance(prompt, Chat):
        return {kind_of(prompt): prompt} | {name: value for name, value in options.items() if value}
    options |= {"chat_template_kwargs": prompt.variables, "continue_final_message": prompt.continue_final}
    if tools := prompt.tools:
        named = tools.only and {"type": "function", "function": {"name": tools.only}}
        options["tools"] = tools.tools
        options["tool_choice"] = tools.choice != AUTO and (named or tools.choice)
        options["parallel_tool_calls"] = not tools.parallel and not named
    return {"messages": prompt.messages} | {name: value for name, value in options.items() if value}


def _openai_messages(messages: Sequence[Message]) -> list[Message]:
    """A call's arguments go back to being JSON text."""

    def call(index: int, made: Message) -> Message:
        arguments = json.dumps(made["function"]["arguments"], ensure_ascii=False)
        return {"id": f"call_{index}", **made, "function": made["function"] | {"arguments": arguments}}

    return [
        message | {"tool_calls": [call(*entry) for entry in enumerate(message["tool_calls"])]}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def prompt_and_suffix(infill: Infill) -> Sets:
    return Sets(prompt=infill.prefix, suffix=infill.suffix)


ENVELOPE = same("model", "stream")
CHAT_PARTS = ENVELOPE | {
    "messages": Sent("messages", write=_openai_messages),
    "tools": Sent("tools"),
    "tool_choice": Sent("tool_choice"),
    "parallel_tool_calls": Sent("parallel_tool_calls", write=lambda _: False),
}
TEMPLATE_PARTS = {
    "chat_template_kwargs": Sent("chat_template_kwargs"),
    "continue_final_message": Sent(
        "continue_final_message", write=lambda _: Sets(continue_final_message=True, add_generation_prompt=False)
    ),
}
TEXT_PARTS = ENVELOPE | {"prompt": Sent("prompt"), "token_ids": Sent("prompt")}
