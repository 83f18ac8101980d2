"""What a key means: a knob, one of its aliases, a stage's knob, or a mistake."""

from __future__ import annotations

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from functools import lru_cache
from typing import NamedTuple

from trimtab.knobs.declaration import KNOBS

# Every spelling, with its knob and its precedence among that knob's spellings.
SPELLINGS = {
    spelling: (name, rank) for name, knob in KNOBS.items() for rank, spelling in enumerate((name, *knob.aliases))
}
_LONGEST_FIRST = sorted(SPELLINGS, key=len, reverse=True)

# Other engines' names. Most would otherwise read as a stage's knob, and do nothing.
_FOREIGN = {
    "repeat_last_n": "penalty_window",
    "penalty_last_n": "penalty_window",
    "top_n": "top_k",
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
STAGE_NAME = re.compile(r"[a-z][a-z0-9_]*")
_LONGEST_KEY = 100


class Key(NamedTuple):
    stage: str  # Empty for a knob of every stage.
    knob: str
    rank: int  # Among aliases, the lowest wins.


@lru_cache(maxsize=1024)
def _split(key: str) -> Key | None:
    for spelling in _LONGEST_FIRST:
        stage = key.removesuffix(f"_{spelling}")
        if stage != key and STAGE_NAME.fullmatch(stage):
            others = (other for other in SPELLINGS if SPELLINGS[other][0] != SPELLINGS[spelling][0])
            # "dry_penalty_lst_n" is a slip, and not the knob n of a stage "dry_penalty_lst".
            slip = nearest(key, (other for other in others if other.endswith(f"_{spelling}")))
            return None if slip else Key(stage, *SPELLINGS[spelling])
    return None


def parse_key(key: str) -> Key | None:
    """The knob that `key` sets, if any. A known name or alias is never split into a stage and a knob."""
    if key in SPELLINGS:
        return Key("", *SPELLINGS[key])
    return None if key in _FOREIGN or len(key) > _LONGEST_KEY else _split(key)


def join_key(stage: str, knob: str) -> str:
    return f"{stage}_{knob}" if stage else knob


def likely_knob(key: str, also: Iterable[str] = ()) -> str | None:
    """The knob, or the name in `also`, that an unknown key was probably meant to be."""
    return _FOREIGN.get(key) or nearest(key, (*SPELLINGS, *also))


def nearest(key: str, names: Iterable[str]) -> str | None:
    """The name that `key` misses only by case, separators or a slip of the fingers."""
    typed = _letters(key[:_LONGEST_KEY])
    close = []
    for name in names:
        letters = _letters(name)
        allowed = 0 if len(letters) < 4 else 1 if len(letters) < 10 else 2
        if abs(len(letters) - len(typed)) <= allowed and (slips := _slips(typed, letters)) <= allowed:
            close.append((slips, -SequenceMatcher(None, key, name).ratio(), name))
    return min(close)[-1] if close else None


def _letters(name: str) -> str:
    return re.sub(r"[-_. ]", "", name.lower())


def _slips(typed: str, name: str) -> int:
    """Edits between two words, where swapping neighbours is one edit."""
    before: list[int] = []
    above = list(range(len(name) + 1))
    for i, letter in enumerate(typed):
        row = [i + 1]
        for j, wanted in enumerate(name):
            row.append(min(above[j + 1] + 1, row[j] + 1, above[j] + (letter != wanted)))
            if i and j and letter == name[j - 1] and typed[i - 1] == wanted:
                row[-1] = min(row[-1], before[j - 1] + 1)
        before, above = above, row
    return above[-1]
