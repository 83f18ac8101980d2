"""A measure against the first swept knob, as a chart's coordinates. Each setting of the other knobs is a series."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from trimtab.cli.batch.measures import Measure, Summary

LEFT, RIGHT, TOP, BOTTOM = 52, 330, 10, 170  # The edges of the plotting area, in the picture's units.
_SERIES_GAP = 5  # Series stand a little apart, so that their error bars do not hide each other.


class Point(NamedTuple):
    x: float
    y: float
    low: float  # The ends of the error bar.
    high: float
    tooltip: str


class Tick(NamedTuple):
    at: float
    label: str


class Plot(NamedTuple):
    measure: Measure
    series: list[list[Point]]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def series_labels(summaries: Sequence[Summary]) -> list[str]:
    """In a grid's order the first knob changes slowest, so these repeat for each of its values."""
    others = ([*summary.setting.items()][1:] for summary in summaries)
    return list(dict.fromkeys(" ".join(f"{knob}={value}" for knob, value in setting) for setting in others))


def plot(measure: Measure, summaries: Sequence[Summary]) -> Plot:
    series_count = len(series_labels(summaries))
    columns = summaries[::series_count]
    width = (RIGHT - LEFT) / len(columns)
    gap = min(_SERIES_GAP, width / 2 / series_count)
    x_ticks = [
        Tick(LEFT + width * (place + 0.5), str(next(iter(summary.setting.values()))))
        for place, summary in enumerate(columns)
    ]
    means = [summary.means[measure] for summary in summaries if summary.means[measure].count]
    levels = _round_levels(
        min(mean.value - (mean.error or 0) for mean in means), max(mean.value + (mean.error or 0) for mean in means)
    )

    def y_of(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    series: list[list[Point]] = [[] for _ in range(series_count)]
    for place, summary in enumerate(summaries):
        column, line = divmod(place, series_count)
        mean = summary.means[measure]
        if mean.count:
            x = round(x_ticks[column].at + gap * (line - (series_count - 1) / 2), 1)
            error = mean.error or 0
            tooltip = f"{summary.label}: {summary.cell(measure)}"
            series[line].append(Point(x, y_of(mean.value), y_of(mean.value - error), y_of(mean.value + error), tooltip))
    return Plot(measure, series, x_ticks, [Tick(y_of(level), f"{level:.6g}") for level in levels])


def _round_levels(low: float, high: float) -> list[float]:
    """A few multiples of 1, 2 or 5 times a power of ten, which enclose a range."""
    rough = (high - low) / 4 if high - low > 1e-4 else 0.1
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(low / step + 1e-9)
    last = max(math.ceil(high / step - 1e-9), first + 1)
    return [step * level for level in range(first, last + 1)]
