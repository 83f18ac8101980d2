"""The parts of a request other than its knobs, and the ways of writing them that several APIs share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from trimtab.apis.body import Json
from trimtab.apis.pictures import with_image_urls
from trimtab.apis.rows import Field, Several, same
from trimtab.core.request import Chat, Prompt, Request
from trimtab.knobs.frozen import thaw
from trimtab.text.infill.prompt import Infill
from trimtab.text.messages import Message, with_arguments_as_text
from trimtab.text.tools import AUTO

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# What an API lacks when it lacks a part. Without these, it still does much the same.
DISPENSABLE = {
    "parallel_tool_calls": "may make several calls",
    "files": "takes no other files as context",
    "n_indent": "does not stop at a line that is indented less",
    "t_max_predict_ms": "has no time limit",
    "prediction": "takes no prediction, which would change only the speed",
}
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
    **DISPENSABLE,
}


def kind_of(prompt: Prompt) -> str:
    """The name of the part that is the prompt itself."""
    kinds = {str: "prompt", Chat: "messages", Infill: "suffix"}
    return kinds.get(type(prompt), "token_ids")


def parts_of(request: Request) -> Json:
    """The parts that a request has, by name."""
    prompt = request.prompt
    options: Json = {
        "echo": request.echo,
        "evaluate_only": request.evaluate_only,
        "prediction": request.prediction,
        "n_indent": request.min_indent,
        "t_max_predict_ms": request.time_limit and max(round(request.time_limit * 1000), 1),
    }
    if isinstance(prompt, Infill):
        options["files"] = prompt.files
    if isinstance(prompt, Chat):
        options |= _chat_options(prompt)
    main = prompt.messages if isinstance(prompt, Chat) else prompt
    return {kind_of(prompt): main} | {name: value for name, value in options.items() if value}


def _chat_options(chat: Chat) -> Json:
    options: Json = {"chat_template_kwargs": chat.variables, "continue_final_message": chat.continue_final}
    if tools := chat.tools:
        options["tools"] = tools.tools
        if tools.only:
            options["tool_choice"] = {"type": "function", "function": {"name": tools.only}}
        else:
            options["tool_choice"] = tools.choice if tools.choice != AUTO else None
            options["parallel_tool_calls"] = not tools.parallel
    return options


def _openai_messages(messages: Sequence[Message]) -> list[Json]:
    written: list[Json] = list(map(with_image_urls, messages))
    for message in written:
        if "tool_calls" in message:
            calls = map(with_arguments_as_text, message["tool_calls"])
            message["tool_calls"] = [{"id": f"call_{index}", **call} for index, call in enumerate(calls)]
    return written


def _template_variables(variables: Mapping[str, Any]) -> Several:
    """Servers read an effort that they know at the top level, and "none" is no word for a template."""
    effort = variables.get("reasoning_effort")
    if effort == "none":
        others = {name: value for name, value in variables.items() if name != "reasoning_effort"}
        variables = {"enable_thinking": False, **others}
    return Several(chat_template_kwargs=thaw(variables), reasoning_effort=effort if effort in _EFFORTS else None)


ENVELOPE = same("model", "stream")
CHAT_PARTS = (
    *ENVELOPE,
    *same("tools", "tool_choice"),
    Field("messages", write=_openai_messages),
    Field("parallel_tool_calls", write=lambda _: False),
)
TEMPLATE_PARTS = (
    Field("chat_template_kwargs", write=_template_variables),
    Field("continue_final_message", write=lambda _: Several(continue_final_message=True, add_generation_prompt=False)),
)
TEXT_PARTS = (*ENVELOPE, Field("prompt"), Field("prompt", "token_ids"))
SCORING_PARTS = (Field("echo"), Field("max_tokens", "evaluate_only", write=lambda _: Several(max_tokens=0, echo=True)))
PREDICTION = Field("prediction", write=lambda text: {"type": "content", "content": text})
SUFFIX = Field("suffix", write=lambda infill: Several(prompt=infill.prefix, suffix=infill.suffix))
