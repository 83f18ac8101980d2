"""Writing to llama.cpp."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from trimtab.apis.dialect import Sets
from trimtab.apis.llamacpp.fields import RANDOM_SEED, SAMPLERS, STEPS
from trimtab.apis.openai.targets import CHAT_PATH, chat_logprobs, schema_format
from trimtab.apis.prompts import CHAT_PARTS, ENVELOPE, TEMPLATE_PARTS, TEXT_PARTS
from trimtab.apis.target import GBNF_ONLY, Caveat, Sent, Target, approximate, impossible, same
from trimtab.knobs import Knobs
from trimtab.knobs.steps import SWITCHES
from trimtab.text.infill.prompt import Infill

# Some builds refuse -1 for the whole text, and all set aside memory for the window.
_WHOLE_TEXT = 2**20
_GBNF_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(32), *b'"\\')}
_SAMPLER_OF = {step: name for name, (_, steps) in SAMPLERS.items() for step in steps}


def _samplers(knobs: Knobs) -> list[str]:
    """Temperature is always listed, since a chain without it would sample when it should be greedy."""
    names = dict.fromkeys(_SAMPLER_OF[step] for step in (*knobs.steps, "temperature") if step in _SAMPLER_OF)
    return sorted(names, key=lambda name: name == "adaptive_p")


def _order(knobs: Knobs) -> list[str]:
    return ["bias", *(step for name in _samplers(knobs) for step in SAMPLERS[name][1]), "mirostat"]


def _unless_mirostat(knob: str) -> Caveat:
    return impossible("skips it under mirostat", lambda k: k.mirostat and k.temperature and not k.is_off(knob))


def window(name: str) -> Sent:
    return Sent(name, write=lambda tokens: min(tokens or _WHOLE_TEXT, _WHOLE_TEXT), always=True)


def _grammar_of(choices: Sequence[str]) -> str:
    return "root ::= " + " | ".join(f'"{choice.translate(_GBNF_ESCAPES)}"' for choice in choices)


SEED = Sent("seed", write=lambda seed: seed % RANDOM_SEED)
_RENAMED = {"repetition_penalty": "repeat_penalty"}
_CHAINED = [knob for step in STEPS if step != "temperature" for knob in SWITCHES.get(step, ())]
_KNOBS = {
    # The server's flags and the model's file can change the default of any of these.
    **same("temperature", "dynatemp_exponent", "mirostat", "mirostat_tau", "mirostat_eta", always=True),
    **same("adaptive_decay", "xtc_threshold", "dry_base", "dry_allowed_length", always=True),
    **{
        knob: Sent(_RENAMED.get(knob, knob), _unless_mirostat(knob), always=True)
        for knob in ("top_k", "top_p", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty")
    },
    **same("min_keep", "stop", "reasoning_budget_tokens"),
    "dynatemp_range": Sent("dynatemp_range", _unless_mirostat("dynatemp_range"), always=True),
    "seed": SEED,
    "order": Sent("samplers", write=lambda _: None),
    "penalty_window": window("repeat_last_n"),
    "dry_penalty_last_n": window("dry_penalty_last_n"),
    "dry_sequence_breakers": Sent(
        "dry_sequence_breakers",
        impossible(
            "takes from 1 to 64 texts, and no ids",
            lambda k: not 0 < len(k.dry_sequence_breakers) <= 64 or {*map(type, k.dry_sequence_breakers)} != {str},
        ),
    ),
    "logit_bias": Sent("logit_bias", write=lambda biases: [[*pair] for pair in biases.items()]),
    "banned_tokens": Sent("logit_bias", write=lambda tokens: [[token, False] for token in tokens]),
    "max_output_tokens": Sent("n_predict"),
    "ignore_eos": Sent("ignore_eos", approximate("bans the end tokens instead")),
    "n": Sent("n_cmpl"),
    "logprobs": Sent("n_probs", write=lambda count: max(count, 1)),  # Its 0 is off.
    "logprobs_mode": Sent("post_sampling_probs", write=lambda mode: mode == "processed"),
    "json_schema": Sent("json_schema"),
    "grammar": Sent("grammar", GBNF_ONLY),
    "choice": Sent("grammar", write=_grammar_of),
}
_KNOBS |= {knob: Sent(knob, _unless_mirostat(knob)) for knob in _CHAINED if knob not in _KNOBS}


def _infill(infill: Infill) -> Sets:
    return Sets(input_prefix=infill.prefix, input_suffix=infill.suffix)


_LIMITS = same("n_indent", "t_max_predict_ms") | {"evaluate_only": Sent("n_predict", write=lambda _: 0)}
_COMPLETION = Target(
    "llama.cpp",
    "/completion",
    TEXT_PARTS | _LIMITS,
    _KNOBS,
    _order,
    fixed={"count_prompt": True},
    more=lambda knobs: {"samplers": _samplers(knobs)},
)
_FILES = Sent("input_extra", write=lambda files: [{"filename": path, "text": text} for path, text in files])
TARGETS = (
    _COMPLETION,
    replace(
        _COMPLETION,
        path="/infill",
        parts=ENVELOPE | _LIMITS | {"suffix": Sent("input_suffix", write=_infill), "files": _FILES},
    ),
    replace(
        _COMPLETION,
        path=CHAT_PATH,
        parts=CHAT_PARTS
        | TEMPLATE_PARTS
        | {
            "tool_choice": Sent(
                "tool_choice", impossible("cannot be told which tool", lambda choice: choice != "required")
            )
        },
        knobs=_KNOBS | {"logprobs": chat_logprobs(), "json_schema": Sent("response_format", write=schema_format)},
    ),
)
