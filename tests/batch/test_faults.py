"""A batch goes on after any fault that is not a line's own, and loses nothing."""

import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.batch.conftest import entries, errors
from tests.batch.stand_in import BREAK, HANG, error, reply
from tests.scripted import scripted_model
from tests.serving import serve, wait_until
from trimtab.errors import GenerationError, ModelError
from trimtab.server.limits import Limits
from trimtab.server.opening import local_backend, pool_of
from trimtab.server.specs import ModelSpec

PROMPTS = [f"p{number}" for number in range(40)]
LINES = [{"prompt": prompt} for prompt in PROMPTS]
FAULTS = {
    **{str(status): error(status) for status in (500, 502, 503, 504, 529, 429, 408)},
    "a proxy's page": (500, b"<html>Oops</html>"),
    "a broken connection": BREAK,
    "a 200 that is cut short": (200, b'{"choices": [{"te'),
    "a 200 that is an error": error(200),
    "a 200 without choices": (200, {"choices": []}),
    "a 200 that is a list": (200, []),
    "a choice that failed": (200, {"choices": [{"text": "", "finish_reason": "error"}]}),
}


def texts():
    return [None if entry["error"] else entry["response"]["body"]["choices"][0]["text"] for entry in entries()]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_passing_fault_spoils_no_line(batch, server, fault):
    tries = Counter()

    def answer(path, body):
        tries[body["prompt"]] += 1
        return FAULTS[fault] if tries[body["prompt"]] <= 2 else None

    server.answer = answer
    assert (batch(LINES, "--server", server.url).status, texts()) == (0, PROMPTS)


@pytest.mark.parametrize("fault", [error(500), error(429), error(404), error(403), BREAK, (200, b"")])
def test_a_line_that_always_fails_blocks_no_other_and_is_sent_again(batch, server, fault):
    server.answer = lambda path, body: fault if body["prompt"] in ("p0", "p1", "p7") else None
    status, _, err = batch(LINES, "--server", server.url, "--concurrency", 1)
    assert (status, "3 are unfinished: run it again. The first is line 1" in err) == (1, True)
    assert texts() == [None if prompt in ("p0", "p1", "p7") else prompt for prompt in PROMPTS]
    server.prompts()
    server.answer = lambda path, body: None
    Path("out.jsonl").chmod(0o600)
    assert (batch(LINES, "--server", server.url).status, texts()) == (0, PROMPTS)
    assert sorted(server.prompts()) == ["p0", "p1", "p7"]
    assert Path("out.jsonl").stat().st_mode & 0o777 == 0o600
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "out.jsonl"]


def test_a_server_that_keeps_failing_stops_the_run(batch, server, monkeypatch):
    monkeypatch.setattr("trimtab.cli.batch.run._MOST_UNFINISHED_IN_A_ROW", 10)
    server.answer = lambda path, body: error(500) if int(body["prompt"][1:]) >= 5 else None
    status, _, err = batch(LINES, "--server", server.url)
    assert (status, "Stopped after 5 of 40" in err, "10 requests in a row" in err) == (1, True, True)
    server.prompts()
    server.answer = lambda path, body: None
    assert (batch(LINES, "--server", server.url).status, texts()) == (0, PROMPTS)
    assert set(server.prompts()) == set(PROMPTS[5:])


def test_a_lines_own_fault_finishes_it_until_it_is_mended(batch, server):
    faults = {"p1": error(400), "p2": (413, b"Too large"), "p3": error(404, "The model `m` does not exist")}
    server.answer = lambda path, body: faults.get(body["prompt"])
    lines = [line | {"model": "m"} for line in LINES[:5]]
    assert (batch(lines, "--server", server.url).status, len(server.prompts())) == (3, 5)
    assert (batch(lines, "--server", server.url).status, server.prompts()) == (3, [])
    lines[1]["prompt"] = "mended"
    assert (batch(lines, "--server", server.url).status, server.prompts()) == (3, ["mended"])
    assert texts() == ["p0", "mended", None, None, "p4"]


@pytest.mark.parametrize("seconds", [1, 0.9])
def test_retry_after_is_heeded(batch, server, seconds):
    times = []
    server.answer = lambda path, body: times.append(time.monotonic()) or (times[1:] == [] and busy)
    busy = (*error(429), ("retry-after", seconds))
    assert batch(LINES[:1], "--server", server.url).status == 0
    assert times[1] - times[0] >= 1


def test_a_frozen_server_is_named_and_stops_the_run(batch, server, monkeypatch, caplog):
    monkeypatch.setattr("trimtab.cli.endpoints._QUIET_SECONDS", 0.3)

    def answer(path, body):
        server.is_frozen = body["prompt"] == "p3"

    server.answer = answer
    for _ in ("in mid-run", "from the start"):
        caplog.clear()
        status, _, err = batch(LINES, "--server", server.url, "--concurrency", 1)
        assert (status, "seems frozen" in err, "No reply from" in caplog.text, texts()) == (1, True, True, PROMPTS[:3])


def test_a_slow_server_is_waited_for(batch, server, monkeypatch):
    monkeypatch.setattr("trimtab.cli.endpoints._QUIET_SECONDS", 0.3)
    server.answer = lambda path, body: time.sleep(0.9)
    assert (batch(LINES[:1], "--server", server.url).status, server.prompts()) == (0, ["p0"])


def test_a_request_that_hangs_meets_the_time_limit(batch, server):
    server.answer = lambda path, body: HANG if body["prompt"] == "p1" else None
    assert (batch(LINES[:3], "--server", server.url, "--timeout", 0.5).status, texts()) == (1, ["p0", None, "p2"])
    assert "no reply within the time limit, 0.5 s" in errors()[1]


def test_a_model_that_failed_to_load_is_asked_for_again(batch, server):
    def opening(spec, thread):
        loads.append(spec.name)
        if len(loads) < 3:
            raise ModelError("out of memory")
        return local_backend(spec, thread, limits=Limits())

    loads = []
    with pool_of([ModelSpec(name, name) for name in "ab"], opening, 1, 9, Limits()) as pool, serve(pool) as url:
        assert (batch(LINES[:3], "--server", url).status, errors(), len(loads)) == (0, [None] * 3, 3)


def test_a_local_engines_passing_fault_spoils_no_line(batch, scripted):
    faults = iter([GenerationError("the KV cache is full")] * 3)
    scripted["fault"] = lambda call: call.tokens and next(faults, None)
    assert (batch(LINES[:3], "--concurrency", 1).status, errors(), list(faults)) == (0, [None] * 3, [])


def command(server, limit=None):
    """The system refuses to grow a file past `limit`, as on a full disk."""
    code = "from trimtab.cli import main; main()"
    if limit:
        code = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit})); {code}"
    return [sys.executable, "-B", "-c", code, "batch", "in.jsonl", "-o", "out.jsonl", "--server", server.url]


@pytest.mark.parametrize("is_redoing", [False, True])
def test_a_full_disk_is_one_line_and_loses_nothing(batch, server, is_redoing):
    server.answer = lambda path, body: error(500) if is_redoing and body["prompt"] in PROMPTS[:3] else None
    batch(LINES, "--server", server.url, output="out.jsonl" if is_redoing else "other.jsonl")
    server.answer = lambda path, body: None
    done = subprocess.run([*command(server, 3000), "--max-tokens", "12"], capture_output=True, text=True, check=False)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert done.stderr.splitlines()[-1] == "error: cannot write out.jsonl: File too large"
    kept = len(entries())
    server.prompts()
    assert (batch(LINES, "--server", server.url).status, texts()) == (0, PROMPTS)
    assert (kept > 5, sorted(server.prompts())) == (True, sorted(PROMPTS[kept:]))


def test_a_kill_while_lines_are_sent_again_loses_none(batch, server):
    server.answer = lambda path, body: error(500) if body["prompt"] in ("p1", "p2") else None
    batch(LINES, "--server", server.url)
    server.prompts()  # The wait below is for the second run's p2.
    server.answer = lambda path, body: HANG if body["prompt"] == "p2" else None
    journal = Path(".out.jsonl.journal")
    with subprocess.Popen([*command(server), "--max-tokens", "12"]) as process:
        wait_until(lambda: journal.exists() and journal.read_bytes().endswith(b"\n") and "p2" in server.prompts())
        process.kill()
    server.answer = lambda path, body: None
    assert (batch(LINES, "--server", server.url).status, texts(), server.prompts()) == (0, PROMPTS, ["p2"])


def strictly(path, body):
    """As OpenAI treats a reasoning model's requests."""
    known = {"input", "max_output_tokens", "text"} if path == "/v1/responses" else {"messages", "seed", "temperature"}
    if "max_tokens" in body:
        return error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    unknown = body.keys() - known - {"max_completion_tokens", "response_format"}
    return unknown and error(400, f"Unknown parameter: '{min(unknown)}'.")


def test_responses_are_sent_only_what_openai_takes(batch, server, caplog):
    server.answer = strictly
    schema = {"type": "object", "properties": {}, "additionalProperties": False, "required": []}
    line = {"input": "Hi", "text": {"verbosity": "low"}}
    assert batch([line], "--server", server.url, "--json-schema", json.dumps(schema)).status == 0
    form = {"type": "json_schema", "name": "reply", "schema": schema, "strict": True}
    assert server.bodies == [{"input": "Hi", "max_output_tokens": 12, "text": {"verbosity": "low", "format": form}}]
    assert "takes no seed on /v1/responses" in caplog.text


def test_trimtab_gets_a_seed_for_responses(batch):
    with scripted_model() as model, serve(model) as url:
        batch([{"input": "Hi"}], "--server", url, "--seed", 7)
    assert entries()[0]["response"]["body"]["seed"] == 7


def test_what_the_command_added_is_left_out_once_it_is_refused(batch, server):
    server.answer = strictly
    own = {"messages": [{"role": "user", "content": "c"}], "logprobs": True}
    assert (
        batch(
            ["a", "b", own], "--server", server.url, "--sweep", "temperature=1", "--no-probe", "--concurrency", 1
        ).status
        == 3
    )
    assert errors() == [None, None, "line 3: Unknown parameter: 'logprobs'."]
    sent = [body for body in server.bodies if body["messages"][0]["content"] == "b"]
    assert [sorted(body) for body in sent] == [["max_completion_tokens", "messages", "seed", "temperature"]]


def test_the_first_date_holds_across_midnight_and_on_a_later_day(batch, server):
    days = iter(f"2030-01-{day:02}" for day in range(1, 29))
    server.answer = lambda path, body: reply(path, body, template_date=body.get("template_date") or next(days))
    lines = [{"messages": [{"role": "user", "content": "Hi"}], "template_date": "1999-12-31"}, *PROMPTS[:9]]
    for count in (6, 10):
        assert batch(lines[:count], "--server", server.url).status == 0
    own, *others = (entry["response"]["body"]["template_date"] for entry in entries())
    assert (own, len(others), len(set(others))) == ("1999-12-31", 9, 1)
    assert [body["template_date"] for body in server.bodies[-4:]] == others[:4]


def test_no_date_is_sent_where_none_was_reported(batch, server):
    server.answer = lambda path, body: "messages" in body and reply(path, body, template_date="2030-01-01")
    batch(["a", {"prompt": "b"}, "c"], "--server", server.url, "--concurrency", 1)
    assert [body.get("template_date") for body in server.bodies] == [None, None, "2030-01-01"]
