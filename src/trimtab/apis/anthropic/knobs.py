"""Anthropic's names, ranges and defaults."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from trimtab.apis.anthropic import rules
from trimtab.apis.anthropic.turns import write_messages
from trimtab.apis.body import Json
from trimtab.apis.dialect import Dialect
from trimtab.apis.openai.knobs import response_format
from trimtab.apis.prompts import ENVELOPE
from trimtab.apis.rows import Caveat, Field, Several, Unsupported, approximate, implied, impossible, only_read, same
from trimtab.apis.schemas import hosted_parameters
from trimtab.apis.values import ONE_CHOICE, ONLY_THINKING, at_most, switched_logprobs, unless_empty
from trimtab.knobs.frozen import thaw
from trimtab.text.messages import Message

PATH = "/v1/messages"
BUDGET = "thinking.budget_tokens"
_SOME_LIMIT = 4096
_NO_HOSTED_TOOLS = Unsupported("there are no hosted tools", ([],), optional=True)


def _tool(tool: Json) -> Json:
    function = tool["function"]
    written = {key: function[key] for key in ("name", "description", "strict") if key in function}
    if function.get("examples"):
        written["input_examples"] = function["examples"]
    return written | {"input_schema": function.get("parameters", {"type": "object"})}


def _hosted_tool(tool: Json) -> Json:
    """It refuses a strict tool whose schema it cannot enforce as it stands."""
    written = _tool(tool)
    written["input_schema"] = schema = hosted_parameters(tool["function"])
    if written.get("strict") and rules.taken_schema(schema) != schema:
        del written["strict"]
    return written


def _format(write: Callable[[Any], Json], *caveats: Caveat) -> Field:
    return response_format(
        "output_config.format", write=lambda schema: {"type": "json_schema", "schema": write(schema)}, caveats=caveats
    )


def _tool_choice(choice: str | Json) -> Json:
    return {"type": "any"} if isinstance(choice, str) else {"type": "tool", "name": choice["function"]["name"]}


def _thinking(variables: Mapping[str, Any]) -> Several:
    effort = variables.get("reasoning_effort")
    if effort == "none" or variables.get("enable_thinking") is False:
        return Several({"thinking.type": "disabled"})
    effort = "low" if effort == "minimal" else effort
    return Several(
        {"thinking.type": "adaptive" if variables.get("enable_thinking") else None, "output_config.effort": effort}
    )


def _has_late_system(messages: Sequence[Message]) -> bool:
    roles = [message["role"] for message in messages]
    return "system" in roles[roles.count("system") :]


def _add_types(body: Json) -> Iterable[tuple[str, Caveat]]:
    """Each of these objects has a type that its other fields decide."""
    if "tool_choice" in body:
        body["tool_choice"].setdefault("type", "auto")
    thinking = body.get("thinking", {})
    if thinking.get("type") == "disabled" or thinking.get("budget_tokens") == 0:
        body["thinking"] = {"type": "disabled"}
    elif "budget_tokens" in thinking:
        thinking["type"] = "enabled"
    return ()


# As other servers speak it. `MESSAGES` adds the rules of Anthropic's own.
IMITATED = Dialect(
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
        _format(thaw),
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
        Field("tools", write=lambda tools: list(map(_tool, tools))),
        Field("tool_choice", write=_tool_choice),
        Field("tool_choice.disable_parallel_tool_use", "parallel_tool_calls", write=lambda _: True),
        Field("thinking", "chat_template_kwargs", write=_thinking, caveats=[ONLY_THINKING]),
        implied("continue_final_message"),  # It always continues a last message of the assistant's.
    ),
    complete=_add_types,
    picture_roles=("user", "tool"),
)
_SMALL_BUDGET = impossible(
    f"takes {rules.LEAST_BUDGET} at least", lambda knobs: 0 < (knobs.reasoning_budget_tokens or 0) < rules.LEAST_BUDGET
)
_BLANK_STOP = impossible("takes no stop that is only whitespace", lambda knobs: any(map(str.isspace, knobs.stop)))
_FREE_OBJECT = impossible(
    "takes no object whose properties are not listed", lambda k: k.json_schema and rules.has_free_object(k.json_schema)
)
_NOT_ENFORCED = approximate(
    "enforces only the simpler keywords", lambda knobs: knobs.json_schema and not rules.is_enforced(knobs.json_schema)
)
MESSAGES = IMITATED.with_rows(
    Field("stop_sequences", "stop", read=unless_empty, caveats=[_BLANK_STOP]),
    Field(BUDGET, "reasoning_budget_tokens", caveats=[_SMALL_BUDGET]),
    _format(rules.taken_schema, _FREE_OBJECT, _NOT_ENFORCED),
    prompt_rows=(*IMITATED.prompt_rows, Field("tools", write=lambda tools: list(map(_hosted_tool, tools)))),
    complete=lambda body: (*_add_types(body), *rules.reconcile(body)),
)
