"""A batch's progress on stderr: a bar in a terminal, and a line now and then in a log."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from trimtab.cli.batch.tally import Tally

_BAR_SECONDS = 0.5
_LOG_SECONDS = 15


@asynccontextmanager
async def showing_progress(tally: Tally, total: int) -> AsyncIterator[None]:
    console = Console(stderr=True, highlight=False)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.fields[failed]} failed"), TimeRemainingColumn()
    progress = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
    bar = progress.add_task("", total=total, completed=tally.written, failed=tally.errors)

    async def show() -> None:
        while True:
            await asyncio.sleep(_BAR_SECONDS if console.is_terminal else _LOG_SECONDS)
            progress.update(bar, completed=tally.written, failed=tally.errors, refresh=True)
            if not console.is_terminal:
                console.print(f"{tally.written} of {total} done, {tally.errors} failed")

    with progress:
        showing = asyncio.create_task(show())
        try:
            yield
        finally:
            showing.cancel()
