"""What the plug-in and its clients, the gateway among them, agree on."""

from __future__ import annotations

from trimtab.knobs import declaration

FLAG = "--logits-processors trimtab.vllm:KnobsProcessor"

# Keys of `vllm_xargs`, whose values cannot be objects.
KNOBS = "trimtab"  # A JSON object, as text.
FIRST_CHOICE = "trimtab_choice"  # The number of the request's first choice, which selects its noise.
PROBE = "trimtab_probe"  # Asks for an error that describes the plug-in: `GREETING`, and then a JSON object.
GREETING = "Trimtab's plug-in is loaded: "
VERSION = 1

# vLLM ignores `vllm_xargs` that nothing reads. It refuses this value of this field, unless the plug-in has first
# cleared it, so a request that carries it cannot be served without its knobs.
GUARD_FIELD = "routed_experts_prompt_start"
GUARD_VALUE = 2**31 - 1

# The knobs that vLLM takes over, and the field of its own that does each one's work.
VLLM_FIELDS = {
    **{name: name for name in ("n", "stop", "stop_token_ids", "ignore_eos", "skip_special_tokens", "logprobs")},
    **dict.fromkeys(declaration.CONSTRAINTS, "structured_outputs"),
    "max_output_tokens": "max_tokens",
    "min_output_tokens": "min_tokens",
    "include_stop": "include_stop_str_in_output",
    "reasoning_budget_tokens": "thinking_token_budget",
    "banned_phrases": "bad_words",
}
_WHY_NOT = {
    "token_healing": "vLLM does not let a plug-in change the prompt",
    "template_date": "vLLM renders the chat template itself",
    "stop_at_suffix": "a plug-in does not see the suffix",
    "trace": "vLLM's replies have no place for it",
    "logprobs_mode": "vLLM reports the model's own log probabilities",
}


def refusal(knob: str) -> str | None:
    """What the plug-in says of a knob that it does not take."""
    if knob in VLLM_FIELDS:
        return f"is up to vLLM; set its {VLLM_FIELDS[knob]}"
    if declaration.KNOBS[knob].scope == "sampler":
        return None
    return f"cannot be done: {_WHY_NOT.get(knob, 'a plug-in only draws the tokens')}"
