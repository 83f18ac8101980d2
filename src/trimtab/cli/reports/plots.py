"""A measure against one knob's values, as an SVG element that the page's own style colours."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import pygal
from markupsafe import Markup
from pygal.style import Style

from trimtab.cli.reports.figures import Figure, Measure

# Its import hook, which only its maps need, makes Python 3.11 warn at any module that is missing.
sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, pygal.PluginImportFixer)]

Series = Sequence[Figure | None]  # One for each of the knob's values.
_WIDTH = 340
_CHARACTERS_ACROSS = 36  # Of labels, under a plot.
_LONGEST_NAME = 22  # Characters.
_COMMON = {
    "width": _WIDTH,
    "margin": 8,
    "style": Style(label_font_size=11, major_label_font_size=11, title_font_size=11),
    "show_legend": False,
    "truncate_label": -1,
    "min_scale": 3,
    "max_scale": 6,
    "value_formatter": lambda value: f"{value:.6g}",
    "disable_xml_declaration": True,
}


def plot(measure: Measure, knob: str, values: Sequence[Any], series: Mapping[str, Series]) -> Markup:
    """Lines for a knob whose values are numbers, and otherwise bars."""
    figures = [figure for each in series.values() for figure in each if figure]
    low = min(figure.value - (figure.error or 0) for figure in figures)
    high = max(figure.value + (figure.error or 0) for figure in figures)
    if all(type(value) in (int, float) for value in values):
        chart = _lines(measure, knob, values, series)
    else:
        chart = _bars(measure, values, series)
        low = min(low, 0)
        high = max(high, 0)
    chart.config.range = (low, high) if high - low > 1e-9 else (low, low + 1)
    chart.add_xml_filter(_bare)
    return Markup(chart.render())


def _lines(measure: Measure, knob: str, values: Sequence[float], series: Mapping[str, Series]) -> Any:
    """The values rise in even steps, since a sweep's often span powers of ten."""
    order = sorted(range(len(values)), key=values.__getitem__)
    labels = [f"{values[index]:g}" for index in order]
    every = math.ceil(len(labels) * (max(map(len, labels)) + 1) / _CHARACTERS_ACROSS)
    chart = pygal.Line(
        height=220, x_title=knob, x_labels=labels, x_labels_major_every=every, show_minor_x_labels=False, **_COMMON
    )
    for name, figures in series.items():
        marks = [_mark(measure, f"{name} {knob}={values[index]}", figures[index]) for index in order]
        chart.add(name, marks, dots_size=3.5)
    return chart


def _bars(measure: Measure, values: Sequence[Any], series: Mapping[str, Series]) -> Any:
    """The library draws from the bottom up. A long name keeps its end, where models' names differ."""
    names = [str(value) for value in reversed(values)]
    labels = [name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}" for name in names]
    chart = pygal.HorizontalBar(height=40 + len(values) * (16 + 10 * len(series)), x_labels=labels, **_COMMON)
    for name, figures in series.items():
        pairs = zip(names, reversed(figures), strict=True)
        chart.add(name, [_mark(measure, f"{name} {value}", figure) for value, figure in pairs])
    return chart


def _mark(measure: Measure, name: str, figure: Figure | None) -> dict[str, Any] | None:
    if figure is None:
        return None
    mark: dict[str, Any] = {"value": figure.value, "tooltip": f"{name}: {measure.shown(figure)}".strip()}
    if figure.error:
        mark["ci"] = {"low": figure.value - figure.error, "high": figure.value + figure.error}
    return mark


def _bare(svg: Any) -> Any:
    """Without the library's script, style, title, comments and namespace."""
    svg.attrib.pop("xmlns", None)
    for child in list(svg):
        if child.tag != "g":
            svg.remove(child)
    return svg
