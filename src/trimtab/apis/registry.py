"""Every dialect, by name."""

from __future__ import annotations

from functools import partial

from trimtab.apis import mistral, transformers, vllm
from trimtab.apis.api import Api
from trimtab.apis.dialect import Dialect
from trimtab.apis.llamacpp import routes as llamacpp
from trimtab.apis.ollama import routes as ollama
from trimtab.apis.openai import responses, targets
from trimtab.apis.openai import routes as openai
from trimtab.apis.openai.fields import OPENAI
from trimtab.apis.prompts import CHAT_PARTS, TEMPLATE_PARTS, TEXT_PARTS, prompt_and_suffix
from trimtab.apis.sglang import routes as sglang
from trimtab.apis.target import Sent, Target, same
from trimtab.apis.tgi import routes as tgi
from trimtab.errors import bad_field
from trimtab.knobs import KNOBS
from trimtab.knobs.steps import DEFAULT_ORDER


def _library(dialect: Dialect, target: Target) -> Api:
    """A library has no body of its own, so its knobs come beside a prompt or messages in OpenAI's form."""
    readers = {"prompt": openai.completions, "messages": openai.chat}
    return Api(dialect, {key: partial(read, dialect=dialect) for key, read in readers.items()}, (target,))


_OWN = Target(
    "Trimtab",
    None,
    CHAT_PARTS
    | TEMPLATE_PARTS
    | TEXT_PARTS
    | targets.SCORING_PARTS
    | {"suffix": Sent("suffix", write=prompt_and_suffix)},
    same(*KNOBS),
    DEFAULT_ORDER,
    more=lambda knobs: {key: value for key, value in knobs.to_dict().items() if key not in KNOBS},
    has_stages=True,
)
DIALECTS: dict[str, Api] = {
    api.name: api
    for api in (
        _library(Dialect("trimtab"), _OWN),
        Api(
            OPENAI, {"input": responses.respond, "prompt": openai.completions, "messages": openai.chat}, targets.TARGETS
        ),
        vllm.API,
        sglang.API,
        tgi.API,
        llamacpp.API,
        ollama.API,
        mistral.API,
        _library(transformers.TRANSFORMERS, transformers.TARGET),
    )
}


def api_named(name: str, argument: str = "dialect") -> Api:
    if not isinstance(name, str) or name not in DIALECTS:
        raise bad_field(argument, name, f"must be one of {', '.join(DIALECTS)}")
    return DIALECTS[name]
