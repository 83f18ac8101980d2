"""What a response format says to the model. Its schema is a knob, which constrains the reply and is not shown."""

from __future__ import annotations

from trimtab.core.messages import checked_messages
from trimtab.text.messages import Message


def format_description(form: object) -> str | None:
    """A name alone says nothing, and nearly every client sends one, so it comes only with a description."""
    holder = form.get("json_schema") or form if isinstance(form, dict) else None
    if not isinstance(holder, dict) or not holder.get("description"):
        return None
    name = f" {holder['name']}" if holder.get("name") else ""
    return f"Reply in the JSON format{name}: {holder['description']}"


def with_instruction(messages: list[Message], instruction: str | None) -> list[Message]:
    """It ends the system prompt."""
    if not instruction:
        return messages
    first, *rest = messages
    [own] = checked_messages([{"role": "system", "content": instruction}])
    if first["role"] not in ("system", "developer"):
        return [own, *messages]
    return [{**first, "content": f"{first['content']}\n\n{own['content']}"}, *rest]
