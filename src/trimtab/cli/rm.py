"""`trimtab rm`."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from trimtab.cli.flags import option
from trimtab.cli.tables import columns
from trimtab.errors import RequestError

_MODEL_HELP = "A name from trimtab list. With :Q4_K_M or @revision, only that part of the model."


def rm(
    models: Annotated[list[str] | None, typer.Argument(help=_MODEL_HELP, metavar="MODEL...")] = None,
    *,
    stale: Annotated[bool, option("--stale", help="Delete the imports that no checkpoint here would use.")] = False,
    dry_run: Annotated[bool, option("--dry-run", help="Only say what would be deleted.")] = False,
    yes: Annotated[bool, option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Delete models' downloads and imports.

    It says what it will delete and, in a terminal, asks first. Your own files and folders are never touched.
    """
    from rich.filesize import decimal

    from trimtab.cli.stored.inventory import files_of, inventory, scan_downloads, size_of
    from trimtab.cli.stored.removal import delete, items_named

    if not models and not stale:
        raise RequestError("name a model from trimtab list, or give --stale")
    cache = scan_downloads()
    items = inventory(cache)
    chosen = [item for model in models or () for item in items_named(model, items)]
    if stale:
        chosen += [item for item in items if item.is_stale and item.imported and not item.imported.is_being_made()]
    doomed = [item for item in items if item in chosen]
    kept = [item for item in items if item not in chosen]
    if not doomed:
        print("There is nothing to delete.")
        return
    shared = files_of(kept)
    rows = [
        (decimal(size_of(item.files - shared)), item.name, item.what, str(item.place))
        for item in doomed
        if item.files or not item.imported  # Else it is only a lock, or the note of a refusal.
    ]
    freed = decimal(size_of(files_of(doomed) - shared))
    print(f"This {'would' if dry_run else 'will'} delete {freed}:", *columns(rows), sep="\n  ")
    if files_of(doomed) & shared:
        print("Files that another model or revision shares will stay.")
    if dry_run:
        return
    if sys.stdin.isatty() and not yes:
        typer.confirm("Delete?", abort=True)
    delete(doomed, kept, cache)
    print("Deleted.")
