"""Mistral: its fill-in-the-middle route, whose replies are shaped as a chat's."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from trimtab.apis import schemas
from trimtab.apis.api import Api
from trimtab.apis.body import Body
from trimtab.apis.dialect import Field
from trimtab.apis.openai import routes as openai
from trimtab.apis.openai.fields import OPENAI, for_chat
from trimtab.apis.openai.replies import ChatReply
from trimtab.apis.openai.replies import error_shape as openai_error
from trimtab.apis.openai.targets import CHAT_PATH, schema_format
from trimtab.apis.prompts import CHAT_PARTS, ENVELOPE, prompt_and_suffix
from trimtab.apis.route import Call, Json, Route, ServedModel
from trimtab.apis.target import Sent, Target, at_most, same
from trimtab.apis.values import signed_seed
from trimtab.errors import TrimtabError
from trimtab.knobs.steps import DEFAULT_ORDER
from trimtab.text.infill.prompt import Infill

_FIM_PATH = "/v1/fim/completions"
MISTRAL = replace(OPENAI, name="mistral", fields={**OPENAI.fields, "random_seed": Field("seed", signed_seed)})


def _fill_in(body: Body, served: ServedModel) -> Call:
    body.take("model", str)
    prefix, suffix, stream = body.require("prompt", str), body.take("suffix", str), body.take("stream", bool, False)
    requests = MISTRAL.read(body).requests([prefix if suffix is None else Infill(prefix, suffix)])
    return Call(requests, ChatReply(served.name, usage_at_finish=True), stream)


def _error_shape(error: TrimtabError) -> Json:
    return {"object": "error", **openai_error(error)["error"]}


ROUTES = (
    Route(
        "POST",
        _FIM_PATH,
        _fill_in,
        _error_shape,
        "Fill in before a suffix, as Mistral does",
        MISTRAL,
        schemas.ENVELOPE | {"prompt": schemas.TEXT, "suffix": schemas.TEXT},
        ["prompt"],
    ),
)

_KNOBS = {
    **same("top_p", always=True),
    **same("stop"),
    "temperature": Sent("temperature", at_most("temperature", 1.5), always=True),
    "seed": Sent("random_seed", write=lambda seed: seed % 2**63),
    "max_output_tokens": Sent("max_tokens"),
}
API = Api(
    MISTRAL,
    {"messages": partial(openai.chat, dialect=for_chat(MISTRAL)), "prompt": _fill_in},
    (
        Target(
            "Mistral",
            _FIM_PATH,
            ENVELOPE | same("prompt") | {"suffix": Sent("suffix", write=prompt_and_suffix)},
            _KNOBS | {"min_output_tokens": Sent("min_tokens")},
            DEFAULT_ORDER,
        ),
        Target(
            "Mistral",
            CHAT_PATH,
            CHAT_PARTS,
            _KNOBS
            | same("frequency_penalty", "presence_penalty", "n")
            | {"json_schema": Sent("response_format", write=partial(schema_format, strict=True))},
            DEFAULT_ORDER,
        ),
    ),
)
