import json
from pathlib import Path

import httpx
import numpy as np
import pytest
from scipy.special import log_softmax

import trimtab
from tests.audit.conftest import logits, straying
from tests.batch.browser import look_at
from tests.conftest import SMOL
from tests.pictures.files import noise, part, user
from tests.playground.conftest import tab  # noqa: F401 - a fixture.
from tests.serving import serve
from trimtab import Knobs
from trimtab.server.recording import Recorder


def test_each_figure_is_as_defined(loaded):
    """One prompt spans several of the engine's chunks, and the next begins alike."""
    prompts = [list(b"a" * 70), list(b"a" * 50 + b"b"), *([byte] for byte in b"cdef")]
    lines = [{"prompt": prompt, "seed": seed} for seed, prompt in enumerate(prompts)]
    knobs = Knobs(max_tokens=40, temperature=0.8, top_k=5)
    found = trimtab.audit("0.03", reference="0", prompts=lines, knobs=knobs).to_dict()

    with straying(0) as reference, straying(0.03) as candidate:
        ours, theirs = (
            [[token.id for token in model.complete(line["prompt"], knobs, seed=line["seed"]).tokens] for line in lines]
            for model in (reference, candidate)
        )
    contexts = [prompt + reply[:length] for prompt, reply in zip(prompts, ours, strict=True) for length in range(40)]
    p, q = (log_softmax([logits(context, error) for context in contexts], axis=1) for error in (0, 0.03))
    divergences = (np.exp(p) * (p - q)).sum(axis=1)
    perplexities = [np.exp(-each[np.arange(240), np.ravel(ours)].mean()) for each in (p, q)]
    wanted = {
        "tokens": 240,
        "kl": divergences.mean(),
        "kl_p99": np.quantile(divergences, 0.99),
        "top1": (p.argmax(axis=1) == q.argmax(axis=1)).mean(),
        "perplexity": perplexities[1],
        "perplexity_ratio": perplexities[1] / perplexities[0],
        "changed": np.mean([one != other for one, other in zip(ours, theirs, strict=True)]),
    }
    assert {key: found[key] for key in wanted} == pytest.approx(wanted, rel=1e-3)
    assert (found["verdict"], 0 < found["changed"] < 1) == ("differs", True)
    assert found["reference"]["perplexity"] == pytest.approx(perplexities[0])
    assert found["kl_error"] == pytest.approx(divergences.reshape(6, 40).mean(axis=1).std() / 6**0.5, rel=0.2)


def test_the_real_model_against_itself_gives_exactly_0():
    lines = ["Name a tree.", {"prompt": "雨が", "n": 2}, {"prompt": "Yes or no?", "choice": [" Yes", " No"]}]
    found = trimtab.audit(SMOL, reference=SMOL, prompts=lines, knobs=Knobs(max_tokens=5), threads=1, context=256)
    figures = [found.to_dict()[key] for key in ("kl", "kl_p99", "changed", "top1", "perplexity_ratio")]
    assert (found.verdict, figures) == ("same", [0, 0, 0, 1, 1])


def test_several_candidates_make_one_table_and_one_that_fails_costs_the_others_nothing(audit):
    status, out, _ = audit("0.5", "broken", "wordy", "0", "retemplated", "1", "--json")
    found = json.loads(out)
    verdicts = [(row["verdict"], "kl" in row) for row in found["candidates"]]
    assert verdicts == [
        *[("differs", True), ("unknown", False), ("differs", False)],
        *[("same", True), ("differs", True), ("differs", True)],
    ]
    assert (status, found["name"], "chat template" in found["candidates"][4]["reason"]) == (3, "1", True)


def test_the_command_prints_a_table_and_writes_over_no_other_file(audit):
    status, out, _ = audit("0")
    assert (status, out.splitlines()[-1].startswith("[1] 0: same, over 48 tokens")) == (0, True)
    assert next(line for line in out.splitlines() if line.startswith("KL ")).split()[1:] == [
        "lower",
        "–",
        "0.0000",
        "±",
        "0.0000",
    ]
    audit("0")
    audit("1")
    assert len(list(Path().glob("audit-*.html"))) == 2
    assert audit("0", "--report", "in.jsonl").status == 2


@pytest.mark.parametrize(
    ("arguments", "lines", "cause"),
    [
        (["0"], ["Hi", {"input": "Hi"}], "in.jsonl: line 2: an audit takes"),
        (["0"], [{"prompt": ["a", "b"]}], "one prompt"),
        (["0"], b"Hi\n", "line 1: 'Hi' is not a JSON"),
        (["0"], b"", "is empty"),
        (["./missing.gguf"], ["Hi"], "no such file"),
        (["ftp://127.0.0.1"], ["Hi"], "must be an address"),
        (["0", "0"], ["Hi"], "twice"),
        (["0", "--model", "a"], ["Hi"], "no candidate is an address"),
    ],
)
def test_bad_input_is_refused_before_any_model_is_loaded(audit, loaded, arguments, lines, cause):
    status, _, err = audit(*arguments, lines=lines)
    assert (status, cause in err, loaded) == (2, True, [])


def test_a_line_that_is_refused_is_named_and_the_rest_count(audit):
    found = json.loads(audit("0", "--json", lines=["Hi", "a" * 2000]).out)
    assert (found["tokens"], "1 failed. The first is line 2" in found["remarks"][1]) == (8, True)
    assert "the reference answers no prompt: line 1" in audit("0", lines=["a" * 2000]).err


def test_a_line_with_a_picture_is_answered_and_not_scored(audit):
    found = json.loads(audit("1", "--json", lines=["Hi", {"messages": [user(part(noise(8, 8)))]}]).out)
    assert (found["tokens"], found["length"], found["length_error"]) == (8, 8, 0)


def test_a_recording_of_any_api_runs_under_its_own_knobs_and_seeds(loaded):
    chat = {"model": "scripted", "messages": [{"role": "user", "content": "Hi"}]}
    with (
        straying(0, preset=Knobs(temperature=1.5)) as model,
        serve(model, recorder=(recorder := Recorder(Path("recorded.jsonl"), {}))) as url,
    ):
        options = {"num_predict": 9, "top_k": 3}
        texts = [
            httpx.post(f"{url}/v1/messages", json=chat | {"max_tokens": 9, "system": "Be"}).json()["content"][0][
                "text"
            ],
            httpx.post(f"{url}/api/chat", json=chat | {"stream": False, "options": options}).json()["message"][
                "content"
            ],
            *(
                each["text"]
                for each in httpx.post(f"{url}/v1/completions", json={"prompt": ["a", "b"]}).json()["choices"]
            ),
        ]
        httpx.post(f"{url}/v1/completions", json={"prompt": "a", "echo": True})
    recorder.close()
    found = trimtab.audit("0", reference="0", prompts="recorded.jsonl", report="report.html")
    assert (found.verdict, found.candidates[0].tokens) == ("same", 9 + 9 + 16 + 16)
    assert all(f">{text}<" in Path("report.html").read_text(encoding="utf-8") for text in texts)


@pytest.mark.peers
def test_a_person_can_read_the_report(audit, request):
    lines = ["<script>", {"prompt": "a", "expected": "b"}, {"prompt": "a", "json_schema": {"type": "string"}}]
    with straying(0) as model, serve(model) as url:
        audit("0." + "0" * 60 + "1", "broken", url, "2", "--report", "report.html", lines=lines)
    tab = request.getfixturevalue("tab")  # noqa: F811 - after the audit, since it holds the event loop.
    look_at(tab, Path("report.html").resolve())
    assert tab.locator(".verdict b:first-child").all_inner_texts() == ["Same", "Unknown", "Same", "Differs"]
    divergences = [cell.split()[0] for cell in tab.locator('[data-label^="KL ("]').all_inner_texts()]
    assert (divergences[:3], float(divergences[3]) > 0.5) == (["–", "0.0000", "–"], True)
    first = tab.locator("section").first
    assert (first.locator(".prompt").inner_text(), first.locator(".reply").count()) == ("<script>", 2)
    assert first.locator(".reply").last.locator("mark").count() == 1
