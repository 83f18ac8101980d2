"""A grammar that is cached saves a compile, whose time would tell one tenant what another has asked for."""

import pytest

from tests.apis.wire import TOOLS, Wire
from tests.scripted import scripted_model
from tests.serving import serve
from trimtab.constraints import preflight
from trimtab.server.access import Access
from trimtab.server.gateway import Gateway

KEYS = ["first-key", "second-key"]
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
CHAT = "/v1/chat/completions"
FIELDS = {
    "a regex": (CHAT, HELLO | {"regex": "[a-z]+"}),
    "a schema": (CHAT, HELLO | {"json_schema": {"type": "string"}}),
    "optional tools": (CHAT, HELLO | {"tools": TOOLS}),
    "required tools": (CHAT, HELLO | {"tools": TOOLS, "tool_choice": "required"}),
    "tools or a schema": (CHAT, HELLO | {"tools": TOOLS, "json_schema": {"type": "string"}}),
    "healing": ("/v1/completions", {"prompt": "Hello", "max_tokens": 1, "regex": "[a-z]+", "token_healing": True}),
}


@pytest.fixture
def compiles(monkeypatch):
    """Posts a body as a key, and returns how many grammars that compiled."""
    tried = []
    monkeypatch.setattr(preflight, "is_affordable", lambda source, *_: tried.append(source) is None)

    def post(wire, key, path, body):
        tried.clear()
        response = wire.post(path, json=body, headers={"x-api-key": key})
        assert response.status_code == 200, response.text
        return len(tried)

    return post


@pytest.mark.parametrize(("path", "body"), FIELDS.values(), ids=FIELDS)
def test_each_tenant_compiles_its_own_and_only_once(compiles, path, body):
    with scripted_model("hello") as model, serve(model, access=Access(KEYS)) as url, Wire(url) as wire:
        first, *others = [compiles(wire, key, path, body) for key in KEYS * 2]
        assert first > 0 and others == [first, 0, 0]
        assert compiles(wire, KEYS[0], path, body | {"cache_salt": "pepper"}) == first
        assert compiles(wire, KEYS[0], path, body | {"user": "ann"}) == 0


def test_so_does_each_tenant_of_a_gateway(compiles):
    body = HELLO | {"regex": "[a-z]+|[0-9]"}
    with (
        scripted_model("hello") as model,
        serve(model) as behind,
        serve(Gateway(behind, "vllm"), access=Access(KEYS)) as url,
        Wire(url) as wire,
    ):
        # One compile is the gateway's, and the other its upstream's.
        assert [compiles(wire, key, CHAT, body) for key in KEYS * 2] == [2, 2, 0, 0]
