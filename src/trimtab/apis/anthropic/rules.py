"""What Anthropic's own service refuses, and other servers of its API do not: some schemas, and fields side by side."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from trimtab.apis.body import Json
from trimtab.apis.rows import Caveat, approximate, impossible
from trimtab.apis.schemas import ANNOTATIONS, FORMATS, STRUCTURE, describe_instead, has_type, subschemas
from trimtab.knobs.frozen import thaw

LEAST_BUDGET = 1024
_LEAST_TOP_P = 0.95  # While it thinks.
_KEYWORDS = {*ANNOTATIONS, *STRUCTURE, "allOf", "pattern"}


def taken_schema(schema: Mapping[str, Any]) -> Json:
    """Objects are closed, and what it would refuse is only described."""
    written: Json = thaw(schema)
    for each in subschemas(written):
        if "oneOf" in each and "anyOf" not in each:
            each["anyOf"] = each.pop("oneOf")
        describe_instead(each, _is_refused)
        if has_type(each, "object"):
            each["additionalProperties"] = False
    return written


def is_enforced(schema: Mapping[str, Any]) -> bool:
    return not any(_is_refused(*entry) for each in subschemas(thaw(schema)) for entry in each.items())


def has_free_object(schema: Mapping[str, Any]) -> bool:
    """One that would have to be empty, if it were closed."""
    objects = (each for each in subschemas(thaw(schema)) if has_type(each, "object"))
    return any(not each.get("properties") and each.get("additionalProperties") is not False for each in objects)


def _is_refused(keyword: str, value: object) -> bool:
    if keyword == "format":
        return value not in (*FORMATS, "uri")
    if keyword == "minItems":
        return value not in (0, 1)
    return keyword not in _KEYWORDS


def reconcile(body: Json) -> Iterator[tuple[str, Caveat]]:
    """Take out of a body what it refuses beside the rest, and name each knob or part that is lost."""
    prefill = _prefill(body)
    if prefill and prefill["text"][-1].isspace():
        prefill["text"] = prefill["text"].rstrip()
        yield "continue_final_message", approximate("continues from before the whitespace at the message's end")
    if _thinks(body) and (obstacle := _obstacle_to_thinking(body)):
        del body["thinking"]
        yield "thinking", approximate(f"does not think {obstacle}")
    if _thinks(body):
        yield from _settle_thinking(body)
    if "top_p" in body and body.get("temperature") == 1:
        del body["temperature"]
    elif "top_p" in body and "temperature" in body:
        del body["top_p"]
        yield "top_p", impossible("takes temperature or top_p, and not both")


def _thinks(body: Json) -> bool:
    return body.get("thinking", {}).get("type") in ("enabled", "adaptive")


def _prefill(body: Json) -> Json | None:
    """The block that it is to continue."""
    if "messages" not in body or body["messages"][-1]["role"] != "assistant":
        return None
    block: Json = body["messages"][-1]["content"][-1]
    return block if block["type"] == "text" else None


def _obstacle_to_thinking(body: Json) -> str | None:
    if body.get("tool_choice", {}).get("type") in ("any", "tool"):
        return "before a call that is forced"
    if _prefill(body):
        return "where it continues a message"
    if body["thinking"]["type"] == "adaptive":
        return None
    if body["max_tokens"] <= LEAST_BUDGET:
        return f"on a budget within {LEAST_BUDGET} tokens of output"
    if "messages" in body and body["messages"][-1]["content"][0]["type"] == "tool_result":
        return "on a budget after a call whose signed thinking is not sent back"
    return None


def _settle_thinking(body: Json) -> Iterator[tuple[str, Caveat]]:
    thinking = body["thinking"]
    if "budget_tokens" in thinking:  # It must be under the length limit, past which it means nothing anyway.
        thinking["budget_tokens"] = min(thinking["budget_tokens"], body["max_tokens"] - 1)
    is_refused = {
        "temperature": body.get("temperature", 1) != 1,
        "top_k": "top_k" in body,
        "top_p": body.get("top_p", 1) < _LEAST_TOP_P,
    }
    for knob in filter(is_refused.get, is_refused):
        yield knob, impossible(f"does not take {body.pop(knob)} while it thinks")
