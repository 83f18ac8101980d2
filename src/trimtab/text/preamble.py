"""The start of a chat's prompt that holds nothing of its conversation, and so may serve other end users."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from trimtab.errors import RequestError
from trimtab.text.chat import RenderedChat
from trimtab.text.chat_builder import ChatBuilder
from trimtab.text.messages import Message
from trimtab.text.tools import Toolset

_FIRST_TURN = "73160529481736204958"  # Digits, which no change of case or escaping alters.


def render_preamble(
    builder: ChatBuilder,
    messages: Sequence[Message],
    toolset: Toolset | None,
    variables: Mapping[str, Any],
    date: str | None,
) -> RenderedChat:
    """What the template writes before a first turn, given only the leading system messages and the tools.

    Of the variables it gets only the switches, since one such as `documents` holds an end user's text.
    """
    leading = takewhile(lambda message: message["role"] in ("system", "developer"), messages)
    opening: list[Message] = [*leading, {"role": "user", "content": _FIRST_TURN}]
    switches = {name: value for name, value in variables.items() if type(value) is bool or name == "reasoning_effort"}
    try:
        rendered = builder.build(opening, toolset, switches, continue_final=False, date=date).rendered
    except RequestError:
        return RenderedChat([])
    parts = []
    for text, own in rendered.parts:
        before, found, _ = text.partition(_FIRST_TURN)
        parts.append((before, own))
        if found:
            break
    return rendered._replace(parts=parts)
