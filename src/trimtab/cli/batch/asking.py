"""From a task to its entry: fitting what the command adds to what the server takes, and holding the date still."""

from __future__ import annotations

import logging
from collections import defaultdict
from functools import partial
from typing import Any

from trimtab.cli.batch import entries
from trimtab.cli.batch.entries import Entry
from trimtab.cli.batch.lines import RESPONSES
from trimtab.cli.batch.tasks import BatchTask
from trimtab.cli.endpoints import Endpoint, NoReplyError, Response
from trimtab.errors import TrimtabError

_DATE = "template_date"
_LOSSES = {
    "seed": "the server takes no seed on %s, so its replies do not repeat",
    "logprobs": "the server gives no logprobs on %s, so only its texts are measured",
    _DATE: "the server takes no template_date on %s, so its template writes the day's date",
}
_log = logging.getLogger(__name__)


def _target(task: BatchTask) -> tuple[str, str]:
    """One server's routes and models may each take other fields."""
    return task.line.path, task.model or str(task.line.body.get("model"))


class PinnedDate:
    """The first date that a template wrote. It is sent only where a reply has reported one."""

    def __init__(self) -> None:
        self._date: object = None
        self._reporting: set[tuple[str, str]] = set()

    def see(self, task: BatchTask, reply: Any) -> bool:
        """Whether the reply has the batch's date, or needs none."""
        date = reply.get(_DATE) if isinstance(reply, dict) else None
        if not date or _DATE in task.line.body or _DATE in task.setting or _DATE in task.batch.knobs.given:
            return True
        self._date = self._date or date
        self._reporting.add(_target(task))
        return bool(date == self._date)

    def fields(self, task: BatchTask) -> dict[str, object]:
        return {_DATE: self._date} if _target(task) in self._reporting else {}


class Asker:
    def __init__(self, endpoint: Endpoint, date: PinnedDate) -> None:
        self._endpoint = endpoint
        self._date = date
        self._refused: defaultdict[tuple[str, str], set[str]] = defaultdict(set)

    async def entry_for(self, task: BatchTask) -> Entry:
        if task.line.fault:
            return entries.of_bad_line(task)
        try:
            response = await self._fitted(task)
            if response.status == 200 and not self._date.see(task, response.body):  # Midnight has passed.
                response = await self._fitted(task)
        except NoReplyError as error:
            return entries.of_silence(task, str(error))
        if response.status == 404 and task.model and "model" in response.error_message.lower():
            raise TrimtabError(response.error_message)  # No line is at fault, and each would fail alike.
        return entries.of_response(task, response)

    async def _fitted(self, task: BatchTask) -> Response:
        """A refusal of what the command added is no fault of the line, which is sent again without it."""
        path = task.line.path
        pinned = {} if _DATE in task.request.body else self._date.fields(task)
        extras = entries.extras_of(task) | pinned.keys()
        refused = extras & self._refused[_target(task)]
        if path == RESPONSES and not self._endpoint.is_trimtab:
            refused |= extras & {"seed"}  # OpenAI has none there.
        while True:
            body = _without(task.request.body | pinned, refused)
            response = await self._endpoint.post(path, body, {}, partial(entries.is_whole, path))
            named = entries.refused_among(extras - refused, response)
            if not named:
                break
            refused |= named
        if response.status == 200:
            for name in sorted((refused - self._refused[_target(task)]) & _LOSSES.keys()):
                _log.warning(f"warning: {_LOSSES[name]}", path)
            self._refused[_target(task)] |= refused
        return response


def _without(body: dict[str, Any], refused: set[str]) -> dict[str, Any]:
    kept = {name: value for name, value in body.items() if name not in refused}
    if "logprobs" in refused:
        kept.pop("top_logprobs", None)
    if "max_tokens" in refused:  # OpenAI's reasoning models know only the newer name, and some servers only the older.
        kept["max_completion_tokens"] = body["max_tokens"]
    return kept
