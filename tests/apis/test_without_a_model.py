"""The routes as a gateway runs them: no tokenizer, text without tokens, and the prompt counted only at the end."""

import subprocess
import sys
from dataclasses import replace

import pytest

from tests.apis.test_every_route import streamed_text, text_of
from tests.apis.wire import GENERATING, loads, messages_in, with_knobs
from trimtab import RequestError
from trimtab.apis.body import Body
from trimtab.apis.registry import ROUTES
from trimtab.apis.reply import compact
from trimtab.apis.route import ServedModel as Served
from trimtab.core.events import Delta, Finish, Result, Start


def handle(path, body):
    route = next(route for route in ROUTES if route.path == path and route.claims(body))
    return route.handle(Body(body), Served("upstream"))


@pytest.mark.parametrize("name", GENERATING)
def test_no_text_is_lost_and_the_late_count_is_reported(name):
    path, body = with_knobs(name, **({"details": True} if name == "tgi" else {}))
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    [request] = handle(path, body).requests
    assert request.knobs.over(request.defaults).logprobs is None
    start = Start(1, request.knobs, 0)
    finish = Finish(0, "stop", "end_token", 2, start=replace(start, prompt_tokens=77777))
    events = [start, Delta(0, "Hel"), Delta(0, "lo"), finish]

    assert text_of(name, loads(compact(handle(path, body).reply.whole([Result.of(events)])))) == "Hello"
    reply = handle(path, body).reply
    stream = "".join([*(chunk for event in events for chunk in reply.chunks(0, event)), *reply.end()])
    assert streamed_text(name, messages_in(stream)) == "Hello"
    assert ":77777" in stream


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"content": "a"}),
        ("/tokenize", {"prompt": "a"}),
        ("/detokenize", {"tokens": [1]}),
        ("/tokenizer_info", {}),
        ("/completion", {"prompt": ["a", 1]}),
        ("/completion", {"prompt": "a", "logit_bias": [["text", 1]]}),
        ("/generate", {"inputs": "a", "parameters": {"truncate": 5}}),
    ],
)
def test_what_needs_a_tokenizer_says_so(path, body):
    with pytest.raises(RequestError, match="tokenizer"):
        handle(path, body)


@pytest.mark.parametrize("path", ["/v1/models", "/props", "/info", "/api/tags", "/api/show"])
def test_the_model_is_described_from_its_name_alone(path):
    assert "upstream" in compact(handle(path, {}))


def test_translating_loads_nothing_heavy():
    code = "import sys, trimtab.apis.translate, trimtab.apis.registry; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"numpy", "numba", "pydantic", "pydantic_core", "jinja2", "httpx"}.isdisjoint(loaded)
