"""TGI's routes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from trimtab.apis.api import Api
from trimtab.apis.body import Body
from trimtab.apis.openai import routes as openai
from trimtab.apis.openai.fields import CHAT
from trimtab.apis.route import Call, Json, Route, ServedModel
from trimtab.apis.schemas import FLAG, TEXT
from trimtab.apis.tgi.fields import TGI
from trimtab.apis.tgi.replies import GenerateReply, error_shape
from trimtab.apis.tgi.targets import TARGETS
from trimtab.core.request import Prompt
from trimtab.errors import bad_field
from trimtab.version import VERSION

_NO_LIMIT = 2**31 - 1


def _generate(body: Body, served: ServedModel, *, streams: bool | None = None) -> Call:
    """Only `POST /` lets the body say whether to stream."""
    body.take("model", str)
    text, parameters = body.require("inputs", str), body.inner("parameters")
    stream = body.take("stream", bool, bool(streams))
    if streams is not None and stream != streams:
        raise bad_field("stream", stream, "contradicts the route: /generate_stream streams, and /generate does not")
    echo = parameters.take("decoder_input_details", bool, False)
    if echo and stream:
        raise bad_field("parameters.decoder_input_details", echo, "cannot be streamed")
    details, full = (parameters.take(name, bool, False) for name in ("details", "return_full_text"))
    prompt: Prompt = text
    if keep := parameters.count("truncate", least=1):
        tokenizer, keep = served.vocabulary("truncate"), min(keep, served.context or keep)
        tokens = tokenizer.start(tokenizer.encode(text[-keep * tokenizer.longest_piece :], parse_special=True))
        prompt = tokens[-keep:] or text
    reading = TGI.read(body)
    # Its tokens always carry a log probability, but no upstream is asked for one that the client did not want.
    if echo or ((details or stream) and served.tokenizer is not None):
        reading = reading.assuming(logprobs=0)
    return Call(
        reading.requests([prompt], echo=echo), GenerateReply(details, text if full else "", streams is None), stream
    )


def _info(body: Body, served: ServedModel) -> Json:
    context = served.context or _NO_LIMIT
    return {
        "model_id": served.name,
        "model_pipeline_tag": "text-generation",
        "max_concurrent_requests": served.slots,
        "max_best_of": 1,
        "max_stop_sequences": _NO_LIMIT,
        "max_input_tokens": context - 1,
        "max_total_tokens": context,
        "validation_workers": 1,
        "max_client_batch_size": 1,
        "router": "trimtab",
        "version": VERSION,
    }


def _route(path: str, summary: str, streams: bool | None) -> Route:
    properties = {"inputs": TEXT} | ({"stream": FLAG} if streams is None else {})
    handle = partial(_generate, streams=streams)
    return Route("POST", path, handle, error_shape, f"{summary}, as TGI does", TGI, properties, ["inputs"])


ROUTES = (
    _route("/", "Continue text", None),
    replace(_route("/generate", "Continue text", False), claims=lambda body: "inputs" in body or "parameters" in body),
    _route("/generate_stream", "Continue text in a stream", True),
    Route("GET", "/info", _info, error_shape, "The model and its limits, as TGI gives them"),
)
API = Api(
    TGI, {"messages": partial(openai.chat, dialect=replace(CHAT, defaults=TGI.defaults)), "inputs": _generate}, TARGETS
)
