"""The tools that a body offers, in whatever form its API has them."""

from __future__ import annotations

import re
from collections.abc import Collection

from trimtab.apis.body import Body, Json
from trimtab.errors import RequestError, bad_field, brief
from trimtab.text.tools import Toolset


class OfferedTools:
    """Gathers functions, and remembers where each stood, so that an error names the place in the caller's own body.

    `schema_key` is the API's name for a function's parameters.
    """

    def __init__(self, body: Body, schema_key: str = "parameters") -> None:
        self._body = body
        self._schema_key = schema_key
        self._functions: list[tuple[str, Json]] = []
        self._skipped: list[object] = []

    def add(self, place: str, function: Json) -> None:
        self._functions.append((place, function))

    def skip(self, kind: object) -> None:
        """A tool that the API's own service would run, such as a web search."""
        self._skipped.append(kind)

    def keep_only(self, names: Collection[object]) -> None:
        self._functions = [(place, function) for place, function in self._functions if function.get("name") in names]

    def toolset(self, choice: object = None, parallel: bool | None = None) -> Toolset | None:
        """`choice` is in OpenAI's form."""
        if self._skipped:
            if isinstance(choice, dict) and choice.get("type") in self._skipped:
                raise bad_field("tool_choice", choice, "asks for a kind of tool that Trimtab does not have")
            kinds = brief(sorted(set(map(str, self._skipped))))[1:-1]
            self._body.warnings.append(f"tools of the type {kinds} were skipped, since Trimtab does not have them")
        tools = [{"type": "function", "function": function} for _, function in self._functions]
        try:
            return Toolset.checked(tools, choice, parallel)
        except RequestError as error:
            raise RequestError(self._relocated(str(error)), param=self._relocated(error.param or "")) from None

    def _relocated(self, text: str) -> str:
        def own_place(match: re.Match[str]) -> str:
            place, _ = self._functions[int(match[1])]
            return f"{place}.{self._schema_key}" if match[2] else place

        return re.sub(r"^tools\[(\d+)\]\.function(\.parameters)?", own_place, text)
