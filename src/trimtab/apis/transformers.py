"""transformers: the arguments of `generate`, which a model's `generation_config.json` holds too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trimtab.apis.api import Api
from trimtab.apis.dialect import Dialect
from trimtab.apis.openai.routes import readers_for
from trimtab.apis.reading import ParsedKnobs
from trimtab.apis.rows import Field, Several, Unsupported, alias, approximate, implied, impossible, same
from trimtab.apis.values import (
    DO_SAMPLE,
    NO_BEAMS,
    NO_WATERMARK,
    ONE_GREEDY_CHOICE,
    STOPS_EARLY,
    TEMPERATURE_IF_SAMPLING,
    default_length,
)
from trimtab.knobs import Knobs
from trimtab.knobs.effect import SAMPLING_SWITCHES

_DEFAULT_LENGTH = 20


def _only_token(run: Any) -> Any:
    if not isinstance(run, list) or len(run) != 1 or type(run[0]) is not int:
        raise ValueError("may name single tokens only, each as [id]; for longer texts there is banned_phrases")
    return run[0]


def _bad_words(runs: Any) -> list[int]:
    return [_only_token(run) for run in (runs if isinstance(runs, list) else [None])]


def _sequence_bias(pairs: Any) -> dict[int, Any]:
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("must be a list of [[id], bias] pairs")
    return {_only_token(run): bias for run, bias in pairs}


def _greedy_if_told(parsed: ParsedKnobs, fields: Mapping[str, Any]) -> ParsedKnobs:
    if fields.get("do_sample") is not False:
        return parsed
    return parsed.overriding({"temperature": 0}, "do_sample is false")


def _greedy_unless_told(parsed: ParsedKnobs, fields: Mapping[str, Any]) -> ParsedKnobs:
    if fields.get("do_sample"):
        return parsed
    unused = [name for name in SAMPLING_SWITCHES if not parsed.knobs.is_off(name)]
    return parsed.overriding({"temperature": 0} | dict.fromkeys(unused), "do_sample is not true")


_LENGTH = "it counts the prompt; use {}_new_tokens"
# A file: only what it sets. Its token ids describe the model, and its `max_length` usually the context.
CONFIG = Dialect(
    "transformers",
    "transformers",
    rows=(
        DO_SAMPLE,
        TEMPERATURE_IF_SAMPLING,
        *same("top_k", "top_p", "repetition_penalty", always=True),
        *same("min_p", "typical_p", "epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size"),
        implied("seed", impossible("has one generator for the process, which set_seed seeds")),
        Field(
            "sequence_bias",
            "logit_bias",
            read=_sequence_bias,
            write=lambda biases: [[[token], bias] for token, bias in biases.items()],
        ),
        Field("suppress_tokens", "banned_tokens"),
        alias("bad_words_ids", "banned_tokens", _bad_words),
        Field("max_new_tokens", "max_output_tokens", caveats=[default_length(_DEFAULT_LENGTH)]),
        Field("min_new_tokens", "min_output_tokens", caveats=[STOPS_EARLY]),
        Field("stop_strings", "stop"),
        Field("num_return_sequences", "n", caveats=[ONE_GREEDY_CHOICE]),
        Field(
            "output_logits",
            "logprobs",
            read=None,
            write=lambda _: Several(output_logits=True, return_dict_in_generate=True),
        ),
    ),
    harmless=(
        *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "max_length"),
        *("transformers_version", "_from_model_config", "_commit_hash", "use_cache", "cache_implementation"),
        *("return_dict_in_generate", "output_attentions", "output_hidden_states", "output_scores", "output_logits"),
        *("renormalize_logits", "early_stopping", "length_penalty"),  # These matter only to beam search.
    ),
    unsupported={
        "num_beams": Unsupported(NO_BEAMS, (1,)),
        "num_beam_groups": Unsupported(NO_BEAMS, (1,)),
        "diversity_penalty": Unsupported(NO_BEAMS, (0,)),
        "penalty_alpha": Unsupported("there is no contrastive search", (0,)),
        "guidance_scale": Unsupported("there is no classifier-free guidance", (1,)),
        "top_h": Unsupported("there is no top-h step"),
        "min_length": Unsupported(_LENGTH.format("min"), (0,)),
        "max_time": Unsupported("use max_new_tokens"),
        "encoder_repetition_penalty": Unsupported("use repetition_penalty", (1,)),
        "encoder_no_repeat_ngram_size": Unsupported("use no_repeat_ngram_size", (0,)),
        "begin_suppress_tokens": Unsupported("use suppress_tokens, or a constraint", ([],)),
        "forced_bos_token_id": Unsupported("use a constraint"),
        "forced_eos_token_id": Unsupported("use a constraint"),
        "exponential_decay_length_penalty": Unsupported("use max_new_tokens"),
        "watermarking_config": NO_WATERMARK,
    },
    adjust=_greedy_if_told,
)
# A call of `generate`, with that function's defaults.
TRANSFORMERS = CONFIG.with_rows(
    Field(
        "eos_token_id",
        "stop_token_ids",
        read=lambda ids: ids if isinstance(ids, list) else [ids],
        caveats=[approximate("puts them in place of the model's own end tokens")],
    ),
    defaults=Knobs(top_k=50, max_output_tokens=_DEFAULT_LENGTH, include_stop=True),
    unsupported={**CONFIG.unsupported, "max_length": Unsupported(_LENGTH.format("max"))},
    adjust=_greedy_unless_told,
    # The caller tokenizes the prompt, so the body is `generate`'s arguments alone.
    prompt_rows=tuple(map(implied, ("prompt", "token_ids", "messages", "tools", "chat_template_kwargs"))),
    fixed={"include_stop": True},
)
API = Api(targets=(TRANSFORMERS,), readers=readers_for(TRANSFORMERS, TRANSFORMERS))
