"""Failing one request and no other, which vLLM gives a logits processor no way to do.

An exception in a worker would stop the whole engine. So a row that fails gets a token that no text needs, and that is
otherwise never drawn. It is among the request's stop ids, and the front end turns a stop at it into vLLM's own error.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import wraps
from typing import Any

from trimtab.text.tokenizer import Tokenizer

_NEVER_IN_UTF8 = {bytes([byte]) for byte in (0xC0, 0xC1, *range(0xF5, 0x100))}


def spare_token(tokenizer: Tokenizer, chat_template: str) -> int | None:
    """Padding, a byte that UTF-8 never holds, or else the last control token that the template has no use for."""
    pieces = tokenizer.pieces
    textless = [token for token, piece in enumerate(pieces) if not piece or piece in _NEVER_IN_UTF8]
    controls = [token for token in tokenizer.special if tokenizer.decode([token]) not in chat_template]
    return max(textless or {*controls} - {*tokenizer.end_tokens}, default=None)


def reporting_failures(process_outputs: Callable[..., Any], tokens: Container[int], error: object) -> Any:
    """Wraps the method by which vLLM's front end reads the engine's outputs. `error` is that finish reason."""

    @wraps(process_outputs)
    def process(self: Any, engine_core_outputs: list[Any], *arguments: Any, **options: Any) -> Any:
        for output in engine_core_outputs:
            if output.stop_reason in tokens:
                output.finish_reason = error
        return process_outputs(self, engine_core_outputs, *arguments, **options)

    return process
