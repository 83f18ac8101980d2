"""Outputs that the release wrote in version 1 go on, with the seeds that they began with."""

import shutil
from pathlib import Path

import pytest

from tests.batch.conftest import entries, server  # noqa: F401 - a fixture.
from tests.cli.conftest import trimtab_command  # noqa: F401 - a fixture.

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def resume(trimtab_command, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    return lambda name, *flags: trimtab_command("batch", f"{name}-in.jsonl", "-o", f"{name}.jsonl", "--seed", 5, *flags)


def test_a_run_that_was_cut_short(resume, smol_url):
    before = Path("batch-1.jsonl").read_bytes().splitlines()
    assert resume("batch-1", "--max-tokens", 4, "--server", smol_url).status == 3
    after = Path("batch-1.jsonl").read_bytes().splitlines()
    # Azure's url and a limit of 3.0 were errors then.
    assert [number for number in range(7) if before[number] != after[number]] == [2, 3]
    seeds = [entry["response"]["body"].get("seed") for entry in entries("batch-1.jsonl")]
    assert seeds == [5, 6, 7, 8, None, 10, 11, 12, 13]
    assert after[7].startswith(before[7][:40])
    assert "already holds 9 of 9" in resume("batch-1", "--max-tokens", 4).err


def test_errors_that_were_not_the_lines_own_are_sent_again(resume, server):  # noqa: F811
    assert resume("errors-1", "--server", server.url, "--concurrency", 1).status == 3
    assert server.bodies == [{"prompt": "b", "seed": 6}, {"input": "d"}, {"prompt": "e", "seed": 9}]
    assert [bool(entry["error"]) for entry in entries("errors-1.jsonl")] == [False, False, True, False, False]


def test_a_sweep_beside_its_report(resume, smol_url):
    def texts():
        choices = (entry["response"]["body"]["choices"][0] for entry in entries("sweep-1.jsonl"))
        return [choice.get("text") or choice["message"]["content"] for choice in choices]

    whole, ids = texts(), [entry["id"] for entry in entries("sweep-1.jsonl")]
    Path("sweep-1.jsonl").write_bytes(Path("sweep-1.jsonl").read_bytes().splitlines(keepends=True)[0])
    for _ in ("beside the report of version 1", "beside the new one"):
        assert resume("sweep-1", "--max-tokens", 3, "--sweep", "temperature=0,1", "--server", smol_url).status == 0
    assert (texts(), [entry["id"] for entry in entries("sweep-1.jsonl")]) == (whole, ids)
    assert "<th>cut off</th>" in Path("sweep-1.html").read_text(encoding="utf-8")
