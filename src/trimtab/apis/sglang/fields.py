"""SGLang's names, ranges and defaults."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trimtab.apis.dialect import Dialect, Field, Unsupported
from trimtab.apis.openai.fields import OPENAI, RESPONSE_FORMAT
from trimtab.apis.values import (
    NO_ADAPTERS,
    NO_BEAMS,
    NO_WATERMARK,
    ONLY_TEXT,
    switched_logprobs,
    unless_empty,
    unsigned_seed,
)
from trimtab.knobs import CONSTRAINTS, Knobs

# Top-p before top-k is how both come to see the uncut mass.
ORDER = ("frequency", "repetition", "bias", "dry", "temperature", "smoothing", "top_n_sigma", "top_p", "top_k", "min_p")
MOST_REPETITION = 2
_STATE = Unsupported("no state is kept between requests")
_INSIDES = Unsupported("only text and log probabilities are reported", (False,))


def _top_k(value: Any) -> int:
    if type(value) is not int or not (value == -1 or value >= 1):
        raise ValueError("must be -1, which is off, or an integer ≥ 1")
    return max(value, 0)


def _repetition(value: Any) -> Any:
    if type(value) not in (int, float) or not 0 < value <= MOST_REPETITION:
        raise ValueError(f"must be a number in (0, {MOST_REPETITION}]")
    return value


SGLANG = Dialect(
    "sglang",
    fields={
        "top_k": Field("top_k", _top_k),
        "repetition_penalty": Field("repetition_penalty", _repetition),
        "sampling_seed": Field("seed", unsigned_seed),
        "return_logprob": switched_logprobs("return_logprob", "top_logprobs_num"),
        "max_thinking_tokens": Field("reasoning_budget_tokens"),
        **{name: Field(name, unless_empty) for name in ("stop", "ebnf", *CONSTRAINTS) if name != "choice"},
    },
    defaults=Knobs(order=ORDER, penalize_prompt=False, max_output_tokens=128),
    harmless=(
        *("rid", "priority", "log_metrics", "no_logs", "custom_labels", "routing_key", "conversation_id"),
        *("stream_interval", "spaces_between_special_tokens"),  # Tokens are joined as they are spelt.
    ),
    unsupported={
        **dict.fromkeys(("image_data", "video_data", "audio_data", "input_embeds", "modalities"), ONLY_TEXT),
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
)
# How its imitations of OpenAI's routes read the same knobs.
FLAT = replace(
    SGLANG,
    fields={**SGLANG.fields, "response_format": RESPONSE_FORMAT},
    defaults=SGLANG.defaults.replace(max_output_tokens=None),
    harmless=(*SGLANG.harmless, *OPENAI.harmless),
    unsupported={**OPENAI.unsupported, **SGLANG.unsupported},
    knobs_in=None,
)
