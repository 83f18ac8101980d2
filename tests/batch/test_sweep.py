import re
from pathlib import Path
from statistics import mean, stdev

import pytest

from tests.batch.conftest import entries
from tests.playground.conftest import tab  # noqa: F401 - a fixture.
from trimtab.batch.measures import DIVERSITY, REPETITION, Sample, Summary, is_right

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


@pytest.mark.parametrize(
    ("text", "answer", "right"),
    [
        ("It's PARIS!", "Paris", True),
        ("Parisian", "Paris", False),
        ("4.5", "4", False),
        ("-4", "4", False),
        ("首都は東京です", "東京", True),
        ("Use a +.", "+", True),
    ],
)
def test_an_answer_is_matched_as_whole_words(text, answer, right):
    assert is_right(text, [answer], exact=False) is right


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
