"""What is sent is what the upstream accepts, and holds all that the client sent. The stand-ins refuse the rest."""

import json
import random

import pytest

from tests.gateway import refusals, wire
from tests.gateway.stand_in import HELLO, TEXT_DIALECTS, Driver, Reply, only, refusing
from trimtab import Knobs, RequestError, translate
from trimtab.core.messages import checked_messages
from trimtab.core.request import Chat, Request
from trimtab.errors import UpstreamError
from trimtab.text.tools import Toolset

TEXT = "Rain falls 🌧"
every_upstream = only(*TEXT_DIALECTS, "anthropic")
IDS = ["functions.weather:0", "call_" + "a" * 60, "call_" + "a" * 59 + "b", "é", None, "same", "same"]
UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
CLOSED = {"type": "object", "properties": {"a": UNIQUE}, "required": ["a"], "additionalProperties": False}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*ids, name="weather", content=""):
    calls = [{"id": each, "function": {"name": name, "arguments": {"number": index}}} for index, each in enumerate(ids)]
    return said("assistant", content, tool_calls=calls)


def chat(*messages, **options):
    return Chat(checked_messages(messages), **options)


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def random_chat(generator):
    messages = []
    for index in range(generator.randint(1, 8)):
        role = generator.choice(["system", "developer", "user", "assistant", "calls", "tool", "tool"])
        text = generator.choice([f"text{index}", f"text{index}", "", " "])
        if role == "calls":
            messages.append(calling(*generator.sample(IDS, generator.randint(1, 3)), name="a.b", content=text))
        elif role == "tool":
            messages.append(said(role, text, tool_call_id=generator.choice(IDS)))
        else:
            messages.append(said(role, text, name=generator.choice([None, "Ann Lee"]), reasoning_content="Hm."))
    return [*messages, said("user", "last")] if messages[-1]["role"] == "assistant" else messages


@every_upstream
def test_any_conversation_is_accepted_and_whole(upstream, connect):
    gateway = connect(strict=True)
    generator = random.Random(0)
    for _ in range(100):
        messages = random_chat(generator)
        assert gateway.ask(chat(*messages)).text == TEXT
        sent = json.dumps(upstream.seen[-1].body)
        assert all(message["content"] in sent and (message.get("name") or "") in sent for message in messages), messages
    assert len(upstream.seen) == 100


@every_upstream
def test_system_messages_are_joined_and_a_late_one_is_the_users(upstream, connect, dialect):
    opening = [said("developer", "A"), said("system", "B")]
    connect(strict=True).ask(chat(*opening, said("user", "C"), said("system", "D")))
    if dialect == "anthropic":
        assert upstream.body["system"] == "A\n\nB"
        assert upstream.body["messages"] == [said("user", [{"type": "text", "text": "C\n\nD"}])]
    else:
        assert upstream.body["messages"] == [said("system", "A\n\nB"), said("user", "C\n\nD")]


@every_upstream
def test_results_follow_their_calls_order(upstream, gateway):
    results = [said("tool", "of b", tool_call_id="b"), said("tool", "of a", tool_call_id="a")]
    for order in (results, results[::-1]):
        gateway.ask(chat(*HELLO.messages, calling("a", "b"), *order))
    first, second = (json.dumps(seen.body["messages"]) for seen in upstream.seen)
    assert first == second
    assert first.index("of a") < first.index("of b")


@only("tgi")
def test_tgi_gets_the_text_apart_from_the_calls_that_it_would_hide(upstream, gateway):
    result = gateway.ask(chat(*HELLO.messages, calling("a", content="Wait."), said("tool", "1", tool_call_id="a")))
    text, calls = upstream.body["messages"][1:3]
    assert (text, "content" in calls, result.warnings) == (said("assistant", "Wait."), False, ())


TOOL_LOOP = [
    *(said("system", "text0"), said("user", "text1"), calling("toolu_01", "toolu_02")),
    *(said("tool", "text2", tool_call_id="toolu_01"), said("tool", "text3", tool_call_id="toolu_02")),
    said("user", "text4"),
]


@pytest.mark.parametrize(
    ("dialect", "rule", "messages"),
    [
        ("vllm", refusals.gemma2, [said("system", "text0"), said("user", "text1"), said("user", "text2")]),
        ("vllm", refusals.llama31, TOOL_LOOP),
        ("openai", refusals.mistral, TOOL_LOOP),
    ],
)
def test_a_models_own_rules_are_learnt_from_its_refusals(upstream, connect, rule, messages):
    upstream.rules.append(rule)
    gateway = connect(strict=True)
    assert gateway.ask(chat(*messages), max_tokens=9).text == TEXT
    tries = len(upstream.seen)
    gateway.ask(chat(*messages), max_tokens=9)
    sent = upstream.seen[-1].body
    assert len(upstream.seen) == tries + 1
    assert sent.get("max_tokens", sent.get("max_completion_tokens")) == 9
    assert all(message["content"] in json.dumps(sent) for message in messages)


@only("llamacpp")
def test_a_templates_complaint_is_read_in_a_500_too(upstream, gateway):
    upstream.replies.append(refusing("Jinja Exception: System role not supported", 500))
    gateway.ask(chat(said("system", "A"), said("user", "B")))
    assert upstream.seen[1].body["messages"] == [said("user", "A\n\nB")]


@only("openai")
def test_past_reasoning_goes_only_to_a_hosted_model_that_asks_for_it(upstream, gateway):
    upstream.replies.append(refusing("Missing `reasoning_content` field in the assistant message at message index 1"))
    with pytest.raises(UpstreamError, match="Unknown parameter"):  # As OpenAI's own would answer to that.
        gateway.ask(chat(*HELLO.messages, said("assistant", "A", reasoning_content="Hm."), *HELLO.messages))
    assert [seen.body["messages"][1].get("reasoning_content") for seen in upstream.seen] == [None, "Hm."]


@only("openai", "anthropic")
def test_tools_get_names_and_schemas_that_are_taken_and_are_called_by_their_own(upstream, connect, dialect):
    either = {"anyOf": [{"required": ["a"]}, {"required": ["b"]}], "properties": {"a": {"type": "array"}}}
    tools = [tool("files.read", either), tool("files:read", CLOSED, strict=True), tool("n" * 100)]
    toolset = Toolset.checked(tools, {"name": "files:read"})

    def call_what_is_forced(events):
        forced = upstream.body["tool_choice"]
        return wire.calls(dialect, (forced.get("function", forced)["name"], {"a": [1]}))(events)

    upstream.replies.append(Reply(call_what_is_forced))
    [call] = connect(strict=True).ask(Chat(HELLO.messages, toolset)).tool_calls
    sent = [each.get("function", each) for each in upstream.body["tools"]]
    assert (call.name, call.arguments) == ("files:read", '{"a": [1]}')
    assert len({each["name"] for each in sent}) == 3
    assert '"anyOf"' in sent[0].get("parameters", sent[0].get("input_schema"))["description"]


@only("openai", "anthropic")
def test_a_keyword_that_is_not_enforced_is_shown_to_the_model_and_named(upstream, gateway):
    upstream.texts = ['{"a": [1, 2]}']
    [warning] = gateway.ask(HELLO, json_schema=CLOSED).warnings
    assert warning.startswith("json_schema is approximated")
    assert "uniqueItems" in json.dumps(upstream.body)


@only("openai", "anthropic")
def test_a_plain_schema_is_enforced(upstream, connect, dialect):
    upstream.texts = ['{"a": 1}']
    schema = CLOSED | {"properties": {"a": {"type": "integer"}}}
    connect(strict=True).ask(HELLO, json_schema=schema)
    if dialect == "openai":
        assert upstream.body["response_format"]["json_schema"] == {"name": "reply", "schema": schema, "strict": True}
    else:
        assert upstream.body["output_config"]["format"]["schema"] == schema


@only("openai")
def test_any_json_is_asked_for_in_words_where_it_must_be(upstream, gateway):
    upstream.texts = ["{}"]
    assert gateway.ask(HELLO, json_schema={"type": "object"}).text == "{}"
    gateway.ask(HELLO)
    assert [len(seen.body["messages"]) for seen in upstream.seen] == [1, 2, 1]


@only("openai", "anthropic")
def test_a_limit_past_the_models_own_is_lowered_to_that(upstream, connect):
    upstream.pages["/v1/models"] = {"data": [{"id": wire.MODEL}]}
    gateway = connect(strict=True)
    results = [gateway.ask(HELLO, max_tokens=limit) for limit in (32000, 32000, 5)]
    sent = [seen.body.get("max_completion_tokens", seen.body.get("max_tokens")) for seen in upstream.seen]
    assert sent == [32000, wire.MOST_OUTPUT, wire.MOST_OUTPUT, 5]
    assert [(result.text, result.start.knobs.max_output_tokens) for result in results] == [
        (TEXT, limit) for limit in sent[1:]
    ]


_PAST = "This model's maximum context length is 4096 tokens"


@pytest.mark.parametrize(
    ("dialect", "words", "limit"),
    [
        ("anthropic", "input length and `max_tokens` exceed context limit: 4000 + 2000 > 4096", 96),
        ("openai", f"{_PAST}. However, you requested 6000 tokens (4000 in the messages, 2000 in the completion).", 96),
        ("openai", f"{_PAST}. You asked (3990 in the messages, 10 in the functions, and 2000 in the completion)", 96),
        ("openai", f"'max_tokens' is too large: 2000. {_PAST} and your request has 4000 input tokens", 96),
        ("openai", f"{_PAST}. However, you requested 2000 output tokens and your prompt contains 4000 input", 96),
        ("openai", "`max_tokens` must be less than or equal to `96`, which is less than the `context_window`", 96),
        ("openai", "max_tokens is too large: 2000", None),
    ],
)
def test_a_limit_is_cut_to_what_the_refusal_leaves(upstream, gateway, words, limit):
    upstream.replies.append(refusing(words))
    assert gateway.ask(HELLO, max_tokens=2000).text == TEXT
    assert upstream.seen[1].body.get("max_completion_tokens", upstream.seen[1].body.get("max_tokens")) == limit


@only("openai")
@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("max_tokens is too large: 2000", "upstream_refused_limit"),
        (f"{_PAST}. However, your messages resulted in 5000 tokens.", "context_length_exceeded"),
        (f"{_PAST}. However, you requested (5000 in the messages, 2000 in the completion).", "context_length_exceeded"),
    ],
)
def test_only_a_prompt_that_is_too_long_is_called_so(upstream, gateway, words, code):
    upstream.replies += [refusing(words)] * 2
    with pytest.raises(UpstreamError) as raised:
        gateway.ask(HELLO, max_tokens=2000)
    assert (raised.value.status, raised.value.code) == (400, code)


@only("anthropic")
@pytest.mark.parametrize("model", [wire.MODEL, "alias"])
def test_anthropic_gets_its_models_highest_limit_where_none_is_asked_for(upstream, connect, model):
    upstream.pages["/v1/models/alias"] = upstream.pages["/v1/models"]["data"][0]
    connect(strict=True, model=model).ask(HELLO)
    assert upstream.body["max_tokens"] == wire.MOST_OUTPUT


def sampling_in(body):
    return {name: body[name] for name in ("temperature", "top_p", "top_k") if name in body}


@only("anthropic")
def test_anthropic_never_gets_temperature_beside_top_p(upstream, gateway):
    assert gateway.ask(HELLO, top_p=0.9).warnings == ()
    assert gateway.ask(HELLO, top_p=0.9, temperature=0).warnings == ()
    [warning] = gateway.send(Request(HELLO, defaults=Knobs(temperature=0.8, top_p=0.9))).warnings
    assert warning.startswith("top_p cannot be done")
    sent = [sampling_in(seen.body) for seen in upstream.seen]
    assert sent == [{"top_p": 0.9}, {"temperature": 0}, {"temperature": 0.8}]
    with pytest.raises(RequestError, match="temperature or top_p, and not both"):
        gateway.ask(HELLO, top_p=0.9, temperature=0.5)
    assert sampling_in(translate({"top_p": 0.9}, "openai", "anthropic").body) == {"top_p": 0.9}


@only("anthropic")
def test_another_server_of_anthropics_api_gets_both(upstream, gateway, connect):
    upstream.pages["/v1/models"] = {"data": [{"id": wire.MODEL, "owned_by": "llamacpp"}]}
    with pytest.raises(UpstreamError, match="cannot both"):  # The stand-in is still Anthropic's own.
        connect().ask(HELLO, top_p=0.9, temperature=0.5, max_tokens=9)
    assert sampling_in(upstream.body) == {"temperature": 0.5, "top_p": 0.9}


@only("anthropic")
def test_a_model_that_takes_no_temperature_is_spared_a_neutral_one(upstream, connect):
    upstream.replies.append(refusing("`temperature` is deprecated for this model."))
    connect(strict=True).ask(HELLO)
    assert [sampling_in(seen.body) for seen in upstream.seen] == [{"temperature": 1}, {}]


THINKING = {"variables": {"enable_thinking": True, "reasoning_effort": "minimal"}}
FORCED = Toolset.checked([tool("weather")], "required")
BUDGET = {"reasoning_budget_tokens": 1500}


@only("anthropic")
@pytest.mark.parametrize(
    ("prompt", "knobs", "thinking", "warned"),
    [
        (chat(*HELLO.messages, **THINKING), {"top_p": 0.96}, {"type": "adaptive"}, None),
        (HELLO, BUDGET | {"max_tokens": 1200}, {"type": "enabled", "budget_tokens": 1199}, None),
        (HELLO, BUDGET | {"max_tokens": 100}, None, "within 1024 tokens"),
        (chat(*TOOL_LOOP[:-1]), BUDGET, None, "signed thinking"),
        (chat(*HELLO.messages, tools=FORCED, **THINKING), {}, None, "forced"),
        (chat(*HELLO.messages, said("assistant", "It"), continue_final=True, **THINKING), {}, None, "continues"),
    ],
)
def test_anthropic_is_asked_to_think_only_where_it_may(upstream, gateway, prompt, knobs, thinking, warned):
    upstream.length = True
    warnings = gateway.ask(prompt, **knobs).warnings
    assert (upstream.body.get("thinking"), len(upstream.seen)) == (thinking, 1)
    assert [warned in warning for warning in warnings] == [True] * bool(warned)


@only("anthropic")
@pytest.mark.parametrize(
    ("knobs", "words"),
    [
        (BUDGET | {"temperature": 0.5}, "temperature cannot be done.*while it thinks"),
        (BUDGET | {"top_k": 5}, "top_k cannot be done.*while it thinks"),
        ({"reasoning_budget_tokens": 100}, "1024 at least"),
        ({"temperature": 1.5}, "1 at most"),
        ({"json_schema": {"type": "object"}}, "properties are not listed"),
    ],
)
def test_what_anthropic_would_refuse_is_named_before_it_is_sent(upstream, gateway, knobs, words):
    with pytest.raises(RequestError, match=words):
        gateway.ask(HELLO, **knobs)
    assert upstream.seen == []


@only("anthropic")
def test_whitespace_that_ends_a_begun_message_is_not_sent_nor_written_twice(upstream, gateway):
    upstream.texts = ["\n", "\n Paris", " it is"]
    result = gateway.ask(chat(*HELLO.messages, said("assistant", "City:\n\n"), continue_final=True))
    assert (upstream.body["messages"][1]["content"][0]["text"], result.text) == ("City:", " Paris it is")


@pytest.mark.parametrize(
    ("dialect", "words", "field"),
    [
        ("openai", "Unrecognized request argument supplied: reasoning_effort", "reasoning_effort"),
        ("anthropic", "This model does not support the effort parameter.", "output_config"),
        ("anthropic", "adaptive thinking is not supported on this model", "thinking"),
    ],
)
def test_a_model_that_does_not_reason_is_asked_again_without_that(upstream, gateway, words, field):
    upstream.replies.append(refusing(words))
    [warning] = gateway.ask(chat(*HELLO.messages, **THINKING)).warnings
    assert warning.endswith("is left out, since the model refuses it")
    assert [field in seen.body for seen in upstream.seen] == [True, False]


@only("ollama")
@pytest.mark.parametrize("knob", [{"repetition_penalty": 1.2}, {"presence_penalty": 1}, {"typical_p": 0.5}])
def test_a_knob_that_ollamas_own_sampler_lacks_is_named(upstream, connect, knob):
    def gateway_to(family, version):
        upstream.pages |= {"/api/show": {"details": {"family": family}}, "/api/version": {"version": version}}
        return connect()

    for family, version in (("llama", "0.24.0"), ("qwen3", "0.30.0-rc1")):
        gateway_to(family, version).ask(HELLO, **knob)
    gateway = gateway_to("qwen3", "0.24.0")
    with pytest.raises(RequestError, match=f"{next(iter(knob))} cannot be done: Ollama runs this model on a sampler"):
        gateway.ask(HELLO, **knob)
    assert len(upstream.seen) == 2
    assert gateway.ask(HELLO, temperature=0.7, top_p=0.9).warnings == ()


@only("ollama")
def test_ollama_is_told_not_to_cut_and_an_old_one_gets_nothing_that_it_might(upstream, gateway, connect):
    long = "a" * wire.CONTEXT
    gateway.ask(long)
    assert (upstream.body["truncate"], upstream.body["shift"]) == (False, False)
    upstream.pages["/api/version"] = {"version": "0.11.4"}
    old = connect()
    assert old.ask("short").text == TEXT
    with pytest.raises(RequestError, match="might cut"):
        old.ask(long)


@only("llamacpp")
@pytest.mark.parametrize("prompt", ["Hello", HELLO], ids=["text", "chat"])
def test_a_reply_ends_where_llama_server_would_shift_its_context(upstream, connect, prompt):
    upstream.pages["/props"] = {"default_generation_settings": {"n_ctx": wire.PROMPT_TOKENS + 2}}
    result = connect().ask(prompt)
    assert (result.text, result.finish_reason, result.output_tokens) == ("Rain falls", "length", 2)


@only("llamacpp")
def test_a_prompt_that_llama_server_has_cut_is_an_error(upstream, gateway):
    last = {"stop": True, "stop_type": "eos", "truncated": True, "tokens_evaluated": 2000, "tokens_predicted": 4}
    upstream.replies.append(Reply(lambda events: [*events[:-1], wire.event(last)]))
    with pytest.raises(UpstreamError) as raised:
        gateway.ask()
    assert raised.value.code == "context_length_exceeded"


@only("vllm")
def test_a_pinned_date_is_lost_only_on_a_chat(connect):
    gateway = connect(strict=True)
    assert gateway.ask("Hello", template_date="2025-01-31").text == TEXT
    with pytest.raises(RequestError, match="template_date cannot be done"):
        gateway.ask(HELLO, template_date="2025-01-31")


@only("ollama")
def test_ollama_is_spoken_to_by_its_own_routes_whichever_dialect_is_named(upstream):
    upstream.pages["/v1/models"] = {"data": [{"id": wire.MODEL, "owned_by": "library"}]}
    with Driver(upstream.url, "openai") as gateway:
        assert gateway.ask(HELLO).text == TEXT
    assert (upstream.seen[0].path, upstream.body["truncate"]) == ("/api/chat", False)


@only("ollama")
def test_keywords_that_ollama_would_drop_from_a_tool_are_described(upstream, gateway):
    tools = Toolset.checked([tool("f", {"properties": {"n": {"type": "integer", "minimum": 3}, "any": True}})])
    gateway.ask(Chat(HELLO.messages, tools))
    described = {"type": "integer", "description": 'It must also satisfy {"minimum": 3}'}
    assert upstream.body["tools"][0]["function"]["parameters"]["properties"] == {"n": described, "any": {}}
    assert tools.tools[0]["function"]["parameters"]["properties"]["n"]["minimum"] == 3
