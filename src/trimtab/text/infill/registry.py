"""The infill templates that are known by name, and choosing one for a vocabulary."""

from __future__ import annotations

import tomllib
from functools import cache
from importlib.resources import files
from pathlib import Path

from trimtab.errors import RequestError
from trimtab.text.files import read_description
from trimtab.text.infill.template import InfillTemplate
from trimtab.text.tokenizer import Tokenizer


@cache
def _templates() -> dict[str, InfillTemplate]:
    built_in = tomllib.loads((files(__package__) / "templates.toml").read_text(encoding="utf-8"))
    return {name: InfillTemplate(name=name, **fields) for name, fields in built_in.items()}


def register_template(template: InfillTemplate, *, override: bool = False) -> None:
    if template.name in _templates() and not override:
        raise RequestError(f"an infill template named {template.name!r} exists; pass override=True to replace it")
    _templates()[template.name] = template


def template_names() -> list[str]:
    return list(_templates())


def get_template(name: str) -> InfillTemplate:
    if name not in _templates():
        raise RequestError(f"no infill template is named {name!r}; there are {', '.join(_templates())}")
    return _templates()[name]


def load_template(path: str | Path) -> InfillTemplate:
    """Read a JSON or TOML file. Its name is the template's, unless it gives one."""
    return read_description(path, InfillTemplate, name=Path(path).stem)


def resolve_template(given: str | Path | InfillTemplate) -> InfillTemplate:
    if isinstance(given, InfillTemplate):
        return given
    # Anything with a dot or a slash that is not a template's name is meant as a file, even one that is missing.
    is_file = isinstance(given, Path) or (given not in _templates() and bool({".", "/", "\\"} & set(given)))
    return load_template(given) if is_file else get_template(str(given))


def marker_id(tokenizer: Tokenizer, marker: str) -> int | None:
    """A SentencePiece marker that is not a control token decodes with a space for its "▁"."""
    token = tokenizer.find(marker)
    return tokenizer.find(marker.replace("▁", " ")) if token is None else token


def detect_template(tokenizer: Tokenizer, model_name: str) -> InfillTemplate | None:
    """Of the templates whose markers are each one token: one that names the model, else the one with most markers."""

    def fits(template: InfillTemplate) -> bool:
        named = not template.model_names or any(name in model_name.lower() for name in template.model_names)
        present = (marker_id(tokenizer, marker) is not None for marker in template.markers_in(template.layout))
        return template.detect and named and bool(template.markers) and all(present)

    def evidence(template: InfillTemplate) -> tuple[bool, int]:
        found = sum(marker_id(tokenizer, marker) is not None for marker in template.markers.values())
        return bool(template.model_names), found

    return max(filter(fits, _templates().values()), key=evidence, default=None)
