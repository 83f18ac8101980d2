"""The routes of the Responses API, and its body."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from trimtab.apis.body import Body, GeneratingBody, Json, OpenObject
from trimtab.apis.counting import count_prompt
from trimtab.apis.openai.knobs import OPENAI, format_description, response_format
from trimtab.apis.openai.replies import error_shape
from trimtab.apis.openai.responses.items import Item, ItemReader, ReasoningOptions
from trimtab.apis.openai.responses.replies import ResponseObject, ResponseReply
from trimtab.apis.openai.responses.stored import keep, recall, resolved
from trimtab.apis.openai.responses.tools import Origin, ResponsesChoice, ResponsesTool, ResponsesTools, flattened
from trimtab.apis.reading import ParsedKnobs
from trimtab.apis.route import Call, Route, ServedModel, Work
from trimtab.apis.rows import Unsupported, alias
from trimtab.apis.values import ONE_CHOICE
from trimtab.core.messages import with_instruction
from trimtab.core.request import Chat, Request
from trimtab.errors import RequestError, brief

_PATH = "/v1/responses"
_FORMAT = "text.format"
_LOGPROBS = "message.output_text.logprobs"
_REASONING = "reasoning.encrypted_content"  # Its purpose is met: reasoning comes in the clear, and may be sent back.
_NO_SUMMARY = Unsupported("the reasoning itself is returned", ("auto", "none"), optional=True)

RESPONSES = OPENAI.with_rows(
    response_format(_FORMAT, write=None),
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


class ResponsesBody(GeneratingBody, total=False):
    input: str | list[Item]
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


class _Asked(NamedTuple):
    request: Request
    conversation: list[Json]
    origins: dict[str, Origin]


def respond(body: Body, served: ServedModel) -> Call:
    fields = _read_fields(body)
    store = served.host.store
    if fields.get("store") and store is None and served.name:
        body.warnings.append("the response was not stored, since this server stores nothing (--no-store)")
    request, conversation, origins = _asked(body, fields, served)
    keeper = partial(keep, store, conversation=conversation) if store and fields.get("store", True) else None
    reply = ResponseReply(served.name, body.fields, origins, keeper)
    recalled = {"input": conversation, "previous_response_id": None}
    return Call([request], reply, fields.get("stream", False), recalled)


def _count_tokens(body: Body, served: ServedModel) -> Work | Call:
    return count_prompt(_asked(body, _read_fields(body), served).request, served, object="response.input_tokens")


def _read_fields(body: Body) -> ResponsesBody:
    items = body.fields.get("input")
    if isinstance(items, list):  # A reference may leave out its type, as a message may.
        items = [{"type": "item_reference", **item} if _is_bare_id(item) else item for item in items]
    body.fields = {**body.fields, "input": items, "tools": flattened(body.fields.get("tools"))}
    return body.read(ResponsesBody)


def _is_bare_id(item: object) -> bool:
    return isinstance(item, dict) and item.keys() == {"id"}


def _asked(body: Body, fields: ResponsesBody, served: ServedModel) -> _Asked:
    store = served.host.store
    previous = fields.get("previous_response_id")
    earlier = recall(store, previous, "conversation", "previous_response_id") if previous else []
    given: Any = fields.get("input", [])
    items = resolved([{"role": "user", "content": given}] if isinstance(given, str) else given, store)

    tools = ResponsesTools(body, fields.get("tools", ()), served.host)
    reader = ItemReader(tools)
    if instructions := fields.get("instructions"):  # Those of the previous response are not carried on.
        reader.read({"role": "system", "content": instructions}, "instructions")
    for source, listed in (("previous_response_id", earlier), ("input", items)):
        for index, item in enumerate(listed):
            reader.read(item, f"{source}[{index}]")
    if not reader.history.messages:
        raise RequestError("input must hold at least one message", param="input")
    if reader.format:
        body.unread[_FORMAT] = reader.format
    pictures = served.new_pictures()
    messages = reader.history.checked(body.warnings, pictures)
    messages = with_instruction(messages, format_description(body.unread.get(_FORMAT)))
    toolset = tools.toolset(fields.get("tool_choice"), fields.get("parallel_tool_calls"))
    effort = reader.effort or fields.get("reasoning", {}).get("effort")
    chat = Chat(messages, toolset, {"reasoning_effort": effort} if effort else {}, pictures=pictures or ())
    [request] = _knobs(body, fields.get("include", [])).requests([chat])
    return _Asked(request, [*earlier, *items], tools.origins)


def _knobs(body: Body, included: list[str]) -> ParsedKnobs:
    if others := [name for name in included if name not in (_LOGPROBS, _REASONING)]:
        body.warnings.append(f"there is nothing to include for {brief(others)}")
    parsed = RESPONSES.read(body)
    if _LOGPROBS in included and parsed.knobs.logprobs is None:
        return replace(parsed, knobs=parsed.knobs.replace(logprobs=0))
    return parsed


def _retrieve(body: Body, served: ServedModel) -> Json:
    response: Json = recall(served.host.store, body.take_unread()["id"], "response", "id", status=404)
    return response


def _delete(body: Body, served: ServedModel) -> Json:
    response = _retrieve(body, served)
    assert served.host.store is not None
    for stored in (response, *response["output"]):
        served.host.store.delete(stored["id"])
    return {"id": response["id"], "object": "response", "deleted": True}


_RESPOND = Route(
    "POST",
    _PATH,
    respond,
    error_shape,
    "Reply to a conversation",
    body=ResponsesBody,
    dialect=RESPONSES,
    reply=ResponseObject,
)
ROUTES = (
    _RESPOND,
    replace(
        _RESPOND, path=f"{_PATH}/input_tokens", handle=_count_tokens, summary="Count an input's tokens", reply=None
    ),
    Route("GET", _PATH + "/{id}", _retrieve, error_shape, "A stored response", reply=ResponseObject, needs_model=False),
    Route("DELETE", _PATH + "/{id}", _delete, error_shape, "Forget a stored response", needs_model=False),
)
