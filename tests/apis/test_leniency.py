"""Only what would make the result wrong is refused: what real clients send beside that is served."""

import anthropic.types.beta
import openai.types.chat
import openai.types.responses
import pytest

from tests.apis.conftest import wired
from tests.apis.test_every_route import text_of
from tests.apis.wire import ASK, GENERATING, TOOLS, values_of, with_knobs
from trimtab import RequestError
from trimtab.apis.registry import DIALECTS

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
every_route = pytest.mark.parametrize("name", GENERATING)


def warnings_in(reply):
    return [warning for warnings in values_of("warnings", reply) for warning in warnings]


@pytest.fixture(scope="module")
def strict():
    with wired(infill=True, strict=True) as wire:
        yield wire


@every_route
def test_other_engines_names_are_read_as_their_knobs(strict, name):
    assert text_of(name, strict.reply(*with_knobs(name, num_predict=1, temp=0, rep_pen=1.01, tfs=1))) == "Hello"
    assert text_of(name, strict.reply(*with_knobs(name, stopping_strings=["ere"], include_stop=False))) == "Hello th"
    assert "rep_pen=-1" in strict.refusal(*with_knobs(name, rep_pen=-1))


@every_route
def test_spellings_that_agree_count_once_and_otherwise_the_routes_own_wins(wire, name):
    agreeing = wire.reply(*with_knobs(name, typical_p=0.5, typical=0.5, stop="ere", stopping_strings=["ere"]))
    assert not warnings_in(agreeing)
    for knobs in ({"mirostat": 0, "mirostat_mode": 2}, {"mirostat_mode": 2, "mirostat": 0}):
        reply = wire.reply(*with_knobs(name, **knobs))
        [warning] = warnings_in(reply)
        assert warning.startswith("mirostat=0 wins over mirostat_mode=2")


def test_another_engines_off_values_come_with_its_names():
    def knobs(dialect, **fields):
        asked = DIALECTS[dialect].read({"prompt": "a", **fields})
        return asked.knobs.over(asked.defaults), asked.request.evaluate_only, asked.warnings

    assert knobs("openai", n_predict=2, max_tokens=1)[0].max_output_tokens == 1
    assert knobs("openai", n_predict=-1)[0].max_output_tokens is None
    assert knobs("openai", repeat_last_n=-1)[0].penalty_window == 0
    assert "wins over repeat_last_n=0" in knobs("openai", repeat_last_n=0, repetition_penalty=1.2)[2][0]
    assert knobs("llamacpp", n_predict=0, num_predict=0)[1:] == (True, ())
    assert knobs("llamacpp", samplers=["typ_p", "top_k", "typical_p"], typical=0.5)[0].steps == ("typical", "top_k")


def test_a_front_ends_other_sliders_are_silent_while_they_are_off(wire, strict):
    sliders = {"skew": 0, "rep_pen_slope": 1, "guidance_scale": 1, "custom_token_bans": "", "api_type": "llamacpp"}
    assert strict.reply("/completion", sliders, prompt="Say:")["content"] == "Hello there"
    assert "skew=2: was ignored" in wire.reply("/completion", prompt="Say:", skew=2)["warnings"][0]


@every_route
def test_a_zero_that_cannot_matter_is_served(strict, name):
    for knobs in ({"temperature": 0, "top_p": 0, "typical_p": 0}, {"dry_multiplier": 0, "dry_base": 0}):
        assert text_of(name, strict.reply(*with_knobs(name, **knobs))) == "Hello there"


@pytest.mark.parametrize(
    ("knobs", "named"),
    [
        ({"top_p": 0}, "top_p=0"),
        ({"temperature": 0, "top_p": 7}, "top_p=7"),
        ({"temperature": 0, "top_p": 0, "answer_temperature": 1}, "top_p=0"),
        ({"temperature": 0, "repetition_penalty": 0}, "repetition_penalty=0"),
        ({"dry_multiplier": 1, "dry_base": 0}, "dry_base=0"),
        ({"dry_base": 0}, "dry_base=0"),  # A preset might turn DRY on.
    ],
)
def test_one_that_might_matter_is_refused(thinker, knobs, named):
    assert named in thinker.refusal(CHAT, knobs, messages=ASK)


def test_a_key_that_only_ends_in_a_common_word_is_unknown(wire, thinker):
    lookalikes = {"sort_order": "up", "enable_trace": True, "random_stop": 3}
    for server in (wire, thinker):
        assert len(server.reply(CHAT, lookalikes, messages=ASK)["warnings"]) == 3
    assert thinker.reply(CHAT, messages=ASK, answer_stop="s")["choices"][0]["message"]["content"] == "Ye"
    assert "answr_stop" in thinker.refusal(CHAT, messages=ASK, answr_stop="s")
    assert "sort_top_p" in wire.refusal(CHAT, messages=ASK, sort_top_p=0.5)


@pytest.mark.parametrize(
    ("dialect", "prompt", "declared"),
    [
        ("openai", {"messages": ASK}, openai.types.chat.completion_create_params.CompletionCreateParamsBase),
        ("openai", {"input": "a"}, openai.types.responses.response_create_params.ResponseCreateParamsBase),
        ("anthropic", {"messages": ASK}, anthropic.types.beta.message_create_params.MessageCreateParamsBase),
    ],
)
def test_no_field_of_an_official_client_is_taken_for_a_misspelling(dialect, prompt, declared):
    refusals = []
    for name in declared.__annotations__.keys() - prompt.keys():
        try:
            DIALECTS[dialect].read(prompt | {name: "a"})
        except RequestError as error:
            refusals.append(str(error))
    assert refusals
    assert [refusal for refusal in refusals if "did you mean" in refusal] == []


def test_a_length_of_minus_one_lifts_the_apis_default(wire):
    wire.engine.reply = "a" * 30
    assert wire.reply(TEXT, prompt="Say:", max_tokens=-1)["choices"][0]["text"] == "a" * 30


@pytest.mark.parametrize(
    "extra",
    [{"verbosity": "low"}, {"store": True}, {"web_search_options": {}}, {"tools": [*TOOLS, {"type": "custom"}]}],
    ids=lambda extra: next(iter(extra)),
)
def test_an_optional_extra_is_served_with_a_warning(wire, strict, extra):
    [warning] = wire.reply(CHAT, extra, messages=ASK)["warnings"]
    assert warning.startswith(next(iter(extra)))
    assert warning in strict.refusal(CHAT, extra, messages=ASK)


def test_a_fault_in_a_tool_names_its_own_place(wire):
    tools = [{"type": "custom"}, {"type": "function", "function": {"name": "no spaces"}}]
    assert wire.send_json(CHAT, {"messages": ASK, "tools": tools}).json()["error"]["param"] == "tools[1].function.name"


def test_allowed_tools_narrow_the_choice(wire):
    other = {"type": "function", "function": {"name": "clock"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [other]}}
    reply = wire.reply(CHAT, messages=ASK, tools=[*TOOLS, other], tool_choice=choice, seed=1, max_tokens=60)
    assert values_of("name", reply) == ["clock"]


@pytest.mark.parametrize(
    "turn",
    [
        {"content": [{"type": "thinking", "thinking": "Hm", "signature": "s"}, {"type": "text", "text": "No"}]},
        {
            "content": [
                {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]},
                {"type": "text", "text": "No"},
            ]
        },
        {"content": [{"type": "reasoning", "text": "Hm"}, {"type": "refusal", "refusal": "No"}]},
        {"content": None, "refusal": "No", "reasoning_content": "Hm", "provider_specific_fields": {}},
    ],
)
def test_thinking_and_refusals_in_the_history_are_read(turn):
    asked = DIALECTS["openai"].read({"messages": [*ASK, {"role": "assistant", **turn}, *ASK]})
    assert asked.request.prompt.messages[1] == {"role": "assistant", "content": "No", "reasoning_content": "Hm"}
    assert not asked.warnings


def test_a_last_turn_of_the_assistants_is_continued_where_its_api_does_so(wire):
    body = {"messages": [*ASK, {"role": "assistant", "content": "Hello"}]}
    continued = wire.reply(CHAT, body, samplers=["temperature"])
    assert (values_of("content", continued), warnings_in(continued)) == ([" there"], [])
    fresh = wire.reply(CHAT, body)
    assert (values_of("content", fresh), "continue_final_message" in fresh["warnings"][0]) == (["Hello there"], True)
    assert not warnings_in(wire.reply(CHAT, body, add_generation_prompt=True))


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (TEXT, {"prompt": "x" * 600}, "This model's maximum context length is 512 tokens"),
        ("/v1/responses", {"input": "x" * 600}, "This model's maximum context length is 512 tokens"),
        ("/v1/responses", {"input": "x" * 600}, '"param":"input"'),
        ("/v1/messages", {"messages": [{"role": "user", "content": "x" * 600}]}, "too long: 619 tokens > 512 maximum"),
        ("/completion", {"prompt": "x" * 600}, '"n_prompt_tokens":600,"n_ctx":512'),
        ("/completion", {"prompt": "x" * 600}, "the request exceeds the available context size"),
        ("/api/generate", {"prompt": "x" * 600}, "the input length exceeds the context length"),
        ("/generate", {"inputs": "x" * 600}, "`inputs` must have less than 512 tokens. Given: 600"),
        ("/generate", {"text": "x" * 600}, "(600 tokens) is longer than the model's context length (512 tokens)"),
    ],
)
def test_a_prompt_past_the_context_is_refused_in_the_apis_own_words(wire, path, body, words):
    response = wire.send_json(path, body)
    assert (response.status_code, words in response.text) == (400, True), response.text


def test_openais_routes_answer_without_v1(wire):
    assert values_of("content", wire.reply("/chat/completions", messages=ASK)) == ["Hello there"]
    assert wire.reply("/responses", input="a")["status"] == "completed"
    assert wire.get("/models").json() == wire.get("/v1/models").json()


def test_one_model_is_described_by_its_name():
    with wired(name="org/model") as wire:
        for path in ("/v1/models/org/model", "/v1/models/org%2Fmodel", "/models/org/model"):
            assert wire.get(path).json() == wire.get("/v1/models").json()["data"][0]
        missing = wire.get("/v1/models/other")
    assert (missing.status_code, missing.json()["error"]["code"]) == (404, "model_not_found")


def test_an_unknown_route_is_refused_in_its_neighbours_shape(wire):
    assert isinstance(wire.post("/api/pull").json()["error"], str)
    assert wire.get("/generate_stream").json()["error_type"] == "validation"
    assert wire.post("/v1/messages/batches").json()["error"]["type"] == "not_found_error"
    for path in ("/v1/images/generations", "/nothing"):
        assert wire.post(path).json()["error"]["code"] == "not_found"
