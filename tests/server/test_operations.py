import logging
import re

import pytest
from jsonschema import Draft202012Validator

from tests.apis.wire import GENERATING, TOOLS
from tests.server.conftest import CHAT, HELLO, TEXT
from tests.server.test_several_models import fleet  # noqa: F401 - a fixture.
from tests.serving import wait_until
from trimtab import GenerationError
from trimtab.knobs import KNOBS
from trimtab.local.drafts.policy import PassCosts


def logged(caplog, count):
    def lines():
        return [record.getMessage() for record in caplog.records if record.name == "trimtab.requests"]

    wait_until(lambda: len(lines()) >= count)
    return lines()


def test_metrics_count_tokens_cache_hits_and_time(rig):
    server = rig()
    for _ in range(2):
        server.complete(prompt="0123456789")
    wait_until(lambda: server.metric("requests_total", route=TEXT, status="200") == 2)
    counts = [server.metric(f"{kind}_tokens_total") for kind in ("prompt", "cached", "output")]
    assert counts == [20, 9, 6]
    assert server.metric("time_to_first_token_seconds_count") == server.metric("time_per_token_seconds_count") == 2
    assert server.metric("sampling_seconds_total") > 0 < server.metric("engine_seconds_total")


def test_metrics_count_drafts(rig, monkeypatch):
    monkeypatch.setattr(PassCosts, "seconds", lambda self, rows: 1.0)
    server = rig("@abcdefghijXlmnopq")
    server.complete(prompt="abcdefghijklmnopq>", max_tokens=30)
    assert 5 < server.metric("accepted_draft_tokens_total") < server.metric("drafted_tokens_total")


def test_refusals_are_counted_under_the_knobs_own_name(rig):
    server = rig()
    server.complete(top_p=0, max_tokens=-5)
    server.complete(top_pp=0.5)
    server.complete(made_up_top_p=0.5)
    assert [server.metric("refusals_total", knob=knob) for knob in ("top_p", "max_output_tokens")] == [3, 1]
    assert server.metric("refusals_total") == 4


def test_each_request_is_one_line_with_its_id_and_no_text(rig, caplog):
    caplog.set_level(logging.INFO, "trimtab")
    client = rig().client
    client.get("/health")
    kept = client.post(TEXT, json={"prompt": "secret", "flavour\nINFO": 1}, headers={"x-request-id": "abc-1"})
    made = client.post(CHAT, json={"messages": "secret"}, headers={"x-request-id": "a b"})
    served, refused = logged(caplog, 2)
    assert kept.headers["x-request-id"] == "abc-1"
    assert served.startswith(f"POST {TEXT} 200 ")
    assert re.search(r"id=abc-1 prompt=6 cached=0 output=3 seed=\d+ warning=", served)
    assert f"id={made.headers['x-request-id']} error='messages'" in refused
    assert not any(text in served + refused for text in ("secret", "Hello", "\n", "a b"))


def test_prompts_are_logged_on_request(rig, caplog):
    caplog.set_level(logging.INFO, "trimtab")
    rig(service={"log_prompts": True}).complete(prompt="secret")
    assert "secret" in logged(caplog, 2)[0]


def test_openapi_describes_every_knob(rig):
    document = rig().client.get("/openapi.json").json()
    schema = document["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert set(KNOBS) <= set(schema["properties"])
    validator = Draft202012Validator(schema | {"components": document["components"]})
    assert validator.is_valid(HELLO | {"top_p": 0.5, "top_k": -1})
    assert not validator.is_valid(HELLO | {"top_p": 0})


@pytest.mark.parametrize(
    ("path", "body", "valid"),
    [
        *((path, body, True) for path, body, _ in GENERATING.values()),
        (CHAT, HELLO | {"logprobs": True, "top_logprobs": 2, "tools": TOOLS, "stop": ""}, True),
        ("/api/chat", {"format": "json", "options": {"num_predict": -1}}, True),
        ("/completion", {"prompt": [1], "samplers": "kt", "logit_bias": [[1, False]], "top_k": 40.0}, True),
        (CHAT, {}, False),
        (CHAT, {"messages": []}, False),
        (CHAT, {"messages": [{"role": "user"}]}, False),
        (CHAT, HELLO | {"top_k": "1"}, False),
        (CHAT, HELLO | {"tools": [{}]}, False),
        ("/infill", {"input_prefix": "a"}, False),
        ("/api/generate", {"prompt": "a", "format": "xml"}, False),
        ("/v1/completions", {"prompt": []}, False),
    ],
)
def test_openapi_agrees_with_the_server(rig, path, body, valid):
    client = rig(infill=True).client
    described = client.get("/openapi.json").json()
    assert client.post(path, json=body).status_code == (200 if valid else 400)
    schema = described["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert Draft202012Validator(schema | {"components": described["components"]}).is_valid(body) == valid


@pytest.mark.parametrize("stream", [False, True])
def test_the_tokens_of_a_reply_whose_client_left_are_counted(rig, caplog, stream):
    caplog.set_level(logging.INFO, "trimtab")
    server = rig(None, draft="off")
    server.engine.delay = 0.005
    with server.send_unread(TEXT, {"prompt": "Say:", "max_tokens": 900, "stream": stream}) as connection:
        wait_until(lambda: server.engine.evaluated("decode") > 10)
        with server.engine.held():
            wait_until(server.engine.waiting.is_set)
            connection.close()
            [line] = logged(caplog, 1)
            drawn = len(server.engine.cache[0]) - len("Say:") + 1  # The last is being evaluated.
    assert re.search(rf" 499 .* output={drawn} ", line)
    assert server.metric("output_tokens_total") == drawn


def test_a_stream_that_breaks_has_its_errors_status_and_its_tokens(rig, caplog):
    server = rig()
    server.engine.break_reply(GenerationError("the KV cache is full"))
    assert server.complete(stream=True).status_code == 200
    assert re.search(" 500 .* output=1 ", logged(caplog, 1)[0])


def test_the_first_token_is_timed_once_for_each_request_that_has_one(rig):
    server = rig()
    server.complete(prompt=["a", "b", "c"])
    server.complete(max_tokens=0)
    wait_until(lambda: server.metric("requests_total", route=TEXT) == 2)
    assert server.metric("time_to_first_token_seconds_count") == 1


def test_only_a_knob_is_counted_as_refused(rig):
    server = rig(context=64)
    bodies = [{"input": "a" * 99}, {"input": 5}, {"input": "a", "text": {"format": {"type": "xml"}}}]
    assert [server.client.post("/v1/responses", json=body).status_code for body in bodies] == [400] * 3
    assert server.metric("refusals_total") == server.metric("refusals_total", knob="json_schema") == 1


def test_the_log_does_not_quote_a_field_that_was_ignored(rig, caplog):
    caplog.set_level(logging.INFO, "trimtab")
    rig().complete(negative_prompt="secret")
    [line] = logged(caplog, 1)
    assert ("negative_prompt: was ignored" in line, "secret" in line) == (True, False)


def test_no_counter_falls_when_its_model_is_unloaded(fleet):  # noqa: F811
    server = fleet()
    seconds = []
    for prompt in ("x" * 200, "x"):
        server.post("a", prompt=prompt)
        for _ in ("loaded", "unloaded"):
            seconds += re.findall(r'engine_seconds_total{model="a"} (.*)', server.http.get("/metrics").text)
            server.ollama.generate("a", keep_alive=0)
    assert (len(seconds), sorted(seconds, key=float)) == (4, seconds)
