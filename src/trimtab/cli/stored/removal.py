"""Which items a name means, and deleting those and nothing else."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from huggingface_hub import HFCacheInfo

from trimtab.cli.stored.inventory import StoredItem
from trimtab.errors import ModelError
from trimtab.local.engines import hub
from trimtab.local.engines.hub_names import nearest_id, split_tag


def items_named(model: str, items: list[StoredItem]) -> list[StoredItem]:
    """A name without a revision means every revision, and one without a tag every file and import."""
    if by_file := [item for item in items if item.imported and model in (item.place.name, str(item.place))]:
        return by_file
    name, tag = split_tag(model)
    folder = os.path.realpath(os.path.expanduser(name)) if name else ""  # noqa: PTH111 - Path's own can raise.
    repo_id, _, revision = name.partition("@")
    chosen = _from_origin(folder, items) if os.path.isdir(folder) or name.startswith((".", "/", "~")) else []  # noqa: PTH112
    if not chosen:
        chosen = [item for item in _from_origin(repo_id, items) if not revision or _is_at(item, revision)]
    if not chosen:
        likely = nearest_id(name, {item.name if item.is_stale else item.origin for item in items})
        advice = f"Did you mean {likely}?" if likely else "trimtab list shows those that are."
        raise ModelError(f"{model} is not among the downloads and imports. {advice}")
    if tagged := [item for item in chosen if not tag or tag.lower() in map(str.lower, item.tags)]:
        return tagged
    tags = ", ".join(dict.fromkeys(item.tags[0] for item in chosen if item.tags))
    raise ModelError(f"{name} has no {tag} here" + (f", only {tags}" if tags else ""))


def _from_origin(origin: str, items: list[StoredItem]) -> list[StoredItem]:
    """An import that does not say where it came from goes by its title, unless another model has that title."""
    title = Path(origin).name
    is_shared = any(item.origin not in ("", origin) and Path(item.origin).name == title for item in items)
    untraced = [item for item in items if not item.origin and item.imported and item.imported.title == title]
    return [item for item in items if origin and item.origin == origin] + ([] if is_shared else untraced)


def _is_at(item: StoredItem, revision: str) -> bool:
    return bool(item.revision and revision in (item.revision.commit_hash, *item.revision.refs))


def delete(doomed: list[StoredItem], kept: list[StoredItem], cache: HFCacheInfo) -> None:
    try:
        _delete_imports(doomed, kept)
        _delete_downloads(_downloads_among(doomed), _downloads_among(kept), cache)
    except OSError as error:
        raise ModelError(f"cannot delete {error.filename}: {error.strerror}") from None


def _delete_imports(doomed: list[StoredItem], kept: list[StoredItem]) -> None:
    still_used = {item.place for item in kept}
    for imported in (item.imported for item in doomed if item.imported):
        if imported.path in still_used:
            imported.forget_sources()
        else:
            imported.delete()


def _delete_downloads(doomed: list[StoredItem], kept: list[StoredItem], cache: HFCacheInfo) -> None:
    """Not by `delete_revisions`, which goes by a commit's hash alone, though a repository's copy has the same."""
    whole = {item.origin for item in doomed} - {item.origin for item in kept}
    partly = [item for item in doomed if item.origin not in whole]
    emptied = {item.revision for item in partly if item.revision} - {item.revision for item in kept}
    plan = cache.delete_files(*(file for item in partly for file in item.downloads))
    plan = replace(
        plan,
        repos=frozenset(map(hub.home_of, whole)),
        snapshots=frozenset(revision.snapshot_path for revision in emptied),
        refs=frozenset(each.snapshot_path.parents[1] / "refs" / ref for each in emptied for ref in each.refs),
        blobs=frozenset(blob for blob in plan.blobs if blob.is_relative_to(hub.cache_root())),  # A link may lead out.
    )
    plan.execute()
    for path in (*plan.repos, *plan.snapshots, *plan.blobs):
        if path.exists():  # The client only logs a refusal.
            raise ModelError(f"cannot delete {path}: permission was denied")


def _downloads_among(items: list[StoredItem]) -> list[StoredItem]:
    return [item for item in items if not item.imported]
