"""Rendering messages with a model's chat template, so that only the template can write control tokens."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from trimtab.errors import RequestError, bad_field
from trimtab.text.sandbox import SandboxedTemplate
from trimtab.text.tokenizer import Tokenizer
from trimtab.text.tool_calls import CallParser
from trimtab.text.tools import Message

_PROBE = "probing_function"
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
_PROBE_TOOL = {"type": "function", "function": {"name": _PROBE, "description": "A probe.", "parameters": _SCHEMA}}
_PROBE_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": _PROBE, "arguments": {"key": "value"}}}
_PROBE_TURNS: list[Message] = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "", "tool_calls": [_PROBE_CALL]},
]


class Rendered(NamedTuple):
    """A prompt in parts, each with whether the names of control tokens in it are the template's own."""

    parts: list[tuple[str, bool]]

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.parts)

    def tokens(self, tokenizer: Tokenizer) -> list[int]:
        return tokenizer.start([t for text, own in self.parts for t in tokenizer.encode(text, parse_special=own)])


class ChatTemplate:
    """A template that cannot be compiled fails only the chats, since a model can do without it."""

    def __init__(self, source: str, tokenizer: Tokenizer, token_names: Mapping[str, str]) -> None:
        self.source, self._tokenizer, self._token_names = source, tokenizer, token_names

    def uses(self, variable: str) -> bool:
        return variable in self._template.names

    @cached_property
    def writes_unknown_calls(self) -> bool:
        """Whether the template writes a call of the assistant's in a form that `CallParser` does not take for one."""
        try:
            asked, answered = (self.render(_PROBE_TURNS[:count], [_PROBE_TOOL]).text for count in (1, 2))
        except RequestError:
            return False
        # A prompt may open the turn with more than a past turn has, such as a marker for reasoning.
        shared = asked
        while not answered.startswith(shared):
            shared = shared[: shared.rfind("\n", 0, -1) + 1]
        parser = CallParser({_PROBE: {}})
        parser.feed(answered[len(shared) :])
        return answered.count(_PROBE) > asked.count(_PROBE) and not parser.count

    @cached_property
    def _template(self) -> SandboxedTemplate:
        with _blaming_the_template():
            return SandboxedTemplate(self.source)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        continue_final: bool = False,
    ) -> Rendered:
        """The prompt for the assistant's next turn, or for more of the last message."""
        template, pattern = self._template, self._tokenizer.special_pattern
        # Stand-ins are all digits, which no change of case or escaping alters.
        nonce, hidden = str(10**19 + secrets.randbelow(10**19)), dict[str, str]()
        end = f"{nonce}9999999"

        def hide(name: re.Match[str]) -> str:
            return hidden.setdefault(name[0], f"{nonce}{len(hidden):07}")

        given = {**(variables or {}), "messages": list(messages), "tools": list(tools) or None}
        with _blaming_the_template():
            context = _map_strings(given, lambda text: pattern.sub(hide, text))
            if continue_final:
                context["messages"][-1]["content"] += end
            text = template.render({**self._token_names, "add_generation_prompt": not continue_final, **context})
        text, ended, _ = text.partition(end)
        if continue_final and not ended:
            raise RequestError("the chat template leaves out the message that was to be continued", param="messages")
        if not hidden:
            return Rendered([(text, True)])

        names, stand_in = {number: name for name, number in hidden.items()}, re.compile(rf"{nonce}[0-9]{{7}}")
        parts = (stand_in.sub(lambda found: names.get(found[0], ""), part) for part in pattern.split(text))
        return Rendered([(part, index % 2 == 1) for index, part in enumerate(parts)])


def check_source(source: object) -> None:
    """Refuse a template that a user gives, if no chat could work with it."""
    with _blaming_the_template():
        works = isinstance(source, str) and "messages" in SandboxedTemplate(source).names
    if not works:
        raise bad_field("chat_template", source, "must be the text of a Jinja template that uses messages")


@contextmanager
def _blaming_the_template() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error)[:500] or type(error).__name__
        raise RequestError(f"the chat template failed: {cause}", param="messages") from None


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    return [_map_strings(item, change) for item in value] if isinstance(value, list | tuple) else value
