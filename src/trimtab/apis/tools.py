"""The tools that a body offers, in whatever form its API has them."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

from trimtab.apis.body import Body, Json
from trimtab.errors import RequestError, bad_field, brief
from trimtab.text.tools import Toolset

TEXT: Json = {"type": "string"}
INTEGER: Json = {"type": "integer"}
# How the types begin of the tools that an API's own service would run.
_HOSTED = (
    "web_",
    "file_search",
    "code_",
    "image_generation",
    "mcp",
    "tool_search",
    "advisor",
    "clock",
    "programmatic_",
)
_VISUAL = ("computer", "browser_toolset")  # A client runs these, and answers with screenshots.
_DEFINING = ("description", "parameters", "input_schema", "function", "tools")


class _OfferedFunction(NamedTuple):
    place: str
    function: Json
    deferred: bool


class OfferedTools:
    """Gathers functions, and remembers where each stood, so that an error names the place in the caller's own body.

    `schema_key` is the API's name for a function's parameters.
    """

    def __init__(self, body: Body, schema_key: str = "parameters") -> None:
        self._body = body
        self._schema_key = schema_key
        self._offers: dict[str, _OfferedFunction] = {}
        self._introduced: set[str] = set()
        self._withdrawn: set[str] = set()
        self._skipped: list[object] = []

    def add(self, place: str, function: Json, *, deferred: bool = False) -> None:
        """One that is `deferred` is shown where it is introduced; or, if it never is, with the others."""
        name = str(function.get("name"))
        if name in self._offers:
            raise bad_field(f"{place}.name", function.get("name"), "two tools have the same name")
        self._offers[name] = _OfferedFunction(place, function, deferred)

    def update(self, place: str, function: Json, *, deferred: bool = False) -> None:
        """A definition in the conversation, which replaces any earlier one of its name."""
        name = str(function["name"])
        if earlier := self._offers.get(name):
            deferred = earlier.deferred
            if earlier.function != function:
                self._introduced.discard(name)
        self._offers[name] = _OfferedFunction(place, function, deferred)
        self.restore([name])

    def introduce(self, name: str) -> str:
        """The text that stands where a search found the tool: its definition, unless the model has been shown that."""
        if name not in self._offers or not self._offers[name].deferred or name in self._introduced:
            return name
        self._introduced.add(name)
        definition = {key: value for key, value in self._offers[name].function.items() if value is not None}
        return f"You can call this tool: {json.dumps(definition, ensure_ascii=False)}"

    def withdraw(self, names: Iterable[str]) -> None:
        self._withdrawn.update(names)

    def restore(self, names: Iterable[str]) -> None:
        self._withdrawn.difference_update(names)

    def keep_only(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self._offers and name not in self._skipped:
                raise bad_field("tool_choice", name, f"must name one of the tools, which are {brief([*self._offers])}")
        self.withdraw(self._offers.keys() - names)

    def skip(self, place: str, tool: Json, *, for_client: bool = False) -> None:
        """A tool that cannot be offered. Only one that the caller neither defines nor runs can be done without."""
        kind = tool["type"]
        if kind.startswith(_VISUAL):
            raise bad_field(f"{place}.type", kind, "is a computer or a browser, which cannot be offered to the model")
        is_defined = not kind.startswith(_HOSTED) and any(tool.get(key) for key in _DEFINING)
        if for_client or is_defined or tool.get("execution") == "client":
            raise bad_field(f"{place}.type", kind, "is not a kind of tool that can be offered to the model")
        self._skipped.append(kind)

    def toolset(self, choice: object = None, parallel: bool | None = None) -> Toolset | None:
        """`choice` is in OpenAI's form."""
        if self._skipped:
            if isinstance(choice, dict) and choice.get("type") in self._skipped:
                raise bad_field("tool_choice", choice, "asks for a kind of tool that Trimtab does not have")
            kinds = brief(sorted(set(map(str, self._skipped))))[1:-1]
            self._body.warnings.append(f"tools of the type {kinds} were skipped, since Trimtab does not have them")
        offers = [offer for name, offer in self._offers.items() if name not in self._withdrawn]

        def own_place(match: re.Match[str]) -> str:
            place = offers[int(match[1])].place
            return f"{place}.{self._schema_key}" if match[2] else place

        def relocated(text: str) -> str:
            return re.sub(r"^tools\[(\d+)\]\.function(\.parameters)?", own_place, text)

        try:
            toolset = Toolset.checked([{"function": offer.function} for offer in offers], choice, parallel)
        except RequestError as error:
            raise RequestError(relocated(str(error)), param=relocated(error.param or "")) from None
        return toolset and replace(toolset, introduced=frozenset(self._introduced))


def described(*paragraphs: object, **data: object) -> str | None:
    """A function's description, with what its API keeps in fields that no chat template reads."""
    labelled = [f"{label}: {json.dumps(value, ensure_ascii=False)}" for label, value in data.items() if value]
    return "\n".join(str(text) for text in (*paragraphs, *labelled) if text) or None


def object_schema(*required: str, **properties: Json) -> Json:
    """The parameters of a tool that its API defines, and so does not send."""
    return {"type": "object", "properties": properties, "required": list(required)}
