"""The routes of the Responses API, and its body."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Required

from typing_extensions import TypedDict

from trimtab.apis.body import Body, GeneratingBody, Json, OpenObject
from trimtab.apis.openai.knobs import OPENAI, response_format
from trimtab.apis.openai.replies import error_shape
from trimtab.apis.openai.responses.items import Item, keep, messages_of, recall, resolved
from trimtab.apis.openai.responses.replies import ResponseObject, ResponseReply
from trimtab.apis.openai.responses.tools import ResponsesChoice, ResponsesTool, flattened, read_tools
from trimtab.apis.route import Call, Route, ServedModel
from trimtab.apis.rows import Unsupported, alias
from trimtab.apis.values import ONE_CHOICE
from trimtab.core.request import Chat
from trimtab.errors import brief

_PATH = "/v1/responses"
_LOGPROBS = "message.output_text.logprobs"
_REASONING = "reasoning.encrypted_content"  # Its purpose is met: reasoning comes in the clear, and may be sent back.
_NO_SUMMARY = Unsupported("the reasoning itself is returned", ("auto", "none"), optional=True)

RESPONSES = OPENAI.with_rows(
    response_format("text.format", write=None),
    alias("top_logprobs", "logprobs"),
    unsupported={
        **OPENAI.unsupported,
        "conversation": Unsupported("use previous_response_id, or send the whole conversation as input"),
        "background": Unsupported("a response is made while its request waits", (False,)),
        "prompt": Unsupported("there are no stored prompts; send instructions and input"),
        "context_management": Unsupported("the conversation is never compacted", ([],), optional=True),
        "text.verbosity": OPENAI.unsupported["verbosity"],
        "reasoning.summary": _NO_SUMMARY,
        "reasoning.generate_summary": _NO_SUMMARY,
        "n": ONE_CHOICE,
    },
    # `max_tool_calls` counts only hosted tools. Input that does not fit is refused, whatever `truncation` says.
    harmless=(
        *OPENAI.harmless,
        "max_tool_calls",
        "truncation",
        "client_metadata",
        "access_programs",
        "storage_routing",
    ),
)


class ReasoningOptions(TypedDict, total=False):
    effort: str


class ResponsesBody(GeneratingBody, total=False):
    input: Required[str | list[Item]]
    instructions: str
    previous_response_id: str
    store: bool
    tools: list[ResponsesTool]
    tool_choice: ResponsesChoice
    parallel_tool_calls: bool
    include: list[str]
    reasoning: ReasoningOptions
    text: OpenObject
    stream_options: OpenObject


def respond(body: Body, served: ServedModel) -> Call:
    body.fields = {**body.fields, "tools": flattened(body.fields.get("tools"))}
    fields = body.read(ResponsesBody)
    store = served.host.store
    conversation = _conversation(fields, served)
    instructions = [{"role": "system", "content": fields["instructions"]}] if fields.get("instructions") else []
    messages = messages_of([*instructions, *conversation], body.warnings)
    choice = fields.get("tool_choice")
    toolset, origins = read_tools(body, fields.get("tools", ()), choice, fields.get("parallel_tool_calls"))
    included = fields.get("include", [])
    if others := [name for name in included if name not in (_LOGPROBS, _REASONING)]:
        body.warnings.append(f"there is nothing to include for {brief(others)}")
    if fields.get("store") and store is None and served.name:
        body.warnings.append("the response was not stored, since this server stores nothing (--no-store)")
    parsed = RESPONSES.read(body)
    if _LOGPROBS in included and parsed.knobs.logprobs is None:
        parsed = replace(parsed, knobs=parsed.knobs.replace(logprobs=0))
    effort = fields.get("reasoning", {}).get("effort")
    chat = Chat(messages, toolset, {"reasoning_effort": effort} if effort else {})
    keeper = partial(keep, store, conversation=conversation) if store and fields.get("store", True) else None
    reply = ResponseReply(served.name, body.fields, origins, keeper)
    recalled = {"input": conversation, "previous_response_id": None}
    return Call(parsed.requests([chat]), reply, fields.get("stream", False), recalled)


def _conversation(fields: ResponsesBody, served: ServedModel) -> list[Json]:
    """The items of the previous response's, without its instructions, and then the input."""
    store = served.host.store
    previous = fields.get("previous_response_id")
    earlier = recall(store, previous, "conversation", "previous_response_id") if previous else []
    given = fields["input"]
    return [*earlier, *resolved([{"role": "user", "content": given}] if isinstance(given, str) else given, store)]


def _retrieve(body: Body, served: ServedModel) -> Json:
    response: Json = recall(served.host.store, body.take_unread()["id"], "response", "id", status=404)
    return response


def _delete(body: Body, served: ServedModel) -> Json:
    response = _retrieve(body, served)
    assert served.host.store is not None
    for stored in (response, *response["output"]):
        served.host.store.delete(stored["id"])
    return {"id": response["id"], "object": "response", "deleted": True}


ROUTES = (
    Route(
        "POST",
        _PATH,
        respond,
        error_shape,
        "Reply to a conversation",
        body=ResponsesBody,
        dialect=RESPONSES,
        reply=ResponseObject,
    ),
    Route("GET", _PATH + "/{id}", _retrieve, error_shape, "A stored response", reply=ResponseObject, needs_model=False),
    Route("DELETE", _PATH + "/{id}", _delete, error_shape, "Forget a stored response", needs_model=False),
)
