import json
import logging

import pytest

from tests.gateway.stand_in import StandIn
from tests.replay.conftest import ask, lines_of
from trimtab.apis import foreign
from trimtab.knobs import KNOBS
from trimtab.server.access import Access
from trimtab.server.app import ROUTES
from trimtab.server.gateway import Gateway
from trimtab.server.redaction import without_secrets

SECRET = "sesame"
HI = [{"role": "user", "content": "Hi"}]
HOSTED = {"type": "mcp", "server_url": f"https://mcp.example/{SECRET}", "authorization": SECRET}
NAMES = ("password", "key", "api_key", "cache_salt", "headers", "metadata")
LOGIN = {"type": "object", "properties": {name: {"enum": ["a", "b"]} for name in NAMES}, "required": list(NAMES)}
FUNCTION = {"name": "login", "parameters": LOGIN}
ARGUMENTS = dict.fromkeys(NAMES, "a")
CALLED = [
    *HI,
    {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "login", "input": ARGUMENTS}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Done"}]},
]
STRAYS = {
    "api_key": SECRET,
    "cache_salt": SECRET,
    "accessToken": SECRET,
    "proxy_password": SECRET,
    "metadata": {"note": SECRET},
    "provider": [{"login": {"x-api-key": SECRET}}],
}
BODIES = [
    ("/v1/chat/completions", {"messages": HI, "tools": [{"type": "function", "function": FUNCTION}]}),
    ("/v1/chat/completions", {"messages": HI, "chat_template_kwargs": {"password": "a"}, "json_schema": LOGIN}),
    ("/v1/messages", {"messages": CALLED, "max_tokens": 9, "tools": [{"name": "login", "input_schema": LOGIN}]}),
    ("/v1/messages", {"messages": HI, "max_tokens": 9, "mcp_servers": [{"authorization_token": SECRET}]}),
    ("/v1/responses", {"input": "a", "tools": [HOSTED, {"type": "function", **FUNCTION}]}),
    ("/v1/responses", {"input": "a", "text": {"format": {"type": "json_schema", "name": "a", "schema": LOGIN}}}),
    ("/api/generate", {"prompt": "a", "format": LOGIN, "options": {"cache_salt": SECRET, "hf_token": SECRET}}),
    ("/generate", {"inputs": "a", "parameters": {"grammar": {"type": "json", "value": LOGIN}, "api_key": SECRET}}),
    ("/generate", {"text": "a", "extra_key": SECRET, "sampling_params": {"json_schema": json.dumps(LOGIN)}}),
]
TEMPLATE = "{{ tools | tojson if tools }}{{ messages | tojson }}{{ password }}"


def test_no_secret_is_recorded_or_logged_and_every_text_replays(server, replay, file, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "trimtab")
    service = {"access": Access([SECRET]), "log_prompts": True}
    with server(record=True, service=service, chat_template=TEMPLATE, context=4096) as client:
        client.headers["authorization"] = f"Bearer {SECRET}"
        for path, body in BODIES:
            reply = client.post(path, json=body | STRAYS)
            assert reply.status_code == 200, reply.text
        assert client.post("/v1/completions", content=f'{{"cache_salt": "{SECRET}",').status_code == 400
    with server(service=service, chat_template=TEMPLATE, context=4096) as client:
        assert replay("--server", client.base_url).status == 1
        monkeypatch.setenv("TRIMTAB_API_KEY", SECRET)
        assert replay("--server", client.base_url).out.endswith("9 of 9 requests are identical.\n")
    assert ("login" in caplog.text, SECRET in caplog.text, SECRET in file.read_text()) == (True, False, False)


def test_a_hosted_tool_inside_the_input_loses_its_credentials():
    [route] = [route for route in ROUTES if route.path == "/v1/responses"]
    body = {"input": [{"type": "additional_tools", "tools": [HOSTED]}]}
    assert without_secrets(body, route) == {"input": [{"type": "additional_tools", "tools": [{"type": "mcp"}]}]}


@pytest.mark.parametrize("route", [route for route in ROUTES if route.dialect], ids=lambda route: route.path)
def test_no_field_that_a_route_reads_is_taken_for_a_secret(route):
    names = {*route.properties, *route.dialect.fields, *route.dialect.main_fields, *KNOBS, *foreign.FIELDS}
    body = {name.partition(".")[0]: {"password": "a"} for name in names - {"tools", route.dialect.knobs_in}}
    assert without_secrets(body, route) == body


def test_the_replay_header_keeps_no_request_out_of_the_record(server, replay, file):
    with server(record=True) as client:
        client.post("/v1/completions", json={"prompt": "hidden"}, headers={"x-trimtab-replay": ","})
        ask(client, "plain", lands_in=file)
        for _ in range(2):  # The server records these replays too, and they are not replayed in their turn.
            assert replay("--server", client.base_url).out.endswith("2 of 2 requests are identical.\n")
    assert sorted(request["body"]["prompt"] for request in lines_of(file, "request")) == ["hidden"] * 3 + ["plain"] * 3


@pytest.mark.parametrize(
    ("keys", "fields", "is_private"),
    [
        ([], {"cache_salt": SECRET}, True),
        ([], {"metadata": {"user_id": "Ada"}}, True),
        ([SECRET, "other"], {}, True),
        ([SECRET], {}, False),
    ],
)
def test_a_replay_leaves_no_private_prompt_in_a_cache_that_others_can_see(server, replay, keys, fields, is_private):
    with server(record=True, service={"access": Access(keys)}) as client:
        client.headers["authorization"] = f"Bearer {SECRET}"
        ask(client, "a-long-prompt", **fields)
    with server() as client:
        assert replay("--server", client.base_url).status == 0
        usage = ask(client, "a-long-prompt").json()["usage"]
    assert (usage["prompt_tokens_details"]["cached_tokens"] == 0) == is_private


def test_the_answer_to_a_replay_names_no_path(server, replay, file):
    with StandIn("llamacpp") as upstream:

        def gateway(model):
            return Gateway(upstream.url, "llamacpp", model=model, name="public")

        with server(record=True, backend=gateway("/home/someone/a.gguf")) as client:
            reply = client.post("/v1/completions", json={"prompt": "a"}, headers={"x-trimtab-replay": "1"})
        assert (reply.json()["model"]["loading"], "someone" in reply.text) == (None, False)
        assert "someone" in file.read_text()
        for model, ending in (("a", "identical.\n"), ("b", "though the upstream's model changed.\n")):
            with server(backend=gateway(f"/home/someone/{model}.gguf")) as client:
                assert replay("--server", client.base_url).out.endswith(ending)
