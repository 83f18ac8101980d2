"""The shapes of Ollama's replies: one object, or a stream of them a line each."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from trimtab.apis.extras import notes, token_logprob, traces
from trimtab.apis.gathering import GatheringReply, Progress
from trimtab.apis.route import Json, compact
from trimtab.core.events import Choice, Delta, Result, Start, ToolCall
from trimtab.errors import TrimtabError


def error_shape(error: TrimtabError) -> Json:
    return {"error": str(error)}


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat().replace("+00:00", "Z")


class OllamaReply(GatheringReply):
    stream_type = "application/x-ndjson"
    one_choice = True

    def __init__(self, model: str, *, chat: bool) -> None:
        super().__init__()
        self._model, self._chat = model, chat

    def loaded(self) -> Json:
        """The answer to a request without a prompt, which only asks for the model to be in memory."""
        return self._line(Delta(0)) | {"done": True, "done_reason": "load"}

    def whole(self, results: Sequence[Result]) -> Json:
        start, choice = results[0].start, results[0].choices[0]
        return self._last(start, choice, Delta(0, choice.text, choice.reasoning, tokens=choice.tokens))

    def more(self, progress: Progress, delta: Delta) -> Iterator[str]:
        reported = _reports(progress.start, delta)
        if delta.text or delta.reasoning or reported:
            yield compact(self._line(delta) | reported) + "\n"

    def closing(self, number: int, start: Start, choice: Choice) -> Iterator[str]:
        yield compact(self._last(start, choice, Delta(0))) + "\n"

    def failed(self, error: Json) -> str:
        return compact(error) + "\n"

    def _line(self, delta: Delta, calls: Sequence[Json] = ()) -> Json:
        beside = {key: value for key, value in (("thinking", delta.reasoning), ("tool_calls", calls)) if value}
        said = {"message": {"role": "assistant", "content": delta.text, **beside}} if self._chat else beside
        text = {} if self._chat else {"response": delta.text}
        return {"model": self._model, "created_at": timestamp(), **text, **said, "done": False}

    def _last(self, start: Start, choice: Choice, delta: Delta) -> Json:
        """A call's arguments are an object here, so calls come whole, and one that was cut short cannot come."""
        calls = [call for call in map(_call, range(len(choice.tool_calls)), choice.tool_calls) if call]
        finish, noted = choice.finish, notes([start])
        if len(calls) < len(choice.tool_calls):
            noted.setdefault("warnings", []).append("a tool call was left out, since its arguments are incomplete")
        totals = {
            "done": True,
            "done_reason": "length" if finish.reason == "length" else "stop",
            "total_duration": _nanoseconds(start.seconds + finish.seconds),
            "load_duration": 0,
            "prompt_eval_count": start.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(start.seconds),
            "eval_count": finish.tokens,
            "eval_duration": _nanoseconds(finish.seconds),
        }
        return self._line(delta, calls) | _reports(start, delta) | totals | noted


def _reports(start: Start, delta: Delta) -> Json:
    scored = start.knobs.logprobs is not None and delta.tokens
    return ({"logprobs": list(map(token_logprob, delta.tokens))} if scored else {}) | traces(delta.tokens)


def _call(index: int, call: ToolCall) -> Json | None:
    try:
        arguments = json.loads(call.arguments)
        compact(arguments)  # 1e999 reads as infinity, which cannot be written back.
    except (ValueError, RecursionError):
        return None
    return {"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments}}


def _nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)  # Clients divide by it.
