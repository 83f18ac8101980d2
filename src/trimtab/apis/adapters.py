"""Which adapter a body asks for: by `model`, as in vLLM, or by the field that llama.cpp, SGLang or TGI has for it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Required

from typing_extensions import TypedDict

from trimtab.apis.body import Body, Json, at_least
from trimtab.apis.route import ServedModel
from trimtab.core.adapters import Adapter, adapter_named
from trimtab.errors import RequestError, bad_field, brief

_MOST_SCALE = 1e6


class _Scaled(TypedDict, total=False):
    id: Required[Annotated[int, at_least(0)]]
    scale: float
    path: Any


def take_adapter(fields: Mapping[str, Any], model: str | None, served: ServedModel) -> tuple[Json, Adapter | None]:
    """The body's other fields, and its adapter. `model` is the name that it gives, and `served` has adapters."""
    names = list(served.adapters)
    rest = dict(fields)
    asked = set()
    if model and not served.answers_to(model):
        if not (name := served.adapter_named(model)):  # The base model would be the wrong answer to a misspelling.
            message = f"the model {brief(model)} was not found; this server has {', '.join([served.name, *names])}"
            raise RequestError(message, param="model", code="model_not_found", status=404)
        asked.add(Adapter(name))
    if path := rest.pop("lora_path", None):
        asked.add(adapter_named(path, names, "lora_path"))
    if isinstance(parameters := rest.get("parameters"), dict) and parameters.get("adapter_id"):
        asked.add(adapter_named(parameters["adapter_id"], names, "parameters.adapter_id"))
        rest["parameters"] = parameters | {"adapter_id": None}
    for index, entry in enumerate(Body({}).check(rest.pop("lora", None) or [], list[_Scaled], "lora")):
        if entry["id"] >= len(names):
            raise bad_field(f"lora[{index}].id", entry["id"], "is not among those that /lora-adapters lists")
        if not abs(scale := entry.get("scale", 0)) <= _MOST_SCALE:
            raise bad_field(f"lora[{index}].scale", scale, f"must be within ±{_MOST_SCALE:.0f}")
        if scale:
            asked.add(Adapter(names[entry["id"]], float(scale)))
    if len(asked) > 1:
        raise RequestError("the request asks for several adapters or scales, and can have one", param="lora")
    return rest, next(iter(asked), None)
