"""A conversation that comes as items or blocks, gathered into a chat's messages."""

from __future__ import annotations

from dataclasses import dataclass, field

from trimtab.apis.body import Json
from trimtab.core.content import Content, holds_text, payload_of
from trimtab.core.messages import checked_messages
from trimtab.core.pictures import Picture
from trimtab.errors import bad_field, brief
from trimtab.text.messages import Message


@dataclass
class OpenMessage:
    role: str
    content: Content = field(default_factory=Content)
    thoughts: list[str] = field(default_factory=list)
    tool_calls: list[Json] = field(default_factory=list)
    tool_call_id: str | None = None
    name: str | None = None

    def as_chat_has_it(self) -> Json:
        return vars(self) | {"reasoning_content": "\n\n".join(self.thoughts) or None}


class MessageHistory:
    """Reasoning, text and calls come one by one, and join one message until it is closed or another role speaks."""

    def __init__(self) -> None:
        self.messages: list[OpenMessage] = []
        self.open: OpenMessage | None = None
        self._left_out: set[str] = set()

    def message(self, role: str) -> OpenMessage:
        if self.open is None or self.open.role != role:
            self.open = OpenMessage(role)
            self.messages.append(self.open)
        return self.open

    def close(self) -> None:
        self.open = None

    def think(self, reasoning: str, role: str = "assistant") -> None:
        if reasoning:
            self.message(role).thoughts.append(reasoning)

    def call(self, identity: object, name: str, arguments: object) -> None:
        self.message("assistant").tool_calls.append(
            {"id": identity, "function": {"name": name, "arguments": arguments}}
        )

    def answer(self, identity: object, content: Content, name: str | None = None) -> None:
        self.close()
        identity = identity if isinstance(identity, str) else None
        self.messages.append(OpenMessage("tool", content, tool_call_id=identity, name=name))

    def leave_out(self, item: Json, where: str) -> None:
        """The fate of any kind that a reader does not know. It may go only if it has nothing to say."""
        if holds_text(payload_of(item)):
            raise bad_field(f"{where}.type", item["type"], "holds text that cannot be shown to the model")
        self._left_out.add(str(item["type"]))

    def checked(self, warnings: list[str], pictures: list[Picture] | None) -> list[Message]:
        if self._left_out:
            kinds = brief(sorted(self._left_out))[1:-1]
            warnings.append(f"what has the type {kinds} held no text, and was left out of the conversation")
        return checked_messages([message.as_chat_has_it() for message in self.messages], warnings, pictures)


def flat_name(name: str, namespace: object) -> str:
    """A model knows no namespaces or servers, so a tool's name bears its own."""
    return f"{str(namespace).rstrip('_')}__{name}" if namespace else name
