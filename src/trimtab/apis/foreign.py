"""Fields of other engines, which front ends such as SillyTavern send to every server beside that server's own.

They count on every route, unless its dialect knows the name. Where the body also sets the knob in the route's own
spelling, that wins.
"""

from __future__ import annotations

from typing import Any

from trimtab.apis.callers import END_USER_FIELDS
from trimtab.apis.rows import Several, Unsupported, alias
from trimtab.apis.values import meaning, off_below_zero, read_length, read_stops, signed_seed, unless_empty, whole


def _last_tokens(count: Any) -> Any:
    """llama.cpp's window, in which -1 is all and 0 is none."""
    if type(count) is int and count == 0:
        return Several(repetition_penalty=1, frequency_penalty=0, presence_penalty=0)
    return meaning(-1, 0)(count)


_ROWS = (
    alias("temp", "temperature"),
    alias("typical", "typical_p"),
    alias("tfs", "tail_free_z"),
    alias("nsigma", "top_n_sigma", off_below_zero),
    alias("mirostat_mode", "mirostat", whole()),
    alias("random_seed", "seed", signed_seed),
    alias("sampler_seed", "seed", meaning(-1, None)),
    alias("rep_pen", "repetition_penalty"),
    alias("freq_pen", "frequency_penalty"),
    alias("presence_pen", "presence_penalty"),
    *(alias(name, "penalty_window", whole(meaning(-1, 0))) for name in ("rep_pen_range", "repetition_penalty_range")),
    *(alias(name, "penalty_window", whole(_last_tokens)) for name in ("repeat_last_n", "penalty_last_n")),
    *(alias(name, "max_output_tokens", read_length) for name in ("n_predict", "num_predict")),
    *(
        alias(name, "stop", read_stops)
        for name in ("stop_sequences", "stop_sequence", "stop_strings", "stopping_strings")
    ),
    *(alias(name, "banned_phrases", unless_empty) for name in ("bad_words", "banned_strings")),
    alias("guided_json", "json_schema"),
    alias("guided_regex", "regex"),
    alias("guided_choice", "choice"),
    *(alias(name, "grammar", unless_empty) for name in ("guided_grammar", "grammar_string")),
)
FIELDS = {row.name: row for row in _ROWS}

HARMLESS = (
    *("api_type", "api_server", "include_reasoning", "max_tokens_second", "num_ctx", "truncation_length"),
    *END_USER_FIELDS,
)
_EVEN = "the penalty is even across its window"
_NO_GUIDANCE = "there is no classifier-free guidance"
_ELSEWHERE = Unsupported("this route has no place for it, so the model would not see it", ("", []))
UNSUPPORTED = {
    # Where other APIs and routes take text or tools.
    **dict.fromkeys(("system", "system_prompt", "instructions", "messages", "documents"), _ELSEWHERE),
    **dict.fromkeys(("tools", "tool_prompt"), _ELSEWHERE),
    # A front end hides these for a server that ignores them, so its user could not act on a refusal.
    "rep_pen_slope": Unsupported(_EVEN, (0, 1), optional=True),
    "rep_pen_decay": Unsupported(_EVEN, (0,), optional=True),
    "skew": Unsupported("there is no such step", (0,), optional=True),
    "guidance_scale": Unsupported(_NO_GUIDANCE, (1,), optional=True),
    "negative_prompt": Unsupported(_NO_GUIDANCE, ("",), optional=True),
    "add_bos_token": Unsupported("the model decides whether a prompt starts with BOS", (True,), optional=True),
    "ban_eos_token": Unsupported("use min_output_tokens or ignore_eos", (False,), optional=True),
    "custom_token_bans": Unsupported("use banned_tokens", ("", []), optional=True),
    "spaces_between_special_tokens": Unsupported("tokens are joined as they are spelt", (False, True), optional=True),
}


def refused(*names: str) -> dict[str, Unsupported]:
    """For a preset, whose owner can act on a refusal."""
    return {name: UNSUPPORTED[name]._replace(optional=False) for name in names}
