"""OpenAI's routes. Other APIs imitate the first two, with tables of their own."""

from __future__ import annotations

from dataclasses import replace

from trimtab.apis.body import Body, shape
from trimtab.apis.dialect import Dialect
from trimtab.apis.openai import responses
from trimtab.apis.openai.fields import CHAT, COMPLETIONS, FORMAT_SHAPE
from trimtab.apis.openai.replies import ChatReply, CompletionReply, error_shape
from trimtab.apis.route import Call, Json, Route, ServedModel
from trimtab.apis.schemas import (
    ENVELOPE,
    FLAG,
    FUNCTION,
    MESSAGE,
    MESSAGES,
    PROMPTS,
    TEXT,
    TOOL_CHOICE,
    TOOLS,
    any_of,
    list_of,
    object_of,
)
from trimtab.core.messages import checked_messages
from trimtab.core.request import Chat, Prompt
from trimtab.errors import bad_field
from trimtab.text.infill.prompt import Infill
from trimtab.text.tools import Toolset

CALL_SHAPE = shape("id", "type", "index", function=shape("name", "arguments", "index", "parsed_arguments"))
# With what a client sends back when it appends a reply to the conversation as it came.
_MESSAGE_SHAPE = shape(
    *("role", "name", "tool_call_id", "reasoning_content", "images", "audio", "function_call"),
    *("refusal", "annotations", "parsed"),
    content=shape("type", "text", "cache_control"),
    tool_calls=CALL_SHAPE,
)
TOOL_SHAPE = shape("type", "function")  # The whole function is shown to the model.


def _envelope(body: Body, served: ServedModel) -> tuple[bool, bool]:
    """Whether to stream, and whether the stream ends with the usage."""
    body.take("model", str)
    body.peek("response_format", FORMAT_SHAPE)
    return body.take("stream", bool, False), body.inner("stream_options").take("include_usage", bool, False)


def chat(body: Body, served: ServedModel, dialect: Dialect = CHAT) -> Call:
    stream, include_usage = _envelope(body, served)
    variables = dict(body.take("chat_template_kwargs", dict, {}))
    if effort := body.take("reasoning_effort", str):
        variables["reasoning_effort"] = effort
    continuing = body.take("continue_final_message", bool, False)
    if body.take("add_generation_prompt", bool, not continuing) == continuing:
        raise bad_field("add_generation_prompt", continuing, "must be the opposite of continue_final_message")
    messages = checked_messages(body.raw("messages", _MESSAGE_SHAPE))
    choice = body.raw("tool_choice", shape("type", function=shape("name")))
    tools = Toolset.checked(body.raw("tools", TOOL_SHAPE), choice, body.raw("parallel_tool_calls"))
    requests = dialect.read(body).requests([Chat(messages, tools, variables, continuing)])
    return Call(requests, ChatReply(served.name, include_usage=include_usage), stream)


def completions(body: Body, served: ServedModel, dialect: Dialect = COMPLETIONS) -> Call:
    stream, include_usage = _envelope(body, served)
    prompts, echo = prompts_in(body, "prompt", served), body.take("echo", bool, False)
    if (suffix := body.take("suffix", str)) is not None:
        if echo or not all(isinstance(prompt, str) for prompt in prompts):
            raise bad_field("suffix", suffix, "needs a prompt that is text, and no echo")
        prompts = [Infill(str(prompt), suffix) for prompt in prompts]
    reading = (replace(dialect, zero_evaluates=("max_tokens",)) if echo else dialect).read(body)
    return Call(reading.requests(prompts, echo=echo), CompletionReply(served.name, include_usage=include_usage), stream)


def prompts_in(body: Body, where: str, served: ServedModel) -> list[Prompt]:
    """A text or a list of token ids, or a list of several of either."""

    def is_prompt(prompt: object) -> bool:
        return isinstance(prompt, str) or (isinstance(prompt, list) and {*map(type, prompt)} == {int})

    value = body.raw(where)
    if is_prompt(value):
        return [value]
    if not isinstance(value, list) or not value or not all(map(is_prompt, value)):
        raise bad_field(where, value, "must be a string, a list of token ids, or a list of several of either")
    served.host.check_limit("prompts", len(value), "the request has {} prompts", param=where)
    return value


def _models(body: Body, served: ServedModel) -> Json:
    model = {"id": served.name, "object": "model", "created": served.created, "owned_by": "trimtab"}
    return {"object": "list", "data": [model | {"max_model_len": served.context}]}


_COMMON = ENVELOPE | {"stream_options": object_of(include_usage=FLAG)}
_ITEM = object_of("type", type={"enum": ["function_call", "function_call_output", "reasoning"]})
_INPUT = any_of(TEXT, list_of(any_of(MESSAGE, _ITEM), least=1))
_FLAT_TOOL = object_of("type", "name", type={"const": "function"}, **FUNCTION["properties"])
ROUTES = (
    Route(
        "POST",
        "/v1/chat/completions",
        chat,
        error_shape,
        "Reply to a conversation",
        CHAT,
        _COMMON | {"messages": MESSAGES, "tools": TOOLS, "tool_choice": TOOL_CHOICE},
        ["messages"],
    ),
    Route(
        "POST",
        "/v1/completions",
        completions,
        error_shape,
        "Continue text, or fill in before a suffix",
        COMPLETIONS,
        _COMMON | {"prompt": PROMPTS, "suffix": TEXT, "echo": FLAG},
        ["prompt"],
    ),
    Route(
        "POST",
        "/v1/responses",
        responses.respond,
        error_shape,
        "Reply to a conversation, which is not stored",
        responses.RESPONSES,
        ENVELOPE | {"input": _INPUT, "instructions": TEXT, "tools": list_of(_FLAT_TOOL), "tool_choice": TOOL_CHOICE},
        ["input"],
    ),
    Route("GET", "/v1/models", _models, error_shape, "The model that is served"),
)
