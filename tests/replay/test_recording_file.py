import errno
import json
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.replay.conftest import ask, lines_of
from tests.serving import wait_until
from trimtab.server import recording
from trimtab.server.recording import Recorder


def mode_of(file):
    return stat.S_IMODE(file.stat().st_mode)


def kinds_in(text):
    return [next(iter(json.loads(line))) for line in text.splitlines()]


def ids_in(file):
    return [request["id"] for request in lines_of(file, "request")]


def truncate(file, old):
    shutil.copy(file, old)
    os.truncate(file, 0)


def rename(file, old):
    file.rename(old)


def rename_and_create(file, old):
    file.rename(old)
    file.touch()
    file.chmod(0o644)


def delete(file, old):
    shutil.copy(file, old)
    file.unlink()


def test_an_existing_file_becomes_private(file):
    for _ in ("empty", "with a header"):
        file.touch()
        file.chmod(0o644)
        Recorder(file, {}).close()
        assert (mode_of(file), kinds_in(file.read_text())) == (0o600, ["trimtab_recording"])


@pytest.mark.parametrize("rotate", [truncate, rename, rename_and_create, delete])
def test_a_recording_begins_again_after_rotation_and_its_files_replay_joined(server, replay, file, rotate, caplog):
    old = file.with_suffix(".1")
    with server(record=True) as client:
        ask(client, "before", lands_in=file)
        rotate(file, old)
        ask(client, "after", lands_in=file)
    assert (kinds_in(file.read_text()), mode_of(file)) == (["trimtab_recording", "model", "request"], 0o600)
    with server(record=True) as client:
        ask(client, "restarted")
    assert (ids_in(old), ids_in(file)) == (["before"], ["after", "restarted"])
    file.write_bytes(old.read_bytes() + file.read_bytes())
    with server() as client:
        status, out, _ = replay("--server", client.base_url)
    assert (status, out.splitlines()[-1], "damaged" in caplog.text) == (0, "3 of 3 requests are identical.", False)


def test_a_file_without_its_first_lines_replays_and_is_recorded_to(server, replay, file):
    with server(record=True, reply="Hello there") as client:
        ask(client, "orphan")
    file.write_text(file.read_text().splitlines(keepends=True)[-1])
    status, _, err = replay()
    assert (status, "how to load 'scripted'; give --model or --server" in err) == (2, True)
    with server(record=True, reply="Hello there") as client:
        ask(client, "later")
    with server(reply="Hello there") as client:
        assert replay("--server", client.base_url).out.endswith("2 of 2 requests are identical.\n")
    with server(reply="Hello world") as client:
        cause = replay("orphan", "--server", client.base_url).out.splitlines()[1]
    assert cause == "  cause: unknown; the recording has lost the line that describes its model"


def test_a_second_server_on_one_file_is_refused_under_any_name(file):
    link = file.with_name("link")
    link.symlink_to(file)
    with closing(Recorder(file, {})), pytest.raises(ValueError, match="another server is recording to it"):
        Recorder(link, {})
    Recorder(link, {}).close()


def test_a_server_keeps_its_renamed_file_when_another_has_taken_the_name(server, file):
    old = file.with_suffix(".1")
    with server(record=True) as first:
        file.rename(old)
        with server(record=True) as second:
            ask(first, "first", lands_in=old)
            ask(second, "second", lands_in=file)
    assert (ids_in(old), ids_in(file)) == (["first"], ["second"])


@pytest.mark.parametrize(
    "content", ["Mine", "\n", '{"model":"gpt","request":{}}\n', '{"request":{"id":"a"}}\n', '{"trimtab_recording":2}\n']
)
def test_another_file_is_left_as_it_is(file, content):
    file.write_text(content)
    file.chmod(0o644)
    with pytest.raises(ValueError, match="not a recording"):
        Recorder(file, {})
    assert (file.read_text(), mode_of(file)) == (content, 0o644)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_file_that_replaces_a_live_recording_is_left_as_it_is(server, file, in_place):
    with server(record=True) as client:
        if not in_place:
            file.unlink()
        file.write_text("Mine")
        file.chmod(0o644)
        assert ask(client, "lost").status_code == 200
        wait_until(lambda: client.rig.metric("unrecorded_requests_total") == 1)
        assert (file.read_text(), mode_of(file)) == ("Mine", 0o644)
        file.unlink()
        ask(client, "kept", lands_in=file)


def test_a_full_disk_fails_no_request_damages_no_line_and_is_counted(server, file, monkeypatch, caplog):
    write = os.write

    def write_to_a_full_disk(descriptor, data):
        if not os.path.samestat(os.fstat(descriptor), file.stat()):
            return write(descriptor, data)
        if not (room := 100 - file.stat().st_size):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data[:room])

    with server(record=True) as client:
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", write_to_a_full_disk)
            assert [ask(client, "lost").status_code for _ in range(2)] == [200, 200]
            wait_until(lambda: client.rig.metric("unrecorded_requests_total") == 2)
        ask(client, "kept")
    assert (kinds_in(file.read_text()), ids_in(file)) == (["trimtab_recording", "model", "request"], ["kept"])
    assert caplog.text.count("No space left") == 1


def test_a_pipe_is_recorded_to_and_replayed_from(server, replay, file):
    os.mkfifo(file)
    file.chmod(0o644)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(file.read_text)
        with server(record=True) as client:
            ask(client, "piped")
        assert (kinds_in(reading.result()), mode_of(file)) == (["trimtab_recording", "model", "request"], 0o644)
        pool.submit(file.write_text, reading.result())
        with server() as client:
            assert replay("--server", client.base_url).out.endswith("1 of 1 requests are identical.\n")


def test_a_pipe_that_nobody_reads_holds_up_no_request_and_its_losses_are_counted(server, file, monkeypatch):
    monkeypatch.setattr(recording, "_MOST_UNWRITTEN", 1)
    os.mkfifo(file)
    reader = os.open(file, os.O_RDONLY | os.O_NONBLOCK)
    with server(record=True) as client:
        try:
            assert [ask(client, "a", padding="x" * 2**21).status_code for _ in range(3)] == [200] * 3
            wait_until(lambda: client.rig.metric("unrecorded_requests_total") == 2)
        finally:
            os.close(reader)
