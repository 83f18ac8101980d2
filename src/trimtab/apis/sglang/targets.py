"""Writing to SGLang."""

from __future__ import annotations

from dataclasses import replace

from trimtab.apis.dialect import Sets
from trimtab.apis.openai.targets import (
    CHAT_PATH,
    COMPLETION_LENGTH,
    COMPLETIONS_PATH,
    bans,
    biases,
    chat_logprobs,
    schema_format,
)
from trimtab.apis.prompts import CHAT_PARTS, TEMPLATE_PARTS, TEXT_PARTS, prompt_and_suffix
from trimtab.apis.route import compact
from trimtab.apis.sglang.fields import MOST_REPETITION, ORDER, SGLANG
from trimtab.apis.target import (
    GBNF_ONLY,
    NULL,
    STOPS_EARLY,
    UNSENT,
    Sent,
    Target,
    any_of,
    approximate,
    at_most,
    same,
    unsigned,
)
from trimtab.knobs import Knobs

_BAN = -1e9
_BEFORE_LOGPROBS = {"bias", "repetition", "frequency", "temperature"}


def _logprobs_differ(knobs: Knobs) -> bool:
    early = {step in _BEFORE_LOGPROBS for step in knobs.steps}
    return knobs.logprobs is not None and (knobs.logprobs_mode == "raw") in early


_LOGPROBS = approximate("reports them after penalties and temperature, and before truncation", _logprobs_differ)
_KNOBS = {
    # On its chat route, the model's generation_config.json would fill in the first five.
    **same("temperature", "top_p", "min_p", always=True),
    "top_k": Sent("top_k", write=lambda count: count or -1, always=True),
    "repetition_penalty": Sent("repetition_penalty", at_most("repetition_penalty", MOST_REPETITION), always=True),
    **same("frequency_penalty", "presence_penalty", "stop_token_ids", "skip_special_tokens", "regex"),
    "logit_bias": Sent("logit_bias", write=biases),
    "banned_tokens": bans(_BAN),
    "stop": Sent("stop", at_most("stop", 32)),
    "include_stop": Sent("no_stop_trim"),
    "ignore_eos": Sent("ignore_eos", approximate("ignores stop ids too", lambda k: k.ignore_eos and k.stop_token_ids)),
    "logprobs_mode": UNSENT,
    "json_schema": Sent("json_schema", write=compact),
    "grammar": Sent("ebnf", GBNF_ONLY),
    "choice": Sent("regex", write=any_of),
}
_GENERATE = Target(
    "SGLang",
    "/generate",
    same("stream")
    | {
        "prompt": Sent("text"),
        "token_ids": Sent("input_ids"),
        "echo": Sent("logprob_start_len", write=lambda _: 0),
        "evaluate_only": Sent("sampling_params.max_new_tokens", write=lambda _: 0),
    },
    _KNOBS
    | {
        "seed": Sent("sampling_seed", write=unsigned),
        "max_output_tokens": Sent("max_new_tokens", write=lambda limit: limit or NULL, always=True),
        "min_output_tokens": Sent("min_new_tokens", STOPS_EARLY),
        "n": Sent("n", at_most("n", 4096)),
        "logprobs": Sent(
            ".top_logprobs_num",
            _LOGPROBS,
            write=lambda count: Sets({".return_logprob": True, ".top_logprobs_num": count}),
        ),
    },
    ORDER,
    fixed={"penalize_prompt": False},
    knobs_in=SGLANG.knobs_in,
)
_FLAT = (
    _KNOBS | same("seed") | {"min_output_tokens": Sent("min_tokens", STOPS_EARLY), "n": Sent("n", at_most("n", 128))}
)
_SUFFIX = Sent(
    "suffix",
    approximate("ignores it unless started with --completion-template"),
    approximate("takes an empty one for none", lambda infill: not infill.suffix),
    write=prompt_and_suffix,
)
TARGETS = (
    _GENERATE,
    replace(
        _GENERATE,
        path=CHAT_PATH,
        parts=CHAT_PARTS | TEMPLATE_PARTS | same("continue_final_message"),
        knobs=_FLAT
        | {
            "max_output_tokens": Sent("max_completion_tokens"),
            "logprobs": chat_logprobs(_LOGPROBS),
            "json_schema": Sent("response_format", write=schema_format),
        },
        knobs_in=None,
    ),
    replace(
        _GENERATE,
        path=COMPLETIONS_PATH,
        parts=TEXT_PARTS | same("echo") | {"suffix": _SUFFIX},
        knobs=_FLAT | {"max_output_tokens": COMPLETION_LENGTH, "logprobs": Sent("logprobs", _LOGPROBS)},
        knobs_in=None,
    ),
)
