import re
from functools import partial
from pathlib import Path
from statistics import mean, stdev

import httpx
import pytest

from tests.batch.browser import look_at
from tests.batch.conftest import entries
from tests.batch.stand_in import error, reply
from tests.pictures.files import noise, part, user
from tests.playground.conftest import tab  # noqa: F401 - a fixture.
from tests.scripted import scripted_model
from tests.serving import serve

ZERO, ALL = "0.000 ± 0.000", "1.000 ± 0.000"
HOSTILE = '</div><script>document.title="x"</script><img src=x onerror=alert(1)>{{ 7*7 }}'


def texts(path="out.jsonl"):
    return [entry["response"]["body"]["choices"][0]["text"] for entry in entries(path)]


def test_each_setting_is_a_plain_run_on_the_same_seeds(batch):
    lines = [{"prompt": "a", "temperature": 5}, {"prompt": "b"}, {"prompt": "b"}]
    assert batch(lines, "--sweep", "temperature=0.5,1", "--sweep", "min-p=0,0.3").status == 0
    settings = [{"temperature": heat, "min_p": floor} for heat in (0.5, 1) for floor in (0, 0.3)]
    assert [entry["sweep"] for entry in entries()] == settings * 3
    for index, setting in enumerate(settings):
        batch([line | setting for line in lines], output=f"{index}.jsonl")
        assert texts()[index::4] == texts(f"{index}.jsonl")


def test_the_table_has_each_mean_with_its_error(batch):
    out = batch([{"prompt": prompt} for prompt in "abcde"], "--sweep", "top_k=1,50").out
    for index, row in enumerate(out.splitlines()[2:]):
        choices = [entry["response"]["body"]["choices"][0] for entry in entries()[index::2]]
        means = [mean(choice["logprobs"]["token_logprobs"]) for choice in choices]
        assert "12.0 ± 0.0" in row
        assert f"{mean(means):.3f} ± {stdev(means) / 5**0.5:.3f}" in row
    assert (index, "accuracy" in out) == (1, False)


def test_accuracy_counts_the_lines_that_expect_an_answer(batch, scripted):
    scripted["options"] = {"reply": "It is 4."}
    lines = [{"prompt": "a", "expected": answer} for answer in (4, ["four", "4"], "5", "14", None)]
    assert batch(lines, "--sweep", "top_k=1").out.rstrip().endswith("0.500 ± 0.289")
    assert batch(lines, "--sweep", "top_k=1", "--exact").out.rstrip().endswith("0.000 ± 0.000")


def test_the_figures_hold_with_errors_several_choices_and_missing_counts(batch, server):
    def choice(text, logprobs, reason="stop"):
        return {"text": text, "logprobs": logprobs and {"token_logprobs": logprobs}, "finish_reason": reason}

    replies = {
        "a": {"choices": [choice("4", [-1, -3]), choice("5", [-4], "length")], "usage": {"completion_tokens": 6}},
        "b": {"choices": [choice("4", [-1])], "usage": {"completion_tokens": 5}},
        "c": {"choices": [choice("4", None)]},
        "d": {"choices": [choice("5", [-1, -9999])]},
    }
    server.answer = lambda path, body: (200, replies[body["prompt"]]) if body["prompt"] in replies else error(400)
    lines = [{"prompt": prompt, "expected": 4} for prompt in "abcde"]
    _, out, err = batch(lines, "--sweep", "top_k=1", "--server", server.url, "--no-probe")
    titles, _, row = (re.split(r"\s{2,}", line.strip()) for line in out.splitlines())
    counts = {"top_k": "1", "replies": "4", "failed": "1"}
    figures = {"length": "4.0 ± 1.0", "mean logprob": "-2.000 ± 1.000", "accuracy": "0.625 ± 0.239"}
    assert dict(zip(titles, row, strict=True)) == counts | figures
    page = Path("out.html").read_text(encoding="utf-8")
    for remark in ("1 of 4 replies reached their length limit", "Only 2 of 4 replies have a figure for length"):
        assert (remark in err, remark in page) == (True, True)
    assert ", seed" not in page  # No reply has reported one.


def test_only_the_models_own_logprobs_of_a_reply_are_measured(batch):
    lines = [{"prompt": "a"}, {"prompt": "a", "echo": True}]
    out = batch(lines, "--sweep", "top_k=1", "--logprobs-mode", "processed").out
    assert ("logprob" in out, "takes no echo" in entries()[1]["error"]["message"]) == (False, True)


@pytest.mark.parametrize("report", [None, "in.jsonl", "out.jsonl", "other.html", "missing/report.html", "."])
def test_a_report_that_cannot_be_written_or_would_replace_a_file_fails_first(batch, scripted, report):
    batch(["Hi"], "--sweep", "top_k=1", output="other.jsonl")
    Path("out.html").write_text("Mine")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    scripted["engines"].clear()
    assert batch(["Hi"], "--sweep", "top_k=1", *(["--report", report] if report else [])).status == 2
    assert ({path: path.read_bytes() for path in Path().iterdir()}, scripted["engines"]) == (before, [])


def columns(out):
    titles, _, *rows = (re.split(r"\s{2,}", line.strip()) for line in out.splitlines())
    return dict(zip(titles, zip(*rows, strict=True), strict=True))


def saying(*texts):
    return 200, {"choices": [{"text": text} for text in texts]}


def test_diversity_is_among_the_replies_to_one_prompt(batch, server):
    replies = {"two": saying("a b c a b c", "A b x y z"), "other": saying("p q r")}
    server.answer = lambda path, body: replies[body["prompt"]]
    flags = "--sweep", "top_k=1", "--server", server.url, "--no-probe"
    found = columns(batch([{"prompt": "other"}, {"prompt": "two"}], *flags).out)
    assert (found["diversity"], found["repetition"]) == (("0.750",), ("0.062 ± 0.062",))
    assert columns(batch([{"prompt": "other"}] * 2, *flags, output="same.jsonl").out)["diversity"] == ("0.000",)
    _, out, err = batch([{"prompt": "other"}], *flags, output="one.jsonl")
    assert ("diversity" in out, "-n 4" in err) == (False, True)


def test_valid_is_the_share_that_fit_their_schema_or_tools(batch, server):
    schema = {"type": "object", "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "go", "parameters": schema}}]

    def call(name, arguments):
        return {"tool_calls": [{"function": {"name": name, "arguments": arguments}}]}

    cases = [
        ({"json_schema": schema}, {"content": '{"city": 1}'}),
        ({"tools": tools}, call("go", '{"city": 1}')),
        ({"response_format": {"type": "json_object"}}, {"content": "Oslo"}),
        ({"tools": tools}, call("go", "{}")),
        ({"tools": tools}, call("stay", '{"city": 1}')),
        ({"tools": tools, "tool_choice": "required"}, {"content": "No"}),
        ({}, {"content": "It has no say"}),
    ]
    server.answer = lambda path, body: (200, {"choices": [{"message": cases[int(body["messages"][0]["content"])][1]}]})
    lines = [{"messages": [{"role": "user", "content": str(index)}], **case[0]} for index, case in enumerate(cases)]
    assert columns(batch(lines, "--sweep", "top_k=1", "--server", server.url, "--no-probe").out)["valid"] == (
        "0.333 ± 0.211",
    )
    assert "[call] stay(" in Path("out.html").read_text(encoding="utf-8")


def test_a_plain_batch_prints_its_accuracy_on_any_route(batch, scripted):
    scripted["options"] = {"reply": "It is 4."}
    lines = [{"prompt": "a", "expected": 4}, {"input": "a", "expected": 4}, {"prompt": "a", "expected": 5}, "a"]
    assert batch(lines).out == "accuracy 0.667 ± 0.333, over the 3 answered lines that expect an answer\n"
    assert batch(lines, "--exact").out.startswith("accuracy 0.000")
    assert batch(["a"], output="none.jsonl").out == ""


def test_a_sweep_loads_one_model_at_a_time_and_goes_on_where_it_stopped(batch, monkeypatch):
    loaded = []

    def open_model(source, *arguments, **settings):
        assert all(model.engine.closed for model in loaded)
        loaded.append(scripted_model(f"From {source}", name=source))
        return loaded[-1]

    monkeypatch.setattr("trimtab.local.loading.open_model", open_model)
    run = partial(batch, [{"prompt": "a"}, {"prompt": "b"}], "--sweep", "top_k=1,2", "--sweep", "model=one,b=two")
    found = columns(run().out)
    assert (found["model"], found["changed"]) == (("one", "one", "b", "b"), ("–", ZERO, ALL, ALL))
    assert texts() == ["From one"] * 4 + ["From two"] * 4
    Path("out.jsonl").write_bytes(b"".join(Path("out.jsonl").read_bytes().splitlines(keepends=True)[:5]))
    assert (run().status, texts()[4:]) == (0, ["From two"] * 4)
    assert [model.name for model in loaded] == ["one", "two", "two"]


def test_a_sweep_stops_at_a_knob_that_the_server_ignores(batch, server):
    with scripted_model(None) as model, serve(model) as url, httpx.Client() as client:
        server.answer = lambda path, body: (200, client.post(url + path, json=body | {"min_p": None}).json())
        run = partial(batch, [{"prompt": "Mine"}], "--server", server.url, "--sweep")
        status, _, err = run("min_p=0,0.5")
        assert (status, "ignores min_p" in err, "Mine" in server.prompts()) == (1, True, False)
        assert (run("min_p=0,0.5", "--no-probe").status, server.prompts()) == (0, ["Mine"] * 2)
        assert run("top_k=1,5", "--sweep", "min_keep=1,2", output="more.jsonl").status == 0
    assert "min_keep was not probed" in Path("more.html").read_text(encoding="utf-8")


def test_a_picture_reaches_the_model_and_stays_out_of_the_report(batch, scripted):
    scripted["options"] = {"reply": "Red", "sees": True}
    assert batch([{"messages": [user("What is it?", part(noise(8, 8)))]}], "--sweep", "top_k=1").status == 0
    page = Path("out.html").read_text(encoding="utf-8")
    assert ("[image_url]" in page, "base64" in page) == (True, False)


def test_a_server_that_answers_two_names_with_one_model_is_named(batch, server):
    server.answer = lambda path, body: reply(path, body, model="only")
    err = batch([{"prompt": "a", "model": "c"}], "--sweep", "model=a,b", "--server", server.url, "--no-probe").err
    assert [body["model"] for body in server.bodies] == ["a", "b"]
    assert "only answered for both a and b" in err


@pytest.mark.parametrize(
    ("sweeps", "cause"),
    [
        (["temperature"], "KNOB=VALUE"),
        (["temprature=1"], "did you mean"),
        (["top_p=0.5,2"], "top_p=2"),
        (["top_k=1,1"], "twice"),
        (["model=a,./missing.gguf"], "no such file"),
        (["max_tokens=1", "max_output_tokens=2"], "second time"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_work(batch, scripted, sweeps, cause):
    status, _, err = batch(["Hi"], *(f"--sweep={sweep}" for sweep in sweeps))
    assert (status, cause in err, scripted["engines"]) == (2, True, [])


@pytest.fixture
def report(batch, scripted):
    scripted["options"] = {"reply": HOSTILE}
    lines = [{"prompt": HOSTILE + "?", "custom_id": HOSTILE, "expected": HOSTILE}, {"prompt": "a", "top_p": HOSTILE}]
    assert batch(lines, "--max-tokens", 99, "--sweep", 'stop=["<b>"],["<i>","x y"]', "--sweep", "top_k=1,2").status == 3
    return Path("out.html").resolve()


def test_the_report_has_no_markup_but_its_own(report):
    page = report.read_text(encoding="utf-8")
    assert re.findall(r"<(?:script|img|link|i>)|https?:", page) == []
    assert page.count("{{ 7*7 }}") >= 5


@pytest.mark.peers
def test_a_browser_shows_the_texts_as_text(report, request):
    tab = request.getfixturevalue("tab")  # noqa: F811 - after the report, since it holds the event loop.
    look_at(tab, report)
    assert tab.locator("section").first.locator(".reply .text").all_inner_texts() == [HOSTILE]
    assert (tab.title(), tab.locator("figure").first.locator(".rect").count()) == ("Sweep of stop, top_k", 4)


@pytest.mark.peers
def test_a_person_can_read_a_large_sweep(batch, server, request):
    def answer(path, body):
        is_other = body["temperature"] == 2 and body["messages"][-1]["content"] == "Parts"
        choice = {"message": {"content": "Rain " + ("pours" if is_other else "falls")}}
        choice["finish_reason"] = "length" if is_other else "stop"
        usage = {"completion_tokens": body["temperature"] * body["top_k"]}
        return 200, {"choices": [choice], "usage": usage, "model": f"m{body['top_k'] % 2}"}

    server.answer = answer
    parts = [{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": "data:,AAAA"}}]
    lines = ["Parts", {"custom_id": "x" * 200, "messages": [{"role": "user", "content": parts}], "expected": "rain"}]
    heats = [2, 0.5, 1.25, *(step / 1000 for step in range(1, 10))]
    sweeps = "--sweep", f"temperature={','.join(map(str, heats))}", "--sweep", "top_k=1,2,3,4,5,6,7,8,9,10"
    flags = "--system", "Be kind", "--temperature", 3, "--set", "answer_top_k=7", "--server", server.url, "--no-probe"
    assert batch(lines, *sweeps, *flags).status == 0

    tab = request.getfixturevalue("tab")  # noqa: F811
    look_at(tab, Path("out.html").resolve())
    facts = ["m0, m1", "2 in in.jsonl", "Be kind", "max_output_tokens=12, unless a line has its own"]
    assert tab.locator("#facts dd").all_inner_texts() == facts
    assert tab.locator("#figures th", has_text="accuracy").inner_text() == "accuracy\nhigher is better"
    assert len(set(tab.locator(".legend b").evaluate_all("all => all.map(each => getComputedStyle(each).color)"))) == 10
    length = tab.locator("figure").first
    heights = length.locator(".serie-0 circle").evaluate_all("all => all.map(each => each.cy.baseVal.value)")
    assert (len(heights), heights) == (12, sorted(heights, reverse=True))

    differing, alike = tab.locator("section").all()
    assert differing.locator("mark").all_inner_texts() == ["falls"]
    assert differing.locator(".reply").first.inner_text().endswith("Rain pours\ncut off at the limit")
    assert alike.locator(".prompt, h3, .good").all_inner_texts() == [
        "What is this?\n[image_url]",
        "identical",
        "all",
        "✓ right",
    ]
    tab.get_by_label("Only lines whose replies differ").check()
    assert (differing.is_visible(), alike.is_visible()) == (True, False)
