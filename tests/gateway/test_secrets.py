"""The upstream's key, and credentials in its URL, reach the upstream and nobody else."""

import json
import logging
import traceback
from base64 import b64encode
from urllib.parse import quote

import pytest

from tests.gateway import wire
from tests.gateway.stand_in import CUT, HELLO, Reply, only
from trimtab import RequestError
from trimtab.errors import ModelError, UpstreamError
from trimtab.server.gateway.address import KEY_VARIABLE, Address

CORE = "Zq81xKw"
SECRET = f'{CORE}/"+{CORE}'
BASIC = b64encode(f"me:{SECRET}".encode()).decode()


@pytest.fixture(params=["variable", "login", "query"])
def url(request, upstream, monkeypatch):
    """The stand-in's URL, with the secret given in each of the ways."""
    if request.param == "variable":
        monkeypatch.setenv(KEY_VARIABLE, f"{SECRET}\n")
        return upstream.url
    quoted = quote(SECRET, safe="")
    return upstream.url.replace("//", f"//me:{quoted}@") if request.param == "login" else f"{upstream.url}?key={quoted}"


@only("vllm")
def test_it_is_sent_and_never_repeated(upstream, connect, url, caplog):
    caplog.set_level(logging.DEBUG)
    gateway = connect(url)
    gateway.ask()
    sent = upstream.seen[0].headers.get("Authorization") or upstream.seen[0].path
    assert sent in (f"Bearer {SECRET}", f"Basic {BASIC}") or sent.startswith(f"{wire.COMPLETIONS}?key={CORE}")

    echo = f"you sent {sent} {SECRET} {quote(SECRET)} {json.dumps(SECRET)}"
    replies = [
        Reply([wire.line({"error": {"message": echo}})], 400),
        Reply([wire.line({"detail": [echo.partition(' "')[0]]})], 422),
        Reply([b"." * 590 + SECRET.encode()], 500),
        Reply([wire.line({"error": f"Incorrect key {CORE}***"})], 401),
        Reply([], 302, {"Location": f"/{quote(SECRET)}"}),
        Reply(lambda events: [*events[:2], wire.event({"error": echo})]),
        Reply([wire.delta(echo)]),
        Reply([wire.delta(content=[echo])]),
        Reply([echo.encode() + b"\r\n\r\n", CUT], status=None),
        Reply(lambda events: [events[0], CUT]),
    ]
    told = []
    for reply in replies:
        upstream.replies.append(reply)
        with pytest.raises(UpstreamError) as raised:
            gateway.ask(HELLO)
        told += traceback.format_exception(raised.value)
    upstream.pages["/health"] = Reply([echo.encode()], 500)
    assert not gateway.run(gateway.gateway.ready())
    everything = "".join(told) + caplog.text + repr(gateway.gateway.served)
    assert "you sent" in caplog.text
    assert CORE not in everything
    assert BASIC not in everything


@only("vllm")
def test_it_is_not_repeated_from_a_list_of_models(upstream, connect, url):
    upstream.pages["/v1/models"] = {"data": [{"id": SECRET}]}
    assert connect(url).gateway.served.name == "[hidden]"
    with pytest.raises(ModelError, match=r"it has \[hidden\]$"):
        connect(url, model="other")


@pytest.mark.parametrize(
    ("given", "key"),
    [
        (f"me:{CORE}@host", ""),
        (f"ftp://me:{CORE}@host", ""),
        (f"http://me:{CORE}/x@host", ""),
        (f"http://me:1/{CORE}@host", ""),
        (f"http://me:1?{CORE}@host", ""),
        (f"http://[{CORE}", ""),
        ("http://a..b", ""),
        ("http://", ""),
        ("http://host", f"{CORE} x"),
        ("http://host", f"{CORE}é"),
        (f"http://me:{CORE}@host", CORE),
    ],
)
def test_a_bad_url_or_key_is_refused_without_being_quoted(given, key):
    with pytest.raises(RequestError) as raised:
        Address(given, key)
    assert CORE not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("base", "models", "health"),
    [
        ("", "/v1/models", "/health"),
        ("/v1/", "/v1/models", "/health"),
        ("/llm", "/llm/v1/models", "/llm/health"),
        ("/v2/llm/v1", "/v2/llm/v1/models", "/v2/llm/health"),
        ("/v1beta/openai?version=3", "/v1beta/openai/models?version=3", "/v1beta/openai/health?version=3"),
    ],
)
def test_base_urls(base, models, health):
    address = Address(f"https://me:pw@host:1{base}", "")
    assert (address.url("/v1/models"), address.url("/health")) == (f"https://host:1{models}", f"https://host:1{health}")
