"""Rendering messages with a model's chat template, so that only the template can write markers."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property, partial
from typing import Any, NamedTuple

from trimtab.errors import RequestError, bad_field
from trimtab.text.clock import Clock
from trimtab.text.conversation import split_thought
from trimtab.text.formats.description import MARKER
from trimtab.text.messages import Message
from trimtab.text.picture_marks import split_at
from trimtab.text.sandbox import RunawayError, SandboxedTemplate
from trimtab.text.tokenizer import Tokenizer, alternation

_PROBES_DATE = "2025-01-31"  # Probes are compared with each other, so no time may pass between them.


class TemplateError(RequestError):
    """The template fails a chat as it is arranged. It may take another arrangement."""


class RenderedChat(NamedTuple):
    """A prompt in parts, each with whether the markers in it are the template's own."""

    parts: list[tuple[str, bool]]
    ordinary_markers: Collection[int] = ()

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.parts)

    def tokens(self, tokenizer: Tokenizer, pictures: Mapping[str, Sequence[int]] = {}) -> list[int]:
        """`pictures` has the tokens that stand for each, by its mark."""
        tokens: list[int] = []
        for part, own in self.parts:
            for text in split_at(pictures, part):
                if text in pictures:
                    tokens += pictures[text]
                elif own:
                    tokens += tokenizer.encode(text, parse_special=True)
                else:
                    tokens += tokenizer.avoiding(tokenizer.encode(text), self.ordinary_markers)
        return tokenizer.start(tokens)


class ChatTemplate:
    """A template that cannot be compiled fails only the chats, since a model can do without it."""

    def __init__(self, source: str, tokenizer: Tokenizer, token_names: Mapping[str, str]) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._token_names = token_names

    def with_source(self, source: str) -> ChatTemplate:
        return ChatTemplate(source, self._tokenizer, self._token_names)

    def uses(self, variable: str) -> bool:
        return variable in self._template.names

    def probe(self, variables: Mapping[str, Any]) -> str:
        """Its text for some variables, or nothing if it fails. It is no prompt: any marker in them is kept."""
        try:
            return self._run({"add_generation_prompt": True, **deepcopy(dict(variables))}, Clock(_PROBES_DATE))
        except RequestError:
            return ""

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        continue_final: bool = False,
        fit: Callable[[dict[str, Any], Callable[[Mapping[str, Any]], str]], str] = lambda context, run: run(context),
        reasoning_markers: Sequence[str] = (),
        verbatim: Collection[str] = (),
        clock: Clock | None = None,
    ) -> RenderedChat:
        """The prompt for the assistant's next turn, or for more of the last message.

        Markers in the arguments are swapped for stand-ins while the template runs, and so stay text. So are whole
        texts that are among `verbatim`. `fit` is given the variables and a way to run the template, and may add real
        markers. Templates find past reasoning by `reasoning_markers`, so the reasoning that begins an assistant's
        message keeps those, if they are no control tokens.
        """
        # Stand-ins are all digits, which no change of case or escaping alters.
        nonce = str(10**19 + secrets.randbelow(10**19))
        end = f"{nonce}9999999"
        stand_ins: dict[str, str] = {}

        def stand_in_for(text: str) -> str:
            return stand_ins.setdefault(text, f"{nonce}{len(stand_ins):07}")

        def hidden(value: Any, but: Collection[str] = ()) -> Any:
            def hide(marker: re.Match[str]) -> str:
                return (
                    marker[0] if marker[0] in but and marker[0] in self._ordinary_markers else stand_in_for(marker[0])
                )

            return _map_strings(
                value, lambda text: stand_in_for(text) if text in verbatim else self._markers.sub(hide, text)
            )

        def hidden_message(message: Message) -> Any:
            thought, answer = split_thought(message, reasoning_markers)
            rest = hidden({**message, "content": answer})
            for marker in reasoning_markers:  # Even one that is no token would be taken for the end of reasoning.
                if marker in rest["content"]:
                    rest["content"] = rest["content"].replace(marker, stand_in_for(marker))
            return rest | {"content": hidden(thought, but=reasoning_markers) + rest["content"]}

        with _blaming_the_template():
            context = hidden({**(variables or {}), "tools": list(tools) or None})
            context["messages"] = list(map(hidden_message, messages))
        if continue_final:
            context["messages"][-1]["content"] += end
        context.setdefault("add_generation_prompt", not continue_final)
        text, ended, _ = fit(context, partial(self._run, clock=clock or Clock())).partition(end)
        if continue_final and not ended:
            raise TemplateError("the chat template leaves out the message that was to be continued", param="messages")
        if not stand_ins:
            return RenderedChat([(text, True)])

        names = {number: name for name, number in stand_ins.items()}
        stand_in = re.compile(rf"{nonce}[0-9]{{7}}")
        parts = (stand_in.sub(lambda found: names.get(found[0], ""), part) for part in self._markers.split(text))
        marked = [(part, index % 2 == 1) for index, part in enumerate(parts)]
        return RenderedChat(marked, frozenset(self._ordinary_markers.values()))

    def _run(self, variables: Mapping[str, Any], clock: Clock) -> str:
        template = self._template
        supplied: dict[str, object] = {**self._token_names, "strftime_now": clock.read}
        # FireFunction's template is given the day and the tools as text.
        if self.uses("datetime") and "datetime" not in variables:
            supplied["datetime"] = clock.read("%b %d %Y")
        if self.uses("functions") and not self.uses("tools"):
            functions = [tool["function"] for tool in variables.get("tools") or ()]
            supplied["functions"] = json.dumps(functions, indent=4, ensure_ascii=False)
        with _blaming_the_template():
            return template.render({**supplied, **variables})

    @cached_property
    def _template(self) -> SandboxedTemplate:
        with _blaming_the_template():
            return SandboxedTemplate(self.source)

    @cached_property
    def _ordinary_markers(self) -> dict[str, int]:
        """Markers that are no control tokens in this vocabulary, so that any text which spells one becomes it."""
        tokenizer = self._tokenizer
        barred = (piece for piece in tokenizer.pieces if piece[:2] == b"<|" or piece[-2:] == b"|>")
        spellings = " ".join([self.source, *(piece.decode(errors="replace") for piece in barred if len(piece) > 4)])
        found = {marker: tokenizer.find(marker) for marker in MARKER.findall(spellings)}
        return {
            marker: token for marker, token in found.items() if token is not None and token not in tokenizer.special
        }

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        return alternation([*self._tokenizer.special_names, *self._ordinary_markers])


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
        kind = RequestError if isinstance(error, RunawayError) else TemplateError  # Another try would take as long.
        raise kind(f"the chat template failed: {cause}", param="messages") from None


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    return [_map_strings(item, change) for item in value] if isinstance(value, list | tuple) else value
