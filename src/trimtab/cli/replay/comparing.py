"""Where a replay first differs from its recording, and how much of it could be compared."""

from __future__ import annotations

from typing import NamedTuple

from rapidfuzz.distance import Prefix

from trimtab.core.events import UNKNOWN_ID
from trimtab.server.transcript import RecordedChoice, RecordedPrompt, RecordedRequest

_SHOWN = 40  # Characters.
_CUT_SHORT = (None, "time")  # Where such a reply ends depends on the clock, so only its beginning can repeat.


class Difference(NamedTuple):
    """`prompts` are the one that differs, then and now."""

    words: str
    prompts: tuple[RecordedPrompt, RecordedPrompt] | None = None


def first_difference(recorded: RecordedRequest, replayed: RecordedRequest) -> Difference | None:
    if recorded.vectors != replayed.vectors:
        index = Prefix.similarity(recorded.vectors, replayed.vectors)
        return Difference(f"in the vector of text {index + 1}")
    prompts = {prompt.index: prompt for prompt in replayed.prompts}
    for old in sorted(recorded.prompts, key=lambda prompt: prompt.index):
        new = prompts.get(old.index)
        if new is None:
            return Difference(f"in its prompts: there is no prompt {old.index + 1} now")
        if len(new.choices) != len(old.choices):
            counts = f"{len(old.choices)} then, and {len(new.choices)} now"
            return Difference(f"in its number of choices: {counts}", (old, new))
        for number, choices in enumerate(zip(old.choices, new.choices, strict=True), 1):
            if difference := _choice_difference(*choices):
                place = f"in prompt {old.index + 1}, " if len(prompts) > 1 else ""
                if len(old.choices) > 1:
                    place += f"in choice {number}, "
                return Difference(place + difference, (old, new))
    return None


def has_output(request: RecordedRequest) -> bool:
    """One that only scored its prompt has none, nor has one that was cut off at once. An end token is output."""
    return bool(request.vectors) or any(
        choice.tokens or choice.reasoning or choice.text or choice.calls or choice.ending not in (*_CUT_SHORT, "length")
        for choice in _choices(request)
    )


def are_whole(recorded: RecordedRequest, replayed: RecordedRequest) -> bool:
    endings = [choice.ending for choice in (*_choices(recorded), *_choices(replayed))]
    return len(recorded.prompts) == len(replayed.prompts) and not any(ending in _CUT_SHORT for ending in endings)


def _choices(request: RecordedRequest) -> list[RecordedChoice]:
    return [choice for prompt in request.prompts for choice in prompt.choices]


def _choice_difference(old: RecordedChoice, new: RecordedChoice) -> str | None:
    """By tokens, and then by text, since an upstream may report no tokens."""
    if old.tokens and new.tokens and UNKNOWN_ID not in (*old.tokens, *new.tokens):
        index = Prefix.similarity(old.tokens, new.tokens)
        if _diverge(old, new, index, len(old.tokens), len(new.tokens)):
            was = f"{old.pieces[index]!r} (id {old.tokens[index]})" if index < len(old.tokens) else "the end"
            now = f"{new.pieces[index]!r} (id {new.tokens[index]})" if index < len(new.tokens) else "the end"
            return f"at token {index + 1}{_after(''.join(old.pieces[:index]))}: {was} then, and {now} now"
    for part in ("reasoning", "text", "calls"):
        old_text = getattr(old, part)
        new_text = getattr(new, part)
        index = Prefix.similarity(old_text, new_text)
        if _diverge(old, new, index, len(old_text), len(new_text)):
            was, now = (text[index : index + _SHOWN] for text in (old_text, new_text))
            return f"at character {index + 1} of its {part}{_after(old_text[:index])}: {was!r} then, and {now!r} now"
    if old.ending != new.ending and old.ending not in _CUT_SHORT and new.ending not in _CUT_SHORT:
        return f"in its ending: {old.ending} then, and {new.ending} now"
    return None


def _diverge(old: RecordedChoice, new: RecordedChoice, shared: int, old_length: int, new_length: int) -> bool:
    if shared == old_length:
        return shared < new_length and old.ending not in _CUT_SHORT
    return shared < new_length or new.ending not in _CUT_SHORT


def _after(text: str) -> str:
    return f", after {text[-_SHOWN:]!r}" if text else ""
