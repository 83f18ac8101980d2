"""vLLM: OpenAI's routes with more knobs, and with min-p before top-k and top-p."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from trimtab.apis.api import Api
from trimtab.apis.body import Body
from trimtab.apis.extras import leftovers
from trimtab.apis.openai import routes as openai
from trimtab.apis.openai.fields import COMPLETION_TOKENS, OPENAI, for_chat, for_completions
from trimtab.apis.openai.replies import error_shape
from trimtab.apis.openai.targets import (
    CHAT_PATH,
    COMPLETIONS_PATH,
    SCORING_PARTS,
    SHARED,
    chat_logprobs,
)
from trimtab.apis.prompts import CHAT_PARTS, TEMPLATE_PARTS, TEXT_PARTS, prompt_and_suffix
from trimtab.apis.route import Json, Route, ServedModel
from trimtab.apis.schemas import FLAG, TEXT
from trimtab.apis.target import NULL, ONE_GREEDY_CHOICE, Sent, Target, approximate, at_most, default_length, same
from trimtab.knobs import Knobs

_ORDER = ("bias", "repetition", "frequency", "dry", "temperature", "min_p", "top_k", "top_p")
_COLDEST = 0.01
VLLM = replace(OPENAI, name="vllm", defaults=Knobs(order=_ORDER))

_KNOBS = {
    **SHARED,
    # The model's generation_config.json would fill in any of these.
    **same("top_k", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty", always=True),
    **same("stop_token_ids", "ignore_eos", "skip_special_tokens"),
    "temperature": Sent(
        "temperature",
        at_most("temperature", 2),
        approximate(f"raises one below {_COLDEST} to that", lambda knobs: 0 < knobs.temperature < _COLDEST),
        always=True,
    ),
    "allowed_tokens": Sent("allowed_token_ids"),
    "banned_phrases": Sent("bad_words", approximate("bans a phrase only as it is usually tokenized")),
    "min_output_tokens": Sent("min_tokens"),
    "include_stop": Sent("include_stop_str_in_output"),
    "reasoning_budget_tokens": Sent("thinking_token_budget"),
    "n": Sent("n", ONE_GREEDY_CHOICE),
    "json_schema": Sent("structured_outputs.json"),
    **{name: Sent(f"structured_outputs.{name}") for name in ("regex", "grammar", "choice")},
}
# Null fills the context in some versions, and stands for the default in later ones.
_LENGTH = Sent("max_tokens", default_length(COMPLETION_TOKENS), write=lambda limit: limit or NULL, always=True)
_SUFFIX = Sent("suffix", approximate("refuses it for any model but DeepSeek V4"), write=prompt_and_suffix)

API = Api(
    VLLM,
    {
        "prompt": partial(openai.completions, dialect=for_completions(VLLM)),
        "messages": partial(openai.chat, dialect=for_chat(VLLM)),
    },
    (
        Target(
            "vLLM",
            CHAT_PATH,
            CHAT_PARTS | TEMPLATE_PARTS,
            _KNOBS | {"max_output_tokens": Sent("max_completion_tokens"), "logprobs": chat_logprobs()},
            _ORDER,
        ),
        Target(
            "vLLM",
            COMPLETIONS_PATH,
            TEXT_PARTS | SCORING_PARTS | {"suffix": _SUFFIX},
            _KNOBS | same("logprobs") | {"max_output_tokens": _LENGTH},
            _ORDER,
        ),
    ),
)


def _tokenize(body: Body, served: ServedModel) -> Json:
    text = body.require("prompt", str)
    tokenizer = served.vocabulary("/tokenize", len(text))
    body.take("model", str)
    tokens = tokenizer.encode(text, parse_special=True)
    if body.take("add_special_tokens", bool, True):
        tokens = tokenizer.start(tokens)
    return {"count": len(tokens), "max_model_len": served.context, "tokens": tokens, **leftovers(body)}


def _tokenizer_info(body: Body, served: ServedModel) -> Json:
    tokenizer = served.vocabulary("/tokenizer_info")
    ends = {"eos_token": tokenizer.decode(tokenizer.end_tokens[:1]), "bos_token": None, "pad_token": None}
    return ends | dict(served.info.template_tokens) | {"chat_template": served.info.chat_template}


# With these an evaluator, such as lm-eval, needs no tokenizer of its own.
ROUTES = (
    Route(
        "POST",
        "/tokenize",
        _tokenize,
        error_shape,
        "Tokenize a prompt, as vLLM does",
        properties={"prompt": TEXT, "add_special_tokens": FLAG},
        required=["prompt"],
        claims=lambda body: "prompt" in body,
    ),
    Route("GET", "/tokenizer_info", _tokenizer_info, error_shape, "The special tokens and the chat template"),
)
