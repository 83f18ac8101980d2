from pathlib import Path

import pytest

from tests.apis.conftest import wired
from tests.apis.wire import ASK, CALL, TOOLS, values_of
from trimtab.apis.ollama.routes import listed
from trimtab.apis.registry import DIALECTS
from trimtab.apis.route import ServedModel
from trimtab.core.models import ModelInfo

GENERATE, CHAT = "/api/generate", "/api/chat"


def prompt_of(wire, path=GENERATE, **fields):
    """The text that the model was given."""
    seen = []
    wire.engine.reply = lambda text: seen.append(text) or ""
    count = wire.reply(path, fields, stream=False)["prompt_eval_count"]
    return next(text for text in reversed(seen) if len(wire.tokenizer.encode(text, parse_special=True)) == count)


def test_it_streams_lines_unless_told_not_to(wire):
    response = wire.send_json(GENERATE, {"model": "scripted:latest", "prompt": "a", "keep_alive": "5m"})
    assert response.headers["content-type"] == "application/x-ndjson"
    assert [line.count('"done":true') for line in response.text.splitlines()] == [0, 0, 1]
    assert "warnings" not in response.text


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"system": "S"}, "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nP<|im_end|>\n<|im_start|>assistant\n"),
        ({"suffix": "", "system": "", "template": ""}, "<|im_start|>user\nP<|im_end|>\n<|im_start|>assistant\n"),
        ({"raw": True}, "P"),
        ({"template": "{{ .Prompt }}"}, "P"),
        ({"suffix": "S"}, "<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>"),
        ({"suffix": ""}, "<|fim_prefix|>P<|fim_suffix|><|fim_middle|>"),
    ],
)
def test_the_prompt_is_a_chat_raw_or_an_infill(wire, fields, prompt):
    assert prompt_of(wire, prompt="P", **fields) == prompt


def test_a_model_without_a_chat_template_continues_the_text():
    with wired(chat_template=None) as base:
        assert prompt_of(base, prompt="P") == "P"
        assert base.reply("/api/show", model="scripted")["capabilities"] == ["completion"]


def test_a_last_message_of_the_assistants_is_continued(wire):
    assert prompt_of(wire, CHAT, messages=[*ASK, {"role": "Assistant", "content": "An"}]).endswith("assistant\nAn")


@pytest.mark.parametrize(("path", "fields"), [(GENERATE, {}), (GENERATE, {"prompt": ""}), (CHAT, {"messages": []})])
def test_a_request_without_a_prompt_only_loads(wire, path, fields):
    calls = len(wire.engine.calls)
    assert wire.reply(path, fields, model="scripted")["done_reason"] == "load"
    assert len(wire.engine.calls) == calls


def test_a_context_carries_the_conversation_on(wire):
    asked = {"system": "S", "prompt": "<|im_end|>é"}
    context = wire.events(GENERATE, asked)[-1]["context"]
    turns = [("system", "S"), ("user", asked["prompt"]), ("assistant", "Hello there"), ("user", "P")]
    as_chat = wire.reply(CHAT, messages=[{"role": role, "content": text} for role, text in turns], stream=False)
    for again in ({}, {"system": "S"}):
        carried = wire.reply(GENERATE, again, prompt="P", context=context, stream=False)
        assert carried["prompt_eval_count"] == as_chat["prompt_eval_count"]
    assert wire.reply(GENERATE, prompt="P", raw=True, stream=False)["context"] == []
    for broken in (context[:-1], context[1:], [context[0], 2**40]):
        assert "whole context" in wire.refusal(GENERATE, prompt="P", context=broken)


def test_a_context_of_version_1_is_read():
    turns = b'[{"role":"user","content":"A"},{"role":"assistant","content":"B"}]'
    context = [2**30 + 1, *(int.from_bytes(turns[at : at + 3]) for at in range(0, len(turns), 3))]
    messages = DIALECTS["ollama"].read({"prompt": "C", "context": context}).request.prompt.messages
    assert [message["content"] for message in messages] == ["A", "B", "C"]


def test_num_predict(wire):
    counts = [wire.events(GENERATE, prompt="a", options={"num_predict": n})[-1]["eval_count"] for n in (0, 1.0, -1)]
    assert counts == [0, 1, 3]


def test_a_call_comes_whole_or_is_said_to_be_missing(wire):
    wire.engine.reply = CALL
    [[call]] = values_of("tool_calls", wire.events(CHAT, messages=ASK, tools=TOOLS))
    assert call["function"] == {"index": 0, "name": "weather", "arguments": {"city": "Oslo"}}
    cut = wire.reply(CHAT, messages=ASK, tools=TOOLS, stream=False, options={"num_predict": 35})
    assert (cut["done_reason"], "left out" in cut["warnings"][0]) == ("length", True)
    turns = [
        *ASK,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_name": "weather", "content": "-5"},
    ]
    assert "Tool result: -5" in prompt_of(wire, CHAT, messages=turns)


def test_thinking(wire, thinker):
    assert thinker.reply(CHAT, messages=ASK, stream=False)["message"]["thinking"] == "Hm"
    assert "".join(values_of("thinking", thinker.events(GENERATE, prompt="a"))) == "Hm"
    assert "warnings" not in wire.reply(CHAT, messages=ASK, stream=False, think=False)


def test_a_context_that_cannot_be_had_is_warned_of(wire):
    small, large = (wire.reply(GENERATE, prompt="a", stream=False, options={"num_ctx": n}) for n in (64, 4096))
    assert ("warnings" in small, "num_ctx" in large["warnings"][0]) == (False, True)


def test_show_tells_editors_that_a_suffix_is_served(wire, real):
    shown = wire.reply("/api/show", name="scripted")
    assert (".Suffix" in shown["template"], "insert" in shown["capabilities"]) == (True, True)
    assert "top_k 40" in shown["parameters"]
    assert ".Suffix" not in real.reply("/api/show", model="")["template"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"images": ["AA=="]}, "images"),
        ({"context": [1]}, "context"),
        ({"template": "{{ .System }}"}, "template"),
        ({"format": "yaml"}, "format"),
        ({"raw": True, "suffix": "b"}, "suffix"),
        ({"temperature": 0.2}, "temperature=0.2: belongs in options"),
        ({"options": {"num_predicts": 3}}, "did you mean num_predict?"),
    ],
)
def test_what_is_not_done_is_refused_by_name(wire, fields, named):
    assert named in wire.refusal(GENERATE, {"prompt": "a"} | fields)


def test_a_digest_follows_the_weights_and_a_format_is_the_files_own():
    old, new = (listed(ServedModel("a", setup={"weights": weights}))["digest"] for weights in ("1", "2"))
    assert old != new
    checkpoint = ServedModel("a", engine="transformers", info=ModelInfo(files=(Path("model.safetensors"),)))
    gateway = ServedModel("a", engine="openai")
    assert [listed(served)["details"]["format"] for served in (checkpoint, gateway)] == ["safetensors", ""]
