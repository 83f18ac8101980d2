"""The command, its budget and its report, and the probe before a sweep."""

import asyncio
import json

import pytest

import trimtab
from tests.batch.stand_in import stand_in
from tests.cli.conftest import trimtab_command  # noqa: F401
from tests.gateway.peers import free_port
from tests.playground.conftest import tab  # noqa: F401
from tests.probe.conftest import verdicts
from trimtab.cli.endpoints import KEY_VARIABLE, remote
from trimtab.cli.probe.sweeps import check_swept

KEY = "a-key-for-the-tests"


@pytest.fixture
def probe(trimtab_command, proxy):  # noqa: F811
    return lambda *arguments: trimtab_command("probe", proxy.url, *arguments)


def refusing(field, message):
    return lambda body: field in body and (400, {"error": {"message": message}})


def test_the_exit_status_tells_a_fault_from_a_doubt(probe, proxy):
    passed = probe("--only", "top-k")
    assert passed.status == 0
    assert "top_k                 honoured" in passed.out
    assert "at most 600 requests" in passed.err and "top_k: honoured" in passed.err

    proxy.drop("logprobs", "top_logprobs")
    faulty = probe("--only", "logprobs", "--json")
    assert (faulty.status, json.loads(faulty.out)["knobs"]["logprobs"]["verdict"]) == (3, "ignored")

    proxy.edit = refusing("n", "No \x1b[31mn")
    doubtful = probe("--only", "n")
    assert doubtful.status == 4
    assert "refused" in doubtful.out and "\x1b" not in doubtful.out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--only", "top_q"], "only='top_q': must be one of max_output_tokens, temperature"),
        (["--dialect", "mistral"], "dialect='mistral': must be one of vllm"),
        (["--dialect", "anthropic", "--raw"], "need the dialect openai"),
        (["--report", __file__], "the report would replace"),
    ],
)
def test_a_mistake_costs_no_request(probe, proxy, arguments, words):
    outcome = probe(*arguments)
    assert (outcome.status, proxy.bodies) == (2, [])
    assert words in outcome.err


def test_a_server_that_cannot_be_probed_is_an_error(probe, proxy, trimtab_command):  # noqa: F811
    assert trimtab_command("probe", "localhost:80").status == 2
    assert "does not answer" in trimtab_command("probe", f"http://127.0.0.1:{free_port()}").err
    for answer, words in [((401, {"error": "No key"}), "No key"), ((200, {"hello": 1}), "cannot be read as OpenAI's")]:
        proxy.edit = lambda body, answer=answer: answer
        outcome = probe()
        assert (outcome.status, outcome.out) == (1, "")
        assert words in outcome.err


@pytest.mark.parametrize("budget", [{"max_requests": 20}, {"max_tokens": 2000}])
def test_the_budget_is_kept_and_so_is_what_it_bought(proxy, budget):
    spent = []
    proxy.alter = lambda data: spent.append(json.loads(data).get("usage", {}).get("total_tokens", 0)) or data
    result = trimtab.probe(proxy.url, seed=1, **budget)
    assert result.requests == len(proxy.bodies) <= budget.get("max_requests", 600)
    assert result.tokens == sum(spent) <= budget.get("max_tokens", 60_000)
    assert (result.complete, result.faults, result.knobs["temperature"].verdict) == (False, [], "honoured")
    assert "the budget of" in result.knobs["stop"].evidence


def test_a_429_is_waited_out_and_endless_ones_end_the_probe(proxy, monkeypatch):
    sleep, pauses = asyncio.sleep, []
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: pauses.append(seconds) or sleep(0))
    busy = (429, {"error": {"message": "Slow down"}}, ("retry-after", "7"))
    proxy.edit = lambda body: len(proxy.bodies) in (2, 3) and busy
    assert trimtab.probe(proxy.url, only=["n"]).knobs["n"].verdict == "honoured"
    assert pauses.count(7) == 2

    proxy.edit = lambda body: "seed" in body and busy
    result = trimtab.probe(proxy.url, only=["seed", "stop"])
    assert (list(verdicts(result).values()), result.complete) == (["honoured", "unknown", "unknown"], False)


def test_the_key_goes_where_the_api_wants_it_and_into_no_result(proxy, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    proxy.edit = refusing("n", f"{KEY} may not")
    result = trimtab.probe(proxy.url, dialect="anthropic", only=["n"])
    assert (proxy.headers["x-api-key"], proxy.headers["authorization"]) == (KEY, None)
    assert result.knobs["n"].evidence.endswith("[hidden] may not")

    monkeypatch.delenv(KEY_VARIABLE)
    assert trimtab.probe(proxy.url.replace("//", f"//me:{KEY}@"), only=["n"]).url == proxy.url


def test_the_library_works_in_a_notebook(proxy):
    async def cell():
        return trimtab.probe(proxy.url, only="max_tokens")

    assert verdicts(asyncio.run(cell())) == {"max_output_tokens": "honoured"}


def checked(url, *knobs, **options):
    async def run():
        async with remote(url) as endpoint:
            return await check_swept(endpoint, knobs, model=None, **options)

    return asyncio.run(run())


def test_a_sweep_stops_only_for_a_knob_that_does_nothing(proxy):
    proxy.add(include_stop=True)
    remarks = checked(proxy.url, "top_k", "dry_base", "stop")
    assert [remark.partition(":")[0] for remark in remarks] == [
        "dry_base was not probed, since it has no experiment",
        "stop has another meaning on this server",
    ]
    proxy.drop("min_p", "seed")
    with pytest.raises(trimtab.TrimtabError, match=r"the server ignores min_p \(min_p=0.999 should leave only"):
        checked(proxy.url, "min_p")


@pytest.mark.parametrize("raw", [False, True])
def test_a_sweep_goes_on_where_nothing_can_be_told(raw):
    with stand_in() as echo:
        [remark] = checked(echo.url, "temperature", raw=raw)
    assert remark.startswith("temperature was not shown to work")
    assert all(("prompt" in body) == raw for body in echo.bodies)


@pytest.mark.peers
def test_the_report_shows_the_evidence_as_text_on_any_screen(probe, proxy, tab, tmp_path):  # noqa: F811
    markup = "<img src=x>" + "w" * 200
    proxy.edit = lambda body: refusing("n", markup)(body) or body.update(include_stop=True)
    assert probe("--only", "n", "--only", "stop", "--only", "stream", "--report", tmp_path / "probe.html").status == 3
    tab.goto((tmp_path / "probe.html").as_uri())
    assert tab.locator("dd.bad").inner_text() == "stop"
    assert markup in tab.get_by_role("row").filter(has_text="refused").inner_text()
    for summary in tab.locator("summary").all():
        summary.click()
    assert 'stop=["' in tab.get_by_role("row").filter(has_text="other meaning").inner_text()
    for width in (1360, 390):
        tab.set_viewport_size({"width": width, "height": 800})
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
