"""One line's prompt, and its replies under every setting: which are identical, and where the others part."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

from rapidfuzz.distance import Prefix

from trimtab.cli.batch.lines import Line
from trimtab.cli.batch.output import Held
from trimtab.cli.batch.samples import samples_in


class ShownChoice(NamedTuple):
    shared: str  # Its start, as far as the first setting's reply agrees,
    rest: str  # and what follows.
    parts: bool
    is_cut_off: bool
    is_right: bool | None  # None if no answer is expected.


class ShownReply(NamedTuple):
    choices: tuple[ShownChoice, ...]
    error: str | None


class Comparison(NamedTuple):
    line: Line
    turns: list[tuple[str, str]]  # Each message's role and text.
    seed: int | None  # As the replies report it: one that was sent may not have been used.
    replies: dict[ShownReply, list[str]]  # With the labels of the settings that gave each.


def side_by_side(labels: Sequence[str], entries: Sequence[Held], *, exact: bool) -> Comparison:
    line = entries[0][0].line
    baseline = [sample.whole for sample in samples_in(*entries[0])]
    replies: dict[ShownReply, list[str]] = {}
    seeds = set()
    for label, (task, entry) in zip(labels, entries, strict=True):
        choices = []
        for index, sample in enumerate(samples_in(task, entry)):
            text = sample.whole
            first = baseline[index] if index < len(baseline) else text
            end = Prefix.similarity(text, first) if text != first else 0
            is_right = sample.is_right(line.expected, exact=exact) if line.expected else None
            choices.append(ShownChoice(text[:end], text[end:], text != first, sample.is_cut_off, is_right))
            seeds.add(entry["response"]["body"].get("seed"))
        reply = ShownReply(tuple(choices), entry["error"] and entry["error"]["message"])
        replies.setdefault(reply, []).append(label)
    return Comparison(line, _turns(line.prompt), seeds.pop() if len(seeds) == 1 else None, replies)


def _turns(prompt: object) -> list[tuple[str, str]]:
    """The prompt may be one that was refused."""
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        return [(str(each.get("role")), _words(each.get("content") or each.get("tool_calls"))) for each in prompt]
    return [("prompt", _words(prompt))]


def _words(content: object) -> str:
    """A part that has no text, such as a picture, is named."""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return "\n".join(
            _words(part.get("text") or part.get("function") or f"[{part.get('type')}]") for part in content
        )
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False) if content else ""
