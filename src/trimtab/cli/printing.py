"""Showing a reply in the terminal as it comes."""

from __future__ import annotations

import re
import sys

from rich.console import Console

from trimtab.apis.openai.replies import ChatReply
from trimtab.apis.reply import compact
from trimtab.core.events import Finish, Result
from trimtab.errors import RequestError
from trimtab.knobs import Knobs
from trimtab.local.stream import Stream

_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")  # A model's text must not drive the terminal.


def check_printable(knobs: Knobs, *, as_json: bool) -> None:
    if not as_json and (knobs.logprobs is not None or knobs.trace):
        raise RequestError("--logprobs and --trace need --json, since plain text has no place for them")


class Printer:
    def __init__(self, model: str, *, as_json: bool, tells_seed: bool) -> None:
        self._model = model
        self._tells_seed = tells_seed
        self._as_json = as_json
        self._aside = Console(stderr=True, style="dim", markup=False, highlight=False, emoji=False, soft_wrap=True)

    def check(self, knobs: Knobs) -> None:
        check_printable(knobs, as_json=self._as_json)

    def show(self, stream: Stream) -> Result:
        """The first choice streams, and any others follow it."""
        with stream:
            if self._as_json:
                print(compact(ChatReply(self._model).whole([stream.result()])))
                return stream.result()
            for warning in stream.warnings:
                self._aside.print(f"warning: {warning}")
            for delta in stream:
                if delta.choice == 0:
                    self._write(delta.reasoning, delta.text)
            result = stream.result()
        self._write("", "\n")
        for index, choice in enumerate(result.choices[1:], 2):
            self._aside.print(f"--- choice {index}")
            self._write(choice.reasoning, choice.text + "\n")
        notes = []
        if self._tells_seed:
            notes.append(f"seed {result.seed}")
        if sys.stderr.isatty():
            notes.append(_speed(result.choices[0].finish))
        if result.finish_reason == "length":
            notes.append("cut short by the length limit")
        if notes:
            self._aside.print(f"[{'; '.join(notes)}]")
        return result

    def _write(self, reasoning: str, text: str) -> None:
        if reasoning:
            self._aside.print(_CONTROL.sub("�", reasoning), end="")
        if sys.stdout.isatty():
            text = _CONTROL.sub("�", text)
        print(text, end="", flush=True)


def _speed(finish: Finish) -> str:
    """The first token comes with the prompt, and so is not timed."""
    if finish.tokens <= 1:
        return "1 token" if finish.tokens else "no token"
    return f"{finish.tokens} tokens at {(finish.tokens - 1) / finish.seconds:.1f} tokens/s"
