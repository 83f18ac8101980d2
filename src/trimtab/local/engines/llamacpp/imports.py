"""The imports in the cache, and where each came from.

An import is named by a hash of its checkpoint. For each checkpoint's folder and kind, a small file in `sources/` names
the latest. An import that no existing folder has for its latest is stale.
"""

from __future__ import annotations

import json
import re
import secrets
import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from trimtab.core.files import written_whole
from trimtab.core.fingerprint import digest
from trimtab.errors import ModelError
from trimtab.folders import cache_folder

_FORMAT_VERSION = 1
_FILE = re.compile(
    r"(?P<stem>(?P<title>.+)-[0-9a-f]{16}-(?P<kind>[\w-]+))\.(gguf|partial|floats|scratch|lock|[0-9a-f]+\.refused)"
)
_WEIGHTS = (".gguf", ".partial", ".floats")


@dataclass(frozen=True)
class Import:
    path: Path  # Of its GGUF file, which is missing if the import was cut off or refused.
    title: str
    kind: str
    files: list[Path]  # That one, and what its making left.
    sources: dict[Path, Path]  # The folders that it came from, by the files that say so.

    @property
    def weights(self) -> list[Path]:
        scratch = [file for path in self.files if path.is_dir() for file in path.iterdir()]
        return [path for path in self.files if path.suffix in _WEIGHTS] + scratch

    @property
    def live_sources(self) -> dict[Path, Path]:
        return {record: folder for record, folder in self.sources.items() if _may_exist(folder)}

    @property
    def is_stale(self) -> bool:
        return not self.live_sources

    def is_being_made(self) -> bool:
        if self.path.is_file():
            return False
        try:
            with FileLock(self.path.with_suffix(".lock"), timeout=0):
                return False
        except OSError as error:
            return isinstance(error, Timeout)

    def forget_sources(self) -> None:
        for record in self.sources:
            record.unlink(missing_ok=True)

    def delete(self) -> None:
        """Harmless to a process that has it loaded."""
        lock = self.path.with_suffix(".lock")
        try:
            with FileLock(lock, timeout=0):
                for path in set(self.files) - {lock}:
                    if path.is_dir():
                        shutil.rmtree(path)
                    else:
                        path.unlink(missing_ok=True)
                self.forget_sources()
        except Timeout:
            raise ModelError(f"another process is importing {self.title}") from None
        lock.unlink(missing_ok=True)


def all_imports() -> list[Import]:
    """A file that is named otherwise is none of Trimtab's, and is left alone."""
    sources: defaultdict[str, dict[Path, Path]] = defaultdict(dict)
    for record in cache_folder().glob("sources/*.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            said = json.loads(record.read_bytes())
            sources[said["import"]][record] = Path(said["folder"])
    imports: dict[str, Import] = {}
    for path in sorted(cache_folder().glob("*")):
        if named := _FILE.fullmatch(path.name):
            name = f"{named['stem']}.gguf"
            found = Import(path.with_name(name), named["title"], named["kind"], [], sources[name])
            imports.setdefault(name, found).files.append(path)
    return list(imports.values())


def make_latest(target: Path, folder: Path, title: str, kind: str) -> None:
    """Note that `target` is the folder's import, and delete the stale ones that it replaces."""
    source = str(folder.resolve())
    record = target.parent / "sources" / f"{digest([source, title, kind])}.json"
    said = json.dumps({"version": _FORMAT_VERSION, "folder": source, "import": target.name}).encode()
    with suppress(OSError):  # The cache may be read-only.
        if record.is_file() and record.read_bytes() == said:
            return
        record.parent.mkdir(parents=True, exist_ok=True)
        with written_whole(record, record.with_suffix(f".{secrets.token_hex(4)}")) as file:
            file.write(said)
        for other in all_imports():
            if (other.title, other.kind) == (title, kind) and other.is_stale:
                with suppress(ModelError):
                    other.delete()


def _may_exist(folder: Path) -> bool:
    """Another user's may be out of sight."""
    try:
        return folder.is_dir()
    except OSError:
        return True
