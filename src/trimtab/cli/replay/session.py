"""Sending a recording's requests, and printing a verdict on each."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from functools import partial

from trimtab.cli.endpoints import Endpoint, Response
from trimtab.cli.replay.causes import causes, setup_changes
from trimtab.cli.replay.comparing import are_whole, first_difference, has_output
from trimtab.cli.replay.reading import MODEL, REQUEST
from trimtab.cli.sending import run_in_order
from trimtab.cli.tables import printable
from trimtab.errors import TrimtabError
from trimtab.server.replaying import replay_headers
from trimtab.server.transcript import RecordedModel, RecordedRequest


class Session:
    def __init__(self) -> None:
        self.different = 0
        self._identical = 0
        self._cut_off = 0  # Among the identical.
        self._not_compared = 0
        self._changes: dict[str, None] = {}  # Those that a request came through unchanged, in order.
        # A private prompt must not enter a cache that other clients of the same key could probe.
        self._salt = secrets.token_hex(16)

    async def replay(
        self, model: RecordedModel, requests: Iterator[RecordedRequest], opening: AbstractAsyncContextManager[Endpoint]
    ) -> None:
        async with opening as endpoint:
            await run_in_order(requests, partial(self._report, endpoint, model), endpoint.concurrency, print)

    def summary(self) -> str:
        words = f"{self._identical} of {self._identical + self.different + self._not_compared} requests are identical"
        if self._cut_off:
            words += f" ({self._cut_off} as far as {'it' if self._cut_off == 1 else 'they'} went)"
        if self._changes and not self.different:
            words += f", though {', and '.join(self._changes)}"
        if self._not_compared:
            words += f"; {self._not_compared} could not be compared"
        return f"{words}."

    async def _report(self, endpoint: Endpoint, model: RecordedModel, recorded: RecordedRequest) -> str:
        body = recorded.body | {"cache_salt": self._salt} if recorded.is_private else recorded.body
        response = await endpoint.post(recorded.path, body, replay_headers(recorded))
        verdict, *found = self._judge(model, recorded, response)
        lines = [f"{recorded.id} {recorded.path}: {verdict}", *(f"  cause: {cause}" for cause in found)]
        return "\n".join(map(printable, lines))

    def _judge(self, model: RecordedModel, recorded: RecordedRequest, response: Response) -> list[str]:
        """The verdict, and then any causes."""
        if response.status == recorded.error_status:
            self._not_compared += 1
            return [f"not compared: it fails with status {response.status}, as it did: {response.error_message}"]
        if response.status != 200:
            self.different += 1
            return [f"now fails, with status {response.status}: {response.error_message}"]
        try:
            now = MODEL.validate_python(response.body["model"])
            replayed = REQUEST.validate_python(response.body["request"])
        except (ValueError, TypeError, KeyError):
            raise TrimtabError("the server does not replay: it is not Trimtab, or is an older version") from None
        if difference := first_difference(recorded, replayed):
            self.different += 1
            return [f"differs {difference.words}", *causes(model, now, difference.prompts)]
        if not (has_output(recorded) and has_output(replayed)):
            self._not_compared += 1
            return ["not compared: it has no output"]
        self._identical += 1
        self._changes |= dict.fromkeys(map(printable, setup_changes(model, now)))
        if are_whole(recorded, replayed):
            return ["identical"]
        self._cut_off += 1
        return ["identical as far as it went"]
