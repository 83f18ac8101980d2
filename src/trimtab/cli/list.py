"""`trimtab list`."""

from __future__ import annotations

import sys
from datetime import date
from itertools import groupby

from trimtab.cli.loading import DEFAULT_MODEL
from trimtab.cli.tables import columns


def list() -> None:
    """List the models that are downloaded or imported, with their sizes."""
    from rich.filesize import decimal

    from trimtab.cli.stored.inventory import files_of, inventory, scan_downloads, size_of

    items = [item for item in inventory(scan_downloads()) if item.files or not item.imported]
    if not items:
        print(f"There are no models yet. To fetch a small one: trimtab pull {DEFAULT_MODEL}", file=sys.stderr)
        return
    items.sort(key=lambda item: (item.name == item.place.name, item.name.lower(), item.name))  # Stale imports last.
    rows = [("NAME", "SIZE", "MODIFIED", "HOLDS")]
    for name, group in groupby(items, key=lambda item: item.name):
        parts = tuple(group)
        files = files_of(parts)
        times = [path.stat().st_mtime for path in files if path.exists()]
        modified = str(date.fromtimestamp(max(times))) if times else ""
        rows.append((name, decimal(size_of(files)), modified, ", ".join(part.what for part in parts)))
    print("\n".join(columns(rows)), flush=True)
    print(f"\n{decimal(size_of(files_of(items)))} in all.", file=sys.stderr)
    if stale := size_of(files_of(item for item in items if item.is_stale)):
        print(f"Stale imports take {decimal(stale)}. To delete them: trimtab rm --stale", file=sys.stderr)
