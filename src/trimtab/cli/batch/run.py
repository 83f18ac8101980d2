"""One run of a batch: first the lines that were never sent, and then those that are unfinished.

In that order, lines that always fail cannot keep the others from their turn.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from itertools import islice

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from trimtab.cli.batch.asking import Asker, PinnedDate
from trimtab.cli.batch.entries import Entry, is_finished
from trimtab.cli.batch.output import Held, Output
from trimtab.cli.batch.tally import Tally
from trimtab.cli.batch.tasks import Batch, BatchTask
from trimtab.cli.endpoints import Endpoint
from trimtab.cli.sending import run_blocking, run_in_order
from trimtab.errors import TrimtabError

Opener = Callable[[str | None], AbstractAsyncContextManager[Endpoint]]  # Given the name of a model.
_MOST_UNFINISHED_IN_A_ROW = 1000  # Past this, it is not the lines that make the server fail.
_BAR_SECONDS = 0.5
_LOG_SECONDS = 15


class BatchRun:
    def __init__(self, batch: Batch, output: Output, total: int) -> None:
        """Raises if the output is not this batch's."""
        self._batch = batch
        self._output = output
        self._total = total
        self._date = PinnedDate()
        self._unfinished_in_a_row = 0
        self._unsent = batch.tasks()
        self.tally = self._tally_of(self._unsent)
        self._redone = Tally()
        output.drop_torn_line()

    @property
    def finished(self) -> int:
        return self.tally.finished + self._redone.finished

    def finish(self, opener: Opener, concurrency: int | None = None) -> None:
        """One model at a time, and none that has nothing left to do."""
        share = self._total // len(self._batch.models)
        for number, model in enumerate(self._batch.models, 1):
            unsent = max(number * share - self.tally.written, 0)
            if unsent or next(self._unfinished(model), None):
                run_blocking(self._finish_on(opener(model), model, unsent, concurrency))

    async def _finish_on(
        self, opening: AbstractAsyncContextManager[Endpoint], model: str | None, unsent: int, concurrency: int | None
    ) -> None:
        async with opening as endpoint:
            asker = Asker(endpoint, self._date)
            concurrency = concurrency or endpoint.concurrency
            async with _showing_progress(self.tally, self._total):
                await run_in_order(islice(self._unsent, unsent), asker.entry_for, concurrency, self._append)
            if self.tally.unfinished.count:
                await self._redo(asker, model, concurrency)

    def _unfinished(self, model: str | None) -> Iterator[Held]:
        held = self._output.held(self._batch.tasks())
        return ((task, entry) for task, entry in held if task.model == model and not is_finished(task, entry))

    def _append(self, entry: Entry) -> None:
        self._output.append(entry)
        finished = _is_final(entry)
        self.tally.add(entry, is_finished=finished)
        self._unfinished_in_a_row = 0 if finished else self._unfinished_in_a_row + 1
        if self._unfinished_in_a_row >= _MOST_UNFINISHED_IN_A_ROW:
            last = entry["error"]["message"]
            raise TrimtabError(f"{self._unfinished_in_a_row} requests in a row got no reply. The last is {last}")

    async def _redo(self, asker: Asker, model: str | None, concurrency: int) -> None:
        async def ask(held: Held) -> tuple[int, str, Entry]:
            task, old = held
            return task.place, old["id"], await asker.entry_for(task)

        def replace(change: tuple[int, str, Entry]) -> None:
            self._output.replace(*change)
            self._redone.add(change[-1], is_finished=_is_final(change[-1]))

        async with _showing_progress(self._redone, self.tally.unfinished.count):
            await run_in_order(self._unfinished(model), ask, concurrency, replace)
        self._output.settle()
        self.tally = self._tally_of(self._batch.tasks())
        self._redone = Tally()

    def _tally_of(self, tasks: Iterator[BatchTask]) -> Tally:
        tally = Tally()
        for task, entry in self._output.held(tasks):
            tally.add(entry, is_finished=is_finished(task, entry))
            if not entry["error"]:
                self._date.see(task, entry["response"]["body"])
        return tally


def _is_final(entry: Entry) -> bool:
    return not entry["error"] or bool(entry["error"]["final"])


@asynccontextmanager
async def _showing_progress(tally: Tally, total: int) -> AsyncIterator[None]:
    """On stderr: a bar in a terminal, and a line now and then in a log."""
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
