import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from tests.batch.conftest import entries, results
from tests.conftest import SMOL
from tests.embedding.reference import MINILM
from tests.generation.test_template_date import set_time  # noqa: F401 - a fixture.
from tests.scripted import CHATML, scripted_model
from tests.serving import serve, wait_until
from trimtab.server.access import Access
from trimtab.server.limits import Limits
from trimtab.server.opening import pool_of
from trimtab.server.specs import ModelSpec

HI = [{"role": "user", "content": "Hi"}]
PROMPTS = [f"Prompt é {number}" for number in range(12)]


def test_every_form_of_line_is_answered_in_order(batch, scripted):
    scripted["options"] = {"reply": "Hello there"}
    request = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": HI}}
    assert batch([request, {"prompt": "x", "stream": True}, {"input": "x", "custom_id": 7}, "Hi"]).status == 0
    assert [entry["custom_id"] for entry in entries()] == ["a", "request-2", 7, "request-4"]
    chat, completion, response, plain = (entry["response"]["body"] for entry in entries())
    assert chat["choices"] == plain["choices"]
    assert chat["choices"][0]["message"]["content"] == completion["choices"][0]["text"] == "Hello there"
    assert response["output"][0]["content"][0]["text"] == "Hello there"


def test_flags_fill_in_and_each_line_has_its_own_seed(batch):
    batch([{"prompt": "a"}, {"prompt": "a"}, {"prompt": "a", "seed": 10, "max_tokens": 3}], "--seed", 10)
    first, second, own = (entry["response"]["body"] for entry in entries())
    assert [body["usage"]["completion_tokens"] for body in (first, second, own)] == [12, 12, 3]
    assert first["choices"][0]["text"].startswith(own["choices"][0]["text"])
    assert first["choices"] != second["choices"]


def test_a_bad_line_is_recorded_and_the_rest_are_done(batch):
    lines = [b'{"prompt": "a"', b"", b'{"prompt": "a", "top_p": 7}', b'"caf\xe9"', b"words", b'{"text": "a"}', b'"Hi"']
    status, _, err = batch(b"\n".join(lines))
    assert (status, "1 of 6 requests were answered" in err) == (3, True)
    messages = [entry["error"] and entry["error"]["message"] for entry in entries()]
    causes = ["1: is not valid JSON", "3: top_p=7", "4: is not UTF-8", "5: 'words' is not", "6: has none of the keys"]
    assert [message[5 : 5 + len(cause)] for message, cause in zip(messages, causes, strict=False)] == causes
    assert messages[-1] is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_gives_the_same(batch, encoding):
    batch("\n".join(PROMPTS).encode(), name="in.txt")
    batch((" \r\n\r\n".join(PROMPTS) + "\r\n").encode(encoding), name="in.txt", output="windows.jsonl")
    assert results("windows.jsonl") == results()


def test_a_run_that_was_cut_anywhere_is_finished(batch, scripted):
    batch(PROMPTS)
    whole = Path("out.jsonl").read_bytes()
    first_end = whole.index(b"\n")
    for cut in (whole[:3], whole[:first_end], whole[: first_end + 1], whole[: len(whole) // 2] + bytes(99)):
        Path("cut.jsonl").write_bytes(cut)
        assert batch(PROMPTS, output="cut.jsonl").status == 0
        assert results("cut.jsonl") == results()
        assert Path("cut.jsonl").read_bytes().startswith(cut[: cut.rfind(b"\n") + 1])
    scripted["engines"].clear()
    assert (batch(PROMPTS).status, scripted["engines"], Path("out.jsonl").read_bytes()) == (0, [], whole)


@pytest.mark.parametrize(("lines", "flags"), [(PROMPTS[1:], []), (PROMPTS[:2], []), (PROMPTS, ["--top-k", 2])])
def test_the_output_of_another_run_is_left_alone(batch, lines, flags):
    batch(PROMPTS[:4])
    before = Path("out.jsonl").read_bytes()
    status, _, err = batch(lines, *flags)
    assert (status, "another input, model or knobs" in err, Path("out.jsonl").read_bytes()) == (2, True, before)


def test_warnings_and_a_change_of_model_between_runs_are_told(batch, scripted):
    lines = [{"prompt": "a"}, {"prompt": "a", "colour": "red"}]
    assert "warning" not in batch(lines[:1]).err
    scripted["options"]["context"] = 99
    status, _, err = batch(lines)
    assert (status, "system_fingerprint changes at line 2" in err) == (0, True)
    assert "1 have warnings. The first is for request-2: the unknown field 'colour'" in err


def test_a_model_that_the_server_lacks_stops_the_run(batch):
    with pool_of([ModelSpec(name, name) for name in "ab"], print, 1, 0, Limits()) as pool, serve(pool) as url:
        status, _, err = batch(PROMPTS, "--server", url, "--model", "c")
    assert (status, "this server has a, b" in err, entries()) == (1, True, [])


def test_an_embedding_model_takes_a_batch(batch, minilm):
    line = {"url": "/v1/embeddings", "body": {"model": MINILM, "input": "a"}}
    assert batch([line], "--threads", 1).status == 0
    assert entries()[0]["response"]["body"]["data"][0]["embedding"] == minilm.embed("a").tolist()


def test_ctrl_c_stops_quietly_and_keeps_what_is_done(batch, scripted, caplog):
    def interrupt_once(text):
        if " 9" in text and not interrupts:
            interrupts.append(signal.raise_signal(signal.SIGINT))
        return "Hello there"

    interrupts = []
    scripted["options"] = {"reply": interrupt_once, "slots": 1}
    status, _, err = batch(PROMPTS * 20, "--concurrency", 2)
    assert (status, f"Stopped after {len(entries())} of 240" in err, "503" in caplog.text) == (130, True, False)
    assert {entry["error"] for entry in entries()} == {None}


@pytest.mark.parametrize("data", [b"Notes", b'{"id": 1}\n', bytes(9), b'{"id":"batch_req_3_a"}\n'])
def test_a_file_that_is_not_an_output_is_left_alone(batch, data):
    Path("out.jsonl").write_bytes(data)
    assert (batch(PROMPTS).status, Path("out.jsonl").read_bytes()) == (2, data)


def test_the_output_cannot_be_the_input(batch):
    assert (batch(b'"Hi"', output="in.jsonl").status, Path("in.jsonl").read_bytes()) == (2, b'"Hi"')


def test_two_runs_cannot_write_one_file(batch):
    with FileLock(".out.jsonl.lock"):
        assert "another trimtab batch" in batch(PROMPTS).err


def test_the_slots_are_filled(batch, scripted):
    batch(PROMPTS, "--max-tokens", 200)
    assert max(len(call.slots) for call in scripted["engines"][0].calls) == 4


def test_a_server_gives_what_a_local_run_does_even_when_it_is_busy(batch, monkeypatch):
    monkeypatch.setattr("trimtab.cli.endpoints._PAUSES", [0.01] * 1000)
    batch(PROMPTS)
    with scripted_model(None) as model, serve(model, Limits(queue=2), access=Access(["sesame"])) as url:
        status, _, err = batch(PROMPTS, "--server", url, output="served.jsonl")
        assert (status, "refuses the request" in err, entries("served.jsonl")) == (1, True, [])
        monkeypatch.setenv("TRIMTAB_API_KEY", "sesame")
        assert batch(PROMPTS, "--server", f"{url}/v1", output="served.jsonl").status == 0
    assert results("served.jsonl") == results()


def test_a_process_that_is_killed_twice_ends_as_an_unbroken_run(trimtab_command, smol_url, tmp_path):
    source = tmp_path / "in.txt"
    source.write_text("\n".join(f"{number} is" for number in range(40)))
    arguments = ["batch", str(source), "--raw", "--max-tokens", "3", "--model", SMOL, "--server", smol_url, "--output"]
    assert trimtab_command(*arguments, tmp_path / "unbroken.jsonl").status == 0
    output = tmp_path / "killed.jsonl"
    output.touch()
    for lines in (5, 20):
        with subprocess.Popen([sys.executable, "-m", "trimtab", *arguments, output]) as process:
            wait_until(lambda lines=lines: output.read_bytes().count(b"\n") >= lines or process.poll() is not None)
            process.kill()
    assert trimtab_command(*arguments, output).status == 0
    assert results(output) == results(tmp_path / "unbroken.jsonl")
    assert len({json.dumps(choices) for _, _, choices in results(output)}) > 20


def test_a_run_that_goes_on_the_next_day_shows_the_model_the_date_that_it_began_with(batch, scripted, set_time):  # noqa: F811
    scripted["options"] = {
        "reply": lambda text: text[:5] + ".",
        "chat_template": "{{ strftime_now('%d %b') }}" + CHATML,
    }
    for moment, count in (("2025-01-31T23:59:58", 2), ("2025-02-01T00:00:03", 4)):
        set_time(moment)
        assert batch(PROMPTS[:count]).status == 0
    assert [choices[0]["message"]["content"] for _, _, choices in results()] == ["31 Ja."] * 4
