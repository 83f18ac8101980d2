"""Where a replay first differs from its recording, and what has changed that could cause it."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from trimtab.core.events import UNKNOWN_ID
from trimtab.core.fingerprint import Setup
from trimtab.server.recording import RecordedChoice, RecordedRequest

_SHOWN = 40  # Characters.
_CUT_SHORT = (None, "time")  # Where such a reply ends depends on the clock, so only its beginning can repeat.
_TITLES = {"trimtab": "Trimtab's version", "engine": "the engine's build", "processor": "the kind of processor"}
_HASHED = ("weights", "chat_template", "infill_template")


def first_difference(recorded: RecordedRequest, replayed: RecordedRequest) -> str | None:
    if recorded.vectors != replayed.vectors:
        index = _shared_length(recorded.vectors, replayed.vectors)
        return f"in the vector of text {index + 1}"
    prompts = {prompt.index: prompt for prompt in replayed.prompts}
    for old in sorted(recorded.prompts, key=lambda prompt: prompt.index):
        new = prompts.get(old.index)
        if new is None or len(new.choices) != len(old.choices):
            return f"in its number of choices: {len(old.choices)} then, and {len(new.choices) if new else 0} now"
        for number, choices in enumerate(zip(old.choices, new.choices, strict=True), 1):
            if difference := _choice_difference(*choices):
                place = f"in prompt {old.index + 1}, " if len(prompts) > 1 else ""
                if len(old.choices) > 1:
                    place += f"in choice {number}, "
                return place + difference
    return None


def causes(recorded: RecordedRequest, replayed: RecordedRequest, old: Setup, new: Setup) -> list[str]:
    """A default that the request overrides is no cause."""
    before = min(recorded.prompts, key=lambda prompt: prompt.index, default=None)
    after = min(replayed.prompts, key=lambda prompt: prompt.index, default=None)
    knobs = _changed(before.knobs, after.knobs) if before and after else {}
    found = list(setup_changes(old, new, only_knobs=knobs))
    from_defaults = _changed(old.get("defaults", {}), new.get("defaults", {}))
    found += [f"the resolved {change}" for knob, change in knobs.items() if knob not in from_defaults]
    if before and after and before.prompt_tokens != after.prompt_tokens:
        found.append(f"the prompt was {before.prompt_tokens} tokens, and is {after.prompt_tokens}")
    if found:
        return found
    if new.get("repeatability") in (None, "none"):
        return ["nothing known has changed, but on this model a seed's text may depend on other requests"]
    return ["nothing in the fingerprint has changed; a chat template that writes the date could cause this"]


def setup_changes(old: Setup, new: Setup, only_knobs: Collection[str] | None = None) -> Iterator[str]:
    for part in dict.fromkeys((*old, *new)):
        title = _TITLES.get(part, f"the {part.replace('_', ' ')}")
        if part == "defaults":
            changes = _changed(old.get(part, {}), new.get(part, {}))
            if relevant := [change for knob, change in changes.items() if only_knobs is None or knob in only_knobs]:
                yield f"the server's defaults (its preset and knob flags) changed: {'; '.join(relevant)}"
        elif old.get(part) != new.get(part):
            values = "" if part in _HASHED else f", from {_shown(old.get(part))} to {_shown(new.get(part))}"
            yield f"{title} changed{values}"


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    keys = [key for key in dict.fromkeys((*old, *new)) if old.get(key) != new.get(key)]
    return {key: f"{key} was {_shown(old.get(key))}, and is {_shown(new.get(key))}" for key in keys}


def _shown(value: object) -> str:
    return "unset" if value is None else json.dumps(value)[:200]


def _choice_difference(old: RecordedChoice, new: RecordedChoice) -> str | None:
    """By tokens, and then by text, since an upstream may report no tokens."""
    if old.tokens and new.tokens and UNKNOWN_ID not in (*old.tokens, *new.tokens):
        index = _shared_length(old.tokens, new.tokens)
        if _diverge(old, new, index, len(old.tokens), len(new.tokens)):
            was = f"{old.pieces[index]!r} (id {old.tokens[index]})" if index < len(old.tokens) else "the end"
            now = f"{new.pieces[index]!r} (id {new.tokens[index]})" if index < len(new.tokens) else "the end"
            return f"at token {index + 1}{_after(''.join(old.pieces[:index]))}: {was} then, and {now} now"
    for part in ("reasoning", "text", "calls"):
        old_text = getattr(old, part)
        new_text = getattr(new, part)
        index = _shared_length(old_text, new_text)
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


def _shared_length(old: Sequence[object], new: Sequence[object]) -> int:
    differences = (index for index, (was, now) in enumerate(zip(old, new, strict=False)) if was != now)
    return next(differences, min(len(old), len(new)))
