"""Anthropic's kinds of tool. Those that it defines for a client to run come without a schema, so they get one here."""

from __future__ import annotations

from typing import Any, Literal, Required, TypeAlias

from typing_extensions import TypedDict

from trimtab.apis.body import Json, OtherKind
from trimtab.apis.tools import INTEGER, TEXT, OfferedTools, described, object_schema


class ClientTool(TypedDict, total=False):
    type: Literal["custom"]
    name: Required[str]
    description: str
    input_schema: Json
    input_examples: list[Json]
    strict: bool
    defer_loading: bool
    cache_control: Any
    eager_input_streaming: Any
    allowed_callers: Any


AnthropicTool: TypeAlias = ClientTool | OtherKind


def _file_tool(name: str, purpose: str, inserted: str, **more_commands: str) -> Json:
    """`inserted` is the parameter that holds the text to insert."""
    commands = {
        "view": "show the file or folder at path, or the lines in view_range",
        "create": "write file_text to path",
        "str_replace": "replace the one old_str in path with new_str",
        "insert": f"add {inserted} to path, after the line insert_line",
        **more_commands,
    }
    texts = ["path", "file_text", "old_str", "new_str", inserted, *(("old_path", "new_path") * ("rename" in commands))]
    schema = object_schema(
        "command",
        command={"type": "string", "enum": list(commands)},
        **dict.fromkeys(texts, TEXT),
        insert_line=INTEGER,
        view_range={"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 2},
    )
    description = "\n".join([purpose, *(f"{command}: {effect}" for command, effect in commands.items())])
    return {"name": name, "description": description, "input_schema": schema}


_EDITS = "View and edit text files."
_BASH = {
    "name": "bash",
    "description": "Run a command in a bash shell, which keeps its state between calls.",
    "input_schema": object_schema("command", command=TEXT, restart={"type": "boolean"}),
}
_FIRST_EDITOR = _file_tool("str_replace_editor", _EDITS, "new_str", undo_edit="take back the last edit of path")
_DEFINED: dict[str, Json] = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "text_editor_20241022": _FIRST_EDITOR,
    "text_editor_20250124": _FIRST_EDITOR,
    "text_editor_20250429": _file_tool("str_replace_based_edit_tool", _EDITS, "new_str"),
    "text_editor_20250728": _file_tool("str_replace_based_edit_tool", _EDITS, "insert_text"),
    "memory_20250818": _file_tool(
        "memory",
        "Keep notes that outlast this conversation, as files under /memories.",
        "insert_text",
        delete="remove path",
        rename="move old_path to new_path",
    ),
    "wait_20261101": {
        "name": "wait",
        "description": "Wait until a call that is still running has a result.",
        "input_schema": object_schema(timeout_seconds=INTEGER),
    },
}
_FAMILIES = tuple({kind.rstrip("0123456789") for kind in _DEFINED})
# Claude Code sends this one until a search has found a real one. It may never be called, and would defeat the cache.
_PLACEHOLDER = "DeferredToolPlaceholder"


def offer(offered: OfferedTools, place: str, tool: Any, *, replacing: bool = False) -> None:
    kind = tool.get("type", "custom")
    if kind != "custom" and kind not in _DEFINED:
        offered.skip(place, tool, for_client=kind.startswith(_FAMILIES))
        return
    if tool.get("name") == _PLACEHOLDER and tool.get("defer_loading"):
        return
    tool = _DEFINED.get(kind, {}) | tool
    extras = {"Examples": tool.get("input_examples"), "Most seconds": tool.get("max_wait_seconds")}
    function = {
        "name": tool["name"],
        "description": described(tool.get("description"), **extras),
        "parameters": tool.get("input_schema"),
        "strict": tool.get("strict"),
    }
    (offered.update if replacing else offered.add)(place, function, deferred=bool(tool.get("defer_loading")))
