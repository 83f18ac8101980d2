"""stored/recording-1.jsonl is as a release wrote it, on the real models.

Its replies are those that the model is sure of, so the last bits of another processor's logits cannot change them.
A vector's hash does follow those bits.
"""

from tests.cli.conftest import trimtab_command  # noqa: F401 - a fixture.
from tests.conftest import SMOL
from tests.released.test_stored import STORED
from trimtab.server.recording import Recorder

RECORDING = STORED / "recording-1.jsonl"


def test_a_released_recording_replays(trimtab_command):  # noqa: F811
    status, out, err = trimtab_command("replay", RECORDING)
    chat, completion, stream, embeddings = out.splitlines()[:4]
    assert [chat, completion, stream] == [
        "chat /v1/chat/completions: identical",
        "completion /v1/completions: identical",
        "stream /v1/messages: identical",
    ]
    if status:
        assert embeddings.startswith("embeddings /v1/embeddings: differs in the vector of text")
        assert "processor changed" in out or "build changed" in out
    else:
        assert embeddings == "embeddings /v1/embeddings: identical"
    assert "damaged" not in err
    assert not any(part in out for part in ("template", "format", "defaults", "context"))


def test_a_server_goes_on_with_a_released_recording(tmp_path):
    file = tmp_path / "traffic.jsonl"
    file.write_bytes(RECORDING.read_bytes())
    Recorder(file, {}).close()
    assert file.read_bytes() == RECORDING.read_bytes()


def test_one_that_rotation_left_without_its_first_lines_replays(trimtab_command, tmp_path):  # noqa: F811
    file = tmp_path / "traffic.jsonl"
    file.write_text(RECORDING.read_text().splitlines(keepends=True)[4])
    status, out, _ = trimtab_command("replay", file, "--model", SMOL, "--threads", 1, "--context", 256)
    assert (status, out) == (0, "stream /v1/messages: identical\n1 of 1 requests are identical.\n")
