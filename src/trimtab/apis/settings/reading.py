"""From a name, a file, its text or its data to `Settings`."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trimtab.apis import API_NAMES, api_named
from trimtab.apis.reading import ParsedKnobs
from trimtab.apis.settings import detection, syntax
from trimtab.apis.settings.detection import OWN
from trimtab.apis.settings.modelfile import parse_modelfile
from trimtab.apis.settings.sillytavern import read_sillytavern
from trimtab.apis.settings.textgen import TEXTGEN, with_integers
from trimtab.apis.transformers import CONFIG
from trimtab.errors import Fault, KnobError, RequestError, bad_field, brief
from trimtab.knobs import Knobs
from trimtab.knobs.presets import PRESETS
from trimtab.text.files import read_text

_log = logging.getLogger(__name__)
_VERSION = 1
_MOST_FAULTS = 100  # More than there are knobs: past this, it is not a settings file at all.
_MODELFILE = "modelfile"
BUILT_IN = "built_in"


@dataclass(frozen=True)
class Settings:
    """`knobs` are what a file or a request sets, and `defaults` what its own program would assume."""

    name: str
    format: str
    title: str  # Finishes "read as …".
    knobs: Knobs
    defaults: Knobs = field(default_factory=Knobs)
    warnings: tuple[str, ...] = ()
    body: Mapping[str, Any] | None = None  # Of a request.

    @property
    def effective(self) -> Knobs:
        return self.knobs.over(self.defaults)


def _read_own(data: Mapping[str, Any]) -> ParsedKnobs:
    version = data.get(OWN)
    if version is not None and (type(version) is not int or version != _VERSION):
        raise KnobError([Fault(OWN, version, f"must be {_VERSION}, the only format version that this Trimtab reads")])
    return ParsedKnobs(Knobs(**{key: value for key, value in data.items() if key not in (OWN, "description")}), Knobs())


def own_file(knobs: Knobs) -> dict[str, Any]:
    """The data of a file in Trimtab's own format. Values that are off stay, since they override a model's own."""
    return {OWN: _VERSION, **knobs.to_dict()}


def _read_config(data: Mapping[str, Any]) -> ParsedKnobs:
    """A model of several stages has a switch for each, such as `talker_dosample`."""
    matches = (re.fullmatch("(.+)_do_?sample", key) for key, value in data.items() if type(value) is bool)
    stages = {match[0]: match[1] for match in matches if match}
    parsed = CONFIG.read({key: value for key, value in data.items() if key not in stages})
    for key in (key for key in stages if not data[key]):
        parsed = parsed.overriding({f"{stages[key]}_temperature": 0}, f"{key} is false")
    return parsed


_FILES: dict[str, tuple[str, Callable[[Mapping[str, Any]], ParsedKnobs]]] = {
    OWN: ("Trimtab's own settings", _read_own),
    "generation_config": ("a generation config of transformers", _read_config),
    _MODELFILE: ("an Ollama Modelfile", lambda data: api_named("ollama").dialect.read(data)),
    "sillytavern": ("a SillyTavern preset", read_sillytavern),
    "textgen": ("a text-generation-webui preset", lambda data: TEXTGEN.read(with_integers(data))),
}
FORMATS = tuple(dict.fromkeys((*_FILES, *API_NAMES)))


def load_preset(preset: str | os.PathLike[str], *, strict: bool = False) -> Knobs:
    """The knobs of a built-in preset or a settings file. Warnings are logged, or with `strict` are an error."""
    settings = read_settings(preset)
    warnings = list(settings.warnings)
    if settings.body and detection.has_prompt(settings.body):
        warnings.append(f"is {settings.title}; its knobs and that API's defaults are used, and its prompt is not")
    if strict and warnings:
        raise RequestError(f"{settings.name}: {'; '.join(warnings)} (an error, because of strict)")
    for warning in warnings:
        _log.warning("%s: %s", settings.name, warning)
    return settings.effective


def read_settings(source: str | os.PathLike[str], form: str | None = None) -> Settings:
    """A built-in preset's name, a path, or FORMAT:PATH. Raises RequestError, which names the file."""
    name = os.fspath(source)
    if isinstance(source, str):
        if name in PRESETS:
            return Settings(name, BUILT_IN, "a built-in preset", Knobs.preset(name))
        prefix, _, path = name.partition(":")
        if path and prefix in FORMATS and form in (None, prefix):
            name = path
            form = prefix
        elif not name or (name.isidentifier() and not os.path.exists(name)):  # noqa: PTH110 - it never raises.
            raise bad_field("preset", name, f"is neither a file nor one of {', '.join(PRESETS)}")
    return parse_settings(read_text(Path(name)), name, form)


def parse_settings(text: str, name: str, form: str | None = None) -> Settings:
    """`name` is for messages, though its suffix says what syntax to expect."""
    with _naming(name):
        written = syntax.MODELFILE if form == _MODELFILE else syntax.syntax_of(text, name)
        if written == syntax.MODELFILE:
            if form not in (None, "ollama", _MODELFILE):
                raise ValueError(f"is a Modelfile, and cannot be read as {form:.40}")
            data, unused = parse_modelfile(text)
            found = _MODELFILE
            notes = [f"{each} is not applied, since it is not a PARAMETER" for each in unused]
        else:
            data = syntax.parse(text, written)
            notes = []
            found = form or detection.format_of(data, name, in_yaml=written == syntax.YAML)
    settings = settings_of(data, found, name)
    if written == syntax.YAML and found == OWN and form is None:
        notes = detection.doubts(data, settings.knobs)
    return replace(settings, warnings=(*settings.warnings, *notes))


def settings_of(data: Mapping[str, Any], form: str | None = None, name: str = "the request") -> Settings:
    """Read a request's body, or a settings file's data. Without `form`, its keys decide."""
    if not isinstance(data, Mapping) or not all(isinstance(key, str) for key in data):
        raise RequestError(f"{name} must be an object, not {brief(data)}")
    form = form or detection.format_of(data, name, in_yaml=False)
    if form not in FORMATS:
        raise bad_field("format", form, f"must be one of {', '.join(FORMATS)}")
    if form in _FILES and not (form == OWN and OWN not in data and detection.is_request(data)):
        title, read = _FILES[form]
        with _naming(f"{name}, read as {title}"):
            parsed = read(data)
        return Settings(name, form, title, parsed.knobs, parsed.defaults, parsed.warnings + parsed.knobs.warnings)
    title = f"a request to {api_named(form).title}"
    with _naming(f"{name}, read as {title}"):
        asked = api_named(form).read(data)
    return Settings(name, form, title, asked.knobs, asked.defaults, asked.warnings, data)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        faults: list[object] = list(error.faults) if isinstance(error, KnobError) else [error]
        if len(faults) > _MOST_FAULTS:
            faults[_MOST_FAULTS:] = [f"and {len(faults) - _MOST_FAULTS} more"]
        lines = "".join(f"\n  {fault}" for fault in faults) if len(faults) > 1 else f" {faults[0]}"
        raise RequestError(f"{name}:{lines}", param=getattr(error, "param", None)) from error
