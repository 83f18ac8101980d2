"""What real upstreams refuse, in their own words. Each rule yields its complaints about a body."""

import json
import re
from itertools import pairwise, takewhile

from tests.gateway.wire import MOST_OUTPUT

_NAME = "[a-zA-Z0-9_-]{1,64}"
_OPENAI_FIELDS = {
    *("model", "messages", "prompt", "suffix", "echo", "stream", "stream_options", "seed", "stop", "n", "prediction"),
    *("temperature", "top_p", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs", "top_logprobs"),
    *("max_tokens", "max_completion_tokens", "response_format", "reasoning_effort"),
    *("tools", "tool_choice", "parallel_tool_calls", "user", "prompt_cache_key", "safety_identifier"),
}
_OPENAI_KEYS = {"assistant": {"name", "tool_calls"}, "tool": {"tool_call_id"}}
_ANTHROPIC_FIELDS = {
    *("model", "messages", "system", "stream", "max_tokens", "temperature", "top_p", "top_k", "stop_sequences"),
    *("tools", "tool_choice", "thinking", "output_config", "metadata"),
}


def of(dialect, body, more_rules):
    rules = {"openai": [openai], "anthropic": [anthropic]}.get(dialect, [qwen35])
    return next((complaint for rule in (*rules, *more_rules) for complaint in rule(body)), None)


def roles_in(body):
    return [message["role"] for message in body.get("messages", ())]


def qwen35(body):
    roles = roles_in(body)
    if "system" in roles[1:]:
        yield "System message must be at the beginning."
    if "developer" in roles:
        yield "Unexpected message role."
    if roles and "user" not in roles:
        yield "No user query found in messages."


def gemma2(body):
    roles = roles_in(body)
    if "system" in roles:
        yield "System role not supported"
    if any((role == "user") != (index % 2 == 0) for index, role in enumerate(roles)):
        yield "Conversation roles must alternate user/assistant/user/assistant/..."


def mistral(body):
    for call in _calls_in(body):
        if not re.fullmatch("[a-zA-Z0-9]{9}", call["id"]):
            yield f"Tool call id was {call['id']} but must be a-z, A-Z, 0-9, with a length of 9."
    if ("tool", "user") in pairwise(roles_in(body)):
        yield "Unexpected role 'user' after role 'tool'"
    for name in {"max_completion_tokens", "prompt_cache_key", "safety_identifier", "seed"} & body.keys():
        yield json.dumps({"detail": [{"type": "extra_forbidden", "loc": ["body", name]}]})


def llama31(body):
    if any(len(message.get("tool_calls", ())) > 1 for message in body["messages"]):
        yield "This model only supports single tool-calls at once!"


def _calls_in(body):
    return [call for message in body.get("messages", ()) for call in message.get("tool_calls", ())]


def _nodes(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _nodes(inner)


def _closed_schema(schema, refused_keywords):
    for node in _nodes(schema):
        for keyword in refused_keywords & node.keys():
            yield f"Invalid schema: '{keyword}' is not permitted."
        if node.get("type") == "object" and node.get("additionalProperties") is not False:
            yield "Invalid schema: 'additionalProperties' is required to be supplied and to be false."


def _tool(name, schema):
    if not re.fullmatch(_NAME, name):
        yield f"Invalid tool name: string does not match pattern '^{_NAME}$'."
    if schema.get("type") != "object" or {"anyOf", "oneOf", "allOf"} & schema.keys():
        yield "Invalid schema: it must have type 'object', and no 'oneOf', 'anyOf' or 'allOf' at the top level."


def openai(body):
    for name in body.keys() - _OPENAI_FIELDS:
        yield f"Unrecognized request argument supplied: {name}"
    limit = body.get("max_completion_tokens") or 0
    if limit > MOST_OUTPUT:
        supported = f"This model supports at most {MOST_OUTPUT} completion tokens"
        yield f"max_tokens is too large: {limit}. {supported}, whereas you provided {limit}."
    yield from _openai_messages(body.get("messages", []))
    for function in (tool["function"] for tool in body.get("tools", ())):
        schema = function.get("parameters", {"type": "object"})
        yield from _tool(function["name"], schema)
        if any(node.get("type") == "array" and "items" not in node for node in _nodes(schema)):
            yield "Invalid schema for function: array schema missing items."
        if function.get("strict"):
            yield from _closed_schema(schema, {"uniqueItems", "oneOf", "allOf", "not"})
    form = body.get("response_format", {})
    if form.get("json_schema", {}).get("strict"):
        yield from _closed_schema(form["json_schema"]["schema"], {"uniqueItems", "oneOf", "allOf", "not"})
    if form.get("type") == "json_object" and "json" not in json.dumps(body["messages"]).lower():
        yield "'messages' must contain the word 'json' in some form, to use 'response_format' of type 'json_object'."


def _openai_messages(messages):
    answers = 0
    for index, message in enumerate(messages):
        for key in message.keys() - {"role", "content", *_OPENAI_KEYS.get(message["role"], {"name"})}:
            yield f"Unknown parameter: 'messages[{index}].{key}'."
        if not re.fullmatch(_NAME, message.get("name", "a")):
            yield f"Invalid 'messages[{index}].name': string does not match pattern."
        calls = message.get("tool_calls", ())
        results = list(takewhile(lambda later: later["role"] == "tool", messages[index + 1 :])) if calls else []
        answers += len(results)
        if sorted(call["id"] for call in calls) != sorted(result["tool_call_id"] for result in results):
            yield "An assistant message with 'tool_calls' must be followed by tool messages for each 'tool_call_id'."
        if any(len(call["id"]) > 40 or not re.fullmatch(_NAME, call["function"]["name"]) for call in calls):
            yield f"Invalid 'messages[{index}].tool_calls': string too long, or it does not match pattern."
    if answers != sum(message["role"] == "tool" for message in messages):
        yield "Messages with role 'tool' must be a response to a preceeding message with 'tool_calls'."


def anthropic(body):
    for name in body.keys() - _ANTHROPIC_FIELDS:
        yield f"{name}: Extra inputs are not permitted"
    if body["max_tokens"] > MOST_OUTPUT:
        yield f"max_tokens: {body['max_tokens']} > {MOST_OUTPUT}, which is the maximum allowed number of output tokens"
    if "temperature" in body and "top_p" in body:
        yield "`temperature` and `top_p` cannot both be specified for this model. Please use only one."
    if body.get("temperature", 1) > 1:
        yield "temperature: range: 0..1"
    yield from _anthropic_turns(body["messages"])
    for tool in body.get("tools", ()):
        yield from _tool(tool["name"], tool["input_schema"])
        if tool.get("strict"):
            yield from _closed_schema(tool["input_schema"], {"uniqueItems", "oneOf", "minimum", "maxItems"})
    form = body.get("output_config", {}).get("format", {})
    yield from _closed_schema(form.get("schema"), {"uniqueItems", "oneOf", "minimum", "maxItems"})
    if body.get("output_config", {}).get("effort", "low") not in ("low", "medium", "high", "xhigh", "max"):
        yield "output_config: Input should be 'low', 'medium', 'high', 'xhigh' or 'max'"
    if body.get("thinking", {}).get("type") in ("enabled", "adaptive"):
        yield from _anthropic_thinking(body)


def _anthropic_turns(turns):
    if not turns or turns[0]["role"] != "user":
        yield 'messages: first message must use the "user" role'
    blocks = [block for turn in turns for block in turn["content"]]
    if not all(turn["content"] for turn in turns) or any(not block.get("text", "a").strip() for block in blocks):
        yield "messages: text content blocks must contain non-whitespace text"
    uses = [block for block in blocks if block["type"] == "tool_use"]
    if len({use["id"] for use in uses}) < len(uses):
        yield "messages: `tool_use` ids must be unique"
    if not all(re.fullmatch("[a-zA-Z0-9_-]+", use["id"]) for use in uses):
        yield "tool_use.id: String should match pattern '^[a-zA-Z0-9_-]+$'"
    for turn, after in pairwise([{"content": []}, *turns]):
        asked = [block["id"] for block in turn["content"] if block["type"] == "tool_use"]
        answered = [block.get("tool_use_id") for block in after["content"]]
        if set(answered[: len(asked)]) != set(asked) or any(answered[len(asked) :]):
            yield "Each `tool_use` block must have a `tool_result` block immediately after, and the other way round."
    if turns[-1]["role"] == "assistant" and blocks[-1].get("text", "")[-1:].isspace():
        yield "messages: final assistant content cannot end with trailing whitespace"


def _anthropic_thinking(body):
    last = body["messages"][-1]
    if body.get("temperature", 1) != 1 or "top_k" in body or body.get("top_p", 1) < 0.95:
        yield "Sampling may not be changed in this mode."
    if body.get("tool_choice", {}).get("type") in ("any", "tool") or last["role"] == "assistant":
        yield "Tool use may not be forced, nor a message begun, in this mode."
    if body["thinking"]["type"] == "enabled":
        if not 1024 <= body["thinking"]["budget_tokens"] < body["max_tokens"]:
            yield "budget_tokens must be at least 1024, and less than `max_tokens`."
        if last["content"][0]["type"] == "tool_result":
            yield "A final `assistant` message must start with a signed block."
