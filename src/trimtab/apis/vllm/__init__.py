"""vLLM: OpenAI's routes with more knobs, and with min-p before top-k and top-p."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Required

from trimtab.apis.api import Api
from trimtab.apis.body import Body, Json, ModelBody
from trimtab.apis.openai.knobs import (
    CHAT_LENGTH,
    CHAT_PATH,
    COMPLETION_LENGTH,
    COMPLETION_TOKENS,
    COMPLETIONS_PATH,
    OPENAI,
)
from trimtab.apis.openai.replies import error_shape
from trimtab.apis.openai.routes import CHAT_ROUTE, COMPLETIONS_ROUTE, readers_for
from trimtab.apis.prompts import CHAT_PARTS, SCORING_PARTS, SUFFIX, TEMPLATE_PARTS, TEXT_PARTS
from trimtab.apis.route import Route, ServedModel, with_any_of
from trimtab.apis.rows import NULL, Field, approximate, same
from trimtab.apis.values import ONE_GREEDY_CHOICE, at_most, meaning, switched_logprobs
from trimtab.apis.vllm.upstream import VLLM
from trimtab.knobs import Knobs

_ORDER = ("bias", "repetition", "frequency", "dry", "temperature", "min_p", "top_k", "top_p")
_COLDEST = 0.01
_WARMED = approximate(f"raises one below {_COLDEST} to that", lambda knobs: 0 < knobs.temperature < _COLDEST)

_VLLM = OPENAI.with_rows(
    # The model's generation_config.json would fill in any of those that are always sent.
    Field("temperature", caveats=[at_most("temperature", 2), _WARMED], always=True),
    Field("top_k", read=meaning(-1, 0), always=True),
    *same("min_p", "repetition_penalty", "frequency_penalty", "presence_penalty", always=True),
    *same("stop_token_ids", "ignore_eos", "skip_special_tokens"),
    Field("allowed_token_ids", "allowed_tokens"),
    Field("bad_words", "banned_phrases", caveats=[approximate("bans a phrase only as it is usually tokenized")]),
    Field("min_tokens", "min_output_tokens"),
    Field("include_stop_str_in_output", "include_stop"),
    Field("thinking_token_budget", "reasoning_budget_tokens", read=meaning(-1, None)),
    Field("n", caveats=[ONE_GREEDY_CHOICE]),
    Field("structured_outputs.json", "json_schema", read=None),
    *(Field(f"structured_outputs.{knob}", knob, read=None) for knob in ("regex", "grammar", "choice")),
    name="vllm",
    title="vLLM",
    defaults=Knobs(order=_ORDER),
    order=_ORDER,
)
_CHAT = _VLLM.with_rows(
    CHAT_LENGTH,
    switched_logprobs(),
    path=CHAT_PATH,
    prompt_rows=(*CHAT_PARTS, *TEMPLATE_PARTS),
    has_developer_role=True,
)
_COMPLETIONS = _VLLM.with_rows(
    # Null fills the context in some versions, and stands for the default in later ones.
    replace(COMPLETION_LENGTH, write=lambda limit: limit or NULL, always=True),
    Field("logprobs"),
    path=COMPLETIONS_PATH,
    prompt_rows=(
        *TEXT_PARTS,
        *SCORING_PARTS,
        replace(SUFFIX, caveats=[approximate("refuses it for any model but DeepSeek V4")]),
    ),
    defaults=_VLLM.defaults.replace(max_output_tokens=COMPLETION_TOKENS),
)

# Fields that are vLLM's alone. A name that `Knobs` knows too, such as `allowed_token_ids`, tells nothing.
_has_own_fields = with_any_of(
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "bad_words",
    "use_beam_search",
)


def _is_vllm_body(body: Mapping[str, Any]) -> bool:
    """Some front ends send every engine's fields. llama.cpp's `samplers` then says what order they want."""
    return _has_own_fields(body) and body.get("samplers") is None


_READERS = readers_for(_CHAT, _COMPLETIONS)


class TokenizePromptBody(ModelBody, total=False):
    prompt: Required[str]
    add_special_tokens: bool


def _tokenize(body: Body, served: ServedModel) -> Json:
    fields = body.read(TokenizePromptBody)
    tokenizer = served.vocabulary("/tokenize", len(fields["prompt"]))
    tokens = tokenizer.encode(fields["prompt"], parse_special=True)
    if fields.get("add_special_tokens", True):
        tokens = tokenizer.start(tokens)
    return {"count": len(tokens), "max_model_len": served.context, "tokens": tokens}


def _tokenizer_info(body: Body, served: ServedModel) -> Json:
    tokenizer = served.vocabulary("/tokenizer_info")
    ends = {"eos_token": tokenizer.decode(tokenizer.end_tokens[:1]), "bos_token": None, "pad_token": None}
    return ends | dict(served.info.template_tokens) | {"chat_template": served.info.chat_template}


API = Api(
    targets=(_CHAT, _COMPLETIONS),
    readers=_READERS,
    routes=(
        replace(CHAT_ROUTE, handle=_READERS["messages"], dialect=_CHAT, summary="", claims=_is_vllm_body),
        replace(COMPLETIONS_ROUTE, handle=_READERS["prompt"], dialect=_COMPLETIONS, summary="", claims=_is_vllm_body),
        # With these two an evaluator, such as lm-eval, needs no tokenizer of its own.
        Route(
            "POST",
            "/tokenize",
            _tokenize,
            error_shape,
            "Tokenize a prompt, as vLLM does",
            body=TokenizePromptBody,
            claims=with_any_of("prompt"),
        ),
        Route("GET", "/tokenizer_info", _tokenizer_info, error_shape, "The special tokens and the chat template"),
    ),
    upstream=VLLM,
    recognises=_is_vllm_body,
)
