"""Turning a checkpoint into a cached GGUF file."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trimtab.core.files import written_whole
from trimtab.errors import ModelError, UnsupportedModelError, brief
from trimtab.folders import cache_folder
from trimtab.local.engines.account import ACCOUNT
from trimtab.local.engines.checkpoint import TEMPLATE_FILES, read_json, settings_among, weight_files, weight_paths
from trimtab.local.engines.checkpoint_sizes import import_bytes
from trimtab.local.engines.contents import hash_of
from trimtab.local.engines.hub import files_in
from trimtab.local.engines.llamacpp.architecture import is_plain_llama
from trimtab.local.engines.llamacpp.converter import check_convertible, convert
from trimtab.local.engines.llamacpp.imports import make_latest
from trimtab.local.engines.llamacpp.quantizer import QUANTISATIONS, quantize

_VERSION = 1  # Raise it when an import would come out differently.
GGUF_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_WRITTEN_DIRECTLY = ("Q8_0", *GGUF_TYPES.values())
_SETTINGS = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
_log = logging.getLogger(__name__)


def kind_named(quant: str, dtype: str) -> str:
    """The type of an import's weights."""
    kind = quant.upper() or GGUF_TYPES.get(dtype, "Q8_0")
    if kind not in (*_WRITTEN_DIRECTLY, *QUANTISATIONS):
        kinds = ", ".join((*_WRITTEN_DIRECTLY, *QUANTISATIONS))
        raise ModelError(f"a checkpoint cannot be quantised to {brief(quant)}. The kinds are {kinds}.")
    return kind


def check_importable(folder: Path, names: Collection[str]) -> None:
    if not is_plain_llama(folder, names):
        check_convertible(folder)


def import_checkpoint(folder: Path, kind: str, title: str, *, trusted: bool) -> Path:
    names = files_in(folder)
    is_plain = is_plain_llama(folder, names)

    def write_directly(target: Path, kind: str) -> None:
        if not is_plain:
            return convert(folder, target, kind, title, trusted=trusted)
        from trimtab.local.engines.llamacpp.plain_llama import write_gguf  # Slow to import, and needed only once.

        try:
            return write_gguf(folder, target, kind, title)
        except UnsupportedModelError as refusal:
            with suppress(UnsupportedModelError):  # The converter knows more tokenizers, and quantised tensors.
                return convert(folder, target, kind, title, trusted=trusted)
            raise refusal

    def write(folder: Path, target: Path, kind: str, title: str) -> None:
        if kind in _WRITTEN_DIRECTLY:
            return write_directly(target, kind)
        floats = target.with_suffix(".floats")
        try:
            write_directly(floats, _half_precision(folder))
            _log.info("Quantising %s to %s, once.", title, kind)
            return quantize(floats, target, kind)
        finally:
            floats.unlink(missing_ok=True)

    also_reads = [] if is_plain else [*sorted(settings_among(names)), *(path.name for path in weight_paths(folder))]
    return cached_import(folder, kind, title, write, also_reads)


def _half_precision(folder: Path) -> str:
    """The one that loses least of this checkpoint."""
    config = read_json(folder / "config.json")
    return "BF16" if "bfloat16" in (config.get("dtype"), config.get("torch_dtype")) else "F16"


def cached_import(
    folder: Path, kind: str, title: str, write: Callable[[Path, Path, str, str], None], also_reads: Sequence[str] = ()
) -> Path:
    """The checkpoint's GGUF file, written now if the cache lacks it. The file appears whole or not at all."""
    fingerprint = _fingerprint(folder, also_reads)
    target = cache_folder() / f"{title}-{fingerprint}-{kind}.gguf"
    make_latest(target, folder, title, kind)
    if target.is_file():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _locked(target.with_suffix(".lock")):
            if not target.is_file():  # Another process may have written it meanwhile.
                partial = target.with_suffix(".partial")  # One name will do under the lock, even after a kill.
                with ACCOUNT.claim(import_bytes(folder)), written_whole(target, partial):
                    write(folder, partial, kind, title)
                    if _fingerprint(folder, also_reads) != fingerprint:
                        raise ModelError(f"{folder} changed while it was imported; try again")
    except OSError as error:
        raise ModelError(
            f"cannot write the imported model to {target.parent}: {error.strerror or error}. "
            "Free some space, or point TRIMTAB_CACHE at a folder that you can write to."
        ) from error
    return target


def _fingerprint(folder: Path, also_reads: Sequence[str]) -> str:
    names = (*weight_files(folder), *_SETTINGS, *TEMPLATE_FILES.values(), *also_reads)
    try:
        hashes = [(name, hash_of(folder / name)) for name in names if (folder / name).is_file()]
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or folder}: {error.strerror}") from None
    return hashlib.sha256(repr((_VERSION, hashes)).encode()).hexdigest()[:16]


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = FileLock(path)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        _log.warning("Waiting for another process that is importing the same model.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
