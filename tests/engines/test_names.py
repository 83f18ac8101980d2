"""A model's name means one file, whatever else has been downloaded."""

import os
import shutil

import pytest
from huggingface_hub import constants, scan_cache_dir

from tests.engines import tiny
from trimtab import ModelError
from trimtab.local.engines.llamacpp.sources import choose_gguf, gguf_for

REPO = "owner/m-GGUF"
SIDE_FILES = [f"{kind}-m-Q8_0.gguf" for kind in ("mtp", "eagle3", "dflash", "dspark", "mmproj")] + ["imatrix.gguf"]


@pytest.mark.parametrize(
    ("names", "quant", "chosen"),
    [
        (["m-MXFP4.gguf"], "", "m-MXFP4.gguf"),
        (["m-Q8_0.gguf"], "Q8_0", "m-Q8_0.gguf"),
        (["m-Q8_0.gguf", "MTP/m-mtp-Q4_K_M.gguf"], "", "m-Q8_0.gguf"),
        (["m-MTP-Q4_K_M.gguf"], "", "m-MTP-Q4_K_M.gguf"),
        (["smtp-helper.gguf"], "", "smtp-helper.gguf"),
        (["m-Q4_K_M-imat.gguf", "m-Q4_K_S-imat.gguf"], "Q4_K_M", "m-Q4_K_M-imat.gguf"),
        (["m-Q4_K_M-imat.gguf", "m-Q4_K_M.gguf"], "Q4_K_M", "m-Q4_K_M.gguf"),
        (["m-imatrix-Q5_K.gguf"], "m-imatrix-Q5_K.gguf", "m-imatrix-Q5_K.gguf"),
    ],
)
def test_draft_heads_and_other_side_files_are_not_the_model(names, quant, chosen):
    assert choose_gguf(names + SIDE_FILES, quant, "repo") == [chosen]


def test_a_side_file_is_never_the_last_resort():
    assert choose_gguf([*SIDE_FILES, "config.json"], "", "repo") == []
    for quant in ("", "Q8_0"):
        with pytest.raises(ModelError, match="no single GGUF file"):
            choose_gguf(SIDE_FILES, quant, "repo")


@pytest.fixture
def version(tmp_path):
    """Writes a repository whose files say which they are."""

    def write(label, quants=("Q2_K", "Q4_K_M", "Q8_0")):
        (tmp_path / label).mkdir()
        for quant in quants:
            (tmp_path / label / f"m-{quant}.gguf").write_text(f"GGUF {label} {quant}")
        return tmp_path / label

    return write


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def resolved(suffix=""):
    [path] = gguf_for(REPO + suffix)
    return path.read_text().removeprefix("GGUF ")


@pytest.mark.parametrize("cached", ["Q2_K", "Q8_0"])
@pytest.mark.parametrize("keeps_listing", [True, False])
def test_a_bare_name_is_not_whichever_quantisation_is_cached(hub, version, go_offline, tmp_path, cached, keeps_listing):
    hub.repos[REPO] = version("first")
    assert resolved(f":{cached}") == f"first {cached}"
    if not keeps_listing:  # As when another program filled the cache.
        shutil.rmtree(next(tmp_path.rglob("trees")))
    assert resolved() == "first Q4_K_M"
    go_offline()
    assert (resolved(), resolved(f":{cached}")) == ("first Q4_K_M", f"first {cached}")


def test_offline_a_bare_name_fails_rather_than_load_another_file(hub, version, go_offline):
    hub.repos[REPO] = version("first")
    resolved(":Q2_K")
    go_offline()
    with pytest.raises(ModelError, match="not a path here or in the cache"):
        resolved()


def test_offline_a_bare_name_finds_a_repositorys_only_file(hub, version, go_offline):
    hub.repos[REPO] = version("first", ["MXFP4"])
    resolved()
    go_offline()
    assert resolved() == "first MXFP4"


@pytest.mark.parametrize("by_another_program", [False, True])
def test_a_quantisation_from_an_earlier_commit_is_found_offline(hub, version, go_offline, tmp_path, by_another_program):
    hub.repos[REPO] = version("first")
    resolved(":Q4_K_M")
    if by_another_program:
        next(tmp_path.rglob("was-main-*")).unlink()
    hub.commit(REPO, version("second"))
    resolved(":Q8_0")
    go_offline()
    assert [resolved(), resolved(":Q4_K_M"), resolved(":Q8_0")] == ["first Q4_K_M", "first Q4_K_M", "second Q8_0"]
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings


@pytest.mark.parametrize("by_tag", [False, True])
def test_a_revision_pins_a_file_and_leaves_the_plain_name_alone(hub, version, go_offline, by_tag):
    hub.repos[REPO] = version("first")
    hub.refs["v1.0"] = hub.commit(REPO, version("second"))
    pin = "@v1.0" if by_tag else f"@{hub.refs['v1.0']}"
    expected = {pin: "first Q4_K_M", f"{pin}:Q8_0": "first Q8_0", "": "second Q4_K_M", ":Q8_0": "second Q8_0"}
    assert {suffix: resolved(suffix) for suffix in expected} == expected
    with pytest.raises(ModelError, match="names no branch, tag or commit"):
        resolved("@absent")
    go_offline()
    assert {suffix: resolved(suffix) for suffix in expected} == expected


@pytest.mark.parametrize("engine", ["llamacpp", "transformers"])
def test_a_revision_pins_a_checkpoint(hub, checkpoint, tmp_path, opened, engine):
    hub.repos["owner/tiny"] = checkpoint
    first = hub.commit("owner/tiny", tiny.write_llama(tmp_path / "deeper", num_hidden_layers=3))
    pinned, latest = (opened(source, engine=engine).info for source in (f"owner/tiny@{first}", "owner/tiny"))
    assert pinned.parameters == opened(checkpoint, engine=engine).info.parameters < latest.parameters


def edit_unseen(path, edit):
    """With the same size and time of modification, as `cp -p` can leave a file."""
    status = path.stat()
    path.write_bytes(edit(path.read_bytes()))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size


def test_a_changed_checkpoint_is_imported_again(checkpoint, opened):
    (checkpoint / "chat_template.jinja").write_text("old")
    before = gguf_for(str(checkpoint), "float32")[0].read_bytes()
    edit_unseen(checkpoint / "model.safetensors", lambda data: data[:-4] + bytes(4))
    [after] = gguf_for(str(checkpoint), "float32")
    assert after.read_bytes() != before
    edit_unseen(checkpoint / "chat_template.jinja", lambda data: b"new")
    assert opened(checkpoint, dtype="float32").info.chat_template == "new"
