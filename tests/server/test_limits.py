from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.conftest import CHAT, HELLO, message
from tests.serving import wait_until
from trimtab import Knobs, RequestError
from trimtab.server.limits import Limits, flag_for

# For each limit: a value for it, and a body whose size is `size`.
SIZED = [
    ("n", 3, lambda size: {"n": size}),
    ("stops", 4, lambda size: {"stop": [f"s{i}" for i in range(size)]}),
    ("stops", 4, lambda size: {"dry_sequence_breakers": [f"s{i}" for i in range(size)]}),
    ("phrases", 3, lambda size: {"banned_phrases": [f"s{i}" for i in range(size)]}),
    ("stop_length", 5, lambda size: {"stop": "s" * size}),
    ("token_ids", 3, lambda size: {"logit_bias": dict.fromkeys(range(size), 1)}),
    ("token_ids", 3, lambda size: {"stop_token_ids": list(range(size))}),
    ("grammar_size", 9, lambda size: {"regex": "a" * size}),
    ("prompts", 3, lambda size: {"prompt": ["a"] * size}),
    ("choices", 3, lambda size: {"prompt": ["a"] * size}),
]


@pytest.mark.parametrize(("limit", "most", "body"), SIZED)
def test_a_request_may_reach_a_limit_and_not_pass_it(rig, limit, most, body):
    server = rig(limits={limit: most})
    refused = server.complete(**body(most + 1))
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "limit_exceeded")
    assert f"limit is {most} ({flag_for(limit)})" in message(refused)
    assert not server.engine.calls
    assert server.complete(**body(most)).status_code == 200


def test_a_stage_cannot_pass_a_limit(rig):
    assert message(rig(limits={"stop_length": 2}).complete(answer_banned_phrases=["abc"])).startswith(
        "answer_banned_phrases has an entry"
    )


def test_messages_and_tools_have_limits(rig):
    client = rig(limits={"messages": 2, "grammar_size": 50}).client
    assert "3 messages" in message(client.post(CHAT, json={"messages": HELLO["messages"] * 3}))
    tool = {"type": "function", "function": {"name": "f", "description": "x" * 50}}
    assert "--limit-grammar-size" in message(client.post(CHAT, json=HELLO | {"tools": [tool]}))


def test_a_reply_too_large_to_hold_can_be_streamed(rig):
    server = rig(None, limits={"reply_tokens": 50})
    assert "stream it" in message(server.complete(max_tokens=20, logprobs=5))
    assert server.complete(max_tokens=20, logprobs=5, stream=True).text.endswith("data: [DONE]\n\n")


def test_a_full_queue_is_a_429_and_those_in_it_are_served(rig):
    server = rig(slots=1, limits={"queue": 2})
    with ThreadPoolExecutor() as pool:
        with server.engine.held():
            accepted = [pool.submit(server.complete)]
            wait_until(server.engine.waiting.is_set)
            for count in (1, 2):
                accepted.append(pool.submit(server.complete))
                wait_until(lambda count=count: server.model.worker.waiting == count)
            refused = server.complete()
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert [reply.result().json()["choices"][0]["text"] for reply in accepted] == ["Hello there"] * 3


def test_a_newcomer_gets_in_when_batches_fill_the_queue(rig):
    server = rig(slots=1, limits={"queue": 8})
    batch = {"prompt": ["Say:"] * 5}
    with ThreadPoolExecutor(8) as pool:
        with server.engine.held():
            accepted = [pool.submit(server.complete, **batch) for _ in range(2)]
            wait_until(lambda: server.engine.waiting.is_set() and server.model.worker.waiting == 9)
            assert server.complete(**batch).status_code == 429
            accepted.append(pool.submit(server.complete, prompt="New:"))
            wait_until(lambda: server.model.worker.waiting == 10)
        assert [reply.result().status_code for reply in accepted] == [200] * 3
    prompts = [call.tokens for call in server.engine.calls if call.kind == "prefill"]
    assert prompts.index(tuple(b"New:")) <= 2  # After one turn of each batch.


def test_large_bodies_share_one_budget_until_their_requests_end(rig):
    server, large = rig(limits={"held_bytes": 1500}), {"metadata": "x" * 1000}
    with ThreadPoolExecutor() as pool, server.engine.held():
        first = pool.submit(server.complete, **large)
        wait_until(server.engine.waiting.is_set)
        assert server.complete(**large).status_code == 429
    assert [first.result().status_code, server.complete(**large).status_code] == [200, 200]


def test_a_limit_must_be_positive():
    with pytest.raises(RequestError, match="--limit-queue=0"):
        Limits(queue=0)


@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_counts_once_for_each_choice_before_any_work(rig, stream):
    server, echo = rig(limits={"reply_tokens": 100}), {"prompt": "x" * 20, "echo": True, "logprobs": 1, "max_tokens": 0}
    assert "would hold 120 tokens" in message(server.complete(**echo, n=3, stream=stream))
    assert not server.engine.calls
    assert server.complete(**echo, n=2, stream=stream).status_code == 200


def test_a_long_echo_is_not_taken_for_a_slow_reader(rig):
    server = rig(limits={"unread_tokens": 50})
    reply = server.complete(prompt="x" * 200, echo=True, logprobs=20, max_tokens=0, stream=True)
    assert reply.text.endswith("data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"content": "abcd"}),
        ("/tokenize", {"prompt": "abcd"}),
        ("/detokenize", {"tokens": [1, 2, 3, 4]}),
        ("/completion", {"prompt": ["abc", 1]}),
    ],
)
def test_what_a_route_tokenizes_itself_has_a_limit(rig, path, body):
    assert "--limit-tokenize-size" in message(rig(limits={"tokenize_size": 3}).client.post(path, json=body))
    assert rig(limits={"tokenize_size": 4}).client.post(path, json=body).status_code == 200


@pytest.mark.parametrize(("preset", "minimum", "length"), [(None, 17, 17), (10, 17, 17), (30, 17, 30)])
def test_a_default_length_limit_rises_to_the_minimum_and_no_further(rig, preset, minimum, length):
    reply = rig(None, preset=Knobs(max_tokens=preset)).complete(max_tokens=None, min_tokens=minimum)
    assert reply.json()["usage"]["completion_tokens"] == length
