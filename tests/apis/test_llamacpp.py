import math

import pytest

from tests.apis.wire import ASK
from trimtab.apis.registry import DIALECTS

EDITOR = {
    "id_slot": 0,
    "input_prefix": "def f():\n",
    "prompt": "    x",
    "input_suffix": "\nf()",
    "input_extra": [{"text": "import os\n", "filename": "other.py", "time": [1, 2]}],
    "n_predict": 128,
    "n_indent": 4,
    "top_k": 40,
    "top_p": 0.9,
    "samplers": ["top_k", "top_p", "infill"],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60_000,
}


def effective(**fields):
    asked = DIALECTS["llamacpp"].read(fields)
    return asked.knobs.over(asked.defaults), asked.warnings


def test_llama_vim_gets_compact_json_with_flat_timings(wire):
    wire.engine.reply = " = 1\n    y = 2\nprint()"
    fields = ["content", "timings/prompt_n", "timings/predicted_ms", "truncated", "tokens_cached", "no/such"]
    response = wire.send_json("/infill", EDITOR | {"stop": [], "model": "", "response_fields": fields})
    assert response.text.startswith('{"content":" = 1\\n    y = 2\\n"')
    assert list(response.json()) == [*fields[:-1], "seed", "system_fingerprint"]
    prompt = "other.py\nimport os\n\n<|file_sep|>file\n<|fim_prefix|>def f():\n    x<|fim_suffix|>\nf()<|fim_middle|>"
    assert any(prompt in wire.engine.text_in(slot) for slot in range(4))


def test_llama_vscode_gets_a_list_with_nested_timings(wire):
    replies = wire.reply("/infill", EDITOR, n_cmpl=3, lora=[])
    assert [(reply["index"], reply["content"]) for reply in replies] == [(index, "Hello there") for index in range(3)]
    assert (replies[0]["generation_settings"]["n_ctx"], replies[0]["timings"]["predicted_n"]) == (512, 3)


def test_warming_generates_nothing_and_fills_the_cache(wire):
    extra = {"input_extra": [{"text": "w" * 200, "filename": "warm.py"}]}
    empty = dict.fromkeys(("input_prefix", "input_suffix", "prompt"), "")
    warming = {"n_predict": 0, "temperature": 0.0, "samplers": [], "t_max_predict_ms": 1, "response_fields": [""]}
    decoded = wire.engine.evaluated("decode")
    assert list(wire.reply("/infill", empty | extra | warming)) == ["seed", "system_fingerprint"]
    assert wire.engine.evaluated("decode") == decoded
    assert wire.reply("/infill", EDITOR | extra)["timings"]["cache_n"] > 150
    assert wire.reply("/infill", EDITOR | extra, cache_prompt=False)["timings"]["cache_n"] == 0


def test_the_time_limit_ends_at_a_newline(wire):
    wire.engine.reply, wire.engine.delay = "ab\ncd\nef", 0.002
    try:
        reply = wire.reply("/completion", prompt="x", t_max_predict_ms=1)
    finally:
        wire.engine.delay = 0
    assert (reply["content"], reply["stop_type"]) == ("ab\n", "limit")


def test_a_stream_ends_with_a_summary_and_no_done(wire):
    *pieces, last = wire.events("/completion", prompt="x", stop=["", "ere"], n_predict=-1)
    assert ("".join(piece["content"] for piece in pieces), {piece["stop"] for piece in pieces}) == ("Hello th", {False})
    assert (last["stop"], last["stop_type"], last["stopping_word"], last["content"]) == (True, "word", "ere", "")


def test_a_prompt_may_mix_text_and_ids(wire):
    assert wire.reply("/completion", prompt=["ab", 99, "<|im_start|>"])["tokens_evaluated"] == 4
    assert [reply["tokens_evaluated"] for reply in wire.reply("/completion", prompt=["ab", [99]])] == [2, 1]


def test_probabilities_come_before_or_after_the_steps(wire):
    wire.engine.reply = None
    body = {"prompt": "x", "n_predict": 1, "n_probs": 2, "top_k": 2}
    [raw] = wire.reply("/completion", body)["completion_probabilities"]
    [after] = wire.reply("/completion", body, post_sampling_probs=True)["completion_probabilities"]
    assert sum(math.exp(other["logprob"]) for other in raw["top_logprobs"]) < 0.5
    assert sum(other["prob"] for other in after["top_probs"]) == pytest.approx(1)


def test_a_bias_may_name_text_ban_and_add_up(wire):
    body = {"prompt": "x", "n_predict": 1, "temperature": 0}
    assert wire.reply("/completion", body, logit_bias=[["z", 25], [122, 25]])["content"] == "z"
    assert wire.reply("/completion", body, logit_bias={"Hello": False, "122": 5})["content"] == "z"
    assert "does not exist" in wire.refusal("/completion", body, logit_bias=[[99999, 1]])


def test_ignore_eos_bans_the_end_tokens(wire):
    reply = wire.reply("/completion", prompt="x", n_predict=6, ignore_eos=True, return_tokens=True)
    assert len(reply["tokens"]) == 6
    assert set(reply["tokens"]).isdisjoint(wire.tokenizer.end_tokens)


def test_a_chat_with_samplers_is_read_as_llama_cpps(wire):
    edit = {"messages": ASK, "id_slot": 1, "cache_prompt": True, "samplers": ["min_p", "temperature"], "min_p": 0.1}
    reply = wire.reply("/v1/chat/completions", edit, n_predict=1)
    assert (reply["choices"][0]["message"]["content"], reply.get("warnings")) == ("Hello", None)
    assert wire.reply("/v1/chat/completions", edit, n_predict=0)["usage"]["completion_tokens"] == 0


def test_tokenize_and_detokenize(wire):
    tokens = wire.reply("/tokenize", content="Hello語<|im_end|>")["tokens"]
    assert len(tokens) == 5
    assert wire.reply("/tokenize", prompt="Hello語<|im_end|>")["tokens"] == tokens
    assert wire.reply("/detokenize", tokens=tokens)["content"] == "Hello語<|im_end|>"
    reply = wire.reply("/tokenize", content="aü", with_pieces=True, colour=1)
    assert [token["piece"] for token in reply["tokens"]] == ["a", [0xC3], [0xBC]]
    assert "colour" in reply["warnings"][0]
    assert "ids go from" in wire.refusal("/detokenize", tokens=[10**6])


def test_props(wire):
    props = wire.get("/props").json()
    assert (props["total_slots"], props["default_generation_settings"]["params"]["top_k"]) == (4, 40)


@pytest.mark.parametrize(
    ("fields", "steps"),
    [
        ({}, "top_k top_p min_p temperature"),
        ({"top_k": -1, "top_n_sigma": -1.0, "mirostat": 0.0}, "top_p min_p temperature"),
        ({"samplers": ["temp", "Top-K", "minp"]}, "temperature top_k min_p"),
        ({"samplers": "atk", "adaptive_target": 0.5, "logit_bias": [[1, 1]]}, "bias temperature top_k adaptive_p"),
        ({"samplers": []}, ""),
        ({"mirostat": 2}, "temperature mirostat"),
    ],
)
def test_the_chain_is_llama_cpps(fields, steps):
    knobs, warnings = effective(**fields)
    assert (knobs.steps, warnings) == (tuple(steps.split()), ())


@pytest.mark.parametrize(
    "fields", [{"samplers": ["top_k"]}, {"repeat_last_n": 0}, {"mirostat": 1}], ids=lambda fields: next(iter(fields))
)
def test_a_knob_that_the_chain_leaves_out_is_named(fields):
    knobs, [warning] = effective(repeat_penalty=1.3, **fields)
    assert "repetition" not in knobs.steps
    assert warning.startswith(f"repeat_penalty does nothing, since {next(iter(fields))}")


def test_off_values_and_whole_floats():
    knobs, _ = effective(top_k=40.0, seed=2**32 - 1, n_predict=-1, repeat_last_n=-1, grammar="", n_probs=0)
    assert (knobs.top_k, knobs.penalty_window) == (40, 0)
    assert {knobs.seed, knobs.max_output_tokens, knobs.grammar, knobs.logprobs} == {None}


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 40.5},
        {"min_p": 2},
        {"samplers": ["top_q"]},
        {"logit_bias": [[1]]},
        {"lora": [{"id": 0}]},
        {"n_indent": -1},
    ],
)
def test_what_llama_cpp_would_clamp_or_skip_is_refused(wire, fields):
    response = wire.send_json("/completion", {"prompt": "x"} | fields)
    assert response.json()["error"]["code"] == response.status_code == 400
    assert response.json()["error"]["message"].startswith(next(iter(fields)))


def test_response_fields_are_bounded(wire):
    assert "at most 256" in wire.refusal("/completion", prompt="a", response_fields=["content"] * 257)


def test_a_constraint_cannot_be_cut_by_indentation(wire):
    refusal = wire.refusal("/completion", prompt="a", n_indent=2, ebnf='root ::= "a"')
    assert refusal.startswith("ebnf=") and "n_indent" in refusal
