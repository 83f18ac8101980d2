"""The markers between which a model thinks."""

from __future__ import annotations

from typing import NamedTuple

REASONING, ANSWER = "reasoning", "answer"


class Markers(NamedTuple):
    open: str
    close: str
    always: bool = False  # Whether the model is made to think, as when the user names the markers.

    def state_of(self, prompt: str) -> str | None:
        """The stage that a rendered prompt leaves the model in, or None if the model's first token decides."""
        ending = prompt.rstrip()
        return REASONING if ending.endswith(self.open) else ANSWER if ending.endswith(self.close) else None


_KNOWN = (
    Markers("<think>", "</think>"),
    Markers("[THINK]", "[/THINK]"),
    Markers("<seed:think>", "</seed:think>"),
    Markers("<|START_THINKING|>", "<|END_THINKING|>"),
    Markers("<thought>", "</thought>"),
)


def markers_in(chat_template: str) -> Markers | None:
    return next(
        (markers for markers in _KNOWN if markers.close in chat_template or markers.open in chat_template), None
    )
