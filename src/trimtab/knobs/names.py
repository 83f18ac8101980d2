"""What a key means: a knob, one of its aliases, a stage's knob, or a mistake."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from trimtab.knobs.declaration import KNOBS

# Every spelling, with its knob and its precedence among that knob's spellings.
SPELLINGS = {
    spelling: (name, rank) for name, knob in KNOBS.items() for rank, spelling in enumerate((name, *knob.aliases))
}
_LONG_SPELLINGS = [spelling for spelling in SPELLINGS if len(spelling) > 10]

# Other engines' names. Most would otherwise read as a stage's knob, and do nothing.
_FOREIGN = {
    "repeat_last_n": "penalty_window",
    "penalty_last_n": "penalty_window",
    "top_n": "top_k",
    "top_p_min_keep": "min_keep",
    "mirostat_mode": "mirostat",
    "sampler_order": "order",
    "sampler_seed": "seed",
    "rep_pen": "repetition_penalty",
    "temp": "temperature",
    "tfs": "tail_free_z",
    "random_seed": "seed",
    "top_logprobs": "logprobs",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "n_predict": "max_output_tokens",
    "num_predict": "max_output_tokens",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
}
# Other APIs' fields that only look like a stage's knob, or like a slip.
_UNRELATED = frozenset(
    {
        "dynamic_temperature",
        "encoder_no_repeat_ngram_size",
        "encoder_repetition_penalty",
        "prompt_logprobs",
        "return_logprobs",
        "speed",
        "stop_regex",
        "tool_choice",
    }
)
# The stages of a served model that reasons.
REASONING = "reasoning"
ANSWER = "answer"
STAGE_NAME = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")
_LONGEST_KEY = 100


class Key(NamedTuple):
    stage: str  # Empty for a knob of every stage.
    knob: str
    rank: int  # Among aliases, the lowest wins.


def _cuts(key: str) -> Iterator[tuple[str, str]]:
    """Each way to read a key as a stage and a name, the longest name first."""
    cuts = ((key[:at], key[at + 1 :]) for at, letter in enumerate(key[:_LONGEST_KEY]) if letter == "_")
    return ((stage, name) for stage, name in cuts if STAGE_NAME.fullmatch(stage))


@lru_cache(maxsize=1024)
def _split(key: str) -> Key | None:
    longer = [key]
    for stage, name in _cuts(key):
        if name in SPELLINGS:
            knob, rank = SPELLINGS[name]
            # "dry_penalty_lst_n" is a slip, and not the knob n of a stage "dry_penalty_lst".
            others = [other for other in SPELLINGS if other.endswith(f"_{name}") and SPELLINGS[other][0] != knob]
            if any(tail in _FOREIGN or nearest(tail, others) for tail in longer):
                return None
            own = join_key(stage, knob)  # The key under which `to_dict` gives it back must mean the same.
            if own in _UNRELATED or (own != key and parse_key(own) != (stage, knob, 0)):
                return None
            return Key(stage, knob, rank)
        longer.append(name)
    return None


def parse_key(key: str) -> Key | None:
    """The knob that `key` sets, if any. A known name or alias is never split into a stage and a knob."""
    if key in SPELLINGS:
        return Key("", *SPELLINGS[key])
    return None if len(key) > _LONGEST_KEY else _split(key)


def join_key(stage: str, knob: str) -> str:
    return f"{stage}_{knob}" if stage else knob


def likely_knob(key: str, also: Iterable[str] = ()) -> str | None:
    """The knob, or the name in `also`, that an unknown key was probably meant to be."""
    if key in _UNRELATED:
        return None
    if likely := _FOREIGN.get(key) or nearest(key, (*SPELLINGS, *also)):
        return likely
    # After a stage only a long name counts, since many honest fields end in something like a short one.
    slips = ((stage, nearest(name, _LONG_SPELLINGS)) for stage, name in islice(_cuts(key), 2))
    return next((meant for stage, name in slips if name and parse_key(meant := join_key(stage, name))), None)


def nearest(key: str, names: Iterable[str]) -> str | None:
    """The name that `key` misses only by case, separators or a slip of the fingers."""
    typed, used = _letters(key[:_LONGEST_KEY])
    close = []
    for name in names:
        letters, needed = _letters(name)
        allowed = _slips_allowed(letters)
        # One slip changes the length by at most 1, and the set of letters by at most 2.
        plausible = abs(len(letters) - len(typed)) <= allowed and len(used ^ needed) <= 2 * allowed
        if plausible:
            from rapidfuzz.distance import OSA, Indel  # Few keys get this far, and it would slow `import trimtab`.

            slips = OSA.distance(typed, letters)  # Swapping neighbours is one edit.
            if slips <= allowed:  # Case and separators break a tie.
                close.append((slips, -Indel.normalized_similarity(key, name), name))
    return min(close)[-1] if close else None


@lru_cache(maxsize=1024)
def _letters(name: str) -> tuple[str, frozenset[str]]:
    letters = re.sub(r"[-_. ]", "", name.lower())
    return letters, frozenset(letters)


def _slips_allowed(name: str) -> int:
    if len(name) < 4:
        return 0
    return 1 if len(name) < 10 else 2
