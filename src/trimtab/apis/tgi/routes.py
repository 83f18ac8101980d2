"""TGI's routes and their body."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial
from typing import Annotated, Required

from typing_extensions import TypedDict

from trimtab.apis.body import Body, GeneratingBody, Json, at_least
from trimtab.apis.pictures import illustrated
from trimtab.apis.route import Call, Route, ServedModel, with_any_of
from trimtab.apis.tgi.knobs import GENERATE
from trimtab.apis.tgi.replies import TgiMessage, TgiReply, error_shape
from trimtab.core.request import Prompt
from trimtab.errors import bad_field
from trimtab.version import VERSION

_PICTURE = re.compile(r"!\[\]\([^()]*\)")  # As in Markdown: ![](data)
_NO_LIMIT = 2**31 - 1
is_tgi_body = with_any_of("inputs", "parameters")


class TgiParameters(TypedDict, total=False):
    """The parameters that are not knobs."""

    details: bool
    decoder_input_details: bool
    return_full_text: bool
    truncate: Annotated[int, at_least(1)]


class TgiBody(GeneratingBody, total=False):
    inputs: Required[str]
    parameters: TgiParameters


def generate(body: Body, served: ServedModel, *, streams: bool | None = None) -> Call:
    """Only `POST /` lets the body say whether to stream."""
    fields = body.read(TgiBody)
    text = fields["inputs"]
    parameters = fields.get("parameters", {})
    stream = fields.get("stream", bool(streams))
    if streams is not None and stream != streams:
        raise bad_field("stream", stream, "contradicts the route: /generate_stream streams, and /generate does not")
    echo = parameters.get("decoder_input_details", False)
    if echo and stream:
        raise bad_field("parameters.decoder_input_details", echo, "cannot be streamed")
    details = parameters.get("details", False)
    prompt = _truncated(text, parameters["truncate"], served) if "truncate" in parameters else text
    if served.local and served.info.sees and (marked := _PICTURE.findall(text)):
        prompt = illustrated(text, _PICTURE.pattern, [each[4:-1] for each in marked], "inputs", served)
    parsed = GENERATE.read(body)
    # Its tokens always carry a log probability, but no upstream is asked for one that the client did not want.
    if echo or ((details or stream) and served.tokenizer is not None):
        parsed = parsed.assuming(logprobs=0)
    opening = text if parameters.get("return_full_text") else ""
    return Call(parsed.requests([prompt], echo=echo), TgiReply(details, opening, listed=streams is None), stream)


def _truncated(text: str, keep: int, served: ServedModel) -> Prompt:
    tokenizer = served.vocabulary("truncate")
    keep = min(keep, served.context or keep)
    tokens = tokenizer.start(tokenizer.encode(text[-keep * tokenizer.longest_piece :], parse_special=True))
    return tokens[-keep:] or text


def _info(body: Body, served: ServedModel) -> Json:
    context = served.context or _NO_LIMIT
    limits = served.host.limits
    return {
        "model_id": served.name,
        "model_pipeline_tag": "image-text-to-text" if served.info.sees else "text-generation",
        # Past it a request is refused. A gateway's queue is the requests in flight.
        "max_concurrent_requests": limits.get("queue", 0) + (served.slots if served.local else 0),
        "max_best_of": 1,
        "max_stop_sequences": limits.get("stops", _NO_LIMIT),
        "max_input_tokens": context - 1,
        "max_total_tokens": context,
        "validation_workers": 1,
        "max_client_batch_size": limits.get("prompts", 1),
        "router": "trimtab",
        "version": VERSION,
    }


_ROOT = Route(
    "POST",
    "/",
    generate,
    error_shape,
    "Continue text, as TGI does",
    body=TgiBody,
    dialect=GENERATE,
    reply=TgiMessage | list[TgiMessage],
)
ROUTES = (
    _ROOT,
    replace(_ROOT, path="/generate", handle=partial(generate, streams=False), claims=is_tgi_body),
    replace(_ROOT, path="/generate_stream", handle=partial(generate, streams=True), summary="Stream, as TGI does"),
    Route("GET", "/info", _info, error_shape, "The model and its limits, as TGI gives them"),
)
