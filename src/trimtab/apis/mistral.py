"""Mistral: its fill-in-the-middle route, whose replies are shaped as a chat's."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Required

from trimtab.apis.api import Api
from trimtab.apis.body import Body, GeneratingBody, Json
from trimtab.apis.openai import routes as openai
from trimtab.apis.openai.knobs import CHAT_PATH, OPENAI, response_format, schema_format
from trimtab.apis.openai.replies import ChatReply, Completion
from trimtab.apis.openai.replies import error_shape as openai_error
from trimtab.apis.prompts import CHAT_PARTS, ENVELOPE, PREDICTION, SUFFIX
from trimtab.apis.route import Call, Route, ServedModel
from trimtab.apis.rows import Field, only_read, same
from trimtab.apis.values import at_most, meaning, signed_seed, switched_logprobs, unless_empty
from trimtab.errors import TrimtabError
from trimtab.text.infill.prompt import Infill

_FIM_PATH = "/v1/fim/completions"
_MISTRAL = replace(
    OPENAI,
    name="mistral",
    title="Mistral",
    rows=(
        *only_read(OPENAI.rows),
        Field("top_p", always=True),
        Field("temperature", caveats=[at_most("temperature", 1.5)], always=True),
        Field("stop", read=unless_empty),
        Field("random_seed", "seed", read=signed_seed, write=lambda seed: seed % 2**63),
        Field("max_tokens", "max_output_tokens", read=meaning(-1, None)),
    ),
)
_FIM = _MISTRAL.with_rows(
    Field("min_tokens", "min_output_tokens"), path=_FIM_PATH, prompt_rows=(*ENVELOPE, Field("prompt"), SUFFIX)
)
_CHAT = _MISTRAL.with_rows(
    *same("frequency_penalty", "presence_penalty", "n"),
    *only_read([switched_logprobs()]),
    response_format(write=partial(schema_format, strict=True)),
    path=CHAT_PATH,
    prompt_rows=(*CHAT_PARTS, PREDICTION),
)


class FimBody(GeneratingBody, total=False):
    prompt: Required[str]
    suffix: str


def _fill_in(body: Body, served: ServedModel) -> Call:
    fields = body.read(FimBody)
    prompt = Infill(fields["prompt"], fields["suffix"]) if "suffix" in fields else fields["prompt"]
    reply = ChatReply(served.name, usage_at_finish=True)
    return Call(_FIM.read(body).requests([prompt]), reply, fields.get("stream", False))


def _error_shape(error: TrimtabError) -> Json:
    return {"object": "error", **openai_error(error)["error"]}


_SUMMARY = "Fill in before a suffix, as Mistral does"
API = Api(
    targets=(_FIM, _CHAT),
    readers={"messages": partial(openai.chat, dialect=_CHAT), "prompt": _fill_in},
    routes=(Route("POST", _FIM_PATH, _fill_in, _error_shape, _SUMMARY, body=FimBody, dialect=_FIM, reply=Completion),),
)
