"""The gateway in front of real llama-server and Ollama, with the model that Trimtab runs itself."""

import json
import math
from collections import Counter
from contextlib import aclosing
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest
from scipy.stats import chisquare

import trimtab
from tests.conftest import SMOL
from tests.gateway import peers
from tests.gateway.stand_in import Driver, only
from tests.gateway.test_tools import TOOLS, WEATHER
from tests.serving import serve, wait_until
from trimtab import Knobs, Sampler
from trimtab.apis.ollama.upstream import taken_tool
from trimtab.apis.registry import DIALECTS
from trimtab.core.callers import Caller
from trimtab.core.request import Chat, Request
from trimtab.errors import UpstreamError
from trimtab.local.engines.llamacpp.sources import gguf_for
from trimtab.server.gateway import Gateway
from trimtab.server.gateway.address import KEY_VARIABLE
from trimtab.text.infill.prompt import Infill
from trimtab.text.infill.registry import load_template

pytestmark = pytest.mark.peers
STARTERS = {"llamacpp": peers.llama_server, "ollama": peers.ollama}
TEMPLATE = load_template(Path(__file__).parents[1] / "smol_infill.toml")
COUNTING = "1, 2, 3, 4,"
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    gguf = gguf_for(SMOL)[0]
    with (
        peers.llama_server(gguf, tmp_path_factory.mktemp("llamacpp")) as llamacpp,
        peers.ollama(gguf, tmp_path_factory.mktemp("ollama")) as ollama,
    ):
        yield {"llamacpp": llamacpp, "ollama": ollama}


@pytest.fixture(scope="module")
def direct(running):
    """To llama-server, with no gateway."""
    headers = {"Authorization": f"Bearer {peers.KEY}"}
    with httpx.Client(base_url=running["llamacpp"].url, headers=headers, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture(params=STARTERS)
def dialect(request):
    return request.param


@pytest.fixture
def url(running, dialect, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, peers.KEY)
    return running[dialect].url


@pytest.fixture
def gateway(url, dialect):
    with Driver(url, dialect, infill_template=TEMPLATE) as driver:
        yield driver


@pytest.fixture
def client(url, dialect):
    with serve(Gateway(url, dialect)) as front, openai.OpenAI(base_url=f"{front}/v1", api_key="-") as client:
        yield client


def test_the_model_is_found(gateway):
    served = gateway.gateway.served
    assert (served.name.removesuffix(":latest"), served.context) == (peers.MODEL, peers.CONTEXT)
    assert gateway.run(gateway.gateway.ready())


def own_logprobs(url, dialect):
    """Asked with no gateway. Those of the engine here would not do: its kernels round otherwise."""
    greedy = {"temperature": 0, "repeat_penalty": 1}
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {peers.KEY}"}, trust_env=False) as client:
        if dialect == "ollama":
            body = {"model": peers.MODEL, "prompt": COUNTING, "raw": True, "stream": False, "logprobs": True}
            reply = client.post("/api/generate", json=body | {"options": greedy | {"num_predict": 12}}, timeout=120)
            return [token["logprob"] for token in reply.json()["logprobs"]]
        reply = client.post(
            "/completion", json={"prompt": COUNTING, "n_predict": 12, "n_probs": 2, **greedy}, timeout=120
        )
        return [token["logprob"] for token in reply.json()["completion_probabilities"]]


@pytest.mark.parametrize("stop", [{}, {"stop": "7"}, {"stop": [", 6, 7", "6,"], "include_stop": True}])
def test_greedy_text_and_counts_are_those_here_and_logprobs_the_upstreams(gateway, url, dialect, smol, stop):
    gateway.ask(COUNTING, max_tokens=1)  # So that both requests below find the prompt in the cache.
    knobs = Knobs(temperature=0, max_tokens=12, logprobs=2, **stop)
    here, there = smol.complete(COUNTING, knobs), gateway.send(Request(COUNTING, knobs))

    def summary(result):
        finish = result.choices[0].finish
        tokens = [(token.bytes, len(token.top)) for token in result.tokens]
        return result.text, finish.cause, finish.stop, result.prompt_tokens, result.output_tokens, tokens

    assert summary(there) == summary(here)
    assert [t.logprob for t in there.tokens] == pytest.approx(own_logprobs(url, dialect)[: len(there.tokens)], abs=1e-5)


def test_a_chat_through_the_openai_client_is_as_here_whole_and_streamed(client, smol):
    here = smol.chat(QUESTION, Knobs(temperature=0, max_tokens=30))
    asked = {"model": client.models.list().data[0].id, "messages": QUESTION, "temperature": 0, "max_tokens": 30}
    whole = client.chat.completions.create(**asked)
    *chunks, last = client.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert whole.choices[0].message.content == "".join(chunk.choices[0].delta.content for chunk in chunks) == here.text
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "stop"
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (here.prompt_tokens, here.output_tokens)


def test_a_chat_through_llama_servers_messages_route_is_as_here(running, smol, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, peers.KEY)
    knobs = Knobs(temperature=0, max_tokens=30)
    with Driver(running["llamacpp"].url, "anthropic") as gateway:
        there = gateway.send(Request(Chat(QUESTION), knobs))
    here = smol.chat(QUESTION, knobs)
    assert (there.text, there.prompt_tokens, there.output_tokens) == (here.text, here.prompt_tokens, here.output_tokens)


def test_choices_differ_and_a_seed_repeats_them(gateway):
    gateway.ask("Once upon", max_tokens=1)  # So that both runs below find the prompt in the cache.
    first, again = (
        [choice.text for choice in gateway.ask("Once upon", n=3, max_tokens=6, temperature=2, seed=-1).choices]
        for _ in "12"
    )
    assert first == again
    assert len(set(first)) == 3


def test_a_schema_is_enforced(client):
    properties = {"city": {"enum": ["Paris", "Oslo"]}}
    schema = {"type": "object", "properties": properties, "required": ["city"], "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    reply = client.chat.completions.create(model="", messages=QUESTION, temperature=0, response_format=form)
    assert json.loads(reply.choices[0].message.content) == {"city": "Paris"}


def test_a_tool_is_called_though_the_template_has_none(client):
    asked = {"model": "", "messages": QUESTION, "tools": TOOLS, "tool_choice": WEATHER, "temperature": 0}
    [choice] = client.chat.completions.create(**asked).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments)["city"] in ("Paris", "Oslo")


def test_infill_makes_the_prompt_that_it_does_here(gateway):
    knobs = Knobs(temperature=0, max_tokens=6)
    with trimtab.load(SMOL, context=128, slots=1, threads=1, infill_template=TEMPLATE) as model:
        here = model.infill(COUNTING, " 9", knobs)
    there = gateway.send(Request(Infill(COUNTING, " 9"), knobs))
    assert (there.text, there.prompt_tokens) == (here.text, here.prompt_tokens)
    # Read as a control token, the marker would add only one.
    assert gateway.ask(Infill(COUNTING, " 9<issue_start>"), max_tokens=1).prompt_tokens > here.prompt_tokens + 3


@only("llamacpp")
def test_a_marker_ends_an_infill(gateway, smol):
    result = gateway.ask(Infill("a", "b"), logit_bias={smol.tokenizer.find("<file_sep>"): 100}, max_tokens=9)
    assert (result.text, result.finish_reason, result.output_tokens) == ("", "stop", 1)


def test_a_prompt_past_the_context_is_refused(client):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model="", messages=[{"role": "user", "content": "a " * 2 * peers.CONTEXT}])
    assert raised.value.code == "context_length_exceeded"


@only("llamacpp")
def test_a_wrong_key_is_the_gateways_fault(url, dialect, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "wrong")
    with Driver(url, dialect) as gateway, pytest.raises(UpstreamError, match=KEY_VARIABLE) as raised:
        gateway.ask()
    assert raised.value.status == 502


async def interrupted(gateway, interrupt):
    """Count on to the end of the context, and interrupt at the first token."""
    async with aclosing(gateway.generate(Request(COUNTING, Knobs(temperature=0)))) as batches:
        await anext(batches)
        await interrupt(batches)


@only("llamacpp")
def test_leaving_stops_the_upstream(gateway, direct):
    gateway.run(interrupted(gateway, lambda batches: batches.aclose()))
    wait_until(lambda: not direct.get("/slots").json()[0]["is_processing"])
    assert direct.get("/slots").json()[0]["next_token"][0]["n_decoded"] < peers.CONTEXT // 2


def test_an_upstream_that_dies_is_an_error(dialect, tmp_path, monkeypatch):
    async def kill_and_read_on(batches):
        peer.kill()
        async for _ in batches:
            pass

    monkeypatch.setenv(KEY_VARIABLE, peers.KEY)
    with STARTERS[dialect](gguf_for(SMOL)[0], tmp_path) as peer, Driver(peer.url, dialect) as gateway:
        with pytest.raises(UpstreamError, match="cut off"):
            gateway.run(interrupted(gateway, kill_and_read_on))
        assert not gateway.run(gateway.gateway.ready())


# The start is more than llama.cpp's default window of 64 tokens back, and many tokens could come next.
STORY = (
    "The farmer kept a dog, a cat, a horse and a pig. "
    + "Each day he rose at dawn, walked to town, bought bread, and came home before noon. " * 4
    + "The fox saw the hen, and the hen saw the fox. Then the fox saw the"
)
REQUESTS = [
    ("openai", {"temperature": 0.6, "top_p": 0.7}),
    ("openai", {"temperature": 1.6, "top_k": 12}),
    ("openai", {"temperature": 2, "min_p": 0.2}),
    ("openai", {"top_k": 10, "repetition_penalty": 1.3}),
    ("openai", {"top_k": 10, "frequency_penalty": 0.5, "presence_penalty": 0.5, "count_prompt": True}),
    ("openai", {"top_k": 10, "dry_multiplier": 1.5}),
    ("openai", {"top_k": 10, "logit_bias": {"2767": 3, "31433": -100}}),
    ("openai", {"top_k": 50, "typical_p": 0.6, "temperature": 1.4}),
    ("openai", {"top_n_sigma": 1, "temperature": 1.4}),
    ("openai", {"top_k": 20, "top_p": 0.9, "dynatemp_range": 0.5, "order": ["top_k"]}),
    ("openai", {"top_k": 20, "xtc_probability": 1, "xtc_threshold": 0.1}),
    ("vllm", {"temperature": 1.5, "min_p": 0.1, "top_p": 0.8}),
    ("ollama", {"options": {"top_k": 15, "temperature": 1.5, "repeat_penalty": 1.2}}),
]


def next_token(direct, body, size, *, processed=True):
    """llama-server's own account of each token's probability after STORY."""
    report = {"prompt": STORY, "n_predict": 1, "n_probs": size, "post_sampling_probs": processed}
    [step] = direct.post("/completion", json=body | report).json()["completion_probabilities"]
    odds = np.zeros(size)
    for entry in step["top_probs" if processed else "top_logprobs"]:
        odds[entry["id"]] = entry["prob"] if processed else math.exp(entry["logprob"])
    return odds


@pytest.fixture(scope="module")
def logits(direct, smol):
    """llama-server's, since two builds round differently, and that would hide a small fault in a translation."""
    size, prompt = len(smol.tokenizer), smol.tokenizer.encode(STORY)
    next_token(direct, {}, size, processed=False)  # From now on, the prompt is in the cache.
    raw = np.log(next_token(direct, {}, size, processed=False))
    # Log probabilities lack a constant that the repetition penalty sees. What a halved logit loses is its other half.
    halving = {"samplers": ["penalties"], "repeat_penalty": 2, "repeat_last_n": len(prompt)}
    lost = raw - np.log(next_token(direct, halving, size).clip(1e-300))
    ranked = np.argsort(-raw)
    seen, unseen = ranked[np.isin(ranked, prompt)][0], ranked[~np.isin(ranked, prompt)][0]
    return (raw - raw[seen] + 2 * (lost[seen] - lost[unseen])).astype(np.float32)


def distance(one, other):
    """Total variation."""
    return np.abs(one - other).sum() / 2


@pytest.mark.parametrize(("source", "fields"), REQUESTS)
def test_a_translated_request_has_the_same_distribution(direct, smol, logits, source, fields):
    asked, size = DIALECTS[source].read(fields), len(logits)
    knobs, prompt = asked.knobs.over(asked.defaults), smol.tokenizer.encode(STORY)
    here = Sampler(knobs, tokenizer=smol.tokenizer, prompt=prompt).probabilities(logits)
    translation = trimtab.translate(fields, source, "llamacpp")
    assert translation.losses == ()
    assert distance(here, next_token(direct, translation.body, size)) < 1e-5
    assert distance(here, next_token(direct, fields.get("options", fields), size)) > 0.01  # Untranslated.


@only("llamacpp")
def test_draws_through_the_gateway_follow_the_distribution_of_the_local_model(url, dialect, smol):
    fields, draws = {"temperature": 1.6, "top_k": 8, "top_p": 0.85, "repetition_penalty": 1.2}, 300
    [token] = smol.complete(STORY, Knobs(max_tokens=1, logprobs=8, logprobs_mode="processed", **fields)).tokens
    here = {other.id: math.exp(other.logprob) for other in token.top if other.logprob > -math.inf}
    with Driver(url, dialect, most_running=2) as gateway:
        result = gateway.ask(STORY, n=draws, max_tokens=1, seed=1, **fields)
    drawn = Counter(choice.tokens[0].id for choice in result.choices)
    assert drawn.keys() == here.keys()
    expected = [odds * draws / sum(here.values()) for odds in here.values()]
    assert chisquare([drawn[token] for token in here], expected).pvalue > 0.001


@only("llamacpp")
def test_a_reply_ends_before_llama_server_shifts_its_context(dialect, tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, peers.KEY)
    with (
        peers.llama_server(gguf_for(SMOL)[0], tmp_path, "--context-shift") as peer,
        Driver(peer.url, dialect) as gateway,
    ):
        for prompt in ("a " * 500, Chat([{"role": "user", "content": "a " * 475}])):
            result = gateway.ask(prompt, max_tokens=40, ignore_eos=True)
            assert (result.finish_reason, result.prompt_tokens + result.output_tokens) == ("length", peers.CONTEXT)


@only("llamacpp")
def test_a_reply_may_fill_the_context(gateway):
    result = gateway.ask("a " * 500, max_tokens=40, ignore_eos=True)
    assert (result.finish_reason, result.prompt_tokens + result.output_tokens) == ("length", peers.CONTEXT)


@only("ollama")
@pytest.mark.parametrize("spoken", ["ollama", "openai", "anthropic"])
def test_ollama_drops_no_early_turn_whichever_dialect_is_named(url, spoken):
    turns = [{"role": "user", "content": "a " * peers.CONTEXT}, {"role": "assistant", "content": "b"}, QUESTION[1]]
    with Driver(url, spoken, model=peers.MODEL) as gateway, pytest.raises(UpstreamError) as raised:
        gateway.ask(Chat(turns), max_tokens=1)
    assert raised.value.code == "context_length_exceeded"


@only("ollama")
def test_ollama_applies_the_penalties_that_are_not_refused(gateway):
    plain, penalised = (
        gateway.ask(COUNTING, temperature=0, max_tokens=8, repetition_penalty=penalty).text for penalty in (1, 5)
    )
    assert plain != penalised


def test_a_keyword_that_the_upstream_passes_over_fails_the_reply(gateway):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    with pytest.raises(UpstreamError, match="uniqueItems"):
        gateway.ask(Chat(QUESTION), json_schema=schema, temperature=0, max_tokens=40)


@only("llamacpp")
def test_a_second_tenant_learns_nothing_from_llama_servers_cache(gateway):
    def cached(tenant):
        return gateway.send(Request(STORY, Knobs(max_tokens=1), caller=Caller(tenant))).start.cached_tokens

    cached("one")
    assert cached("one") > 100
    assert [cached("two"), cached("two")] == [0, 0]


@only("llamacpp")
def test_a_template_that_refuses_much_gets_a_chat_that_it_takes(dialect, tmp_path, monkeypatch):
    template = tmp_path / "template.jinja"
    template.write_text(
        "{% for m in messages %}"
        "{% if m.role == 'system' and not loop.first %}{{ raise_exception('System message must be first') }}{% endif %}"
        "{% if not loop.first and m.role == messages[loop.index0 - 1].role %}"
        "{{ raise_exception('Conversation roles must alternate') }}{% endif %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    )
    monkeypatch.setenv(KEY_VARIABLE, peers.KEY)
    system, user = QUESTION
    with (
        peers.llama_server(gguf_for(SMOL)[0], tmp_path, "--chat-template-file", template) as peer,
        Driver(peer.url, dialect, strict=True) as gateway,
    ):
        assert "Paris" in gateway.ask(Chat([system, system, user, user, system]), temperature=0, max_tokens=30).text


@only("ollama")
def test_ollama_shows_the_model_all_of_a_tools_schema(url):
    properties = {"a": {"$ref": "#/$defs/b"}, "any": True, "o": {"properties": {"n": {"minimum": 73914}}}}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": properties, "$defs": {"b": {}}}}}
    template = "{{ range .Tools }}{{ . }}{{ end }}{{ range .Messages }}{{ .Content }}{{ .ToolCalls }}{{ end }}"
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        client.post("/api/create", json={"model": "with-tools", "from": peers.MODEL, "template": template})
        body = {"model": "with-tools", "messages": QUESTION, "tools": [taken_tool(tool)], "_debug_render_only": True}
        shown = client.post("/api/chat", json=body).json()
        client.request("DELETE", "/api/delete", json={"model": "with-tools"}).raise_for_status()
    assert all(word in shown["_debug_info"]["rendered_template"] for word in ("#/$defs/b", '"any"', "73914"))
