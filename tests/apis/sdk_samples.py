"""Values of the SDKs' own types, with every field filled and every member of every union among them."""

import base64
import re
import types
import typing
from itertools import count
from typing import get_args, get_origin

import pydantic
from typing_extensions import get_type_hints, is_typeddict

MARKER = re.compile(r"mark\d+x")
_NUMBERS = count()
# Strings that are nothing for a model to read: what ties items together, and what only their service can use.
_NOT_TEXT = re.compile(
    r"(.*_)?id|signature|fingerprint|encrypted_.*|container|(file|image|audio)_url"
    r"|cache_control|caller|citations|annotations|logprobs|environment"
)
# The same, in one type only.
_NOT_TEXT_IN = {
    "data": ("redacted_thinking", "base64", "InputAudio"),
    "url": ("url", "image", "ImageURL"),
    "result": ("image_generation_call",),
    "toolset_name": ("tool_result",),  # Its call has it.
    "schema": ("json_schema",),  # It is a knob, which constrains the reply.
    "model": ("BetaFallbackInfoParam",),
    "trigger": ("fallback",),
    "images": ("Message",),
    "role": ("Message",),
}


def samples(annotation, unread=(), key="", is_text=True):
    """Each text is a marker of its own, but for those within an object whose type is among `unread`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        # A reply's own classes are there so that it can be sent back, and have the fields of these.
        has_dicts = any(map(is_typeddict, arguments))
        options = [each for each in arguments if each is not type(None) and not (has_dicts and _is_model(each))]
        return [sample for option in options for sample in samples(option, unread, key, is_text)]
    if origin is typing.Literal:
        return list(arguments if key in ("type", "role", "execution", "status", "syntax") else arguments[-1:])
    if key in ("parameters", "input_schema", "output_schema", "schema"):
        return [{"type": "object", "properties": {"a": {"type": "string", "description": _text(is_text)}}}]
    if annotation is object or (origin and len(arguments) == 2):
        return [{"a": _text(is_text)}]
    if origin:
        is_list = issubclass(origin, typing.Iterable) and arguments[0] is not bytes
        return [[sample] for sample in samples(arguments[0], unread, key, is_text)] if is_list else []
    if is_typeddict(annotation) or _is_model(annotation):
        return _objects(annotation, unread, is_text)
    if annotation is str and key == "file_data":
        return ["data:text/plain;base64," + base64.b64encode(_text(is_text).encode()).decode()]
    return [_text(is_text)] if annotation is str else {bool: [False, True], int: [1], float: [0.5]}.get(annotation, [])


def markers_in(value):
    if isinstance(value, dict | list):
        return [
            marker for item in (value.values() if isinstance(value, dict) else value) for marker in markers_in(item)
        ]
    if isinstance(value, str) and value.startswith("data:"):
        value = base64.b64decode(value.partition(",")[2]).decode()
    return MARKER.findall(str(value))


def _objects(annotation, unread, is_text):
    if _is_model(annotation):
        hints = {name: field.annotation for name, field in annotation.model_fields.items()}
    else:
        hints = get_type_hints(annotation)
    kinds = [annotation.__name__, *(each for each in get_args(hints.get("type")) if isinstance(each, str))]
    is_text = is_text and not any(unread and re.fullmatch(unread, kind) for kind in kinds)
    fields = {}
    for key, hint in hints.items():
        is_opaque = _NOT_TEXT.fullmatch(key) or set(kinds) & set(_NOT_TEXT_IN.get(key, ()))
        fields[key] = samples(hint, unread, key, is_text and not is_opaque)
    fields = {key: options for key, options in fields.items() if options}
    most = max(map(len, fields.values()), default=1)
    return [{key: options[index % len(options)] for key, options in fields.items()} for index in range(most)]


def _is_model(annotation):
    return isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel)


def _text(is_text):
    return f"mark{next(_NUMBERS)}x" if is_text else "plain"
