"""SGLang's route and its body."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Any

from trimtab.apis.body import NOT_EMPTY, Body, GeneratingBody, TokenIds, at_least
from trimtab.apis.openai import routes as openai
from trimtab.apis.pictures import illustrated
from trimtab.apis.route import Call, Route, ServedModel
from trimtab.apis.sglang.knobs import COMPLETIONS, GENERATE
from trimtab.apis.sglang.replies import SGLangOutput, SGLangReply, error_shape
from trimtab.core.request import Prompt, Request
from trimtab.errors import RequestError, bad_field


class SGLangBody(GeneratingBody, total=False):
    text: str | Annotated[list[str], NOT_EMPTY]
    input_ids: TokenIds | Annotated[list[TokenIds], NOT_EMPTY]
    image_data: str | list[str]
    logprob_start_len: Annotated[int, at_least(-1)]
    return_text_in_logprobs: bool


def generate(body: Body, served: ServedModel) -> Call:
    fields = body.read(SGLangBody)
    if ("text" in fields) == ("input_ids" in fields):
        raise RequestError("give one of text and input_ids; or for TGI's API, inputs", param="text")
    name = "text" if "text" in fields else "input_ids"
    given: Any = fields.get(name)
    batch = not openai.is_one_prompt(given)
    prompts = openai.listed_prompts(given, served, name)
    if served.tokenizer and name == "input_ids":
        served.tokenizer.check_ids(chain(*given) if batch else given, name)
    if images := fields.get("image_data"):
        prompts = [_with_pictures(given, [images] if isinstance(images, str) else images, served)]
    start = fields.get("logprob_start_len", -1)
    echo = start != -1 and bool(body.fields.get("return_logprob"))
    if isinstance(body.fields.get("sampling_params"), list):
        requests = _each_with_its_knobs(body, prompts, echo=echo)
    else:
        requests = GENERATE.read(body).requests(prompts, echo=echo)
    with_text = fields.get("return_text_in_logprobs", False)
    reply = SGLangReply(batch=batch, scored_from=start if echo else None, with_text=with_text)
    return Call(requests, reply, fields.get("stream", False))


def _with_pictures(text: object, images: list[str], served: ServedModel) -> Prompt:
    """Each takes the place of what the model's chat template writes for one."""
    if not isinstance(text, str):
        raise bad_field("image_data", images, "needs one prompt, as text")
    marker = served.local.picture_marker if served.local else ""
    return illustrated(text, re.escape(marker or "<image>"), images, "image_data", served)


def _each_with_its_knobs(body: Body, prompts: Sequence[Prompt], *, echo: bool) -> list[Request]:
    shared = body.take_unread()
    each = shared["sampling_params"]
    if len(each) != len(prompts):
        raise bad_field("sampling_params", each, f"must be one object, or one for each of the {len(prompts)} prompts")
    requests = []
    for prompt, params in zip(prompts, each, strict=True):
        own = Body(shared | {"sampling_params": params}, body.stages)
        own.warnings = list(body.warnings)
        requests += GENERATE.read(own).requests([prompt], echo=echo)
    if len({request.knobs.n for request in requests}) > 1:
        raise bad_field("sampling_params", each, "must all have the same n")
    return requests


def completions(body: Body, served: ServedModel) -> Call:
    """An empty suffix means none."""
    fields = {key: value for key, value in body.fields.items() if (key, value) != ("suffix", "")}
    return openai.completions(Body(fields), served, COMPLETIONS)


ROUTES = (
    Route(
        "POST",
        "/generate",
        generate,
        error_shape,
        "Continue text, as SGLang does",
        body=SGLangBody,
        dialect=GENERATE,
        reply=SGLangOutput | list[SGLangOutput],
    ),
)
