"""The Hugging Face Hub and its cache, with failures put in words that help. A `repo` may end in `@revision`."""

from __future__ import annotations

import errno
import glob
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import constants

from trimtab.errors import ModelError
from trimtab.local.engines.hub_names import MAIN, advice_on, parse_repo, split_tag

DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_ONCE_MAIN = "was-main-"  # With a commit's hash, the name of a ref in the cache.
_HOME_PREFIX = "models--"
_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


def names_gguf(model: str) -> bool:
    """Whether a source can only be a GGUF file: a file, or `repo:quant`."""
    path = Path(model).expanduser()
    if path.is_dir():
        return False
    return path.is_file() or model.endswith(".gguf") or bool(split_tag(model)[1])


def title_of(model: str) -> str:
    """The last part of a folder's path or of a repository's id."""
    folder = Path(model).expanduser()
    return folder.resolve().name if folder.is_dir() else parse_repo(model)[0].rpartition("/")[2]


def cache_root() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


def home_of(repo_id: str) -> Path:
    """A repository's folder in the cache."""
    return cache_root() / (_HOME_PREFIX + repo_id.replace("/", "--"))


def id_of(home: Path) -> str:
    return home.name.removeprefix(_HOME_PREFIX).replace("--", "/")


def cached_ids() -> list[str]:
    return sorted(map(id_of, cache_root().glob(f"{_HOME_PREFIX}*/")))


def cached_snapshot(repo: str, is_whole: Callable[[Path], bool] = Path.is_dir) -> Path | None:
    return next(filter(is_whole, cached_snapshots(repo)), None)


def cached_snapshots(repo: str) -> list[Path]:
    """The folder of the pinned revision; or else those of the main branch's commits, the latest first.

    The client would look only at the last commit that it saw, and importing it slows every start.
    """
    repo_id, revision = parse_repo(repo)
    home = home_of(repo_id)
    try:
        refs = {
            path.relative_to(home / "refs").as_posix(): path.read_text(errors="replace").strip()
            for path in (home / "refs").rglob("*")
            if path.is_file()
        }
        snapshots = sorted((home / "snapshots").iterdir(), key=lambda folder: folder.stat().st_mtime, reverse=True)
    except OSError:
        return []
    candidates = [folder for folder in snapshots if folder.name == refs.get(revision, revision)]
    if revision == MAIN:
        of_other_revisions = {commit for commit in refs.values() if _ONCE_MAIN + commit not in refs}
        candidates += [folder for folder in snapshots if folder.name not in of_other_revisions]
    return candidates


def files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def files_at_commit(snapshot: Path) -> list[str] | None:
    """All that the repository held, downloaded or not. None if whatever filled the cache kept no listing."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return list(json.loads((snapshot.parents[1] / "trees" / f"{snapshot.name}.json").read_bytes())["files"])
    return None


def list_files(repo: str, tag: str = "") -> list[str]:
    """`tag` is what followed the name, which helps to explain a failure."""
    from huggingface_hub import HfApi

    repo_id, revision = parse_repo(repo)
    with _explaining_errors(repo, tag):
        return HfApi().list_repo_files(repo_id, revision=revision)


def download(repo: str, names: Sequence[str]) -> Path:
    """Fetch files, with a progress bar, and return their snapshot. A download that was cut off is fetched again."""
    from huggingface_hub import snapshot_download

    repo_id, revision = parse_repo(repo)
    patterns = [glob.escape(name) for name in names]
    with _explaining_errors(repo):
        snapshot = Path(snapshot_download(repo_id, revision=revision, allow_patterns=patterns))
    _keep(repo, snapshot.name)
    return snapshot


def latest_commit(repo: str) -> str:
    from huggingface_hub import HfApi

    repo_id, revision = parse_repo(repo)
    with _explaining_errors(repo):
        return HfApi().model_info(repo_id, revision=revision).sha or revision


def advance(repo: str, commit: str) -> None:
    """From now on, the name means this commit, which has been downloaded."""
    repo_id, revision = parse_repo(repo)
    _write_ref(repo_id, revision, commit)
    _keep(repo, commit)


def _keep(repo: str, commit: str) -> None:
    """Once the main branch has moved, this tells its commits from pinned ones. It keeps both from `hf cache prune`."""
    repo_id, revision = parse_repo(repo)
    _write_ref(repo_id, _ONCE_MAIN + commit if revision == MAIN else commit, commit)


def _write_ref(repo_id: str, name: str, commit: str) -> None:
    ref = home_of(repo_id) / "refs" / name
    with suppress(OSError):  # The cache may be read-only.
        ref.parent.mkdir(parents=True, exist_ok=True)
        ref.write_text(commit)


@contextmanager
def _explaining_errors(repo: str, tag: str = "") -> Iterator[None]:
    from huggingface_hub import errors

    def missing(news: str, usual_advice: str = "") -> ModelError:
        advice = advice_on(parse_repo(repo)[0], tag, cached_ids())
        return ModelError(f"{repo} {news}.{advice or usual_advice}")

    try:
        yield
    except errors.GatedRepoError:
        raise ModelError(f"{repo} is gated. Accept its terms on the Hub, and run: hf auth login") from None
    except errors.RepositoryNotFoundError:
        raise missing("is not a path here, nor a model on the Hub", " If it is private: hf auth login") from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"{repo} names no branch, tag or commit of that repository") from None
    except Exception as error:  # The client raises its HTTP library's errors as they are.
        if isinstance(error, OSError) and (error.filename or error.errno in DISK_FAULTS):
            raise ModelError(
                f"cannot store {repo} in {constants.HF_HUB_CACHE}: {error.strerror}. "
                "Free some space, or point HF_HOME at a folder that you can write to."
            ) from error
        failed = "is not a path here or in the cache, and fetching it failed"
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in _REFUSALS:
            status = HTTPStatus(error.response.status_code)
            advice = " Check its spelling, and if it is private: hf auth login"
            raise missing(f"{failed}: the Hub says {status} {status.phrase}", advice) from error
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise missing(f"{failed}: {reason}") from error
