"""The choices of a reply, in one form whatever the route and the server."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from trimtab.apis.openai.upstream import read_logprobs
from trimtab.cli.batch.answers import is_right
from trimtab.cli.batch.entries import Entry, is_whole
from trimtab.cli.batch.lines import RESPONSES
from trimtab.cli.batch.tasks import BatchTask
from trimtab.core.events import Token
from trimtab.text.tools import CallDelta


class Sample(NamedTuple):
    text: str
    tokens: Sequence[Token] = ()  # If logprobs came with them.
    is_cut_off: bool = False
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()

    @property
    def whole(self) -> str:
        """All that the model wrote."""
        reasoning = self.reasoning and f"[reasoning] {self.reasoning}\n[answer]"
        calls = (f"[call] {call.name}({call.arguments})" for call in self.calls)
        return "\n".join(filter(None, (reasoning, self.text, *calls)))

    def is_right(self, expected: Sequence[str], *, exact: bool) -> bool:
        return is_right(self.text, expected, exact=exact, is_cut_off=self.is_cut_off)


def samples_in(task: BatchTask, entry: Entry) -> list[Sample]:
    if entry["error"] or not is_whole(task.line.path, body := entry["response"]["body"]):
        return []
    if task.line.path == RESPONSES:
        text = "".join(text_in(item.get("content")) for item in body["output"] if item.get("type") == "message")
        return [Sample(text, is_cut_off=body.get("status") == "incomplete")]
    return list(map(_sample, body.get("choices", ())))


def text_in(content: Any) -> str:
    """Of a reply's content, which some servers give in parts."""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part.get("type") in ("text", "output_text"))
    return str(content or "")


def _sample(choice: dict[str, Any]) -> Sample:
    message = choice.get("message") or {}
    functions = (call.get("function") or {} for call in message.get("tool_calls") or ())
    logprobs: Any = choice.get("logprobs") or {}
    texts = logprobs.get("tokens") or [""] * len(logprobs.get("token_logprobs") or ())  # A mean needs none.
    return Sample(
        text_in(message.get("content") or choice.get("text")),
        read_logprobs(logprobs | {"tokens": texts}),
        choice.get("finish_reason") == "length",
        text_in(message.get("reasoning_content") or message.get("reasoning")),
        [
            CallDelta(index, name=str(function.get("name")), arguments=str(function.get("arguments")))
            for index, function in enumerate(functions)
            if function
        ],
    )
