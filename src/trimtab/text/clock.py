"""The clock that a chat template reads. It stands still for one request, and can say how to read the same again."""

from __future__ import annotations

from datetime import datetime


class Clock:
    """`pinned` is an ISO date, or date and time. Without one it is the local time, in whole seconds."""

    def __init__(self, pinned: str | None = None) -> None:
        self._moment = datetime.fromisoformat(pinned) if pinned else datetime.now().replace(microsecond=0)
        self._readings: dict[str, str] = {}

    def read(self, form: str) -> str:
        self._readings[form] = self._moment.strftime(form)
        return self._readings[form]

    @property
    def pin(self) -> str | None:
        """The date, with the time only if that showed. None if the clock was never read."""
        if not self._readings:
            return None
        day = self._moment.date()
        shows_time = any(day.strftime(form) != text for form, text in self._readings.items())
        return (self._moment if shows_time else day).isoformat()
