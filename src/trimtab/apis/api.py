"""`Api`: all that Trimtab knows of one API."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from trimtab.apis.body import Body
from trimtab.apis.dialect import Dialect
from trimtab.apis.prompts import kind_of
from trimtab.apis.route import Call, Route, ServedModel
from trimtab.apis.upstream import Upstream
from trimtab.core.request import Prompt, Request
from trimtab.errors import RequestError, brief
from trimtab.knobs import Knobs

_NO_MODEL = ServedModel("")
_STAND_INS = {"messages": [{"role": "user", "content": " "}]}


class ParsedRequest(NamedTuple):
    """A body, read without a model. If it held no prompt, `prompts` is 0 and `request` has a stand-in."""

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
    # The routes that a request can be written for. The first is for knobs without a prompt.
    targets: tuple[Dialect, ...]
    # The handlers that read its bodies, by the field that holds the prompt. The last reads a body that has none.
    readers: Mapping[str, Callable[[Body, ServedModel], Call]]
    routes: tuple[Route, ...] = ()
    upstream: type[Upstream] | None = None
    # Whether a body that came without a route, as in a file, is this API's.
    recognises: Callable[[Mapping[str, Any]], bool] = lambda body: False

    @property
    def dialect(self) -> Dialect:
        return self.targets[0]

    @property
    def name(self) -> str:
        return self.dialect.name

    @property
    def title(self) -> str:
        return self.dialect.title

    def read(self, body: Mapping[str, Any], stages: tuple[str, ...] | None = None) -> ParsedRequest:
        """Read a request as its route would. Without a prompt, knobs that the API nests may also come bare."""
        if not isinstance(body, Mapping) or not all(isinstance(key, str) for key in body):
            raise RequestError(f"a request must be an object, not {brief(body)}")
        for key, handle in self.readers.items():
            if body.get(key) is not None:
                call = handle(Body(body, stages), _NO_MODEL)
                return ParsedRequest(call.requests[0], len(call.requests), call.stream)
        holder = self.dialect.knobs_in
        if holder and holder not in body:
            outer = {"model", "stream", *self.dialect.outer}
            inner = {name: value for name, value in body.items() if name not in outer}
            body = {name: value for name, value in body.items() if name in outer} | {holder: inner}
        key = list(self.readers)[-1]
        call = self.readers[key](Body({**body, key: _STAND_INS.get(key, " ")}, stages), _NO_MODEL)
        return ParsedRequest(call.requests[0], 0, body.get("stream") is True)

    def target(self, path: str) -> Dialect:
        return {target.path: target for target in self.targets}[path]

    def target_for(self, prompt: Prompt) -> Dialect:
        """The first route that takes this kind of prompt, or else the first that takes text."""
        kinds = (kind_of(prompt), "prompt")
        return next((target for kind in kinds for target in self.targets if kind in target.parts), self.targets[0])
