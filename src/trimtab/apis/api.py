"""`Api`: all that Trimtab knows of one dialect, for use without a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from trimtab.apis.body import Body
from trimtab.apis.dialect import Dialect
from trimtab.apis.prompts import kind_of
from trimtab.apis.route import Call, ServedModel
from trimtab.apis.target import Target
from trimtab.core.request import Prompt, Request
from trimtab.errors import RequestError, brief
from trimtab.knobs import Knobs

_NO_MODEL = ServedModel("")
_STAND_INS = {"messages": [{"role": "user", "content": " "}]}


class Asked(NamedTuple):
    """A body, read. If it held no prompt, `prompts` is 0 and `request` has a stand-in."""

    request: Request
    prompts: int
    stream: bool

    @property
    def knobs(self) -> Knobs:
        return self.request.knobs

    @property
    def defaults(self) -> Knobs:
        return self.request.defaults

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.request.all_warnings


@dataclass(frozen=True)
class Api:
    """`readers` are the API's routes, by the field that holds the prompt; the last reads a body that has none."""

    dialect: Dialect
    readers: Mapping[str, Callable[[Body, ServedModel], Call]]
    targets: tuple[Target, ...]  # The first is for knobs without a prompt.

    @property
    def name(self) -> str:
        return self.dialect.name

    @property
    def title(self) -> str:
        return self.targets[0].title

    def read(self, body: Mapping[str, Any]) -> Asked:
        """Read a request as its route would. Without a prompt, knobs that the API nests may also come bare."""
        if not isinstance(body, Mapping) or not all(isinstance(key, str) for key in body):
            raise RequestError(f"a request must be an object, not {brief(body)}")
        key = next((key for key in self.readers if body.get(key) is not None), None)
        if key is not None:
            call = self.readers[key](Body(body), _NO_MODEL)
            return Asked(call.requests[0], len(call.requests), call.stream)
        key, holder = [*self.readers][-1], self.dialect.knobs_in
        if holder and holder not in body:
            outer = {"model", "stream", *self.dialect.outer}
            inner = {name: value for name, value in body.items() if name not in outer}
            body = {name: value for name, value in body.items() if name in outer} | {holder: inner}
        call = self.readers[key](Body({**body, key: _STAND_INS.get(key, " ")}), _NO_MODEL)
        return Asked(call.requests[0], 0, body.get("stream") is True)

    def target(self, path: str) -> Target:
        return {target.path: target for target in self.targets}[path]

    def target_for(self, prompt: Prompt) -> Target:
        """The first route that takes this kind of prompt, or else the first that takes text."""
        kinds = (kind_of(prompt), "prompt")
        return next((target for kind in kinds for target in self.targets if kind in target.parts), self.targets[0])
