"""JSON schemas of the fields that are not knobs, for the OpenAPI document."""

from trimtab.dialects.route import Json


def list_of(item: Json) -> Json:
    return {"type": "array", "items": item}


def object_of(**properties: Json) -> Json:
    return {"type": "object", "properties": properties}


TEXT: Json = {"type": "string"}
FLAG: Json = {"type": "boolean"}
OBJECT: Json = {"type": "object"}
COUNT: Json = {"type": "integer", "minimum": 0}
IDS = list_of(COUNT)
PROMPTS: Json = {"anyOf": [TEXT, IDS, list_of({"anyOf": [TEXT, IDS]})]}
_ROLE = {"enum": ["system", "developer", "user", "assistant", "tool"]}
MESSAGES = list_of(object_of(role=_ROLE, content=TEXT) | {"required": ["role"]})
ENVELOPE = {"model": TEXT, "stream": FLAG}
TOOLS: dict[str, Json] = {"tools": list_of(OBJECT), "tool_choice": {"anyOf": [TEXT, OBJECT]}}
