"""Finding out whether a prompt holds every text of a chat.

Searching the prompt is not enough, since a result such as "2" is found in any. So the template also renders the chat's
skeleton, in which a number that occurs nowhere else stands for each text. The skeleton shows what a template drops for
its place, and the search what it drops for its words.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

from trimtab.errors import brief
from trimtab.text.conversation import split_thought
from trimtab.text.messages import Message, MessageCall

_FIRST_NUMBER = 48151623 * 10**8
_NUMBER = re.compile("48151623[0-9]{8}")
_WORD = re.compile(r"\w+")


class Skeleton:
    """`source` is the template's. A word that it holds is one that it may act on and remove, such as /no_think."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._values: dict[str, object] = {}  # By the number that stands for each.
        self._sought: dict[str, str] = {}  # By each text, the part of it that a prompt must hold.
        self._orders: list[list[str]] = []  # Numbers that must come in this order.

    @cached_property
    def _sources_words(self) -> set[str]:
        return set(_WORD.findall(self._source))

    def of_text(self, text: str, sought: str | None = None) -> str:
        if not text.strip():
            return text
        self._sought[text] = text if sought is None else sought
        return self._number_for(text)

    def of_value(self, value: Any) -> Any:
        """Of JSON. What is empty, zero or boolean stays, since a template may test for that; its key stands for it."""
        if isinstance(value, str):
            return self.of_text(value)
        if isinstance(value, Mapping):
            return {self.of_text(key): self.of_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.of_value, value))
        return int(self._number_for(value)) if value and value is not True else value

    def of_messages(self, messages: Sequence[Message], reasoning_markers: Sequence[str]) -> list[Message]:
        """Their results are tied. Past reasoning is the template's to drop, so nothing stands for it."""
        skeleton = []
        names: dict[str, str] = {}  # By the call's id.
        results = []
        for message in messages:
            _, answer = split_thought(message, reasoning_markers)
            # A template may know reasoning by other markers too, but that comes before the answer's last word.
            sought = "".join(_WORD.findall(answer[-100:])[-1:]) if message["role"] == "assistant" else answer
            bare: Message = {**message, "content": self.of_text(answer, sought)}
            if message.get("reasoning_content"):
                bare["reasoning_content"] = "thought"
            if "tool_call_id" in message:
                bare["name"] = names[message["tool_call_id"]]
                results.append(bare["content"])
                self._orders.append([bare["name"], bare["content"]])
            elif "name" in message:
                bare["name"] = self.of_text(message["name"])
            if "tool_calls" in message:
                bare["tool_calls"] = list(map(self._of_call, message["tool_calls"]))
                names |= {call["id"]: call["function"]["name"] for call in bare["tool_calls"]}
            skeleton.append(bare)
        self._orders += [list(names.values()), results]
        return skeleton

    def fault(self, skeletons_prompt: str) -> str | None:
        """What the template does wrong with the skeleton, in words."""
        places: dict[str, int] = {}
        for found in _NUMBER.finditer(skeletons_prompt):
            places.setdefault(found[0], found.start())
        for number, value in self._values.items():
            if number not in places:
                return f"leaves out {brief(value)}"
        for order in self._orders:
            for earlier, later in pairwise(number for number in order if number in places):
                if places[earlier] > places[later]:
                    return f"puts {brief(self._values[later])} before {brief(self._values[earlier])}"
        return None

    def damaged(self, prompt: str) -> list[str]:
        """The texts that the real prompt lacks, in whole or in part."""
        changed = []
        place = 0  # Texts mostly come in order, so each search begins where the last one ended.
        for text, sought in self._sought.items():
            forms = (sought.strip(), json.dumps(sought.strip(), ensure_ascii=False)[1:-1])
            places = (prompt.find(form, start) for start in (place, 0) for form in forms)
            if (found := next((each for each in places if each >= 0), None)) is None:
                changed.append(text)
            else:
                place = found
        lowered = prompt.lower() if changed else ""
        return [text for text in changed if not self._has_words(self._sought[text], lowered)]

    def _of_call(self, call: MessageCall) -> MessageCall:
        name = self.of_text(call["function"]["name"])
        return {**call, "function": {"name": name, "arguments": self.of_value(call["function"]["arguments"])}}

    def _number_for(self, value: object) -> str:
        number = str(_FIRST_NUMBER + len(self._values))
        self._values[number] = value
        return number

    def _has_words(self, text: str, lowered_prompt: str) -> bool:
        """In their order. A template may escape a text, indent it, or put it in another case."""
        place = 0
        for word in _WORD.findall(text):
            if word not in self._sources_words:
                form = word.lower()
                if (found := lowered_prompt.find(form, place)) < 0:
                    form = json.dumps(word)[1:-1].lower()
                    found = lowered_prompt.find(form, place)
                if found < 0:
                    return False
                place = found + len(form)
        return True
