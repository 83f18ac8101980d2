"""YAML as JSON-like data, built from the parser's events so that nothing is guessed and aliases are bounded.

No loader does this, YAML 1.2's included: each silently reads `010`, `1_000` or `{top_p: 0,9}` as something.
"""

from __future__ import annotations

from typing import Any, NoReturn

import yaml

from trimtab.apis.settings.scalars import DECIMAL_COMMA, unquoted
from trimtab.errors import brief

_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_DEEPEST = 128
_LARGEST = 2_000_000  # Values and characters, counting an alias as what it stands for.


class StrictYaml:
    """Keys are always strings, as in JSON. What it refuses is a ValueError with the line, the key and the cause."""

    def __init__(self, text: str) -> None:
        self._events = yaml.parse(text, _PARSER)
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # Each with its size and its depth.
        self._path: list[str] = []
        self._size = self._deepest = 0

    def document(self) -> Any:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        value = self._value(next(self._events), 0) if next(starts, None) else None
        if second := next(starts, None):
            self._refuse(second, "a second document starts here; keep one to a file")
        return value

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self._refuse(event, f"*{event.anchor:.40} is an alias of nothing before it (for text, use quotes)")
            value, size, height = self._anchors[event.anchor]
            self._grow(event, size, depth + height)
            return value
        if event.tag:
            self._refuse(event, f"the tag {brief(event.tag)} is not read (for text, use quotes)")
        size_before = self._size
        deepest_before = self._deepest
        self._deepest = depth
        self._grow(event, 1 + len(getattr(event, "value", "")), depth)
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(event, depth + 1)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                value.append(self._value(item, depth + 1))
        else:
            value = self._scalar(event)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._size - size_before, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _mapping(self, start: yaml.MappingStartEvent, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        while not isinstance(key := next(self._events), yaml.MappingEndEvent):
            if not isinstance(key, yaml.ScalarEvent) or key.value == "<<":
                self._refuse(key, "a key must be plain text, and not a collection, an alias or <<")
            self._grow(key, len(key.value), depth)
            event = next(self._events)
            if start.flow_style and mapping and key.value.isdigit() and getattr(event, "value", None) == "":
                self._path.append(next(reversed(mapping)))  # {top_p: 0,9} parses as top_p: 0 and a key 9.
                self._refuse(key, DECIMAL_COMMA)
            self._path.append(key.value)
            if key.value in mapping:
                self._refuse(key, "appears twice; keep one")
            mapping[key.value] = self._value(event, depth)
            self._path.pop()
        return mapping

    def _scalar(self, event: yaml.ScalarEvent) -> object:
        if event.style:
            return event.value
        if not event.value and self._path:
            self._refuse(event, "has no value; write null to leave it out, and quote text that starts with #")
        try:
            return unquoted(event.value or "null")
        except ValueError as error:
            self._refuse(event, str(error))

    def _grow(self, event: yaml.Event, size: int, depth: int) -> None:
        self._size = self._size + size
        self._deepest = max(self._deepest, depth)
        if self._size > _LARGEST:
            self._refuse(event, "with its aliases written out, the file is too large")
        if depth > _DEEPEST:
            self._refuse(event, "is nested too deeply")

    def _refuse(self, event: yaml.Event, cause: str) -> NoReturn:
        line = event.start_mark.line + 1 if event.start_mark else "?"
        key = f"{'.'.join(self._path):.100}: " if self._path else ""
        raise ValueError(f"line {line}: {key}{cause}") from None
