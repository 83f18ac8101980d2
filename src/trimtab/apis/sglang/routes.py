"""SGLang's route."""

from __future__ import annotations

from functools import partial
from itertools import chain

from trimtab.apis.api import Api
from trimtab.apis.body import Body
from trimtab.apis.openai import routes as openai
from trimtab.apis.openai.fields import for_chat, for_completions
from trimtab.apis.openai.replies import error_shape
from trimtab.apis.route import Call, Route, ServedModel
from trimtab.apis.schemas import COUNT, FLAG, IDS, TEXT, any_of, list_of
from trimtab.apis.sglang.fields import FLAT, SGLANG
from trimtab.apis.sglang.replies import GenerateReply
from trimtab.apis.sglang.targets import TARGETS
from trimtab.core.request import Request
from trimtab.errors import RequestError, bad_field


def _generate(body: Body, served: ServedModel) -> Call:
    body.take("model", str)
    given = [name for name in ("text", "input_ids") if body.raw(name) is not None]
    if len(given) != 1:
        raise RequestError("give one of text and input_ids; or for TGI's API, inputs", param="text")
    [name], value = given, body.fields[given[0]]
    prompts = openai.prompts_in(body, name, served)
    if any(isinstance(prompt, str) != (name == "text") for prompt in prompts):
        raise bad_field(name, value, "text holds strings, and input_ids holds token ids")
    if served.tokenizer and name == "input_ids":
        served.tokenizer.check_ids(chain(*body.fields[name]) if prompts is value else value, name)
    start = body.count("logprob_start_len", least=-1)
    scored_from = start if start != -1 and body.peek("return_logprob") else None
    with_text, stream = body.take("return_text_in_logprobs", bool, False), body.take("stream", bool, False)
    echo = scored_from is not None

    requests: list[Request] = []
    each = body.peek("sampling_params")
    if not isinstance(each, list):
        requests = SGLANG.read(body).requests(prompts, echo=echo)
    elif len(each) != len(prompts):
        raise bad_field("sampling_params", each, f"must be one object, or one for each of the {len(prompts)} prompts")
    else:
        shared = body.unread()
        for prompt, params in zip(prompts, each, strict=True):
            own = Body(shared | {"sampling_params": params})
            own.warnings = body.warnings
            requests += SGLANG.read(own).requests([prompt], echo=echo)
        if len({request.knobs.n for request in requests}) > 1:
            raise bad_field("sampling_params", each, "must all have the same n")
    return Call(requests, GenerateReply(batch=prompts is value, scored_from=scored_from, with_text=with_text), stream)


def _completions(body: Body, served: ServedModel) -> Call:
    """An empty suffix means none."""
    fields = {key: value for key, value in body.fields.items() if (key, value) != ("suffix", "")}
    return openai.completions(Body(fields), served, for_completions(FLAT))


ROUTES = (
    Route(
        "POST",
        "/generate",
        _generate,
        error_shape,
        "Continue text, as SGLang does",
        SGLANG,
        {
            "text": any_of(TEXT, list_of(TEXT, least=1)),
            "input_ids": any_of(IDS, list_of(IDS, least=1)),
            **dict.fromkeys(("stream", "return_text_in_logprobs"), FLAG),
            "logprob_start_len": COUNT | {"minimum": -1},
        },
    ),
)
API = Api(
    SGLANG,
    {
        "messages": partial(openai.chat, dialect=for_chat(FLAT)),
        "prompt": _completions,
        "input_ids": _generate,
        "text": _generate,
    },
    TARGETS,
)
