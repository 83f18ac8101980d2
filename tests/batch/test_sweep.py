import re
from pathlib import Path
from statistics import mean, stdev

import pytest

from tests.batch.conftest import entries
from tests.batch.stand_in import error
from tests.playground.conftest import tab  # noqa: F401 - a fixture.
from trimtab.cli.batch.measures import DIVERSITY, REPETITION, Sample, Summary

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
    _, out, err = batch(lines, "--sweep", "top_k=1", "--server", server.url)
    titles, _, row = (re.split(r"\s{2,}", line.strip()) for line in out.splitlines())
    counts = {"top_k": "1", "replies": "4", "failed": "1"}
    figures = {"length": "4.0 ± 1.0", "mean logprob": "-2.000 ± 1.000", "accuracy": "0.625 ± 0.239"}
    assert dict(zip(titles, row, strict=True)) == counts | figures
    page = Path("out.html").read_text(encoding="utf-8")
    for remark in ("1 of 4 replies reached their length limit", "Only 2 of 4 replies have a figure for length"):
        assert (remark in err, remark in page) == (True, True)
    assert "seed" not in page  # No reply has reported one.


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


def test_repetition_and_diversity_are_as_defined():
    summary = Summary({}, exact=False)
    first = summary._measure(Sample("a b c a b c", []), ())
    second = summary._measure(Sample("A b x y z", []), ())
    assert (first, second) == ({REPETITION: 0.25}, {REPETITION: 0, DIVERSITY: 0.75})


@pytest.mark.parametrize(
    ("sweeps", "cause"),
    [
        (["temperature"], "KNOB=VALUE"),
        (["temprature=1"], "did you mean"),
        (["top_p=0.5,2"], "top_p=2"),
        (["top_k=1,1"], "twice"),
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
    assert page.count("{{ 7*7 }}") >= 7


@pytest.mark.peers
def test_a_browser_shows_the_texts_as_text(report, request):
    tab = request.getfixturevalue("tab")  # noqa: F811 - after the report, since it holds the event loop.
    requested = []
    tab.on("request", lambda request: requested.append(request.url))
    tab.goto(report.as_uri())
    assert tab.locator("#texts tbody tr").first.locator("td .text").all_inner_texts() == [HOSTILE] * 4
    assert (tab.title(), requested) == ("Sweep of stop, top_k", [report.as_uri()])
    assert tab.locator("figure").first.locator("circle").count() == 4
