"""What a line asks for is what is sent, and what is ambiguous is named."""

import json
import math
import tracemalloc
from pathlib import Path

import pytest

from tests.batch.conftest import entries, errors, results
from trimtab import Knobs
from trimtab.cli.batch.lines import InputFile
from trimtab.cli.batch.survey import survey

HI = [{"role": "user", "content": "Hi"}]
OBJECT = {"type": "json_object"}
CLEAN = [
    {"custom_id": 1, "prompt": "a", "max_tokens": 3},
    {"messages": HI, "seed": 4, "expected": 4},
    {"custom_id": 3, "url": "/v1/chat/completions", "body": {"messages": HI, "top_k": 2}},
]


def knobs_of(entry):
    return Knobs(**entry["response"]["body"]["knobs"])


@pytest.mark.parametrize(
    ("line", "flags", "wanted"),
    [
        ({"prompt": "a", "rep_pen": 1.5}, ["--repetition-penalty", 1.1], {"repetition_penalty": 1.5}),
        ({"prompt": "a", "min_tokens": 20}, [], {"min_output_tokens": 20, "max_output_tokens": 20}),
        ({"prompt": "a", "max_tokens": 2}, ["--min-tokens", 5], {"min_output_tokens": 0, "max_output_tokens": 2}),
        ({"prompt": "a", "guided_choice": ["x"]}, ["--regex", "y"], {"choice": ("x",), "regex": None}),
        ({"prompt": "a", "structured_outputs": {"regex": "x"}}, ["--choice", "y"], {"choice": None, "regex": "x"}),
        ({"prompt": "a", "n_predict": 2, "random_seed": 9}, [], {"max_output_tokens": 2, "seed": 9}),
        ({"prompt": "a", "seed": -1}, ["--seed", 3], {"seed": 3}),
        ({"prompt": "a", "stop": []}, ["--stop", "x"], {"stop": ()}),
        ({"messages": HI, "logprobs": False}, ["--logprobs", 2], {"logprobs": None}),
        ({"messages": HI, "response_format": {"type": "text"}}, ["--regex", "y"], {"regex": None}),
        ({"messages": HI}, ["--json-schema", '{"type": "null"}'], {"json_schema": {"type": "null"}}),
        ({"input": "a", "text": {"format": OBJECT}}, ["--regex", "y"], {"json_schema": {"type": "object"}}),
        ({"input": "a", "top_logprobs": 1, "max_tokens": 2}, ["--logprobs", 3], {"logprobs": 1}),
        ({"input": "a"}, ["--logprobs", 3, "--json-schema", '{"type": "null"}'], {"logprobs": 3}),
        ({"prompt": "a", "rep_pen": 1.5}, ["--sweep", "repetition_penalty=1.1"], {"repetition_penalty": 1.1}),
        ({"prompt": "a", "guided_choice": ["x"]}, ["--sweep", "regex=y"], {"choice": None, "regex": "y"}),
        ({"prompt": "a", "min_tokens": 9}, ["--sweep", "max_tokens=2"], {"max_output_tokens": 2}),
        ({"prompt": "a", "max_tokens": 2}, ["--sweep", "min_tokens=9"], {"max_output_tokens": 9}),
        ({"messages": HI, "max_completion_tokens": 5}, ["--sweep", "max_tokens=2"], {"max_output_tokens": 2}),
        ({"messages": HI, "logprobs": True, "top_logprobs": 3}, ["--sweep", "logprobs=1"], {"logprobs": 1}),
    ],
)
def test_a_line_wins_over_a_flag_and_a_sweep_over_both(batch, line, flags, wanted):
    status, _, err = batch([line | {"return_knobs": True}], *flags)
    assert (status, "warning" in err) == (0, False), err
    knobs = knobs_of(entries()[0])
    assert {name: getattr(knobs, name) for name in wanted} == wanted


def test_a_lines_bias_adds_to_the_bans_of_a_flag(batch):
    batch([{"prompt": "a", "logit_bias": {"7": -100}, "return_knobs": True}], "--banned-tokens", 8)
    assert set(knobs_of(entries()[0]).banned_tokens) == {7, 8}


def test_two_seeds_give_independent_runs(batch, server):
    for seed in (0, 1, 2, -1):
        batch([{"prompt": "a"}] * 100, "--seed", seed, "--server", server.url, output=f"{seed}.jsonl")
    seeds = [body["seed"] for body in server.bodies]
    assert (len(set(seeds)), min(seeds), max(seeds[:300]) < 2**31) == (400, 0, True)


def test_a_local_batch_that_names_two_models_is_an_error(batch, scripted):
    lines = [{"prompt": "a", "model": "one"}, {"prompt": "a"}, {"prompt": "a", "model": "two"}]
    status, _, err = batch(lines)
    assert (status, "line 3 names the model 'two', after lines for 'one'" in err) == (2, True)
    assert (batch(lines[1:]).status, scripted["engines"]) == (2, [])
    status, _, err = batch(lines, "--model", "three")
    assert (status, "--model answers every line, though line 3" in err) == (0, True)


def test_a_server_is_asked_for_each_lines_own_model(batch, server):
    batch([{"prompt": "a", "model": "one"}, {"prompt": "b", "model": "two"}], "--server", server.url)
    assert {body["prompt"]: body["model"] for body in server.bodies} == {"a": "one", "b": "two"}


def test_azures_url_is_read(batch):
    assert batch([{"custom_id": "a", "method": "POST", "url": "/chat/completions", "body": {"messages": HI}}])[0] == 0
    assert entries()[0]["response"]["body"]["object"] == "chat.completion"


@pytest.mark.parametrize("empty", [None, math.nan])
def test_a_file_from_pandas_is_read_as_the_clean_one(batch, empty):
    columns = dict.fromkeys((key for line in CLEAN for key in line), empty)
    rows = [columns | line for line in CLEAN]
    rows[0] |= {"custom_id": 1.0, "max_tokens": 3.0}
    rows[1] |= {"seed": 4.0, "expected": 4.0, "messages": [HI[0] | {"name": empty}]}
    rows[2] |= {"custom_id": 3.0, "body": {"messages": HI, "top_k": 2.0, "stop": empty}}
    assert batch(CLEAN).status == batch(rows, output="pandas.jsonl").status == 0
    assert [result[1:] for result in results("pandas.jsonl")] == [result[1:] for result in results()]


@pytest.mark.parametrize(("name", "indent"), [("in.json", 2), ("in.jsonl", None), ("in", 1)])
def test_a_json_array_is_read_as_its_lines(batch, monkeypatch, name, indent):
    monkeypatch.setattr("trimtab.cli.batch.texts._CHUNK", 7)
    lines = [*CLEAN, 'A prompt, with "], {" in it']
    assert batch(lines).status == batch(json.dumps(lines, indent=indent).encode(), name=name, output="a").status == 0
    assert results("a") == results()


def test_a_bad_item_of_an_array_is_named_by_its_line(batch):
    assert batch(b'[\n{"prompt": "a"},\n\n{"prompt": "a",\n"prompt": "b"}]', name="in.json").status == 3
    assert errors() == [None, "line 4: prompt: appears twice, as 'a' and 'b'; keep one"]


@pytest.mark.parametrize("as_array", [False, True])
def test_reading_holds_a_few_bytes_for_each_line(tmp_path, as_array):
    path = tmp_path / "in.json"
    texts = [json.dumps({"custom_id": f"line {number}", "prompt": "word " * 40}) for number in range(5000)]
    path.write_text(f"[{','.join(texts)}]" if as_array else "\n".join(texts))
    tracemalloc.start()
    count = survey(InputFile(path), None).line_count
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < path.stat().st_size / 4) == (5000, True)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("in.jsonl", b"\n", "is empty"),
        ("in.json", b"[ ]", "is empty"),
        ("in.csv", b"a,b", "a table is not read"),
        ("in.txt", b"id;prompt\n1;Hi", "line 1 is a table's header"),
        ("in.jsonl", b'{"custom_id": 7, "prompt": "a"}\n"b"\n{"custom_id": "7", "prompt": "c"}', "line 3: the cust"),
        ("in.json", b'{\n  "prompt": "a"\n}', "line 1: an object goes on over several lines"),
        ("in.txt", b'Hi\n{"prompt": "a",\n "stop": [\n"b"\n]}', "line 2: an object goes on over several lines"),
        ("in.json", b'[\n{"prompt": "a"},\n{"prompt": "b', "line 3: the JSON array is not valid"),
        ("in.jsonl", b'["a"]\n["b"]', "line 2: the JSON array is not valid: more follows"),
        ("in.txt", "a\nb\n\ud800c".encode("utf-16", "surrogatepass"), "line 3: is not UTF-8 or UTF-16"),
    ],
)
def test_a_file_that_is_no_batch_is_refused(batch, name, data, cause):
    status, _, err = batch(data, name=name)
    assert (status, cause in err, Path("out.jsonl").exists()) == (2, True, False), err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a", "top_k": 1, "top_k": 2}', "top_k: appears twice"),
        (b'{"prompt": "a", "input": "b"}', "has both prompt and input"),
        (b'{"prompt": "a", "seed": 9007199254740993.0}', "too large to be exact"),
        (b'{"prompt": "a", "max_tokens": 3.5}', "max_tokens=3.5"),
        ("UTF-16, appended".encode("utf-16-le"), "zero byte"),
    ],
)
def test_an_ambiguous_line_is_named(batch, line, cause):
    assert batch(b"[INST] Hi\n" + line, name="in.txt").status == 3
    assert (errors()[0], errors()[1][:8], cause in errors()[1]) == (None, "line 2: ", True)


def test_the_one_adapter_answers_every_line(batch, scripted):
    scripted["options"]["adapters"] = ["sql"]
    assert batch([{"prompt": "a"}], output="base.jsonl").status == 0
    assert batch([{"prompt": "a"}, {"prompt": "b", "model": "sql"}], "--lora", "sql=in.jsonl").status == 0
    base, *adapted = (entry["response"]["body"] for entry in (*entries("base.jsonl"), *entries()))
    assert ([body["model"] for body in adapted], adapted[0]["choices"] != base["choices"]) == (["sql", "sql"], True)
    assert batch(["a"], "--lora", "sql=in.jsonl", "--lora", "other=in.jsonl", output="two.jsonl").status == 2
