"""From what a user calls a model to GGUF files on disk."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from trimtab.errors import ModelError, RequestError, TrimtabError
from trimtab.local.engines import checkpoint, hub
from trimtab.local.engines.hub_names import split_tag

_SPLIT = re.compile(r"-\d{5}-of-(?P<count>\d{5})\.gguf$")
_PREFERRED = ("Q4_K_M", "Q8_0")  # Where a repository has several and the user names none.
# Projectors, importance matrices and draft heads. In capitals, "MTP" marks a whole model that has such a head.
_NOT_A_MODEL = re.compile(r"(?i:mmproj)|imatrix|(?<![a-z])(mtp|eagle3|dflash|dspark)-")


class Location(NamedTuple):
    source: str  # A path or a Hub id, without the quantisation.
    quant: str
    folder: Path
    names: Sequence[str]  # Of its files, though they may not be downloaded.
    parts: Sequence[str]  # Of its GGUF file. A checkpoint has none.
    is_repository: bool = False


def gguf_for(model: str, dtype: str = "auto", *, trusted: bool = False) -> list[Path]:
    """The parts of a GGUF file, in order: found, downloaded, or imported from a checkpoint."""
    source, quant, folder, _, parts, _ = locate(model, dtype)
    if parts:
        return _checked_paths(folder, parts)
    from trimtab.local.engines.llamacpp.importer import import_checkpoint, kind_named

    return [import_checkpoint(folder, kind_named(quant, dtype), hub.title_of(source), trusted=trusted)]


def locate(model: str, dtype: str) -> Location:
    """It downloads what is not on disk."""
    path = Path(model).expanduser()
    if dtype != "auto" and hub.names_gguf(model):
        raise _dtype_error(dtype, model)
    if path.is_file():
        beside = [each.name for each in path.parent.glob("*.gguf")]
        return Location(model, "", path.parent, beside, parts_of(path.name))
    name, quant = split_tag(model)
    folder = Path(name).expanduser()
    if is_repository := not folder.is_dir():
        folder = _from_hub(name, quant, dtype)
    names = (is_repository and hub.files_at_commit(folder)) or hub.files_in(folder)
    return Location(name, quant, folder, names, _choose(names, quant, dtype, name), is_repository)


def parts_of(name: str) -> list[str]:
    split = _SPLIT.search(name)
    if split is None:
        return [name]
    stem = name[: split.start()]
    count = int(split["count"])
    return [f"{stem}-{part:05d}-of-{count:05d}.gguf" for part in range(1, count + 1)]


def models_among(names: Sequence[str]) -> list[str]:
    """The first part of each GGUF model."""
    ggufs = sorted({parts_of(name)[0] for name in names if name.endswith(".gguf")})
    return [name for name in ggufs if not _NOT_A_MODEL.search(name.rpartition("/")[2])]


def choose_gguf(names: Sequence[str], quant: str, source: str) -> list[str]:
    """The parts of the one model among some files that `quant` names, or none if there is no GGUF to choose from."""
    ggufs = sorted(name for name in names if name.endswith(".gguf"))
    if quant in names and quant.endswith(".gguf"):
        return parts_of(quant)
    models = models_among(names)
    is_checkpoint = not models and "config.json" in names
    if is_checkpoint or not (quant or ggufs):
        return []
    for candidate in [quant] if quant else _PREFERRED:
        matches = _with_quantisation(models, candidate)
        if len(matches) == 1:
            return parts_of(matches[0])
    if len(models) == 1 and not quant:
        return parts_of(models[0])
    problem = "no single GGUF file " + (f"for {quant!r}" if quant else "that its name alone can mean")
    advice = f"Put a quantisation or a file after a colon: {', '.join(models or ggufs)}"
    raise ModelError(f"{source} has {problem}. {advice if ggufs else 'It has none at all'}.")


def _with_quantisation(names: Sequence[str], quant: str) -> list[str]:
    """As in m-Q4_K_M.gguf, m-Q4_K_M-00001-of-00002.gguf or Q4_K_M/m.gguf; failing those, as in m-Q4_K_M-imat.gguf."""
    for ending in (r"\.gguf$|-\d{5}-of-|/", r"[-.]"):
        tag = re.compile(rf"(^|[-._/]){re.escape(quant)}({ending})", re.IGNORECASE)
        if matches := list(filter(tag.search, names)):
            return matches
    return []


def _choose(names: Sequence[str], quant: str, dtype: str, source: str) -> list[str]:
    """A `dtype` asks for the checkpoint, where a source has both."""
    if dtype == "auto":
        return choose_gguf(names, quant, source)
    if "config.json" not in names and any(name.endswith(".gguf") for name in names):
        raise _dtype_error(dtype, source)
    return []


def _dtype_error(dtype: str, source: str) -> RequestError:
    return RequestError(f"dtype={dtype!r}: is for checkpoints; {source} is GGUF, whose type is fixed", param="dtype")


def _checked_paths(folder: Path, names: Sequence[str]) -> list[Path]:
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise ModelError(f"a part of the model is missing: {missing[0]}")
    try:
        with (folder / names[0]).open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise ModelError(f"cannot read {folder / names[0]}: {error.strerror}") from None
    if magic != b"GGUF":
        raise ModelError(f"{names[0]} is not a GGUF file. For a safetensors checkpoint, give its folder.")
    return [folder / name for name in names]


def _from_hub(repo: str, quant: str, dtype: str) -> Path:
    """A snapshot with all that the model needs. A whole one in the cache is used without asking the Hub."""
    if cached := hub.cached_snapshot(repo, lambda snapshot: _is_whole(snapshot, quant, dtype)):
        return cached
    names = hub.list_files(repo, quant)
    if chosen := _choose(names, quant, dtype, repo):
        return hub.download(repo, chosen)
    from trimtab.local.engines.llamacpp.importer import check_importable, kind_named

    kind_named(quant, dtype)  # A mistake is refused before the download.
    return checkpoint.fetch(repo, names, check_importable)


def _is_whole(snapshot: Path, quant: str, dtype: str) -> bool:
    """The choice is among all of the repository's files, so that it does not depend on what else was downloaded."""
    present = hub.files_in(snapshot)
    listed = hub.files_at_commit(snapshot)
    try:
        chosen = _choose(listed or present, quant, dtype, "")
    except TrimtabError:
        return False
    if not chosen:
        return checkpoint.is_whole(snapshot)
    is_certain = bool(listed or quant or _with_quantisation(chosen, _PREFERRED[0]))
    return is_certain and set(chosen) <= set(present)
