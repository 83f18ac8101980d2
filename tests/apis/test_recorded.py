"""Requests recorded from real clients, one a line with `route` and `body`, in the file that $TRIMTAB_CLIENTS names."""

import json
import os
from pathlib import Path

import jsonschema
import ollama
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import trimtab
from tests.apis.wire import Wire, messages_in, values_of
from tests.conftest import SMOL
from tests.serving import serve

pytestmark = pytest.mark.sweep
FILE = os.environ.get("TRIMTAB_CLIENTS")
RECORDED = [json.loads(line) for line in Path(FILE).read_text().splitlines()] if FILE else []
TYPES = {
    "/v1/chat/completions": ChatCompletion,
    "/api/chat": ollama.ChatResponse,
    "/api/generate": ollama.GenerateResponse,
}
DESCRIBING = {"/v1/models": SMOL, "/api/tags": SMOL, "/api/show": "llama", "/tokenizer_info": "<|im_end|>"}


@pytest.fixture(scope="module")
def server():
    """Seeded, so that the sweep repeats; and with a template, so that a suffix is served."""
    options = {"infill_template": Path(__file__).parents[1] / "smol_infill.toml", "preset": trimtab.Knobs(seed=1)}
    with trimtab.load(SMOL, context=512, threads=1, **options) as model, serve(model) as url, Wire(url) as wire:
        yield wire


def first(keys, data):
    return next((value for key in keys for value in values_of(key, data) if value is not None), None)


def text_in(path, messages):
    if path == "/v1/responses":
        return messages[0]["output"][0]["content"][0]["text"]
    key = {"/v1/completions": "text", "/api/generate": "response", "/": "generated_text"}.get(path, "content")
    return "".join(filter(None, values_of(key, messages)))


@pytest.mark.parametrize("recorded", RECORDED, ids=lambda entry: f"{entry['client']} {entry['route']}")
def test_a_recorded_request_gets_the_right_answer(server, recorded):
    (method, path), body = recorded["route"].split(), recorded["body"]
    response = server.get(path) if method == "GET" else server.send_json(path, body)
    assert response.status_code == 200, response.text
    messages = messages_in(response.text)
    assert all("is not served" in warning for warning in first(["warnings"], messages) or ())
    if path in DESCRIBING:
        assert DESCRIBING[path] in response.text
        return

    chat_stream = body.get("stream") and path == "/v1/chat/completions"
    if kind := ChatCompletionChunk if chat_stream else TYPES.get(path):
        assert all(kind.model_validate(message) for message in messages)
    text, stops = text_in(path, messages), first(["stop"], body) or []
    cut_short = first(["finish_reason", "done_reason", "status"], messages) in ("length", "incomplete")
    cut_short |= first(["finish_reason"], messages) == "stop_sequence"
    limit = first(["max_tokens", "max_completion_tokens", "max_output_tokens", "num_predict", "max_new_tokens"], body)
    made = first(["completion_tokens", "output_tokens", "eval_count", "generated_tokens"], messages)
    if limit and made is not None:
        assert made == limit if cut_short and not stops else made <= limit
    assert isinstance(first(["seed"], messages), int)

    if body.get("tool_choice"):
        [call] = first(["tool_calls"], messages)
        assert call["function"]["name"] == body["tools"][0]["function"]["name"]
        text, schema = call["function"]["arguments"], body["tools"][0]["function"]["parameters"]
    else:
        schema = first(["schema", "value"], body) or body.get("format")
        assert text or first(["tool_calls"], messages) or "suffix" in body or stops
    if schema:
        assert text.lstrip().startswith("{")
        if not cut_short:
            jsonschema.validate(json.loads(text), schema)
    elif body.get("echo"):
        scores = messages[0]["choices"][0]["logprobs"]["token_logprobs"]
        assert len(scores) == messages[0]["usage"]["prompt_tokens"] + 1
        assert scores[0] is None
        assert all(score <= 0 for score in scores[1:])
    elif path == "/v1/completions":
        assert Completion.model_validate(messages[0])
        assert not any(stop in text for stop in stops)
