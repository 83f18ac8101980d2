"""SGLang's names, ranges and defaults."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trimtab.apis.dialect import Dialect
from trimtab.apis.openai.knobs import (
    CHAT_LENGTH,
    CHAT_PATH,
    COMPLETION_LENGTH,
    COMPLETION_TOKENS,
    COMPLETIONS_PATH,
    OPENAI,
    response_format,
    schema_format,
)
from trimtab.apis.prompts import CHAT_PARTS, SUFFIX, TEMPLATE_PARTS, TEXT_PARTS
from trimtab.apis.reply import compact
from trimtab.apis.rows import NULL, Field, Unsupported, alias, approximate, implied, same
from trimtab.apis.values import (
    GBNF_ONLY,
    NO_ADAPTERS,
    NO_BEAMS,
    NO_WATERMARK,
    ONLY_TEXT,
    STOPS_EARLY,
    at_most,
    bans_as_biases,
    biases_by_text_id,
    regex_of,
    signed_seed,
    switched_logprobs,
    unless_empty,
)
from trimtab.knobs import Knobs

# Top-p before top-k is how both come to see the uncut mass.
_ORDER = (
    "frequency",
    "repetition",
    "bias",
    "dry",
    "temperature",
    "smoothing",
    "top_n_sigma",
    "top_p",
    "top_k",
    "min_p",
)
_MOST_REPETITION = 2
_BAN = -1e9
_BEFORE_LOGPROBS = {"bias", "repetition", "frequency", "temperature"}
_STATE = Unsupported("no state is kept between requests")
_INSIDES = Unsupported("only text and log probabilities are reported", (False,))


def _top_k(value: Any) -> int:
    if type(value) is not int or not (value == -1 or value >= 1):
        raise ValueError("must be -1, which is off, or an integer ≥ 1")
    return max(value, 0)


def _repetition(value: Any) -> Any:
    if type(value) not in (int, float) or not 0 < value <= _MOST_REPETITION:
        raise ValueError(f"must be a number in (0, {_MOST_REPETITION}]")
    return value


def _seed(value: Any) -> Any:
    if type(value) is not int or not 0 <= value < 2**64:
        raise ValueError("must be an unsigned 64-bit integer")
    return signed_seed(value)


def _logprobs_differ(knobs: Knobs) -> bool:
    if knobs.logprobs is None:
        return False
    if knobs.logprobs_mode == "raw":
        return any(step in _BEFORE_LOGPROBS for step in knobs.steps)
    return any(step not in _BEFORE_LOGPROBS for step in knobs.steps)


_LOGPROBS = approximate("reports them after penalties and temperature, and before truncation", _logprobs_differ)
_IGNORES_IDS = approximate("ignores stop ids too", lambda knobs: knobs.ignore_eos and knobs.stop_token_ids)
GENERATE = Dialect(
    "sglang",
    "SGLang",
    "/generate",
    rows=(
        # On its chat route, the model's generation_config.json would fill in any of those that are always sent.
        *same("temperature", "top_p", "min_p", always=True),
        Field("top_k", read=_top_k, write=lambda count: count or -1, always=True),
        Field(
            "repetition_penalty",
            read=_repetition,
            caveats=[at_most("repetition_penalty", _MOST_REPETITION)],
            always=True,
        ),
        *same("frequency_penalty", "presence_penalty", "stop_token_ids", "skip_special_tokens"),
        Field("sampling_seed", "seed", read=_seed, write=lambda seed: seed % 2**63),
        Field("logit_bias", write=biases_by_text_id),
        bans_as_biases(_BAN),
        Field("max_new_tokens", "max_output_tokens", write=lambda limit: limit or NULL, always=True),
        Field("min_new_tokens", "min_output_tokens", caveats=[STOPS_EARLY]),
        Field("stop", read=unless_empty, caveats=[at_most("stop", 32)]),
        Field("no_stop_trim", "include_stop"),
        Field("ignore_eos", caveats=[_IGNORES_IDS]),
        alias("max_thinking_tokens", "reasoning_budget_tokens"),
        Field("n", caveats=[at_most("n", 4096)]),
        switched_logprobs(_LOGPROBS, switch="return_logprob", count="top_logprobs_num"),
        implied("logprobs_mode"),
        Field("json_schema", read=unless_empty, write=compact),
        Field("regex", read=unless_empty),
        Field("regex", "choice", read=None, write=regex_of),
        Field("ebnf", "grammar", read=unless_empty, caveats=[GBNF_ONLY]),
        alias("grammar", read=unless_empty),
    ),
    defaults=Knobs(order=_ORDER, penalize_prompt=False, max_output_tokens=128),
    harmless=(
        *("rid", "priority", "log_metrics", "no_logs", "custom_labels", "routing_key", "conversation_id"),
        *("stream_interval", "spaces_between_special_tokens"),  # Tokens are joined as they are spelt.
    ),
    unsupported={
        **dict.fromkeys(("video_data", "audio_data", "input_embeds", "modalities"), ONLY_TEXT),
        **dict.fromkeys(("return_hidden_states", "return_routed_experts", "return_entropy"), _INSIDES),
        **dict.fromkeys(("session_id", "session_params"), _STATE),
        **dict.fromkeys(
            ("custom_logit_processor", "custom_params"), Unsupported("add a step in Python instead", ({},))
        ),
        "lora_path": NO_ADAPTERS,
        "watermark": NO_WATERMARK,
        "beam_width": Unsupported(NO_BEAMS, (1,)),
        "stop_regex": Unsupported("stops are plain text; a regex can constrain the whole output", ([], "")),
        "structural_tag": OPENAI.unsupported["structural_tag"],
        "token_ids_logprob": OPENAI.unsupported["logprob_token_ids"],
    },
    knobs_in="sampling_params",
    outer=("return_logprob", "top_logprobs_num", "max_thinking_tokens"),
    zero_evaluates=("max_new_tokens",),
    prompt_rows=(
        Field("stream"),
        Field("text", "prompt"),
        Field("input_ids", "token_ids"),
        Field("logprob_start_len", "echo", write=lambda _: 0),
        Field("sampling_params.max_new_tokens", "evaluate_only", write=lambda _: 0),
    ),
    order=_ORDER,
    fixed={"penalize_prompt": False},
)
# Its imitations of OpenAI's routes take the same knobs, at the top of the body.
_FLAT = GENERATE.with_rows(
    Field("seed"),
    Field("min_tokens", "min_output_tokens", caveats=[STOPS_EARLY]),
    Field("n", caveats=[at_most("n", 128)]),
    harmless=(*GENERATE.harmless, *OPENAI.harmless),
    unsupported={**OPENAI.unsupported, **GENERATE.unsupported},
    knobs_in=None,
)
CHAT = _FLAT.with_rows(
    CHAT_LENGTH,
    switched_logprobs(_LOGPROBS),
    response_format(write=schema_format),
    path=CHAT_PATH,
    prompt_rows=(*CHAT_PARTS, *TEMPLATE_PARTS, Field("continue_final_message")),
    defaults=GENERATE.defaults.replace(max_output_tokens=None),
)
_SUFFIX_CAVEATS = (
    approximate("ignores it unless started with --completion-template"),
    approximate("takes an empty one for none", lambda infill: not infill.suffix),
)
COMPLETIONS = _FLAT.with_rows(
    COMPLETION_LENGTH,
    Field("logprobs", caveats=[_LOGPROBS]),
    response_format(write=None),
    path=COMPLETIONS_PATH,
    prompt_rows=(*TEXT_PARTS, Field("echo"), replace(SUFFIX, caveats=_SUFFIX_CAVEATS)),
    defaults=GENERATE.defaults.replace(max_output_tokens=COMPLETION_TOKENS),
)
