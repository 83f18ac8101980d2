"""Finding the projector with which a model sees: a GGUF file beside its own, or its checkpoint's vision tower."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from trimtab.errors import ModelError, UnsupportedModelError
from trimtab.local.engines import checkpoint, hub
from trimtab.local.engines.llamacpp.sources import Location, locate, models_among
from trimtab.local.engines.protocol import NO_PROJECTOR, EngineOptions

_PREFERRED = ("-f16", ".f16", "bf16", "q8_0")
# What tells a model's files from each other: a type, a part's number, and the words for a projector.
_TYPE = r"(ud-)?i?q\d\w*|b?fp?(16|32)|mxfp4\w*"
_VARIANT = re.compile(rf"(?<![a-z0-9])({_TYPE}|\d{{5}}-of-\d{{5}}|mmproj|model|gguf)(?![a-z0-9])")
_log = logging.getLogger(__name__)


def projector_for(model: str, options: EngineOptions) -> Path | None:
    """Found, downloaded or imported. A model whose own cannot be had still reads text."""
    if options.projector == NO_PROJECTOR:
        return None
    if options.projector:
        if not (path := Path(options.projector).expanduser()).is_file():
            raise ModelError(f"there is no projector at {path}")
        return path
    location = locate(model, options.dtype)
    try:
        return _beside(location) if location.parts else _imported(location, options)
    except ModelError as error:
        if not isinstance(error, UnsupportedModelError) and not location.parts:
            raise
        warn_of_blindness(error)
        return None


def warn_of_blindness(cause: ModelError) -> None:
    _log.warning("The model will be text only: %s", cause)


def choose_projector(names: Sequence[str], model: str, *, is_repository: bool) -> str | None:
    """A folder may hold several models. Another's projector might load, and show this one nonsense."""
    stem = _stem(model)
    is_alone = {stem} == set(map(_stem, models_among(names)))
    projectors = [name for name in sorted(names) if name.endswith(".gguf") and "mmproj" in Path(name).name.lower()]
    namesakes = [name for name in projectors if _stem(name) == stem]
    own = namesakes or [name for name in projectors if (is_alone and _stem(name) in stem) or is_repository]
    return next((name for kind in (*_PREFERRED, "") for name in own if kind in name.lower()), None)


def _stem(name: str) -> str:
    return re.sub(r"[\W_]", "", _VARIANT.sub("", Path(name).name.lower()))


def _beside(location: Location) -> Path | None:
    name = choose_projector(location.names, location.parts[0], is_repository=location.is_repository)
    if name is None:
        return None
    is_missing = location.is_repository and not (location.folder / name).is_file()
    return (hub.download(location.source, [name]) if is_missing else location.folder) / name


def _imported(location: Location, options: EngineOptions) -> Path | None:
    """In 16 bits unless 32 are asked for, since a vision tower loses more by quantising than a language model."""
    folder = location.folder
    if "vision_config" not in checkpoint.read_json(folder / "config.json"):
        return None
    from trimtab.local.engines.llamacpp.converter import PROJECTOR, convert
    from trimtab.local.engines.llamacpp.importer import cached_import

    kind = PROJECTOR + ("F32" if options.dtype == "float32" else "F16")
    also_reads = sorted(checkpoint.settings_among(hub.files_in(folder)))
    write = partial(convert, trusted=options.trust_remote_code)
    return cached_import(folder, kind, hub.title_of(location.source), write, also_reads)
