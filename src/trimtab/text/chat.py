"""Rendering messages with a model's chat template, so that only the template can write control tokens."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from trimtab.errors import RequestError
from trimtab.text.messages import Message
from trimtab.text.tokenizer import Tokenizer


class Rendered(NamedTuple):
    text: str
    tokens: list[int]


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


# A template arrives with the model, so it is a stranger's code.
_SANDBOX = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer, token_names: Mapping[str, str]) -> None:
        self.source, self._tokenizer, self._token_names = source, tokenizer, token_names

    @cached_property
    def knows_tools(self) -> bool:
        return re.search(r"\{[{%][^}]*\btools\b", self.source) is not None

    @cached_property
    def _template(self) -> jinja2.Template:
        # transformers marks what the assistant wrote with a block that means nothing outside training.
        source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", self.source)
        return _SANDBOX.from_string(re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source))

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        continue_final: bool = False,
    ) -> Rendered:
        """The prompt for the assistant's next turn, or for more of the last message."""
        pattern, nonce = self._tokenizer.special_pattern, secrets.token_hex(8)
        hidden: list[str] = []

        def hide(name: re.Match[str]) -> str:
            hidden.append(name[0])
            return f"{nonce}x{len(hidden) - 1}x"

        def reveal(text: str) -> str:
            return re.sub(rf"{nonce}x(\d+)x", lambda stand_in: hidden[int(stand_in[1])], text)

        given = {**(variables or {}), "messages": list(messages), **({"tools": list(tools)} if tools else {})}
        context = _map_strings(given, lambda text: pattern.sub(hide, text))
        if continue_final:
            context["messages"][-1]["content"] += f"{nonce}end"
        try:
            text = self._template.render(
                {"tools": None, **context, **self._token_names, "add_generation_prompt": not continue_final}
            )
        except Exception as error:  # Whatever the template's own code runs into.
            raise RequestError(f"the chat template failed: {error}", param="messages") from None
        text = text.partition(f"{nonce}end")[0]

        if not hidden:
            return Rendered(text, self._tokenizer.start(self._tokenizer.encode(text, parse_special=True)))
        parts = enumerate(pattern.split(text))  # Every second part is a control token.
        tokens = [
            t for index, part in parts for t in self._tokenizer.encode(reveal(part), parse_special=index % 2 == 1)
        ]
        return Rendered(reveal(text), self._tokenizer.start(tokens))


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    return [_map_strings(item, change) for item in value] if isinstance(value, list | tuple) else value
