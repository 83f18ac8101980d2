"""Reading the --sweep flags."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from trimtab.cli.batch.tasks import MODEL
from trimtab.cli.flags import knob_value
from trimtab.errors import RequestError, bad_field
from trimtab.knobs import Knobs

_MOST_SETTINGS = 256


def read_grid(sweeps: Sequence[str]) -> dict[str, list[Any]]:
    """Each swept knob, under its own name, with its checked values. The model comes first."""
    grid: dict[str, list[Any]] = {}
    size = 1
    for sweep in sweeps:
        key, _, listed = sweep.partition("=")
        key = key.strip().replace("-", "_")
        values = _values(key, listed)
        checked = [{key: str(value)} if key == MODEL else Knobs(**{key: value}).to_dict() for value in values]
        if not checked or not all(checked):
            raise bad_field("--sweep", sweep, "must be KNOB=VALUE,VALUE, as in temperature=0.6,0.9")
        [name] = checked[0]
        if name in grid:
            raise bad_field("--sweep", sweep, f"sweeps {name} a second time")
        grid[name] = [each[name] for each in checked]
        if len(set(map(str, grid[name]))) < len(checked):
            raise bad_field("--sweep", sweep, "holds a value twice")
        size *= len(checked)
    if size > _MOST_SETTINGS:
        raise RequestError(f"the sweep has {size} settings, and the most is {_MOST_SETTINGS}")
    return dict(sorted(grid.items(), key=lambda swept: swept[0] != MODEL))


def _values(key: str, listed: str) -> list[Any]:
    """Values that hold commas themselves are written as JSON."""
    if listed.lstrip().startswith(("[", "{", '"')):
        try:
            return list(json.loads(f"[{listed}]"))
        except ValueError as error:
            raise bad_field("--sweep", listed, f"is not JSON values with commas between them: {error}") from None
    return [knob_value(key, text.strip()) for text in listed.split(",") if text.strip()]
