"""What the two caches hold, as items that can each be deleted alone."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import (
    CachedFileInfo,
    CachedRepoInfo,
    CachedRevisionInfo,
    CacheNotFound,
    HFCacheInfo,
    scan_cache_dir,
)

from trimtab.errors import ModelError
from trimtab.local.engines import checkpoint, hub
from trimtab.local.engines.llamacpp.imports import Import, all_imports
from trimtab.local.engines.llamacpp.sources import choose_gguf, models_among, parts_of

_QUANTISATION = re.compile(r"(?<![a-z0-9])([it]?q\d\w*|b?f16|f32|mxfp4\w*)", re.IGNORECASE)


@dataclass(frozen=True)
class StoredItem:
    name: str  # Its model's, as `trimtab run` takes it. A stale import goes by its file's name.
    what: str
    origin: str  # A repository's id or a folder. Empty for an import that does not say.
    place: Path
    files: frozenset[Path]  # Those that take room, with links followed. Items may share some.
    tags: tuple[str, ...] = ()  # What may follow a colon to name it.
    revision: CachedRevisionInfo | None = None
    downloads: frozenset[CachedFileInfo] = frozenset()
    imported: Import | None = None

    @property
    def is_stale(self) -> bool:
        """An import that was cut off counts too."""
        is_cut_off = self.files and not self.place.is_file()
        return bool(self.imported and (self.imported.is_stale or is_cut_off))


def size_of(files: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in set(files) if path.is_file())


def files_of(items: Iterable[StoredItem]) -> set[Path]:
    return {path for item in items for path in item.files}


def scan_downloads() -> HFCacheInfo:
    try:
        return scan_cache_dir(hub.cache_root())
    except CacheNotFound:
        return HFCacheInfo(size_on_disk=0, repos=frozenset(), incomplete_files=frozenset(), warnings=[])
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the Hugging Face cache: {error}") from None


def inventory(cache: HFCacheInfo) -> list[StoredItem]:
    repos = {repo.repo_id: repo for repo in cache.repos if repo.repo_type == "model"}
    downloads = [item for repo_id in hub.cached_ids() for item in _downloads(repo_id, repos.get(repo_id))]
    return [*downloads, *(item for each in all_imports() for item in _imports(each, downloads))]


def _downloads(repo_id: str, repo: CachedRepoInfo | None) -> list[StoredItem]:
    """There is no `repo` if the Hub's client finds its folder damaged."""
    items = list(_named_by_revision(repo)) if repo else []
    home = hub.home_of(repo_id)
    loose = frozenset(path.resolve() for path in home.glob("blobs/*")) - files_of(items)
    if loose or not items:
        items.append(StoredItem(repo_id, "unfinished download" if repo else "damaged download", repo_id, home, loose))
    return items


def _named_by_revision(repo: CachedRepoInfo) -> Iterator[StoredItem]:
    """What the bare name would load goes by that name, and the rest by `name@revision`."""
    by_commit = {revision.commit_hash: revision for revision in repo.revisions}
    of_main = [folder.name for folder in hub.cached_snapshots(repo.repo_id) if folder.name in by_commit]
    named = set()
    for commit in dict.fromkeys([*of_main, *sorted(by_commit)]):
        revision = by_commit[commit]
        pin = commit if commit in of_main else min((*sorted(revision.refs), commit), key=len)
        for item in _in_revision(repo.repo_id, revision):
            is_loaded = commit in of_main and (item.name, item.what) not in named
            named.add((item.name, item.what))
            yield item if is_loaded else replace(item, name=item.name.replace(repo.repo_id, f"{repo.repo_id}@{pin}", 1))


def _in_revision(repo_id: str, revision: CachedRevisionInfo) -> Iterator[StoredItem]:
    """Each GGUF model, and then the rest of the files."""
    snapshot = revision.snapshot_path
    rest = {file.file_path.relative_to(snapshot).as_posix(): file for file in revision.files}
    listed = hub.files_at_commit(snapshot) or list(rest)

    def item(name: str, what: str, place: Path, downloads: Iterable[CachedFileInfo], *tags: str) -> StoredItem:
        downloads = frozenset(downloads)
        files = frozenset(file.blob_path.resolve() for file in downloads)
        return StoredItem(name, what, repo_id, place, files, tags, revision, downloads)

    for first in models_among(list(rest)):
        parts = [rest.pop(name) for name in parts_of(first) if name in rest]
        what = "GGUF" if len(parts) == len(parts_of(first)) else "unfinished download"
        tag = _shortest_tag(first, listed)
        yield item(f"{repo_id}:{tag}", what, snapshot / first, parts, tag, first)
    if rest:
        yield item(repo_id, _kind_of(snapshot, rest), snapshot, rest.values())


def _shortest_tag(file: str, names: list[str]) -> str:
    for quantisation in reversed(_QUANTISATION.findall(file)):
        with suppress(ModelError):
            if choose_gguf(names, quantisation, "")[:1] == [file]:
                return str(quantisation)
    return file


def _kind_of(snapshot: Path, names: Collection[str]) -> str:
    with suppress(ModelError):
        if checkpoint.is_whole(snapshot):
            return "checkpoint"
    if "adapter_config.json" in names:
        return "adapter"
    return "projector" if all("mmproj" in name.lower() for name in names) else "other files"


def _imports(imported: Import, downloads: list[StoredItem]) -> Iterator[StoredItem]:
    """One for each folder that it came from, since equal checkpoints share an import."""
    files = frozenset(imported.weights)
    is_whole = imported.path.is_file()
    snapshots = {item.place.resolve(): item for item in downloads if item.revision}
    if imported.is_stale:
        origin = next(map(_origin_of, imported.sources.values()), "")
        what = "stale import" if is_whole else "unfinished import"
        yield StoredItem(imported.path.name, what, origin, imported.path, files, (imported.kind,), imported=imported)
        return
    for record, folder in imported.live_sources.items():
        source = snapshots.get(folder) or StoredItem(str(folder), "", str(folder), folder, files)
        yield StoredItem(
            source.name,
            f"{imported.kind} import" if is_whole else f"unfinished {imported.kind} import",
            source.origin,
            imported.path,
            files,
            (imported.kind,),
            source.revision,
            imported=replace(imported, sources={record: folder}),
        )


def _origin_of(folder: Path) -> str:
    is_snapshot = folder.parent.name == "snapshots" and folder.is_relative_to(hub.cache_root())
    return hub.id_of(folder.parents[1]) if is_snapshot else str(folder)
