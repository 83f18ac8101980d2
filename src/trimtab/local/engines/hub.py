"""The Hugging Face Hub and its cache, with failures put in words that help. A `repo` may end in `@revision`."""

from __future__ import annotations

import errno
import glob
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants

from trimtab.errors import ModelError

DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_WORD = r"\w[\w.+-]*"
_REPO = re.compile(rf"(?P<id>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>{_WORD}(/{_WORD})*))?")
_MAIN = "main"
_ONCE_MAIN = "was-main-"  # With a commit's hash, the name of a ref in the cache.


def names_gguf(model: str) -> bool:
    """Whether a source can only be a GGUF file: a file, or `repo:quant`."""
    path = Path(model).expanduser()
    if path.is_dir():
        return False
    return path.is_file() or model.endswith(".gguf") or ":" in path.name


def title_of(model: str) -> str:
    """The last part of a folder's path or of a repository's id."""
    folder = Path(model).expanduser()
    return folder.resolve().name if folder.is_dir() else _parse(model)[0].rpartition("/")[2]


def cached_snapshot(repo: str, is_whole: Callable[[Path], bool] = Path.is_dir) -> Path | None:
    """The folder of the pinned revision; or else of the latest commit of the main branch whose download `is_whole`.

    The client would look only at the last commit that it saw, and importing it slows every start.
    """
    repo_id, revision = _parse(repo)
    home = Path(constants.HF_HUB_CACHE, f"models--{repo_id.replace('/', '--')}").expanduser()
    try:
        refs = {
            path.relative_to(home / "refs").as_posix(): path.read_text(errors="replace").strip()
            for path in (home / "refs").rglob("*")
            if path.is_file()
        }
        snapshots = sorted((home / "snapshots").iterdir(), key=lambda folder: folder.stat().st_mtime, reverse=True)
    except OSError:
        return None
    candidates = [folder for folder in snapshots if folder.name == refs.get(revision, revision)]
    if revision == _MAIN:
        of_other_revisions = {commit for commit in refs.values() if _ONCE_MAIN + commit not in refs}
        candidates += [folder for folder in snapshots if folder.name not in of_other_revisions]
    return next(filter(is_whole, candidates), None)


def files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def files_at_commit(snapshot: Path) -> list[str] | None:
    """All that the repository held, downloaded or not. None if whatever filled the cache kept no listing."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return list(json.loads((snapshot.parents[1] / "trees" / f"{snapshot.name}.json").read_bytes())["files"])
    return None


def list_files(repo: str) -> list[str]:
    from huggingface_hub import HfApi

    repo_id, revision = _parse(repo)
    with _explaining_errors(repo):
        return HfApi().list_repo_files(repo_id, revision=revision)


def download(repo: str, names: Sequence[str]) -> Path:
    """Fetch files, with a progress bar, and return their snapshot. A download that was cut off is fetched again."""
    from huggingface_hub import snapshot_download

    repo_id, revision = _parse(repo)
    patterns = [glob.escape(name) for name in names]
    with _explaining_errors(repo):
        snapshot = Path(snapshot_download(repo_id, revision=revision, allow_patterns=patterns))
    _add_ref(snapshot, _ONCE_MAIN + snapshot.name if revision == _MAIN else snapshot.name)
    return snapshot


def _add_ref(snapshot: Path, name: str) -> None:
    """Once the main branch has moved, it tells its commits from pinned ones. It keeps both from `hf cache prune`."""
    with suppress(OSError):  # The cache may be read-only.
        refs = snapshot.parents[1] / "refs"
        refs.mkdir(exist_ok=True)
        (refs / name).write_text(snapshot.name)


def _parse(repo: str) -> tuple[str, str]:
    """The id and the revision."""
    parsed = _REPO.fullmatch(repo)
    if parsed is None or repo.endswith(".gguf"):
        examples = "owner/name, owner/name:Q4_K_M or owner/name@revision:Q4_K_M"
        raise ModelError(f"{repo} is not a file, a folder, or a Hub id such as {examples}")
    return parsed["id"], parsed["revision"] or _MAIN


@contextmanager
def _explaining_errors(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise ModelError(f"{repo} is gated. Accept its terms on the Hub, and run: hf auth login") from None
    except errors.RepositoryNotFoundError:
        raise ModelError(
            f"{repo} is not a path here, nor a model on the Hub. If it is private: hf auth login"
        ) from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"{repo} names no branch, tag or commit of that repository") from None
    except Exception as error:  # The client raises its HTTP library's errors as they are.
        if isinstance(error, OSError) and (error.filename or error.errno in DISK_FAULTS):
            raise ModelError(
                f"cannot store {repo} in {constants.HF_HUB_CACHE}: {error.strerror}. "
                "Free some space, or point HF_HOME at a folder that you can write to."
            ) from error
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"{repo} is not a path here or in the cache, and fetching it failed: {reason}") from error
