import pytest

from trimtab.apis.registry import DIALECTS

PATH = "/generate"


def test_the_finish_reason_says_what_matched(wire):
    def ending(**params):
        return wire.reply(PATH, text="a", sampling_params=params)["meta_info"]["finish_reason"]

    assert ending() == {"type": "stop", "matched": wire.tokenizer.find("<|im_end|>")}
    assert ending(stop="the") == {"type": "stop", "matched": "the"}
    assert ending(max_new_tokens=1) == {"type": "length", "length": 1}


def test_a_stream_repeats_the_text_so_far(wire):
    assert [event["text"] for event in wire.events(PATH, input_ids=[97])] == ["Hello", "Hello there", "Hello there"]
    assert wire.send_json(PATH, {"text": "a", "stream": True}).text.endswith("data: [DONE]\n\n")


def test_a_long_stream_sends_its_growing_messages_less_often(wire):
    wire.engine.reply = None
    events = wire.events(
        PATH, text="a", return_logprob=True, top_logprobs_num=20, sampling_params={"max_new_tokens": 200}
    )
    counts = [len(event["output_ids"]) for event in events]
    assert (counts[:3], counts[-1]) == ([1, 2, 3], 200)
    assert sum(counts) < 200 * 200 / 2 / 4


def test_a_batch_may_have_knobs_for_each_prompt(wire):
    replies = wire.reply(PATH, text=["a", "b"], sampling_params=[{"max_new_tokens": 1, "n": 2}, {"n": 2}], colour=1)
    assert [reply["text"] for reply in replies] == ["Hello"] * 2 + ["Hello there"] * 2
    assert all("colour" in reply["meta_info"]["warnings"][0] for reply in replies)
    assert len(wire.reply(PATH, text=["a"])) == 1


def test_zero_new_tokens_scores_the_prompt(wire):
    asked = {"return_logprob": True, "logprob_start_len": 1, "top_logprobs_num": 2, "return_text_in_logprobs": True}
    reply = wire.reply(PATH, asked, text="abc", sampling_params={"max_new_tokens": 0})
    meta = reply["meta_info"]
    assert [entry[1:] for entry in meta["input_token_logprobs"]] == [[98, "b"], [99, "c"]]
    assert [len(best) for best in meta["input_top_logprobs"]] == [2, 2]
    assert (reply["text"], meta["completion_tokens"], meta["output_token_logprobs"]) == ("", 0, [])


def test_the_whole_of_sampling_params_passes_at_its_defaults(wire):
    unset = "stop stop_token_ids stop_regex beam_width json_schema regex ebnf structural_tag stream_interval logit_bias"
    params = dict.fromkeys(f"{unset} sampling_seed custom_params watermark".split()) | {
        **dict.fromkeys(("temperature", "top_p", "repetition_penalty"), 1.0),
        **dict.fromkeys(("min_p", "frequency_penalty", "presence_penalty"), 0.0),
        **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), True),
        "max_new_tokens": 128,
        "top_k": -1,
        "min_new_tokens": 0,
        "n": 1,
        "ignore_eos": False,
        "no_stop_trim": False,
    }
    reply = wire.reply(PATH, text="a", sampling_params=params)
    assert (reply["text"], reply["meta_info"].get("warnings")) == ("Hello there", None)


def test_a_schema_comes_as_text_and_a_seed_is_unsigned(wire):
    reply = wire.reply(PATH, text="a", sampling_params={"json_schema": '{"const": 7}', "sampling_seed": 2**64 - 2})
    assert (reply["text"], reply["meta_info"]["seed"]) == ("7", -2)


def test_an_empty_suffix_means_none():
    assert DIALECTS["sglang"].read({"prompt": "a", "suffix": ""}).request.prompt == "a"


@pytest.mark.parametrize(
    "params",
    [{"top_k": 0}, {"repetition_penalty": 2.5}, {"sampling_seed": -1}, {"stop_regex": "a+"}, {"max_new_tokens": -1}],
)
def test_its_own_ranges_hold(wire, params):
    assert wire.refusal(PATH, text="a", sampling_params=params).startswith(next(iter(params)))


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({}, "text and input_ids"),
        ({"text": [1]}, "text"),
        ({"text": "a", "image_data": "AA=="}, "image_data"),
        ({"text": ["a", "b"], "sampling_params": [{}]}, "one for each"),
    ],
)
def test_a_bad_body_is_refused(wire, body, named):
    assert named in wire.refusal(PATH, body)


@pytest.mark.parametrize("ids", [[1, 99999], [[1], [99999]]])
def test_an_id_past_the_vocabulary_is_refused_under_its_own_field(wire, ids):
    assert wire.refusal(PATH, input_ids=ids).startswith("input_ids holds 99999")
