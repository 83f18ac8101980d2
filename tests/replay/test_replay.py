import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.conftest import SMOL
from tests.embedding.reference import MINILM
from tests.embedding.rerank_reference import MS_MARCO
from tests.scripted import scripted_model
from tests.serving import serve_process, wait_until
from trimtab import Knobs
from trimtab.server.limits import Limits
from trimtab.server.local import LocalBackend
from trimtab.server.opening import pool_of
from trimtab.server.specs import ModelSpec

HI = [{"role": "user", "content": "Name a tree."}]
CITY = {"type": "object", "properties": {"password": {"enum": ["Oslo", "Lima"]}}, "required": ["password"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": CITY}}]
TRAFFIC = [
    ("/v1/chat/completions", {"messages": HI, "stream": True}),
    ("/v1/chat/completions", {"messages": HI, "tools": TOOLS, "tool_choice": "required", "max_tokens": 30}),
    ("/v1/completions", {"prompt": ["Rain", "Snow falls"], "n": 2, "min_p": 0.05}),
    ("/v1/messages", {"messages": HI, "max_tokens": 6, "stream": True}),
    ("/v1/responses", {"input": "Hi", "temperature": 1.2}),
    ("/api/generate", {"prompt": "Why?", "options": {"seed": 5, "temperature": 1.2}}),
    ("/completion", {"prompt": "One, two", "dry_multiplier": 0.8, "seed": -1}),
    ("/generate", {"inputs": "A", "parameters": {"do_sample": True}}),
    ("/generate", {"text": "B", "sampling_params": {"regex": "[a-z ]+"}}),
]


def test_mixed_traffic_on_real_models_replays_after_a_restart_and_a_new_preset_is_named(replay, tmp_path):
    file = tmp_path / "traffic.jsonl"
    settings = {"threads": 1, "context": 512, "slots": 4, "max_tokens": 6, "temperature": 0.7, "record": file}
    with (
        serve_process(model=f"chat={SMOL} embed={MINILM} rank={MS_MARCO}", **settings) as (process, url),
        httpx.Client(base_url=url, trust_env=False, timeout=300) as client,
        ThreadPoolExecutor(9) as pool,
    ):
        traffic = [*TRAFFIC, ("/v1/embeddings", {"model": "embed", "input": ["a", "b"]})]
        traffic.append(("/rerank", {"query": "a", "texts": ["a", "b"]}))
        assert {reply.status_code for reply in pool.map(lambda each: client.post(each[0], json=each[1]), traffic)} == {
            200
        }
        last = client.post("/v1/completions", json={"prompt": "Once upon", "seed": 3}).json()
        process.terminate()
        assert process.wait() == 0
    status, out, _ = replay("--slots", 1)
    assert (status, out.splitlines()[-1]) == (0, "12 of 12 requests are identical.")

    (tmp_path / "hot.yaml").write_text("temperature: 3\nmax_tokens: 6")
    status, out, _ = replay(last["id"], "--preset", tmp_path / "hot.yaml")
    assert (status, bool(re.search(r"/v1/completions: differs at token \d", out))) == (3, True)
    assert "cause: the server's defaults (its preset and knob flags) changed: temperature was 0.7, and is 3" in out


def test_every_api_gives_the_fingerprint_and_on_request_the_knobs(server):
    with server(knobs={"top_k": 7}) as client:
        replies = [client.post(path, json=body | {"return_knobs": True}).text for path, body in TRAFFIC]
        plain = client.post("/v1/completions", json={"prompt": "a"}).json()
        chunks = re.findall(r"data: (\{.*)", replies[0])
    for reply in [*replies, *chunks]:
        assert f'"system_fingerprint":"{plain["system_fingerprint"]}"' in reply
    for reply in replies:
        assert re.search(r'"knobs":\{[^}]*"top_k":7', reply)
        assert "return_knobs" not in reply
    assert "knobs" not in plain


def test_the_fingerprint_follows_what_can_change_a_text():
    def fingerprint(**options):
        with scripted_model(**options) as model:
            assert model.complete("a").system_fingerprint == model.system_fingerprint
            return model.system_fingerprint

    assert fingerprint() == fingerprint(slots=1, name="other")
    changes = [{}, {"preset": Knobs(top_k=2)}, {"context": 99}, {"chat_template": "x"}, {"repeatability": "none"}]
    assert len({fingerprint(**change) for change in changes}) == len(changes)


def test_other_weights_are_named_and_a_copy_of_the_same_is_not(server, replay, tmp_path):
    for name, byte in (("old", b"a"), ("copy", b"a"), ("new", b"b")):
        (tmp_path / name).write_bytes(bytes(2**21) + byte * 2**15 + bytes(2**21))
    with server(record=True, reply="Hello there", files=(tmp_path / "old",)) as client:
        client.post("/v1/completions", json={"prompt": "a"}, headers={"x-request-id": "mine"})
    with server(reply="Hello there", files=(tmp_path / "copy",)) as client:
        assert replay("--server", client.base_url).out.endswith("1 of 1 requests are identical.\n")
    with server(reply="Hello world", files=(tmp_path / "new",)) as client:
        assert replay("mine", "--server", client.base_url).out.splitlines()[:2] == [
            "mine /v1/completions: differs at token 2, after 'Hello': "
            "' there' (id 260) then, and ' world' (id 261) now",
            "  cause: the weights changed",
        ]


def test_each_request_is_compared_with_the_weights_that_its_model_had_then(server, replay, file, tmp_path):
    weights = tmp_path / "weights"

    @contextmanager
    def opening(spec, engine_thread):
        with scripted_model(weights.read_text(), name=spec.name, files=(weights,)) as model:
            yield LocalBackend(model, Limits())

    specs = [ModelSpec(name, name) for name in "ab"]
    with pool_of(specs, opening, 1, 300, Limits()) as pool, server(record=True, backend=pool) as client:
        for name, reply in (("b", "Hello there"), ("a", "Hello world"), ("b", "Hello world")):
            client.post("/api/generate", json={"model": "b", "keep_alive": 0})  # Unloads it.
            weights.write_text(reply)
            client.post("/v1/completions", json={"model": name, "prompt": "?"}, headers={"x-request-id": name})
        wait_until(lambda: file.read_text().count('{"request"') == 3)
        assert replay("--server", client.base_url).out.splitlines()[1:] == [
            "  cause: the weights changed",
            "a /v1/completions: identical",
            "b /v1/completions: identical",
            "2 of 3 requests are identical.",
        ]


def test_a_default_that_the_request_overrides_is_no_cause(server, replay):
    with server(record=True) as client:
        for body in ({"top_k": 9, "temperature": 1}, {"top_k": 9}):
            client.post("/v1/completions", json={"prompt": "a", "seed": 1, **body})
    with server(knobs={"top_k": 1, "temperature": 0.1}, slots=1) as client:
        overriding, other, cause, _ = replay("--server", client.base_url).out.splitlines()
    assert (overriding.endswith("identical"), "differs" in other) == (True, True)
    assert cause.endswith("changed: temperature was unset, and is 0.1")


def test_a_reply_whose_client_left_is_compared_as_far_as_it_went(server, replay, tmp_path):
    with server(record=True) as client:
        client.engine.delay = 0.01
        with client.stream("POST", "/v1/completions", json={"prompt": "a", "max_tokens": 900, "stream": True}) as reply:
            lines = reply.iter_lines()
            assert [next(lines) for _ in range(6)]
        wait_until(lambda: '"ending":null' in (tmp_path / "traffic.jsonl").read_text())
        client.engine.delay = 0
        status, out, _ = replay("--server", client.base_url)
    verdict, summary = out.splitlines()
    assert (status, verdict.endswith(": identical as far as it went")) == (0, True)
    assert summary == "1 of 1 requests are identical (1 as far as it went)."


def test_a_turn_that_continues_a_stored_response_replays_without_the_store(server, replay):
    with server(record=True) as client:
        first = client.post("/v1/responses", json={"input": "a"}).json()
        second = client.post("/v1/responses", json={"input": "b", "previous_response_id": first["id"]}).json()
    with server() as client:
        assert replay(second["id"], "--server", client.base_url).out.endswith("1 of 1 requests are identical.\n")


def test_a_recording_goes_on_after_a_kill_in_mid_line(server, replay, tmp_path, caplog):
    for _ in range(2):
        with server(record=True) as client:
            client.post("/v1/completions", json={"prompt": "é"})
        with (tmp_path / "traffic.jsonl").open("a") as file:
            file.write('{"request":{"id":"')
    with server() as client:
        status, out, _ = replay("--server", client.base_url)
    assert (status, "2 of 2" in out, re.findall(r"line (\d) is damaged", caplog.text)) == (0, True, ["4", "7"])


def test_a_recording_of_version_1_replays(server, replay, tmp_path):
    shutil.copy(Path(__file__).with_name("version1.jsonl"), tmp_path / "traffic.jsonl")
    with server(reply="Hello there") as client:
        status, out, _ = replay("--server", client.base_url)
    assert (status, out.splitlines()[0]) == (0, "first /v1/completions: identical")
    assert "weights" not in out


@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        ({"prompt": "a"}, [], "is not a recording"),
        ({"trimtab_recording": 2}, [], "version 2"),
        ({"trimtab_recording": 1}, ["absent"], "no request with the id 'absent'"),
    ],
)
def test_what_cannot_be_replayed_is_named(replay, tmp_path, content, arguments, cause):
    (tmp_path / "traffic.jsonl").write_text(json.dumps(content))
    status, _, err = replay(*arguments)
    assert (status, cause in err) == (2, True)
