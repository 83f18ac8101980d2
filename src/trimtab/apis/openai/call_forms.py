"""Chat replies whose calls take another form than `tool_calls` of functions, since their request did."""

from __future__ import annotations

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from trimtab.apis.body import Json
from trimtab.apis.openai.custom_tools import custom_input
from trimtab.apis.openai.replies import ChatReply, Completion
from trimtab.core.events import Result


class _RewritingReply(ChatReply):
    @abstractmethod
    def _rewrite(self, choice: Any, message: Json) -> None:
        """`message` is the choice's whole message, or its delta."""

    def whole(self, results: Sequence[Result]) -> Completion:
        completion = super().whole(results)
        choice: Any
        for choice in completion["choices"] or ():
            self._rewrite(choice, choice["message"])
        return completion

    def _chunk(self, fields: Any) -> str:
        for choice in fields["choices"]:
            self._rewrite(choice, choice["delta"])
        return super()._chunk(fields)


class FunctionCallReply(_RewritingReply):
    """For a request with `functions`, which OpenAI had before tools. It has room for one call."""

    def _rewrite(self, choice: Any, message: Json) -> None:
        if pieces := [call["function"] for call in message.pop("tool_calls", ())]:
            message["function_call"] = pieces[0] | {"arguments": "".join(piece["arguments"] for piece in pieces)}
        if choice["finish_reason"] == "tool_calls":
            choice["finish_reason"] = "function_call"


class CustomCallReply(_RewritingReply):
    """A custom call's text is known only once its arguments are whole, so a stream has it in its last chunk."""

    def __init__(self, model: str, custom_names: Collection[str], *, include_usage: bool) -> None:
        super().__init__(model, include_usage=include_usage)
        self._custom_names = custom_names
        self._arguments: dict[int, dict[int, str]] = defaultdict(dict)  # By choice, and then by call.

    def _rewrite(self, choice: Any, message: Json) -> None:
        held = self._arguments[choice["index"]]
        calls = []
        for call in message.pop("tool_calls", ()):
            function = call["function"]
            if function.get("name") in self._custom_names:
                calls.append(_as_custom(call, "" if "index" in call else custom_input(function["arguments"])))
                if "index" in call:  # Only a stream's pieces have one.
                    held[call["index"]] = function["arguments"]
            elif call.get("index") in held:
                held[call["index"]] += function["arguments"]
            else:
                calls.append(call)
        if choice["finish_reason"]:
            calls += [{"index": index, "custom": {"input": custom_input(text)}} for index, text in held.items()]
        if calls:
            message["tool_calls"] = calls


def _as_custom(call: Json, text: str) -> Json:
    others = {key: value for key, value in call.items() if key != "function"}
    return others | {"type": "custom", "custom": {"name": call["function"]["name"], "input": text}}
