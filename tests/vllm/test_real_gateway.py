"""The gateway in front of real vLLM, with the plug-in and without."""

import json
from contextlib import contextmanager

import httpx
import openai
import pytest

from tests.serving import serve
from tests.vllm.real import CONTEXT, MODEL
from trimtab import Knobs
from trimtab.apis.vllm.wire import FLAG
from trimtab.server.gateway import Gateway

# The client says "deprecated" of the whole completions route.
pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
QUESTION = [{"role": "user", "content": "Name a colour."}]


@contextmanager
def client_of(upstream):
    with serve(Gateway(upstream, "vllm")) as url:
        http = httpx.Client(trust_env=False)
        with openai.OpenAI(base_url=f"{url}/v1", api_key="-", http_client=http, max_retries=0) as client:
            yield client


@pytest.fixture(scope="module", params=["with_plugin", "without_plugin"])
def client(request):
    with client_of(request.getfixturevalue(request.param)) as client:
        yield client


def chat(client, messages=QUESTION, **fields):
    return client.chat.completions.create(model=MODEL, messages=messages, **fields)


def test_a_chat_and_its_logprobs_are_the_local_ones_streamed_or_not(client, local):
    expected = local.chat(QUESTION, Knobs(temperature=0, max_tokens=5, logprobs=2))
    fields = {"temperature": 0, "max_tokens": 5, "logprobs": True, "top_logprobs": 2}
    whole = chat(client, **fields)
    assert whole.choices[0].message.content == expected.text
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (expected.start.prompt_tokens, 5)
    scores = whole.choices[0].logprobs.content
    assert [each.logprob for each in scores] == pytest.approx(
        [token.logprob for token in expected.choices[0].tokens], abs=1e-3
    )
    assert {len(each.top_logprobs) for each in scores} == {2}
    chunks = [chunk.choices[0] for chunk in chat(client, **fields, stream=True)]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == expected.text
    assert [each.token for chunk in chunks if chunk.logprobs for each in chunk.logprobs.content] == [
        each.token for each in scores
    ]
    assert chunks[-1].finish_reason == "length"


def test_a_schema_is_followed(client):
    schema = {"type": "object", "properties": {"hue": {"enum": ["red", "blue"]}}, "required": ["hue"]}
    form = {
        "type": "json_schema",
        "json_schema": {"name": "colour", "schema": schema | {"additionalProperties": False}},
    }
    [choice] = chat(client, response_format=form, temperature=0, max_tokens=24).choices
    assert choice.finish_reason == "stop"
    assert json.loads(choice.message.content)["hue"] in ("red", "blue")


def test_a_stop_and_a_scored_prompt(client):
    stopped = client.completions.create(model=MODEL, prompt="1, 2, 3,", temperature=0, stop="5")
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == (" 4, ", "stop")
    [scored] = client.completions.create(model=MODEL, prompt="The sky is", max_tokens=0, echo=True, logprobs=1).choices
    assert (scored.text, scored.logprobs.tokens) == ("The sky is", ["The", " sky", " is"])


def test_a_limit_is_cut_to_the_context_and_a_longer_prompt_is_refused(client):
    fields = {"model": MODEL, "max_tokens": 50, "temperature": 0, "extra_body": {"ignore_eos": True}}
    reply = client.completions.create(prompt=" word" * (CONTEXT - 2), **fields)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (CONTEXT, "length")
    with pytest.raises(openai.BadRequestError) as raised:
        client.completions.create(prompt=" word" * (CONTEXT + 1), **fields)
    assert raised.value.code == "context_length_exceeded"


def test_vllms_own_refusal_is_a_400(client):
    with pytest.raises(openai.BadRequestError, match="the upstream refused the request"):
        chat(client, extra_body={"regex": "(a"})


def test_with_the_plugin_a_request_means_what_it_does_locally(with_plugin, local):
    knobs = {"seed": 11, "n": 2, "max_tokens": 8, "temperature": 2.5, "min_p": 0.1, "top_p": 0.9}
    knobs |= {"dry_multiplier": 0.8, "xtc_probability": 0.5}
    with client_of(with_plugin) as client:
        reply = chat(client, extra_body=knobs)
    expected = [choice.text for choice in local.chat(QUESTION, Knobs(**knobs)).choices]
    assert [choice.message.content for choice in reply.choices] == expected
    assert expected[0] != expected[1]


def test_without_the_plugin_the_refusal_says_how_to_get_it(without_plugin):
    with client_of(without_plugin) as client, pytest.raises(openai.BadRequestError, match=FLAG):
        chat(client, extra_body={"dry_multiplier": 0.8})


def test_a_request_for_the_plugin_is_not_served_without_it(with_plugin, without_plugin):
    gateway = Gateway(with_plugin, "vllm")
    with serve(gateway) as url:
        gateway._address.origin = without_plugin  # As a load balancer might.
        reply = httpx.post(f"{url}/v1/completions", json={"prompt": "a", "mirostat": 2}, trust_env=False, timeout=60)
    assert reply.status_code == 502
    assert "no longer has Trimtab's plug-in" in reply.text
