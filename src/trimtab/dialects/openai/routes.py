"""OpenAI's chat, completion and model routes."""

from __future__ import annotations

import secrets
from typing import Any

from trimtab.dialects.body import Body
from trimtab.dialects.dialect import Dialect
from trimtab.dialects.openai.fields import CHAT, COMPLETIONS
from trimtab.dialects.openai.replies import ChatReply, CompletionReply, error_shape
from trimtab.dialects.route import Call, Json, Route, Served
from trimtab.errors import bad_field
from trimtab.generation.request import Chat, Prompt, Request
from trimtab.knobs import Knobs
from trimtab.text.infill.prompt import Infill
from trimtab.text.messages import checked_messages
from trimtab.text.tools import Toolset


def _include_usage(body: Body) -> bool:
    return body.inner("stream_options").take("include_usage", bool, False)


def chat(body: Body, served: Served, dialect: Dialect = CHAT) -> Call:
    reply = ChatReply(served.name, include_usage=_include_usage(body))
    stream, warnings = body.take("stream", bool, False), served.model_warnings(body)
    variables = dict(body.take("chat_template_kwargs", dict, {}))
    if effort := body.take("reasoning_effort", str):
        variables["reasoning_effort"] = effort
    continuing = body.take("continue_final_message", bool, False)
    if body.take("add_generation_prompt", bool, not continuing) == continuing:
        raise bad_field("add_generation_prompt", continuing, "must be the opposite of continue_final_message")
    messages = checked_messages(body.raw("messages"))
    tools = Toolset.checked(body.raw("tools"), body.raw("tool_choice"), body.raw("parallel_tool_calls"))
    knobs, unknown = dialect.read(body.fields, body.taken)
    request = Request(
        Chat(messages, tools, variables, continuing), knobs, dialect.defaults, warnings=warnings + unknown
    )
    return Call([request], reply, stream)


def completions(body: Body, served: Served, dialect: Dialect = COMPLETIONS) -> Call:
    reply = CompletionReply(served.name, include_usage=_include_usage(body))
    stream, warnings = body.take("stream", bool, False), served.model_warnings(body)
    prompts, echo = prompts_in(body.raw("prompt"), "prompt"), body.take("echo", bool, False)
    if (suffix := body.take("suffix", str)) is not None:
        if echo or not all(isinstance(prompt, str) for prompt in prompts):
            raise bad_field("suffix", suffix, "needs a prompt that is text, and no echo")
        prompts = [Infill(str(prompt), suffix) for prompt in prompts]
    scoring = echo and type(body.fields.get("max_tokens")) is int and body.fields["max_tokens"] == 0
    knobs, unknown = dialect.read(body.fields, body.taken | ({"max_tokens"} if scoring else set()))
    # A reply reports one seed, so its prompts must share it.
    defaults = Knobs(seed=secrets.randbits(53)).over(dialect.defaults) if len(prompts) > 1 else dialect.defaults
    requests = [Request(prompt, knobs, defaults, echo, scoring, warnings=warnings + unknown) for prompt in prompts]
    return Call(requests, reply, stream)


def prompts_in(value: Any, where: str) -> list[Prompt]:
    """A text or a list of token ids, or a list of several of either."""

    def is_prompt(prompt: object) -> bool:
        return isinstance(prompt, str) or (isinstance(prompt, list) and {*map(type, prompt)} == {int})

    if is_prompt(value):
        return [value]
    if not isinstance(value, list) or not value or not all(map(is_prompt, value)):
        raise bad_field(where, value, "must be a string, a list of token ids, or a list of several of either")
    return value


def _models(body: Body, served: Served) -> Json:
    model = {"id": served.name, "object": "model", "created": served.created, "owned_by": "trimtab"}
    return {"object": "list", "data": [model | {"max_model_len": served.context}]}


TEXT, FLAG, OBJECT = {"type": "string"}, {"type": "boolean"}, {"type": "object"}
_IDS = {"type": "array", "items": {"type": "integer", "minimum": 0}}
PROMPTS = {"anyOf": [TEXT, _IDS, {"type": "array", "items": {"anyOf": [TEXT, _IDS]}}]}
_ROLE = {"enum": ["system", "developer", "user", "assistant", "tool"]}
MESSAGES = {"type": "array", "items": OBJECT | {"properties": {"role": _ROLE, "content": TEXT}, "required": ["role"]}}
TOOLS = {"type": "array", "items": OBJECT}
_COMMON: dict[str, Json] = {
    "model": TEXT,
    "stream": FLAG,
    "stream_options": OBJECT | {"properties": {"include_usage": FLAG}},
}

ROUTES = (
    Route(
        "POST",
        "/v1/chat/completions",
        chat,
        error_shape,
        "Reply to a conversation",
        CHAT,
        _COMMON | {"messages": MESSAGES, "tools": TOOLS, "tool_choice": {"anyOf": [TEXT, OBJECT]}},
    ),
    Route(
        "POST",
        "/v1/completions",
        completions,
        error_shape,
        "Continue text, or fill in before a suffix",
        COMPLETIONS,
        _COMMON | {"prompt": PROMPTS, "suffix": TEXT, "echo": FLAG},
    ),
    Route("GET", "/v1/models", _models, error_shape, "The model that is served"),
)
