"""A small SVG dot chart on a logarithmic axis. Its mid-tone colours read on both light and dark pages."""

import math
from html import escape

WIDTH, LEFT, RIGHT, TOP, LINE = 760, 270, 30, 66, 32
INK = "#7d8590"
# Each series has a shape of its own, so that colour is not needed to tell them apart.
MARKS = (
    (INK, "m-1 -8h2v16h-2z"),
    ("#2f81f7", "m-6 0a6 6 0 1 0 12 0a6 6 0 1 0 -12 0"),
    ("#d1720f", "m-5 -5h10v10h-10z"),
    ("#a371f7", "m0 -6l6 11h-12z"),
)


def _text(x, y, words, anchor="start", extra=""):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}"{extra}>{escape(words)}</text>'


def _mark(series, x, y):
    colour, shape = MARKS[series]
    return f'<path d="M{x:.1f} {y}{shape}" fill="{colour}"/>'


def dot_chart(title, lines):
    """`lines` maps each line's label to its values by series."""
    values = [value for line in lines.values() for value in line.values()]
    low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    bottom = TOP + LINE * len(lines)

    def place(value):
        return LEFT + (math.log10(value) - low) / (high - low) * (WIDTH - LEFT - RIGHT)

    parts = [f"<title>{escape(title)}</title>", _text(8, 20, f"{title} (less is better)", extra=' font-weight="600"')]
    for series, name in enumerate(next(iter(lines.values()))):
        parts += [_mark(series, LEFT + 115 * series, 44), _text(LEFT + 115 * series + 12, 48, name)]
    for tick in (10**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{place(tick):.1f} {TOP}V{bottom}" stroke="{INK}" opacity="0.3"/>')
        parts.append(_text(place(tick), bottom + 16, f"{tick:,}", "middle"))
    for index, (label, line) in enumerate(lines.items()):
        y = TOP + LINE * index + LINE // 2
        parts.append(f'<path d="M{LEFT} {y}H{WIDTH - RIGHT}" stroke="{INK}" opacity="0.15"/>')
        parts.append(_text(LEFT - 10, y + 4, label, "end"))
        parts += [_mark(series, place(value), y) for series, value in enumerate(line.values())]
    frame = f'viewBox="0 0 {WIDTH} {bottom + 26}" role="img" font-family="sans-serif" font-size="13" fill="{INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])
