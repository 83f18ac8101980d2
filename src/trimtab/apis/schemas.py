"""JSON schemas of the fields that are not knobs, for the OpenAPI document."""

from trimtab.apis.route import Json
from trimtab.core.messages import ROLES, TEXT_PARTS
from trimtab.text.tools import AUTO, NAME, NONE, REQUIRED


def list_of(item: Json, least: int = 0) -> Json:
    return {"type": "array", "items": item} | ({"minItems": least} if least else {})


def object_of(*required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})


def any_of(*schemas: Json) -> Json:
    return {"anyOf": list(schemas)}


TEXT: Json = {"type": "string"}
FLAG: Json = {"type": "boolean"}
OBJECT: Json = {"type": "object"}
COUNT: Json = {"type": "integer", "minimum": 0}
IDS = list_of(COUNT, least=1)
PROMPTS = any_of(TEXT, IDS, list_of(any_of(TEXT, IDS), least=1))
_CONTENT = any_of(TEXT, list_of(object_of("type", "text", type={"enum": list(TEXT_PARTS)}, text=TEXT)))
MESSAGE = any_of(
    object_of("role", "content", role={"enum": list(ROLES)}, content=_CONTENT),
    object_of("role", role={"const": "assistant"}, content={"type": "null"}),
)
MESSAGES = list_of(MESSAGE, least=1)
ENVELOPE = {"model": TEXT, "stream": FLAG}
FUNCTION = object_of("name", name=TEXT | {"pattern": f"^{NAME}$"}, description=TEXT, parameters=OBJECT)
TOOLS = list_of(object_of("function", type={"const": "function"}, function=FUNCTION))
TOOL_CHOICE = any_of({"enum": [AUTO, NONE, REQUIRED]}, OBJECT)
