"""Sending a recording's requests, and printing a verdict on each."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from functools import partial

from trimtab.batch.sending import run_in_order
from trimtab.endpoints import Endpoint
from trimtab.errors import TrimtabError
from trimtab.replay.comparing import causes, first_difference, setup_changes
from trimtab.replay.reading import MODEL, REQUEST
from trimtab.server.recording import REPLAY_HEADER, RecordedModel, RecordedRequest, seeds_header


class Session:
    def __init__(self) -> None:
        self.identical = 0
        self.different = 0
        self._changes: dict[str, None] = {}  # Those that a request came through unchanged, in order.

    async def replay(
        self, model: RecordedModel, requests: Iterator[RecordedRequest], opening: AbstractAsyncContextManager[Endpoint]
    ) -> None:
        async with opening as endpoint:
            await run_in_order(requests, partial(self._verdict, endpoint, model), endpoint.concurrency, print)

    def summary(self) -> str:
        counts = f"{self.identical} of {self.identical + self.different} requests are identical"
        if self.different or not self._changes:
            return f"{counts}."
        return f"{counts}, though {', and '.join(self._changes)}."

    async def _verdict(self, endpoint: Endpoint, model: RecordedModel, recorded: RecordedRequest) -> str:
        response = await endpoint.post(recorded.path, recorded.body, {REPLAY_HEADER: seeds_header(recorded)})
        title = f"{recorded.id} {recorded.path}"
        if response.status != 200:
            self.different += 1
            return _printable(f"{title}: now fails, with status {response.status}: {response.error_message}")
        try:
            now = MODEL.validate_python(response.body["model"])
            replayed = REQUEST.validate_python(response.body["request"])
        except (ValueError, TypeError, KeyError):
            raise TrimtabError("the server does not replay: it is not Trimtab, or is an older version") from None
        difference = first_difference(recorded, replayed)
        if difference is None:
            self.identical += 1
            self._changes |= dict.fromkeys(map(_printable, setup_changes(model.setup, now.setup)))
            return _printable(f"{title}: identical")
        self.different += 1
        lines = [f"{title}: differs {difference}"]
        lines += [f"  cause: {cause}" for cause in causes(recorded, replayed, model.setup, now.setup)]
        return "\n".join(map(_printable, lines))


def _printable(line: str) -> str:
    """A recording's text must not drive the terminal."""
    return "".join(character if character.isprintable() else "�" for character in line)
