"""`ModelSpec`: a model's name on a server, and how to load it."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from trimtab.core.models import ModelKind
from trimtab.errors import RequestError, bad_field, brief
from trimtab.knobs import Knobs
from trimtab.local.engines.protocol import LOOKUP_DRAFTS, NO_DRAFTS, NO_PROJECTOR, EngineOptions
from trimtab.local.loading import load, name_of, read_text_options

NAME = re.compile(r"\w[\w.:@+/-]*")
_ENGINE_KEYS = tuple(option.name for option in fields(EngineOptions))
_TEXT_KEYS = tuple(inspect.signature(read_text_options).parameters)
PATH_OPTIONS = {"infill_template", "chat_format", "draft", "projector"}
OPTIONS = tuple(key for key in inspect.signature(load).parameters if key not in ("model", "preset", "strict"))


@dataclass(frozen=True)
class ModelSpec:
    """`options` are for `load`, and `knobs` are its preset."""

    name: str
    source: str
    options: Mapping[str, Any] = field(default_factory=dict)
    knobs: Knobs = field(default_factory=Knobs)
    keep_alive: float | None = None  # Seconds.
    strict: bool = False
    kind: ModelKind = "language"  # As far as that is known before it is loaded.
    shares_context: bool = False  # Whether its context is from a flag that is for several models.
    truncate: bool | None = None  # Whether a text to embed is cut to the context, if its request does not say.

    def over(
        self, options: Mapping[str, Any], knobs: Knobs, *, strict: bool, several: bool, truncate: bool = False
    ) -> ModelSpec:
        """With the command's flags filling in what it leaves unset."""
        for key in ("lora", "projector") if several else ():
            if options.get(key) not in (None, NO_PROJECTOR):
                raise RequestError(f"--{key} fits only one of the models, so put it under that one in a models file")
        return replace(
            self,
            options={**options, **self.options},
            knobs=self.knobs.over(knobs),
            strict=strict,
            shares_context=several and "context" not in self.options,
            truncate=truncate if self.truncate is None else self.truncate,
        )

    def check(self) -> None:
        """Raises what can be known to be wrong without fetching or loading the model."""
        is_path = self.source.startswith((".", "/", "~")) or self.source.endswith(".gguf")
        if is_path and ":" not in self.source and not _exists(self.source):
            raise bad_field("model", self.source, "there is no such file or folder")
        self.engine_options()
        self.text_options()

    @property
    def adapters(self) -> list[str]:
        return list(self.engine_options().lora or ())

    def engine_options(self) -> EngineOptions:
        return EngineOptions(**{key: self.options[key] for key in _ENGINE_KEYS if key in self.options})

    def encoder_options(self) -> EngineOptions:
        """A context that is for several models was meant for the language models among them."""
        if self.adapters:
            raise bad_field("lora", self.options["lora"], f"is for a language model, and {self.name} is none")
        return replace(self.engine_options(), context=None) if self.shares_context else self.engine_options()

    def text_options(self) -> dict[str, Any]:
        return read_text_options(**{key: self.options[key] for key in _TEXT_KEYS if key in self.options})

    def to_data(self) -> dict[str, Any]:
        """For a recording, which may be replayed from another folder."""
        options = {key: value for key, value in self.options.items() if value is not None}
        if self.shares_context:
            options["shares_context"] = True
        options = with_paths_from(Path.cwd(), options)
        return {"model": counted_from(Path.cwd(), self.source), "knobs": self.knobs.to_dict(), **options}


def check_adapters_names(specs: Sequence[ModelSpec]) -> None:
    """A request chooses one as it does a model."""
    names = [name for spec in specs for name in (spec.name, *spec.adapters)]
    for name in names:
        if names.count(name) > 1:
            raise RequestError(f"an adapter and another adapter or model are both named {brief(name)}")


def spec_of_data(name: str, data: Mapping[str, Any]) -> ModelSpec:
    """Only the command line can let a model run code of its own, since a recording may be anyone's."""
    options = {key: data[key] for key in OPTIONS if key in data and key != "trust_remote_code"}
    if not isinstance(data.get("model"), str) or not isinstance(data.get("knobs"), dict):
        raise RequestError(f"the recording does not say how to load {brief(name)}")
    return ModelSpec(name, data["model"], options, Knobs(**data["knobs"]), shares_context="shares_context" in data)


def specs_of_arguments(arguments: Sequence[str], *, local: bool = True) -> list[ModelSpec]:
    """Each is MODEL or NAME=MODEL. A path may hold an equals sign of its own."""
    specs: dict[str, ModelSpec] = {}
    for argument in arguments:
        name, equals, source = argument.partition("=")
        if not equals or _exists(argument) or argument.startswith((".", "/", "~")):
            name = name_of(argument) if local else argument
            source = argument
        elif not (NAME.fullmatch(name) and source):
            raise bad_field("MODEL", argument, "must be MODEL or NAME=MODEL, with no space in the name")
        if name in specs:
            raise RequestError(f"two models are named {brief(name)}; tell them apart with NAME=MODEL")
        specs[name] = ModelSpec(name, source)
    return list(specs.values())


def with_paths_from(folder: Path, options: Mapping[str, Any]) -> dict[str, Any]:
    paths = {key: counted_from(folder, options[key]) for key in options.keys() & PATH_OPTIONS}
    if options.get("draft") in (LOOKUP_DRAFTS, NO_DRAFTS):
        del paths["draft"]
    if options.get("projector") == NO_PROJECTOR:
        del paths["projector"]
    if adapters := EngineOptions(lora=options.get("lora")).lora:
        return {**options, **paths, "lora": {name: counted_from(folder, str(path)) for name, path in adapters.items()}}
    return {**options, **paths}


def counted_from(folder: Path, name: str) -> str:
    """A path, made absolute. What is not there stays as it is, if it may be a Hub id."""

    def absolute(name: str) -> str:
        return os.path.normpath(folder / os.path.expanduser(name))  # noqa: PTH111 - it never raises.

    place = name.rpartition(":")[0] or name  # A folder may have a quantisation after it.
    is_path = place.startswith(("./", "../")) or place.endswith(".gguf") or _exists(absolute(place))
    return absolute(name) if is_path or _exists(absolute(name)) else name


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111 - unlike pathlib's, these never raise.
