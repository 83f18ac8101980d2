import socket

import pytest
from starlette.datastructures import Headers

from tests.server.conftest import CHAT, HELLO
from trimtab import RequestError
from trimtab.server.access import Access
from trimtab.server.app import ROUTES


def test_every_route_needs_the_key_but_probes_and_the_page(rig):
    client = rig(service={"access": Access(["sesame"])}).client
    for method, path in [("GET", "/metrics"), *((route.method, route.path) for route in ROUTES)]:
        reply = client.request(method, path, headers={"authorization": "Bearer sesam"})
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer"), path
    assert [client.get(path).status_code for path in ("/health", "/ready", "/", "/openapi.json")] == [200] * 4
    for headers in ({"authorization": "bearer sesame"}, {"x-api-key": "sesame"}):
        assert client.post(CHAT, json=HELLO, headers=headers).status_code == 200
    assert client.post(CHAT, json=HELLO, headers={"authorization": "Bearer é".encode()}).status_code == 401


def test_a_right_key_in_either_header_counts_whatever_the_other_holds():
    check_key = Access(["ann", "bob"]).check_key
    assert check_key({"authorization": "Bearer wrong", "x-api-key": "ann"}) == "ann"
    assert check_key({"authorization": "Bearer bob", "x-api-key": "wrong"}) == "bob"
    assert check_key({"authorization": "Bearer bob", "x-api-key": "ann"}) == "bob"
    with pytest.raises(RequestError, match="the API key is wrong"):
        check_key({"authorization": "Bearer wrong", "x-api-key": "wrong too"})


def test_a_page_on_another_origin_cannot_drive_the_server(rig):
    server = rig()
    for origin in ("https://elsewhere.example", "null", "http://127.0.0.1:1"):
        reply = server.client.post(CHAT, json=HELLO, headers={"origin": origin})
        assert (reply.status_code, "access-control-allow-origin" in reply.headers) == (403, False)
    rebound = {"host": "elsewhere.example", "origin": "http://elsewhere.example"}
    assert server.client.post(CHAT, json=HELLO, headers=rebound).status_code == 403
    assert not server.engine.calls
    own = {"origin": str(server.client.base_url)}
    assert server.client.post(CHAT, json=HELLO, headers=own).status_code == 200


def test_cors_lets_in_only_the_origins_named(rig):
    client = rig(service={"access": Access(["sesame"], ["https://app.example"])}).client
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    assert client.options(CHAT, headers={"origin": "https://app.example", **asking}).status_code == 200
    for origin, status in [("https://app.example", 200), ("https://other.example", 403)]:
        reply = client.post(CHAT, json=HELLO, headers={"origin": origin, "x-api-key": "sesame"})
        assert reply.status_code == status
        assert reply.headers.get("access-control-allow-origin") == (origin if status == 200 else None)


def allows(access, host):
    try:
        access.check_source(Headers({"host": host}))
    except RequestError:
        return False
    return True


def test_only_names_that_a_stranger_could_own_need_allowing():
    for host in ("localhost:8080", "[::1]:8080", "192.0.2.7", "trimtab:8080", "host.docker.internal", "Box.local"):
        assert allows(Access(), host)
    for host in ("llm.example", "localhost.llm.example", "127.0.0.1.llm.example:8080", "[bad"):
        assert not allows(Access(), host)
    assert allows(Access(hosts=["LLM.example"]), "llm.example:443")
    assert allows(Access(["sesame"]), "llm.example")


@pytest.mark.parametrize("options", [{"api_keys": [""]}, {"api_keys": ["a", "b\n"]}, {"origins": ["app.example"]}])
def test_access_settings_that_could_never_match_are_refused(options):
    with pytest.raises(RequestError):
        Access(**options)


@pytest.mark.parametrize(
    ("address", "keys", "warns"), [("0.0.0.0", [], True), ("0.0.0.0", ["k"], False), ("127.0.0.1", [], False)]
)
def test_a_server_beyond_loopback_without_a_key_warns(rig, caplog, monkeypatch, address, keys, warns):
    """The socket stays on loopback, and only reports another address."""
    real = socket.socket.getsockname
    monkeypatch.setattr(socket.socket, "getsockname", lambda self: (address, real(self)[1]))
    rig(service={"access": Access(keys)})
    assert ("Set TRIMTAB_API_KEY" in caplog.text) == warns
