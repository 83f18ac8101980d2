"""Writing a chat's messages as the turns that Anthropic takes."""

from __future__ import annotations

from collections.abc import Sequence

from trimtab.apis.body import Json
from trimtab.apis.pictures import written_content
from trimtab.apis.rows import Several
from trimtab.core.pictures import Picture
from trimtab.text.messages import Message

_NO_TEXT = "(empty)"  # For a user's turn that has none. It refuses a blank block, and a turn without a block.


def write_messages(messages: Sequence[Message]) -> Several:
    """All system messages become `system`, and neighbours of one role one turn. The user has the first."""
    turns: list[Json] = [{"role": "user", "content": []}]
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        blocks = _blocks_of(message)
        if message["role"] == "system" or (role == "assistant" and not blocks):
            continue
        if turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        turns[-1]["content"] += blocks
    for turn in turns:
        turn["content"] = turn["content"] or [{"type": "text", "text": _NO_TEXT}]
    system = "\n".join(message["content"] for message in messages if message["role"] == "system")
    return Several(system=system if system.strip() else None, messages=turns)


def _blocks_of(message: Message) -> list[Json]:
    """Past reasoning is left out, since Anthropic takes back only what it has signed."""
    content = written_content(message["content"], _image)
    if message["role"] == "tool":
        identity = message.get("tool_call_id", "call_0")
        return [
            {
                "type": "tool_result",
                "tool_use_id": identity,
                "content": _blocks(content) if isinstance(content, list) else content,
            }
        ]
    blocks = _blocks([{"type": "text", "text": content}] if isinstance(content, str) else content)
    for index, call in enumerate(message.get("tool_calls", ())):
        function = call["function"]
        identity = call.get("id", f"call_{index}")
        blocks.append({"type": "tool_use", "id": identity, "name": function["name"], "input": function["arguments"]})
    return blocks


def _blocks(parts: list[Json]) -> list[Json]:
    return [part for part in parts if part["type"] != "text" or part["text"].strip()]


def _image(picture: Picture) -> Json:
    media_type, data = picture.portable
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}
