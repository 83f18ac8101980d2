"""Turning a plain Llama checkpoint into a cached GGUF file, without PyTorch."""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from trimtab.core.files import written_whole
from trimtab.errors import ModelError
from trimtab.folders import cache_folder
from trimtab.local.engines.checkpoint import TEMPLATE_FILES, weight_files
from trimtab.local.engines.contents import hash_of
from trimtab.local.engines.llamacpp.architecture import check_importable

_VERSION = 1  # Raise it when an import would come out differently.
GGUF_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_SETTINGS = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")
_log = logging.getLogger(__name__)


def import_checkpoint(folder: Path, dtype: str, title: str) -> Path:
    check_importable(folder, {path.name for path in folder.iterdir() if path.is_file()})
    return cached_import(folder, GGUF_TYPES.get(dtype, "Q8_0"), title, _write_llama)


def _write_llama(folder: Path, target: Path, kind: str, title: str) -> None:
    from trimtab.local.engines.llamacpp.convert import write_gguf  # Slow to import, and needed only once.

    write_gguf(folder, target, kind, title)


def cached_import(
    folder: Path, kind: str, title: str, write: Callable[[Path, Path, str, str], None], also_reads: Sequence[str] = ()
) -> Path:
    """The checkpoint's GGUF file, written now if the cache lacks it. The file appears whole or not at all."""
    fingerprint = _fingerprint(folder, also_reads)
    target = cache_folder() / f"{title}-{fingerprint}-{kind}.gguf"
    if target.is_file():
        return target
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _locked(target.with_suffix(".lock")):
            if not target.is_file():  # Another process may have written it meanwhile.
                partial = target.with_suffix(".partial")  # One name will do under the lock, even after a kill.
                with written_whole(target, partial):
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
