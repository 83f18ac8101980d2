"""Anthropic's names, ranges and defaults."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from trimtab.apis.anthropic.blocks import write_messages
from trimtab.apis.body import Json
from trimtab.apis.dialect import Dialect
from trimtab.apis.openai.knobs import response_format
from trimtab.apis.prompts import ENVELOPE
from trimtab.apis.rows import Field, Several, Unsupported, approximate, implied, impossible, only_read, same
from trimtab.apis.values import ONE_CHOICE, ONLY_THINKING, at_most, switched_logprobs, unless_empty
from trimtab.knobs.frozen import thaw
from trimtab.text.messages import Message

PATH = "/v1/messages"
BUDGET = "thinking.budget_tokens"
_SOME_LIMIT = 4096
_NO_HOSTED_TOOLS = Unsupported("there are no hosted tools", ([],), optional=True)


def _tools(tools: Sequence[Json]) -> list[Json]:
    def tool(function: Json) -> Json:
        named = {key: function[key] for key in ("name", "description", "strict") if key in function}
        return named | {"input_schema": function.get("parameters", {"type": "object"})}

    return [tool(each["function"]) for each in tools]


def _tool_choice(choice: str | Json) -> Json:
    return {"type": "any"} if isinstance(choice, str) else {"type": "tool", "name": choice["function"]["name"]}


def _thinking(variables: Mapping[str, Any]) -> Several:
    effort = variables.get("reasoning_effort")
    if effort == "none" or variables.get("enable_thinking") is False:
        return Several({"thinking.type": "disabled"})
    return Several(
        {"thinking.type": "adaptive" if variables.get("enable_thinking") else None, "output_config.effort": effort}
    )


def _has_late_system(messages: Sequence[Message]) -> bool:
    roles = [message["role"] for message in messages]
    return "system" in roles[roles.count("system") :]


def _complete(body: Json) -> None:
    """Each of these objects has a type that its other fields decide."""
    if "tool_choice" in body:
        body["tool_choice"].setdefault("type", "auto")
    thinking = body.get("thinking", {})
    if thinking.get("type") == "disabled" or thinking.get("budget_tokens") == 0:
        body["thinking"] = {"type": "disabled"}
    elif "budget_tokens" in thinking:
        thinking["type"] = "enabled"


MESSAGES = Dialect(
    "anthropic",
    "Anthropic",
    PATH,
    rows=(
        implied("seed", impossible("takes no seed")),
        Field("temperature", caveats=[at_most("temperature", 1)], always=True),
        *same("top_p", "top_k"),
        Field(
            "max_tokens",
            "max_output_tokens",
            write=lambda limit: limit or _SOME_LIMIT,
            caveats=[
                approximate(f"needs a limit, so {_SOME_LIMIT} is sent", lambda knobs: not knobs.max_output_tokens)
            ],
            always=True,
        ),
        Field("stop_sequences", "stop", read=unless_empty),
        Field(BUDGET, "reasoning_budget_tokens"),
        response_format("output_config.format", write=lambda schema: {"type": "json_schema", "schema": thaw(schema)}),
        response_format("output_format", write=None),  # Its name while it was a beta.
        *only_read([switched_logprobs()]),
    ),
    # `context_management` trims old tool results to save room, and a prompt that lacks the room is refused.
    harmless=(
        *("metadata", "service_tier", "inference_geo", "speed", "cache_control", "context_management"),
        *("betas", "anthropic_beta", "anthropic_version", "keep_alive"),
    ),
    unsupported={
        "mcp_servers": _NO_HOSTED_TOOLS,
        "container": _NO_HOSTED_TOOLS,
        "output_config.task_budget": Unsupported("use max_tokens", optional=True),
        "n": ONE_CHOICE,
    },
    zero_evaluates=("max_tokens",),
    prompt_rows=(
        *ENVELOPE,
        Field(
            "messages",
            write=write_messages,
            caveats=[approximate("has one system prompt, so later ones join the first", _has_late_system)],
        ),
        Field("tools", write=_tools),
        Field("tool_choice", write=_tool_choice),
        Field("tool_choice.disable_parallel_tool_use", "parallel_tool_calls", write=lambda _: True),
        Field("thinking", "chat_template_kwargs", write=_thinking, caveats=[ONLY_THINKING]),
        implied("continue_final_message"),  # It always continues a last message of the assistant's.
    ),
    complete=_complete,
)
