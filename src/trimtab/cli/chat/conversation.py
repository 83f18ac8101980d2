"""`Conversation`: a model's turns with one user, and the settings that may change between them."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.cli.printing import Printer
from trimtab.core.pictures import Picture
from trimtab.errors import RequestError
from trimtab.knobs import Knobs
from trimtab.knobs.knobs import fresh_seed
from trimtab.local.model import Model
from trimtab.local.stream import Stream

Message = dict[str, Any]


class _LastRequest(NamedTuple):
    """The last request that was accepted, even if its reply was cut off."""

    messages: list[Message]
    seed: int


def read_picture(path: Path) -> bytes:
    """At once, so that a fault is told under the file's name, and the file need not outlast the chat."""
    picture = Picture(path, str(path))
    picture.pixels()
    return picture.file


@dataclass
class Conversation:
    """Unless it `is_chat`, each text is a prompt of its own."""

    model: Model
    printer: Printer
    knobs: Knobs  # The user's, over the model's own.
    is_chat: bool
    system: str | None = None
    suffix: str | None = None
    lora: str | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # For the chat template.
    _history: list[Message] = field(default_factory=list)
    _pictures: list[bytes] = field(default_factory=list)  # For the next message.
    _last: _LastRequest | None = None

    @property
    def effective_knobs(self) -> Knobs:
        return self.knobs.over(self.model.planner.defaults)

    def attach(self, picture: bytes) -> None:
        if not (self.is_chat and self.model.sees):
            raise RequestError("a picture needs a chat with a model that can see")
        self._pictures.append(picture)

    def say(self, text: str) -> None:
        messages = [*self._history, {"role": "user", "content": text, "images": self._pictures}]
        stream = self._start(messages, self.knobs)
        self._pictures = []
        self._show(messages, stream)

    def again(self, *, same_seed: bool) -> None:
        """The new reply replaces the last."""
        if self._last is None:
            raise RequestError("there is no reply to make again yet")
        seed = self._last.seed if same_seed else fresh_seed()
        self._show(self._last.messages, self._start(self._last.messages, self.knobs.replace(seed=seed)))

    def clear(self) -> None:
        self._history = []
        self._pictures = []
        self._last = None

    def set_knobs(self, knobs: Knobs) -> None:
        """Knobs that are refused leave those in force as they were."""
        self.printer.check(knobs)
        self.model.planner.check(knobs)
        if self._last and knobs.seed is not None and knobs.seed != self.knobs.seed:
            self._last = self._last._replace(seed=knobs.seed)  # A seed that is set counts for `again` too.
        self.knobs = knobs

    def _show(self, messages: list[Message], stream: Stream) -> None:
        self._last = _LastRequest(messages, stream.seed)
        result = self.printer.show(stream)
        self._history = [*messages, {"role": "assistant", "content": result.text}]

    def _start(self, messages: list[Message], knobs: Knobs) -> Stream:
        if self.model.runtime.repeatability == "isolated":
            knobs = knobs.seeded()  # There, only a seed that is named gives its text again.
        if self.is_chat:
            system = [] if self.system is None else [{"role": "system", "content": self.system}]
            return self.model.stream_chat([*system, *messages], knobs, variables=self.variables, lora=self.lora)
        text = messages[-1]["content"]
        if self.suffix is None:
            return self.model.stream_complete(text, knobs, lora=self.lora)
        return self.model.stream_infill(text, self.suffix, knobs, lora=self.lora)
