"""The bodies of OpenAI's chat and completion routes, and how they become requests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, Required, TypeAlias

from typing_extensions import TypedDict

from trimtab.apis.body import NOT_EMPTY, Body, GeneratingBody, Json, ModelBody, OtherKind, TokenIds
from trimtab.apis.dialect import Dialect
from trimtab.apis.openai.chat_tools import ToolFields, read_tools
from trimtab.apis.openai.knobs import CHAT, CHAT_PATH, COMPLETIONS, COMPLETIONS_PATH, format_description
from trimtab.apis.openai.replies import Completion, CompletionReply, error_shape
from trimtab.apis.reply import timestamp
from trimtab.apis.route import Call, Route, ServedModel
from trimtab.core.content import TextType
from trimtab.core.messages import ThinkingType, checked_messages, with_instruction
from trimtab.core.request import Chat, Prompt
from trimtab.errors import RequestError, bad_field, brief
from trimtab.text.infill.prompt import Infill
from trimtab.text.messages import Message

MODELS_PATH = "/v1/models"
_NEW_REPLY = "the last message is the assistant's, and got a new reply; to continue it, set continue_final_message"
Prompts: TypeAlias = str | TokenIds | Annotated[list[str | TokenIds], NOT_EMPTY]


class TextPart(TypedDict, total=False):
    type: Required[TextType]
    text: Required[str]
    cache_control: Any
    prompt_cache_breakpoint: Any


class ThinkingPart(TypedDict, total=False):
    """As Anthropic's and Mistral's models write one, and as clients send it back to any other."""

    type: Required[ThinkingType]
    thinking: str | list[TextPart | OtherKind]
    text: str
    signature: Any
    data: Any
    closed: Any


class RefusalPart(TypedDict, total=False):
    type: Required[Literal["refusal"]]
    refusal: Required[str]


Parts: TypeAlias = list[TextPart | ThinkingPart | RefusalPart | OtherKind]


class CalledFunction(TypedDict, total=False):
    name: Required[str]
    arguments: str | Json
    index: Any
    parsed_arguments: Any


class CalledCustomTool(TypedDict, total=False):
    name: Required[str]
    input: str


class PastCall(TypedDict, total=False):
    id: Any
    type: Any
    index: Any
    function: CalledFunction
    custom: CalledCustomTool
    provider_specific_fields: Any
    extra_content: Any


class AnyMessage(TypedDict, total=False):
    """The fields that a body may hold, for OpenAPI and to name any other. `checked_messages` says what they mean."""

    name: str
    tool_call_id: str
    tool_calls: list[PastCall]
    reasoning_content: str
    reasoning: str
    thinking: str
    refusal: str
    reasoning_details: Any
    thinking_blocks: Any
    images: Any
    audio: Any
    function_call: Any
    # A client sends these back when it appends a reply to the conversation as it came.
    annotations: Any
    parsed: Any
    provider_specific_fields: Any
    cache_control: Any


class InputMessage(AnyMessage, total=False):
    role: Required[Literal["system", "developer", "user"]]
    content: Required[str | Parts]


class ToolMessage(AnyMessage, total=False):
    role: Required[Literal["tool", "function"]]
    content: str | Parts | None


class AssistantMessage(AnyMessage, total=False):
    role: Required[Literal["assistant"]]
    content: str | Parts | None
    prefix: bool  # Mistral's way to have it continued.


class StreamOptions(TypedDict, total=False):
    include_usage: bool


class Prediction(TypedDict, total=False):
    """Text that the reply is expected to repeat in large part."""

    type: Literal["content"]
    content: Required[str | list[TextPart]]


class _OpenAIBody(GeneratingBody, total=False):
    stream_options: StreamOptions
    prediction: Prediction


class ChatBody(_OpenAIBody, ToolFields, total=False):
    messages: Required[Annotated[list[InputMessage | AssistantMessage | ToolMessage], NOT_EMPTY]]
    reasoning_effort: str
    chat_template_kwargs: Json
    continue_final_message: bool
    add_generation_prompt: bool


class CompletionsBody(_OpenAIBody, total=False):
    prompt: Required[Prompts]
    suffix: str
    echo: bool


def chat(body: Body, served: ServedModel, dialect: Dialect = CHAT, *, continues_unasked: bool = False) -> Call:
    """With `continues_unasked`, a last message of the assistant's is continued unless the body says otherwise."""
    fields = body.read(ChatBody)
    pictures = served.new_pictures()
    messages = checked_messages(fields["messages"], body.warnings, pictures)
    messages = with_instruction(messages, format_description(body.fields.get("response_format")))
    variables = dict(fields.get("chat_template_kwargs", {}))
    if effort := fields.get("reasoning_effort"):
        variables["reasoning_effort"] = effort
    continuing = fields.get("continue_final_message", False)
    if ends_with_assistant_text(messages) and not {"continue_final_message", "add_generation_prompt"} & fields.keys():
        continuing = continues_unasked or bool(fields["messages"][-1].get("prefix"))
        if not continuing:
            body.warnings.append(_NEW_REPLY)
    if fields.get("add_generation_prompt") == continuing:
        raise bad_field("add_generation_prompt", continuing, "must be the opposite of continue_final_message")
    toolset, reply = read_tools(body, fields, served.name, include_usage=_includes_usage(fields))
    prompt = Chat(messages, toolset, variables, continuing, pictures or ())
    requests = dialect.read(body).requests([prompt], prediction=_prediction(fields))
    return Call(requests, reply, fields.get("stream", False))


def ends_with_assistant_text(messages: Sequence[Message]) -> bool:
    return messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]


def completions(body: Body, served: ServedModel, dialect: Dialect = COMPLETIONS) -> Call:
    fields = body.read(CompletionsBody)
    prompts = listed_prompts(fields["prompt"], served)
    if format_description(form := body.fields.get("response_format")):
        raise bad_field("response_format", form, "has a description, and a raw prompt has no place for one")
    echo = fields.get("echo", False)
    if (suffix := fields.get("suffix")) is not None:
        if echo or not all(isinstance(prompt, str) for prompt in prompts):
            raise bad_field("suffix", suffix, "needs a prompt that is text, and no echo")
        prompts = [Infill(str(prompt), suffix) for prompt in prompts]
    if echo:
        dialect = replace(dialect, zero_evaluates=("max_tokens",))
    reply = CompletionReply(served.name, include_usage=_includes_usage(fields))
    requests = dialect.read(body).requests(prompts, echo=echo, prediction=_prediction(fields))
    return Call(requests, reply, fields.get("stream", False))


def readers_for(for_chat: Dialect, for_text: Dialect) -> dict[str, Callable[[Body, ServedModel], Call]]:
    """`Api.readers`, for an API whose prompts come in OpenAI's form."""
    return {"prompt": partial(completions, dialect=for_text), "messages": partial(chat, dialect=for_chat)}


def _prediction(fields: _OpenAIBody) -> str:
    content = fields["prediction"]["content"] if "prediction" in fields else ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def _includes_usage(fields: _OpenAIBody) -> bool:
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
    """Anthropic's clients ask the same route, and page through it."""
    models = served.all_models()
    paging = {"has_more": False, "first_id": models[0].name, "last_id": models[-1].name}
    return {"object": "list", "data": list(map(_model_entry, models)), **paging}


def _model(body: Body, served: ServedModel) -> Json:
    name = body.read(ModelBody).get("model", served.name)
    for model in served.all_models():
        if model.answers_to(name):
            return _model_entry(model)
    message = f"the model {brief(name)} is not served; {MODELS_PATH} lists those that are"
    raise RequestError(message, param="model", code="model_not_found", status=404)


def _model_entry(served: ServedModel) -> Json:
    sight = {
        "architecture": {"input_modalities": ["text", "image"]},  # As OpenRouter and llama.cpp say it,
        "capabilities": {"vision": True, "image_input": {"supported": True}},  # and as Mistral and Anthropic do.
    }
    return {
        "id": served.name,
        "object": "model",
        "created": served.created,
        "owned_by": "trimtab",
        "max_model_len": served.context,
        "kind": served.kind,
        # Anthropic's names for the same.
        "type": "model",
        "display_name": served.name,
        "created_at": timestamp(served.created),
        "max_input_tokens": served.context,
        **({"parent": served.base} if served.base else {}),
        **(sight if served.info.sees else {}),
    }


CHAT_ROUTE = Route(
    "POST", CHAT_PATH, chat, error_shape, "Reply to a conversation", body=ChatBody, dialect=CHAT, reply=Completion
)
COMPLETIONS_ROUTE = replace(
    CHAT_ROUTE,
    path=COMPLETIONS_PATH,
    handle=completions,
    summary="Continue text, or fill in before a suffix",
    body=CompletionsBody,
    dialect=COMPLETIONS,
)
ROUTES = (
    CHAT_ROUTE,
    COMPLETIONS_ROUTE,
    Route("GET", MODELS_PATH, _models, error_shape, "The models that are served", needs_model=False),
    Route("GET", MODELS_PATH + "/{model}", _model, error_shape, "One of the models", needs_model=False),
)
