"""What a report measures, and a measured value with its error."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Figure(NamedTuple):
    value: float
    error: float | None = None  # One standard error.


class Measure(NamedTuple):
    key: str  # In JSON.
    title: str
    meaning: str
    digits: int
    better: Literal["lower", "higher", ""] = ""

    def shown(self, figure: Figure | None) -> str:
        if figure is None:
            return "–"
        value = f"{figure.value:.{self.digits}f}"
        return value if figure.error is None else f"{value} ± {figure.error:.{self.digits}f}"
