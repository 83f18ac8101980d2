"""Callers are kept apart through a gateway."""

import json

import httpx
import pytest

from tests.gateway import wire
from tests.gateway.stand_in import HELLO, TEXT_DIALECTS, only
from tests.scripted import scripted_model
from tests.serving import serve
from trimtab.core.callers import Caller
from trimtab.core.request import Request
from trimtab.server.gateway import Gateway

ANN, BOB, OTHER_TENANTS_ANN = Caller("one", "ann"), Caller("one", "bob"), Caller("two", "ann")
FIELDS = {"openai": "prompt_cache_key", "anthropic": "metadata"}


@only(*TEXT_DIALECTS, "anthropic")
def test_each_caller_has_a_name_of_its_own_that_is_none_that_it_gave(upstream, dialect):
    callers = [{"user": "ann"}, {"user": "bob"}, {"user": "ann", "cache_salt": "pepper"}, {"user": "ann"}, {}]
    with serve(Gateway(upstream.url, dialect)) as url, httpx.Client(base_url=url, trust_env=False) as client:
        for fields in callers:
            client.post(wire.CHAT, json={"messages": HELLO.messages, **fields}).raise_for_status()
    names = [seen.body.get(FIELDS.get(dialect, "cache_salt")) for seen in upstream.seen]
    assert [names.index(name) for name in names] == [0, 1, 2, 0, 4]
    assert names[-1] is None
    assert not any(word in json.dumps(seen.body) for seen in upstream.seen for word in ('"ann"', "bob", "pepper"))


def cached_counts(gateway, *callers):
    starts = [gateway.send(Request(HELLO, caller=caller)).start for caller in callers]
    return [None if "cached" in start.uncounted else start.cached_tokens for start in starts]


@only("anthropic")
def test_a_shared_caches_count_is_kept_back_once_there_are_two_callers(gateway):
    assert cached_counts(gateway, ANN, ANN, BOB, BOB, ANN, Caller()) == [1, 1, None, None, None, None]


@only("llamacpp")
def test_llama_server_does_not_reuse_what_may_be_anothers(upstream, gateway):
    assert cached_counts(gateway, ANN, ANN, BOB, BOB)[-1] is None
    cached_counts(gateway, OTHER_TENANTS_ANN, OTHER_TENANTS_ANN)
    assert [seen.body.get("cache_prompt", True) for seen in upstream.seen] == [True, True, False, True, False, False]


@pytest.mark.parametrize("dialect", ["openai", "anthropic", "vllm", "llamacpp"])
def test_trimtab_as_the_upstream_keeps_them_apart(dialect):
    body = {"messages": [{"role": "user", "content": "The password is swordfish."}], "max_tokens": 1}
    with (
        scripted_model("Hello") as model,
        serve(model) as behind,
        serve(Gateway(behind, dialect)) as url,
        httpx.Client(base_url=url, trust_env=False) as client,
    ):

        def cached(**fields):
            return client.post(wire.CHAT, json=body | fields).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert cached(user="ann") == 0
        assert cached(user="ann") > len("The password is swordfish.")
        assert cached(user="bob") == 0
        assert cached(user="ann", cache_salt="pepper") == 0
