"""Seeded bodies, sound and broken, for every route: never a 5xx, a crash or a hang."""

import copy
import json
import math
import random

import pytest

import trimtab
from tests.apis.wire import ASK, GENERATING, TOOLS, WEATHER, messages_in
from trimtab import RequestError
from trimtab.apis.registry import DIALECTS, ROUTES
from trimtab.knobs.names import SPELLINGS

# But for the routes that embed or rank, which need another kind of model.
POSTS = {
    f"{route.path}-{index}": route
    for index, route in enumerate(ROUTES)
    if route.method == "POST" and route.kind is None
}
PLAUSIBLE = [True, False, 0, 1, 2, 3, -1, 0.5, 1.0, "a", "", ["a"], [1], [], {}, {"1": 2}, None]
ODD = [
    *(
        2**63,
        2**64,
        -(10**30),
        10**400,
        1e308,
        -1e308,
        5e-324,
        math.nan,
        math.inf,
        "\ud800",
        "\0",
        "<|im_end|>",
        "a" * 5000,
    ),
    *([None], [[]], [{}], [[1, False]], [["a", 1e308], ["a", 1e308]], [1, "a"], [True], {"type": []}, {"type": "json"}),
]
CALLED = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "weather", "arguments": "{}"}}]}
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
    {"type": "reasoning", "content": [{"text": "a"}]},
    {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "a"},
]
SCHEMA = {"type": "json_schema", "json_schema": {"name": "s", "schema": WEATHER["parameters"]}}
CHATS = {"messages": [*ASK, CALLED, {"role": "tool", "content": "a"}], "tools": TOOLS}
BLOCKS = [
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "name": "weather"}]},
    {"role": "user", "content": [{"type": "tool_result", "content": [{"type": "text", "text": "a"}]}]},
]
DOCUMENT = {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "a"}]}}
OTHER_BLOCKS = [
    {"role": "user", "content": [DOCUMENT, {"type": "search_result", "title": "a", "content": "b"}]},
    {"role": "system", "content": [{"type": "tool_addition", "tool": {"type": "t", "definition": {"name": "a"}}}]},
    {
        "role": "assistant",
        "content": [
            {"type": "server_tool_use", "id": "s", "name": "web_fetch", "input": {}},
            {"type": "web_fetch_tool_result", "tool_use_id": "s", "content": {"content": DOCUMENT}},
        ],
    },
]
OTHER_ITEMS = [
    {"type": "tool_search_output", "call_id": "s", "tools": [{"type": "shell", "environment": {"type": "local"}}]},
    {"type": "mcp_call", "id": "m", "name": "a", "server_label": "b", "arguments": "{}", "output": "c"},
    {"type": "shell_call", "call_id": "c", "action": {"commands": ["a"]}},
    {"type": "shell_call_output", "call_id": "c", "output": [{"stdout": "a"}]},
    {"type": "configuration_update", "tools": {"remove": [{"type": "shell"}]}, "text": {"format": {"type": "text"}}},
    {"role": "user", "content": [{"type": "input_file", "filename": "a", "file_data": "data:text/plain,a"}]},
]
OTHER_MESSAGES = [
    {"role": "user", "content": [{"type": "file", "file": {"file_data": "YQ=="}}, {"type": "image_url"}]},
    {"role": "assistant", "function_call": {"name": "a"}, "reasoning_details": [{"text": "a"}], "audio": {"id": "a"}},
    {"role": "assistant", "tool_calls": [{"custom": {"name": "a", "input": "b"}}]},
    {"role": "function", "name": "a", "content": "b"},
]
CUSTOM = {"type": "custom", "name": "b", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}}
# Sound bodies with as many nested fields as each route has.
RICH = [
    ("/v1/messages", {"messages": [*ASK, *BLOCKS], "tools": [{"name": "a"}], "tool_choice": {"type": "none"}}),
    ("/v1/messages", {"messages": ASK, "thinking": {"type": "enabled"}, "output_config": {"format": SCHEMA}}),
    ("/v1/messages/count_tokens", {"messages": [*ASK, *BLOCKS], "system": [{"type": "text", "text": "a"}]}),
    ("/v1/responses", {"input": "a", "tools": [{"type": "namespace", "name": "a", "tools": [CUSTOM]}], "store": True}),
    ("/v1/chat/completions", CHATS | {"tool_choice": {"type": "function", "function": {"name": "weather"}}}),
    ("/v1/chat/completions", {"messages": ASK, "response_format": SCHEMA, "chat_template_kwargs": {"a": 1}}),
    ("/v1/chat/completions", {"messages": ASK, "samplers": ["top_k"], "logprobs": True, "top_logprobs": 2}),
    ("/v1/chat/completions", {"messages": OTHER_MESSAGES, "samplers": ["top_k"], "functions": [{"name": "a"}]}),
    ("/v1/chat/completions", {"messages": OTHER_MESSAGES, "tools": [{"type": "custom", "custom": {"name": "a"}}]}),
    ("/v1/chat/completions", {"messages": ASK, "guided_choice": ["a"], "include_stop_str_in_output": True}),
    ("/v1/completions", {"prompt": [[1], [2, 3]], "echo": True, "logprobs": 1, "structured_outputs": {"regex": "a"}}),
    ("/v1/responses", {"input": ITEMS, "tools": [{"type": "function", **WEATHER}], "include": [], "instructions": "a"}),
    ("/v1/responses/input_tokens", {"input": [*ITEMS, *OTHER_ITEMS], "tools": [{"type": "shell"}]}),
    ("/v1/messages/count_tokens", {"messages": OTHER_BLOCKS, "tools": [{"type": "bash_20250124", "name": "bash"}]}),
    ("/v1/responses", {"input": "a", "text": {"format": SCHEMA}, "reasoning": {"effort": "low"}, "metadata": {"a": 1}}),
    ("/completion", {"prompt": ["a", 1], "logit_bias": [["a", 1]], "n_probs": 1, "response_fields": ["timings/a"]}),
    (
        "/completions",
        {"prompt": "a", "samplers": "kt", "n_indent": 1, "t_max_predict_ms": 5, "post_sampling_probs": True},
    ),
    ("/infill", {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"text": "a", "filename": "b"}]}),
    ("/tokenize", {"content": "a", "with_pieces": True}),
    ("/tokenize", {"prompt": "a"}),
    ("/detokenize", {"tokens": [1, 2]}),
    ("/api/chat", CHATS | {"think": "low", "format": "json", "options": {"num_ctx": 9, "stop": ["a"]}}),
    ("/api/generate", {"prompt": "a", "suffix": "b", "system": "c", "logprobs": True, "options": {}}),
    ("/api/generate", {"keep_alive": 0}),
    ("/api/chat", {"keep_alive": 0, "messages": []}),
    ("/api/show", {"model": "a"}),
    ("/generate", {"inputs": "a", "parameters": {"truncate": 1, "decoder_input_details": True, "top_n_tokens": 1}}),
    ("/generate_stream", {"inputs": "a", "parameters": {"grammar": {"type": "json", "value": {"const": 1}}}}),
    (
        "/generate",
        {"text": ["a", "b"], "sampling_params": [{"n": 2}, {"n": 2}], "return_logprob": True, "logprob_start_len": 0},
    ),
]
SOUND = RICH + [(path, body | ({holder: {}} if holder else {})) for path, body, holder in GENERATING.values()]


def places_in(value):
    """Every container in a body, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


def mutated(rng, route, body):
    body, dialect = copy.deepcopy(body), route.dialect
    own = [*route.properties, *([*dialect.fields, *dialect.unsupported] if dialect else ()), "stream"]
    for _ in range(rng.randint(1, 3)):
        value = copy.deepcopy(rng.choice(rng.choice([PLAUSIBLE, PLAUSIBLE, ODD])))
        if rng.random() < 0.4:
            holder, key = rng.choice(list(places_in(body)))
        else:
            key = rng.choice(rng.choice([own, list(SPELLINGS)]))
            inner = body.get(route.dialect and route.dialect.knobs_in)
            holder = inner if isinstance(inner, dict) and key not in route.properties else body
        holder[key] = value
    return body | ({"stream": True} if rng.random() < 0.3 else {})


def bodies_for(name, count):
    route, rng = POSTS[name], random.Random(name.rpartition("-")[0])
    sound = [body for path, body in SOUND if path == route.path and route.claims(body)]
    return (mutated(rng, route, rng.choice(sound)) for _ in range(count))


COUNTS = [60, pytest.param(500, marks=pytest.mark.sweep)]


@pytest.mark.parametrize(("path", "body"), SOUND)
def test_the_bodies_to_be_broken_are_sound(wire, path, body):
    assert wire.send_json(path, body).status_code == 200


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("name", POSTS)
def test_a_body_is_answered_or_refused(wire, name, count, caplog):
    statuses = set()
    for body in bodies_for(name, count):
        response = wire.send_json(POSTS[name].path, body)
        statuses.add(response.status_code)
        assert response.status_code in (200, 400), (body, response.text)
        assert messages_in(response.text), body
        assert not [record for record in caplog.records if record.exc_info], body  # Such as in a stream's middle.
    assert statuses == {200, 400}


@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("name", [name for name, route in POSTS.items() if route.dialect])
def test_a_body_is_translated_or_refused(name, count):
    translated = 0
    for body in bodies_for(name, count):
        try:
            written = [trimtab.translate(body, POSTS[name].dialect.name, target).body for target in DIALECTS]
        except RequestError:
            continue
        translated += bool(json.dumps(written))
    assert translated
