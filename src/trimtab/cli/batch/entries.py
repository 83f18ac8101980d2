"""A line of a batch's output, in OpenAI's form, and whether it finishes its task."""

from __future__ import annotations

import re
from typing import Any

from trimtab.cli.batch.lines import CHAT, EMBEDDINGS, RESPONSES
from trimtab.cli.batch.tasks import BatchTask
from trimtab.cli.endpoints import Response

Entry = dict[str, Any]
_INVALID = "invalid_line"
_REFUSED = (400, 413, 422)
_LISTS = {EMBEDDINGS: "data", RESPONSES: "output"}


def of_response(task: BatchTask, response: Response) -> Entry:
    entry = _entry(task, {"status_code": response.status, "request_id": response.request_id, "body": response.body})
    if response.status != 200:
        is_final = _is_own_fault(task, response)
        cause = response.error_message if is_final else f"status {response.status}: {response.error_message}"
        entry["error"] = _error(task, "request_failed", cause, is_final=is_final)
    return entry


def of_silence(task: BatchTask, cause: str) -> Entry:
    return _entry(task, None) | {"error": _error(task, "no_reply", cause, is_final=False)}


def of_bad_line(task: BatchTask) -> Entry:
    return _entry(task, None) | {"error": _error(task, _INVALID, str(task.line.fault), is_final=True)}


def is_whole(path: str, body: Any) -> bool:
    """Some servers and proxies send a 200 before they know how the request ends."""
    items = body.get(_LISTS.get(path, "choices")) if isinstance(body, dict) else None
    if not isinstance(items, list) or body.get("error") or not (items or path == RESPONSES):
        return False
    return all(isinstance(item, dict) and item.get("finish_reason") not in ("error", "abort") for item in items)


def is_finished(task: BatchTask, entry: Entry) -> bool:
    """For an entry that an earlier run wrote. An error stands only for the very line that caused it."""
    error = entry["error"]
    if not error:
        return is_whole(task.line.path, entry["response"]["body"])
    if error["code"] == _INVALID or task.line.fault:
        return bool(error["message"] == _error(task, _INVALID, str(task.line.fault), is_final=True)["message"])
    if entry["id"] != task.id:
        return False
    if "final" in error:
        return bool(error["final"])
    response = Response(entry["response"]["status_code"], None, entry["response"]["body"])  # Version 1 did not say.
    was_ours = task.was_sent_otherwise or refused_among(extras_of(task), response)
    return _is_own_fault(task, response) and not was_ours


def extras_of(task: BatchTask) -> set[str]:
    """The fields that a request can do without, or have under another name, since the line did not ask for them."""
    extras = (task.request.added - task.setting.keys()) & {"seed", *task.batch.unasked}
    if "max_output_tokens" in task.request.added and task.line.path == CHAT:
        extras.add("max_tokens")
    return extras


def refused_among(fields: set[str], response: Response) -> set[str]:
    """Those that a refusal names."""
    said = str(response.body) if response.status in _REFUSED else ""
    if "max_completion_tokens" not in said:  # The limit's value may be refused, but its name is not.
        fields = fields - {"max_tokens"}
    return {name for name in fields if re.search(rf"{name}\b", said)}


def _is_own_fault(task: BatchTask, response: Response) -> bool:
    """A 404 is the line's if it is about something that the line names, and not about the route."""
    if response.status == 404:
        names = (task.line.body.get(key) for key in ("model", "previous_response_id"))
        return any(name and str(name) in response.error_message for name in names)
    return response.status in _REFUSED


def _entry(task: BatchTask, response: dict[str, Any] | None) -> Entry:
    entry = {"id": task.id, "custom_id": task.line.custom_id, "response": response, "error": None}
    return entry | {"sweep": task.setting} if task.setting else entry


def _error(task: BatchTask, code: str, cause: str, *, is_final: bool) -> dict[str, Any]:
    return {"code": code, "message": f"line {task.line.number}: {cause}", "final": is_final}
