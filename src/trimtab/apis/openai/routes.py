"""The bodies of OpenAI's chat and completion routes, and how they become requests."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, Required, TypeAlias

from typing_extensions import TypedDict

from trimtab.apis.body import NOT_EMPTY, Body, GeneratingBody, Json, TokenIds
from trimtab.apis.dialect import Dialect
from trimtab.apis.openai.knobs import CHAT, CHAT_PATH, COMPLETIONS, COMPLETIONS_PATH
from trimtab.apis.openai.replies import ChatReply, Completion, CompletionReply, error_shape
from trimtab.apis.route import Call, Route, ServedModel
from trimtab.core.messages import checked_messages
from trimtab.core.request import Chat, Prompt
from trimtab.errors import bad_field
from trimtab.text.infill.prompt import Infill
from trimtab.text.tools import Toolset

MODELS_PATH = "/v1/models"
Prompts: TypeAlias = str | TokenIds | Annotated[list[str | TokenIds], NOT_EMPTY]
ToolMode: TypeAlias = Literal["auto", "none", "required"]


class TextPart(TypedDict, total=False):
    type: Required[Literal["text", "input_text", "output_text"]]
    text: Required[str]
    cache_control: Any


class CalledFunction(TypedDict, total=False):
    name: Required[str]
    arguments: str | Json
    index: Any
    parsed_arguments: Any


class PastCall(TypedDict, total=False):
    id: Any
    type: Any
    index: Any
    function: Required[CalledFunction]


class _AnyMessage(TypedDict, total=False):
    name: str
    tool_call_id: str
    tool_calls: list[PastCall]
    reasoning_content: str
    # These three are refused unless they are empty.
    images: Any
    audio: Any
    function_call: Any
    # A client sends these back when it appends a reply to the conversation as it came.
    refusal: Any
    annotations: Any
    parsed: Any


class InputMessage(_AnyMessage, total=False):
    role: Required[Literal["system", "developer", "user", "tool"]]
    content: Required[str | list[TextPart]]


class AssistantMessage(_AnyMessage, total=False):
    role: Required[Literal["assistant"]]
    content: str | list[TextPart] | None


class FunctionTool(TypedDict, total=False):
    type: Literal["function"]
    function: Required[Json]  # All of it is shown to the model.


class FunctionName(TypedDict, total=False):
    name: str


class NamedTool(FunctionName, total=False):
    type: str
    function: FunctionName


class StreamOptions(TypedDict, total=False):
    include_usage: bool


class ChatBody(GeneratingBody, total=False):
    messages: Required[Annotated[list[InputMessage | AssistantMessage], NOT_EMPTY]]
    tools: list[FunctionTool]
    tool_choice: ToolMode | NamedTool
    parallel_tool_calls: bool
    reasoning_effort: str
    chat_template_kwargs: Json
    continue_final_message: bool
    add_generation_prompt: bool
    stream_options: StreamOptions


class CompletionsBody(GeneratingBody, total=False):
    prompt: Required[Prompts]
    suffix: str
    echo: bool
    stream_options: StreamOptions


def chat(body: Body, served: ServedModel, dialect: Dialect = CHAT) -> Call:
    fields = body.read(ChatBody)
    variables = dict(fields.get("chat_template_kwargs", {}))
    if effort := fields.get("reasoning_effort"):
        variables["reasoning_effort"] = effort
    continuing = fields.get("continue_final_message", False)
    if fields.get("add_generation_prompt") == continuing:
        raise bad_field("add_generation_prompt", continuing, "must be the opposite of continue_final_message")
    tools = Toolset.checked(fields.get("tools"), fields.get("tool_choice"), fields.get("parallel_tool_calls"))
    prompt = Chat(checked_messages(fields["messages"]), tools, variables, continuing)
    reply = ChatReply(served.name, include_usage=_includes_usage(fields))
    return Call(dialect.read(body).requests([prompt]), reply, fields.get("stream", False))


def completions(body: Body, served: ServedModel, dialect: Dialect = COMPLETIONS) -> Call:
    fields = body.read(CompletionsBody)
    prompts = listed_prompts(fields["prompt"], served)
    echo = fields.get("echo", False)
    if (suffix := fields.get("suffix")) is not None:
        if echo or not all(isinstance(prompt, str) for prompt in prompts):
            raise bad_field("suffix", suffix, "needs a prompt that is text, and no echo")
        prompts = [Infill(str(prompt), suffix) for prompt in prompts]
    if echo:
        dialect = replace(dialect, zero_evaluates=("max_tokens",))
    reply = CompletionReply(served.name, include_usage=_includes_usage(fields))
    return Call(dialect.read(body).requests(prompts, echo=echo), reply, fields.get("stream", False))


def readers_for(for_chat: Dialect, for_text: Dialect) -> dict[str, Callable[[Body, ServedModel], Call]]:
    """`Api.readers`, for an API whose prompts come in OpenAI's form."""
    return {"prompt": partial(completions, dialect=for_text), "messages": partial(chat, dialect=for_chat)}


def _includes_usage(fields: ChatBody | CompletionsBody) -> bool:
    return fields.get("stream_options", {}).get("include_usage", False)


def is_one_prompt(value: str | list[Any]) -> bool:
    return isinstance(value, str) or isinstance(value[0], int)


def listed_prompts(value: Any, served: ServedModel, where: str = "prompt") -> list[Prompt]:
    """`value` is of the type `Prompts`."""
    if is_one_prompt(value):
        return [value]
    served.host.check_limit("prompts", len(value), "the request has {} prompts", param=where)
    return list(value)


def _models(body: Body, served: ServedModel) -> Json:
    return {"object": "list", "data": list(map(_model_entry, served.all_models()))}


def _model_entry(served: ServedModel) -> Json:
    return {
        "id": served.name,
        "object": "model",
        "created": served.created,
        "owned_by": "trimtab",
        "max_model_len": served.context,
    }


CHAT_ROUTE = Route(
    "POST", CHAT_PATH, chat, error_shape, "Reply to a conversation", body=ChatBody, dialect=CHAT, reply=Completion
)
ROUTES = (
    CHAT_ROUTE,
    Route(
        "POST",
        COMPLETIONS_PATH,
        completions,
        error_shape,
        "Continue text, or fill in before a suffix",
        body=CompletionsBody,
        dialect=COMPLETIONS,
        reply=Completion,
    ),
    Route("GET", MODELS_PATH, _models, error_shape, "The models that are served", needs_model=False),
)
