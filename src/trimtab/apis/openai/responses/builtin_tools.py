"""The tools that OpenAI defines for a client to run. They come without a schema, and have items of their own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from trimtab.apis.body import Json
from trimtab.apis.tools import INTEGER, TEXT, object_schema

_TEXTS = {"type": "array", "items": TEXT, "minItems": 1}


class BuiltinTool(NamedTuple):
    """A function that is named as the tool's type is. A call to it is an item of the type `NAME_call`."""

    description: str
    parameters: Json
    arguments_key: str  # The item's field that holds the arguments.
    fixed_arguments: Mapping[str, object] = {}
    fixed_fields: Mapping[str, object] = {}

    def item_fields(self, arguments: Json) -> Json:
        return {**self.fixed_fields, self.arguments_key: {**self.fixed_arguments, **arguments}}


BUILTIN_TOOLS = {
    "shell": BuiltinTool(
        "Run shell commands, one after another.",
        object_schema("commands", commands=_TEXTS, timeout_ms=INTEGER),
        "action",
    ),
    "local_shell": BuiltinTool(
        "Run a program. The command is a list: the program, and then its arguments.",
        object_schema("command", command=_TEXTS, working_directory=TEXT, timeout_ms=INTEGER),
        "action",
        fixed_arguments={"type": "exec", "env": {}},
    ),
    "apply_patch": BuiltinTool(
        "Create, update or delete a file. To create one, begin each line of the diff with +. To update one, give hunks "
        "that open with the line @@, and whose lines begin with + to add, - to remove or a space to keep. "
        "To delete one, leave the diff empty.",
        object_schema(
            "type",
            "path",
            "diff",
            type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            path=TEXT,
            diff=TEXT,
        ),
        "operation",
    ),
    "tool_search": BuiltinTool(
        "Find more tools.",
        object_schema("query", query=TEXT),
        "arguments",
        fixed_fields={"execution": "client"},
    ),
}


def runs_on_client(tool: Json) -> bool:
    """Whether it is one of these, and not the same tool as OpenAI hosts it."""
    if tool["type"] == "tool_search":
        return tool.get("execution") == "client"
    environment = tool.get("environment")
    return tool["type"] in BUILTIN_TOOLS and not (isinstance(environment, dict) and environment.get("type") != "local")
