import pytest

from trimtab.apis.registry import DIALECTS


def test_only_the_root_answers_with_a_list(wire):
    [listed], plain = wire.reply("/", inputs="a"), wire.reply("/generate", inputs="a")
    assert listed["generated_text"] == plain["generated_text"] == "Hello there"
    assert "details" not in plain


def test_details(wire):
    parameters = {"decoder_input_details": True, "return_full_text": True, "top_n_tokens": 2, "seed": 2**64 - 1}
    reply = wire.reply("/generate", inputs="abc", parameters=parameters | {"truncate": 2})
    details = reply["details"]
    assert (reply["generated_text"], details["finish_reason"], details["seed"]) == (
        "abcHello there",
        "eos_token",
        2**64 - 1,
    )
    assert [(token["text"], token["logprob"] is None) for token in details["prefill"]] == [("b", True), ("c", False)]
    assert [token["special"] for token in details["tokens"]] == [False, False, True]
    assert [len(best) for best in details["top_tokens"]] == [2, 2, 2]


@pytest.mark.parametrize(
    ("parameters", "texts", "reason"),
    [
        ({}, ["Hello", " there", "<|im_end|>"], "eos_token"),
        ({"max_new_tokens": 2}, ["Hello", " there"], "length"),
        ({"stop": ["th"]}, ["Hello", " th"], "stop_sequence"),
    ],
)
def test_a_stream_has_a_message_for_each_token_and_the_last_sums_up(wire, parameters, texts, reason):
    events = wire.events("/generate_stream", inputs="a", parameters=parameters | {"details": True})
    assert [(event["index"], event["token"]["text"]) for event in events] == list(enumerate(texts, 1))
    assert all(event["token"]["logprob"] <= 0 for event in events)
    assert [event["generated_text"] is None for event in events] == [True] * (len(texts) - 1) + [False]
    assert (events[-1]["details"]["finish_reason"], events[-1]["details"]["generated_tokens"]) == (reason, len(texts))


@pytest.mark.parametrize(
    ("parameters", "temperature"),
    [
        ({}, 0),
        ({"top_p": 1, "repetition_penalty": 1.2}, 0),
        ({"temperature": 1.0}, 0),
        ({"do_sample": True}, 1),
        ({"top_k": 5}, 1),
        ({"do_sample": False, "temperature": 0.5}, 0.5),
        ({"temperature": 0, "top_p": 0.9}, 0),
    ],
)
def test_it_is_greedy_unless_tgi_would_sample(parameters, temperature):
    asked = DIALECTS["tgi"].read({"parameters": parameters})
    assert asked.knobs.over(asked.defaults).temperature == temperature


@pytest.mark.parametrize(
    "parameters",
    [
        {"top_p": 0},
        {"best_of": 2},
        {"watermark": True},
        {"max_new_tokens": 0},
        {"grammar": {"type": "ebnf", "value": "a"}},
    ],
)
def test_a_refusal_has_tgis_shape(wire, parameters):
    response = wire.send_json("/generate", {"inputs": "a", "parameters": parameters})
    assert (response.status_code, response.json()["error_type"]) == (400, "validation")
    assert response.json()["error"].startswith(next(iter(parameters)))


def test_info(wire):
    info = wire.get("/info").json()
    assert (info["model_id"], info["max_total_tokens"]) == ("scripted", 512)
    for key, body in (
        ("max_stop_sequences", lambda count: {"prompt": "a", "stop": [f"x{index}" for index in range(count)]}),
        ("max_client_batch_size", lambda count: {"prompt": ["a"] * count}),
    ):
        assert wire.reply("/v1/completions", body(info[key]), max_tokens=1)
        assert "limit" in wire.refusal("/v1/completions", body(info[key] + 1))


def test_held_text_never_rides_on_a_token_that_clients_skip(wire):
    wire.engine.reply = ["x", "<|im_start|>", "y"]
    events = wire.events("/", inputs=">", parameters={"stop": ["xz"], "max_new_tokens": 2})
    assert [(event["token"]["text"], event["token"]["special"]) for event in events] == [("x", False), ("", True)]
