"""Threads that share a batch with its caller. An executor's futures would cost as much as sampling two rows."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue

_Outcomes = SimpleQueue[BaseException | None]
_Inbox = SimpleQueue[tuple[Callable[[], None], _Outcomes]]


def on_threads(work: Callable[[], None], count: int) -> None:
    """Call `work` on so many threads at once, this one among them, and wait for all."""
    idle = _idle(os.getpid())
    outcomes = _Outcomes()
    helpers = [_take(idle) for _ in range(count - 1)]
    for helper in helpers:
        helper.put((work, outcomes))
    try:
        work()
    finally:
        errors = [outcomes.get() for _ in helpers]
        idle += helpers
    for error in filter(None, errors):
        raise error


@cache
def _idle(process: int) -> list[_Inbox]:
    """For each process, since threads do not survive a fork."""
    return []


def _take(idle: list[_Inbox]) -> _Inbox:
    try:
        return idle.pop()
    except IndexError:
        inbox = _Inbox()
        threading.Thread(target=_serve, args=(inbox,), name="trimtab-sampler", daemon=True).start()
        return inbox


def _serve(inbox: _Inbox) -> None:
    while True:
        work, outcomes = inbox.get()
        try:
            work()
        except BaseException as error:
            outcomes.put(error)
        else:
            outcomes.put(None)
