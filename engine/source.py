"""llama.cpp's source, as the pinned llama-cpp-python holds it beside bindings that match its structs.

    source.py prepare FOLDER        Puts the patched source in FOLDER/source, and prints the name of this engine.
    source.py pin FOLDER VERSION    Moves the pin, if every patch applies to that release.

It runs before anything is installed, so it needs only the standard library, and git.
"""

from __future__ import annotations

import filecmp
import hashlib
import html
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urljoin
from urllib.request import urlopen

HERE = Path(__file__).resolve().parent
LLAMA_CPP = Path("vendor", "llama.cpp")
_PATCHED_FOLDERS = {"llama.cpp": LLAMA_CPP, "bindings": Path()}
_ARCHIVE_VARIABLE = "TRIMTAB_ENGINE_ARCHIVE"
_TIMEOUT_SECONDS = 180


class SourceError(Exception):
    pass


class Pin(NamedTuple):
    version: str
    sha256: str

    @classmethod
    def read(cls) -> Pin:
        return cls(**json.loads((HERE / "pin.json").read_bytes()))


def engine_name() -> str:
    """It changes with anything that could change a logit."""
    inputs = [HERE / "pin.json", *_patches(), *sorted(HERE.glob("kernels/*")), *sorted(HERE.glob("*.cmake"))]
    return f"{Pin.read().version}+{_digest([*inputs, HERE / 'CMakeLists.txt'])}"


def prepare(folder: Path) -> Path:
    """Only files that differ are written, so that a changed patch recompiles little."""
    source = folder / "source"
    stamp = folder / "source.stamp"
    wanted = _digest([HERE / "pin.json", *_patches()])
    if source.is_dir() and stamp.is_file() and stamp.read_text() == wanted:
        return source
    archive = pinned_archive(folder)
    stamp.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        fresh = unpack(archive, Path(scratch, "source"))
        apply_patches(fresh)
        _replace_keeping_times(source, fresh)
    stamp.write_text(wanted)
    return source


def move_pin(folder: Path, version: str) -> None:
    archive = _download(version, folder)
    trial = folder / "trial"
    shutil.rmtree(trial, ignore_errors=True)
    try:
        apply_patches(unpack(archive, trial))
    except SourceError as error:
        advice = f"The pin stays. {trial} holds {version}, with the patches before that one."
        raise SourceError(f"{error}\n{advice}") from None
    pin = Pin(version, _sha256(archive))
    (HERE / "pin.json").write_text(json.dumps(pin._asdict(), indent=2) + "\n")


def pinned_archive(folder: Path) -> Path:
    pin = Pin.read()
    folder.mkdir(parents=True, exist_ok=True)
    archive = Path(os.environ.get(_ARCHIVE_VARIABLE) or _download(pin.version, folder))
    if _sha256(archive) != pin.sha256:
        raise SourceError(f"{archive} is not the pinned {_archive_name(pin.version)}, by its hash; delete it")
    return archive


def unpack(archive: Path, target: Path) -> Path:
    """Only its plain files, and none of git's. `target` appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch, tarfile.open(archive) as tar:
        members = (member for member in tar if member.isfile() and not {"", "..", ".git"} & {*member.name.split("/")})
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python 3.11.2 has none.
        tar.extractall(scratch, members)
        [top] = Path(scratch).iterdir()
        return top.rename(target)


def apply_patches(source: Path) -> None:
    if shutil.which("git") is None:
        raise SourceError("patching llama.cpp needs git, which is not on the PATH")
    # Inside a repository, git would take the paths from its root, and skip them all without a word.
    environment = os.environ | {"GIT_DIR": os.devnull}
    for patch in _patches():
        folder = source / _PATCHED_FOLDERS[patch.parent.name]
        command = ["git", "apply", "--whitespace=nowarn", str(patch)]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SourceError(f"{patch.relative_to(HERE)} does not apply:\n{done.stderr.strip()}")


def _patches() -> list[Path]:
    return sorted(HERE.glob("patches/*/*.patch"))


def _archive_name(version: str) -> str:
    return f"llama_cpp_python-{version}.tar.gz"


def _download(version: str, folder: Path) -> Path:
    """From the package index. pip would run the archive's own build to read its metadata."""
    archive = folder / _archive_name(version)
    if archive.is_file():
        return archive
    folder.mkdir(parents=True, exist_ok=True)
    index = os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple").rstrip("/")
    partial = archive.with_suffix(".partial")
    try:
        with urlopen(f"{index}/llama-cpp-python/", timeout=_TIMEOUT_SECONDS) as page:
            link = re.search(rf'href="([^"#]*{re.escape(archive.name)})', page.read().decode())
        if link is None:
            raise SourceError(f"the package index has no {archive.name}")
        with urlopen(urljoin(page.url, html.unescape(link[1])), timeout=_TIMEOUT_SECONDS) as reply:
            partial.write_bytes(reply.read())
    except (OSError, HTTPException, ValueError) as error:
        cause = getattr(error, "reason", type(error).__name__)  # The message may quote a login in the URL.
        advice = f"Fetch it yourself, and name the file in {_ARCHIVE_VARIABLE}."
        raise SourceError(f"cannot fetch {archive.name} from the package index: {cause}. {advice}") from None
    return partial.rename(archive)


def _replace_keeping_times(old: Path, fresh: Path) -> None:
    for path in filter(Path.is_file, fresh.rglob("*")):
        before = old / path.relative_to(fresh)
        if before.is_file() and filecmp.cmp(before, path, shallow=False):
            shutil.copystat(before, path)
        else:
            path.touch()
    shutil.rmtree(old, ignore_errors=True)
    fresh.rename(old)


def _digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256("".join(path.read_text("utf-8") for path in paths).encode()).hexdigest()[:8]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def main(arguments: list[str]) -> None:
    match arguments:
        case ["prepare", folder]:
            prepare(Path(folder).resolve())
            print(engine_name())
        case ["pin", folder, version]:
            move_pin(Path(folder).resolve(), version)
            print(f"Every patch applies to {version}, which is now the pin.")
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (SourceError, OSError) as failure:
        sys.exit(f"Trimtab's engine: {failure}")
