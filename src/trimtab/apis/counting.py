"""Counting a prompt's tokens, for the routes that do only that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from trimtab.apis.body import Json
from trimtab.apis.reply import Reply
from trimtab.apis.route import Call, ServedModel, Work
from trimtab.core.events import Result
from trimtab.core.request import Request
from trimtab.errors import ContextLengthError


def count_prompt(request: Request, served: ServedModel, **head: str) -> Work | Call:
    """`head` are the reply's fields beside `input_tokens`."""
    request = replace(request, evaluate_only=True)
    model = served.local
    if model is None:  # A gateway learns the count by having its upstream evaluate the prompt.
        return Call([request], _CountReply(head))

    def count() -> Json:
        try:
            return {**head, "input_tokens": model.count_tokens(request)}
        except ContextLengthError as error:  # Clients count so as to learn just this.
            if error.prompt_tokens is None:
                raise
            return {**head, "input_tokens": error.prompt_tokens}

    return Work([request], count)


class _CountReply(Reply):
    def __init__(self, head: Json) -> None:
        super().__init__()
        self._head = head

    def whole(self, results: Sequence[Result]) -> Json:
        warnings = {"warnings": list(results[0].warnings)} if results[0].warnings else {}
        return {**self._head, "input_tokens": results[0].prompt_tokens, **warnings}
