"""llama.cpp's names, off values and defaults."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from trimtab.apis.body import Json
from trimtab.apis.dialect import Dialect
from trimtab.apis.llamacpp.samplers import follow_chain, read_samplers, samplers_for, steps_run
from trimtab.apis.openai.knobs import CHAT_PATH, OPENAI, response_format, schema_format
from trimtab.apis.prompts import CHAT_PARTS, ENVELOPE, TEMPLATE_PARTS, TEXT_PARTS
from trimtab.apis.rows import Field, Several, Unsupported, alias, approximate, impossible, same
from trimtab.apis.values import (
    ANY_OBJECT,
    GBNF_ONLY,
    NO_ADAPTERS,
    flag,
    meaning,
    off_below_zero,
    read_length,
    read_stops,
    signed_seed,
    switched_logprobs,
    unless_empty,
    whole,
)
from trimtab.knobs import Knobs

if TYPE_CHECKING:
    from trimtab.text.tokenizer import Tokenizer

_RANDOM_SEED = 2**32 - 1
_WHOLE_TEXT = 2**20  # Some builds refuse -1 for the whole text, and all set aside memory for the window.
_GBNF_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *b'"\\')}


def _seed(value: Any) -> Any:
    return None if type(value) is int and value in (-1, _RANDOM_SEED) else signed_seed(value)


def _biases(tokenizer: Tokenizer | None, given: Any) -> Several:
    """Text biases each of its tokens, `false` bans, and entries for the same token add up."""
    if isinstance(given, dict):
        given = [[int(key) if re.fullmatch("-?[0-9]{1,18}", str(key)) else key, bias] for key, bias in given.items()]
    if not isinstance(given, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        raise ValueError("must be an object, or a list of [token, bias] pairs")
    biases: dict[int, float] = {}
    banned: list[int] = []
    for token, bias in given:
        if type(token) not in (int, str) or not (bias is False or (type(bias) in (int, float) and abs(bias) < 1e300)):
            raise ValueError("must pair a token id or a text with a finite number, or with false")
        if isinstance(token, str) and tokenizer is None:
            raise ValueError("must name tokens by id, since there is no tokenizer here")
        for each in tokenizer.encode(token) if tokenizer and isinstance(token, str) else [token]:
            if bias is False:
                banned.append(each)
            else:
                biases[each] = biases.get(each, 0) + bias
    return Several(logit_bias=biases or None, banned_tokens=banned or None)


def _ignore_eos(tokenizer: Tokenizer, ignore: Any) -> Several:
    return Several(ignore_eos=flag(ignore), banned_tokens=list(tokenizer.end_tokens) if ignore else None)


def _grammar_of(choices: Sequence[str]) -> str:
    return "root ::= " + " | ".join(f'"{choice.translate(_GBNF_ESCAPES)}"' for choice in choices)


def _refuses_breakers(knobs: Knobs) -> bool:
    breakers = knobs.dry_sequence_breakers
    return not 0 < len(breakers) <= 64 or {*map(type, breakers)} != {str}


def _window(name: str, knob: str) -> Field:
    def write(tokens: int) -> int:
        return min(tokens or _WHOLE_TEXT, _WHOLE_TEXT)

    return Field(name, knob, read=whole(meaning(-1, 0)), write=write, always=True)


def _in_chain(row: Field) -> Field:
    """A knob of a sampler that mirostat replaces."""
    skipped = impossible("skips it under mirostat", lambda k: k.mirostat and k.temperature and not k.is_off(row.knob))
    return replace(row, caveats=[skipped])


# The rows that Ollama has too. Its Modelfile, like this server's flags, can change any default that is always sent.
TOP_K = Field("top_k", read=whole(off_below_zero), always=True)
REPEAT_PENALTY = Field("repeat_penalty", "repetition_penalty", always=True)
SHARED_ROWS = (
    Field("temperature", always=True),
    Field("seed", read=whole(_seed), write=lambda seed: seed % _RANDOM_SEED),
    _window("repeat_last_n", "penalty_window"),
    Field("stop", read=read_stops),
)
_CHAIN = (
    TOP_K,
    REPEAT_PENALTY,
    *same("top_p", "min_p", "frequency_penalty", "presence_penalty", "dynatemp_range", always=True),
    *same("dry_multiplier", "typical_p", "xtc_probability", "adaptive_target"),
    Field("top_n_sigma", read=off_below_zero),
)
_LOGIT_BIAS = Field(
    "logit_bias",
    read=partial(_biases, None),
    write=lambda biases: [[*pair] for pair in biases.items()],
    type=Json | list[list[Any]],
)
_IGNORE_EOS = Field("ignore_eos", caveats=[approximate("bans the end tokens instead")])
_LIMITS = (*same("n_indent", "t_max_predict_ms"), Field("n_predict", "evaluate_only", write=lambda _: 0))
_LAZY = "a grammar applies from the first token"

COMPLETION = Dialect(
    "llamacpp",
    "llama.cpp",
    "/completion",
    rows=(
        *SHARED_ROWS,
        *map(_in_chain, _CHAIN),
        *same("dynatemp_exponent", "mirostat_tau", "mirostat_eta", always=True),
        *same("adaptive_decay", "xtc_threshold", "dry_base", always=True),
        Field("mirostat", read=whole(), always=True),
        Field("min_keep", read=whole()),
        Field("samplers", "order", read=read_samplers, write=lambda _: None, type=str | list[str]),  # See `derived`.
        alias("penalty_last_n", "penalty_window", whole(meaning(-1, 0))),  # Tabby's spelling.
        Field("dry_allowed_length", read=whole(), always=True),
        _window("dry_penalty_last_n", "dry_penalty_last_n"),
        Field("dry_sequence_breakers", caveats=[impossible("takes from 1 to 64 texts, and no ids", _refuses_breakers)]),
        _LOGIT_BIAS,
        Field("logit_bias", "banned_tokens", read=None, write=lambda tokens: [[token, False] for token in tokens]),
        Field("n_predict", "max_output_tokens", read=read_length),
        *(alias(name, "max_output_tokens", read_length) for name in ("max_completion_tokens", "max_tokens")),
        _IGNORE_EOS,
        Field("reasoning_budget_tokens", read=whole(meaning(-1, None))),
        Field("n_cmpl", "n", read=whole()),
        alias("n", read=whole()),
        Field("n_probs", "logprobs", read=whole(meaning(0, None)), write=lambda count: max(count, 1)),  # 0 is off.
        Field(
            "post_sampling_probs",
            "logprobs_mode",
            read=lambda after: "processed" if flag(after) else "raw",
            write=lambda mode: mode == "processed",
            type=bool,
        ),
        Field("json_schema", read=lambda schema: ANY_OBJECT if schema == {} else schema),
        Field("grammar", read=unless_empty, caveats=[GBNF_ONLY]),
        Field("grammar", "choice", read=None, write=_grammar_of),
    ),
    defaults=Knobs.preset("llamacpp"),
    harmless=(
        *("id_slot", "n_keep", "n_discard", "n_cache_reuse", "t_max_prompt_ms", "backend_sampling"),
        *("cache_prompt", "timings_per_token", "return_progress", "sse_ping_interval", "verbose", "api_key"),
    ),
    unsupported={
        "lora": NO_ADAPTERS,
        "image_data": Unsupported("send prompt.multimodal_data, unless the model is text only", ([], "")),
        "grammar_lazy": Unsupported(_LAZY, (False,)),
        "grammar_triggers": Unsupported(_LAZY, ([],)),
        "preserved_tokens": Unsupported("set skip_special_tokens to false", ([],)),
    },
    zero_evaluates=("n_predict", "max_completion_tokens", "max_tokens"),
    adjust=follow_chain,
    prompt_rows=(*TEXT_PARTS, *_LIMITS),
    order=steps_run,
    fixed={"count_prompt": True},
    derived=lambda knobs: {"samplers": samplers_for(knobs)},
)
INFILL = replace(
    COMPLETION,
    path="/infill",
    prompt_rows=(
        *ENVELOPE,
        *_LIMITS,
        Field("input_suffix", "suffix", write=lambda gap: Several(input_prefix=gap.prefix, input_suffix=gap.suffix)),
        Field("input_extra", "files", write=lambda files: [{"filename": path, "text": text} for path, text in files]),
    ),
)
CHAT = COMPLETION.with_rows(
    switched_logprobs(),
    response_format(write=schema_format),
    path=CHAT_PATH,
    harmless=(*COMPLETION.harmless, *OPENAI.harmless, "response_fields"),  # As there, that does nothing on this route.
    unsupported={**OPENAI.unsupported, **COMPLETION.unsupported},
    prompt_rows=(
        *CHAT_PARTS,
        *TEMPLATE_PARTS,
        Field("tool_choice", caveats=[impossible("cannot be told which tool", lambda choice: choice != "required")]),
    ),
)


def with_vocabulary(dialect: Dialect, tokenizer: Tokenizer | None) -> Dialect:
    """Given a vocabulary, a bias may name a text, and `ignore_eos` bans the end tokens as it does there."""
    if tokenizer is None:
        return dialect
    return dialect.with_rows(
        replace(_LOGIT_BIAS, read=partial(_biases, tokenizer)),
        replace(_IGNORE_EOS, read=partial(_ignore_eos, tokenizer)),
    )
