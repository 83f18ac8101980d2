"""A models file: each of a server's models, with its own settings. docs/server.md describes it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trimtab.apis.settings import syntax
from trimtab.apis.settings.detection import OWN
from trimtab.apis.settings.reading import FORMATS, load_preset
from trimtab.core.durations import seconds_in
from trimtab.core.embeddings import check_truncate
from trimtab.errors import RequestError, bad_field, brief
from trimtab.knobs import Knobs
from trimtab.knobs.names import nearest, parse_key
from trimtab.server.specs import NAME, OPTIONS, PATH_OPTIONS, ModelSpec, counted_from, with_paths_from
from trimtab.text.files import read_text

_VERSION = 1
_KEYS = ("model", "preset", "knobs", "keep_alive", "truncate", *OPTIONS)
SUFFIXES = (".yaml", ".yml", ".toml", ".json")


def read_models_file(path: Path, *, strict: bool) -> list[ModelSpec]:
    """Every file that it names is read now, so that a mistake shows at the start and not at some later request."""
    text = read_text(path)
    try:
        models = _models_in(syntax.parse(text, _syntax_of(text, path)))
    except ValueError as error:
        raise RequestError(f"{path}: {error}") from None
    specs = []
    for name, entry in models.items():
        try:
            specs.append(_spec(name, entry, path.expanduser().absolute().parent, strict=strict))
        except ValueError as error:
            raise RequestError(f"{path}: models.{name}: {error}") from None
    return specs


def _syntax_of(text: str, path: Path) -> str:
    written = syntax.syntax_of(text, path.name)
    if written == syntax.MODELFILE:
        raise ValueError("is a Modelfile, which can be a --preset; a models file is YAML, TOML or JSON")
    return written


def _models_in(data: Mapping[str, Any]) -> Mapping[str, Any]:
    """The default one comes first."""
    version = data.get(OWN, _VERSION)
    if type(version) is not int or version != _VERSION:
        raise bad_field(OWN, version, f"must be {_VERSION}, the only format version that this Trimtab reads")
    _refuse_unknown(data, (OWN, "default", "models"))
    models = data.get("models")
    if not isinstance(models, dict) or not models:
        raise bad_field("models", models, "must map each name to its model")
    default = data.get("default") or next(iter(models))
    if default not in list(models):
        raise bad_field("default", default, "must be the name of one of the models")
    return {default: models[default], **models}


def _spec(name: object, entry: object, folder: Path, *, strict: bool) -> ModelSpec:
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise ValueError("a name must be text, without spaces")
    if isinstance(entry, str):
        entry = {"model": entry}
    if not isinstance(entry, dict):
        raise ValueError(f"must be a model, or keys with their values, and is {brief(entry)}")
    _refuse_unknown(entry, _KEYS)
    given = {key: value for key, value in entry.items() if value is not None}
    for key in ("model", *given.keys() & {"preset", "chat_template", *PATH_OPTIONS}):
        if not isinstance(given.get(key), str) or not given[key].strip():
            raise bad_field(key, given.get(key), "must be a name or a path")

    values = given.pop("knobs", {})
    if not isinstance(values, dict) or not all(isinstance(key, str) for key in values):
        raise bad_field("knobs", values, "must map knobs to their values")
    knobs = Knobs(**values)
    if preset := given.pop("preset", None):
        knobs = knobs.over(load_preset(_preset_beside(folder, preset), strict=strict))
    keep_alive = seconds_in(given.pop("keep_alive"), "keep_alive") if "keep_alive" in given else None
    truncate = given.pop("truncate", None)
    if truncate is not None:
        check_truncate(truncate)
    source = counted_from(folder, given.pop("model"))
    spec = ModelSpec(name, source, _load_options(given, folder), knobs, keep_alive, truncate=truncate)
    spec.check()
    return spec


def _load_options(given: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    options = with_paths_from(folder, given)
    if "chat_template" in given:
        options["chat_template"] = read_text(counted_from(folder, given["chat_template"]))
    return options


def _preset_beside(folder: Path, preset: str) -> str:
    form, colon, path = preset.partition(":")
    return f"{form}:{counted_from(folder, path)}" if colon and form in FORMATS else counted_from(folder, preset)


def _refuse_unknown(data: Mapping[Any, Any], known: Sequence[str]) -> None:
    for key in (str(key) for key in data if key not in known):
        if "knobs" in known and parse_key(key):
            hint = "a knob goes under knobs"
        elif likely := nearest(key, known):
            hint = f"did you mean {likely}?"
        else:
            hint = f"the keys are {', '.join(known)}"
        raise ValueError(f"{brief(key)} is not a key here; {hint}")
