"""The Hugging Face Hub, with its failures put in words that help."""

from __future__ import annotations

import errno
import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants

from trimtab.errors import ModelError

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def names_gguf(model: str) -> bool:
    """Whether a source can only be a GGUF file: a file, or `repo:quant`."""
    path = Path(model).expanduser()
    if path.is_dir():
        return False
    return path.is_file() or model.endswith(".gguf") or ":" in path.name


def cached_snapshot(repo: str) -> Path | None:
    """The folder of the revision last downloaded, however little of it is there.

    `snapshot_download(local_files_only=True)` would find it too, but importing that slows every start.
    """
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repo) or repo.endswith(".gguf"):
        raise ModelError(f"{repo} is not a file, a folder, or a Hub id such as owner/name or owner/name:Q4_K_M")
    home = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    with suppress(OSError):
        folder = home / "snapshots" / (home / "refs" / "main").read_text().strip()
        return folder if folder.is_dir() else None
    return None


def list_files(repo: str) -> list[str]:
    from huggingface_hub import HfApi

    with _explaining_errors(repo):
        return HfApi().list_repo_files(repo)


def download(repo: str, names: Sequence[str]) -> Path:
    """Fetch files, with a progress bar, and return their snapshot. A download that was cut off is fetched again."""
    from huggingface_hub import snapshot_download

    with _explaining_errors(repo):
        return Path(snapshot_download(repo, allow_patterns=[glob.escape(name) for name in names]))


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
    except Exception as error:  # The client raises its HTTP library's errors as they are.
        if isinstance(error, OSError) and (error.filename or error.errno in _DISK_FAULTS):
            raise ModelError(
                f"cannot store {repo} in {constants.HF_HUB_CACHE}: {error.strerror}. "
                "Free some space, or point HF_HOME at a folder that you can write to."
            ) from error
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"{repo} is not a path here or in the cache, and fetching it failed: {reason}") from error
