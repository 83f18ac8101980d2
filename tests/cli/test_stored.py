"""`list`, `pull` and `rm`, on a stand-in for the Hub and on caches in a temporary folder."""

import os
import re
import shutil

import pytest
from filelock import FileLock

from tests.engines import tiny
from tests.engines.conftest import checkpoint, hub, import_cache  # noqa: F401 - fixtures.
from tests.engines.hub import COMMIT
from trimtab.local.engines.llamacpp.sources import gguf_for

RELEASED = "tiny-db03067b6760a721-Q8_0.gguf"  # The first release hashed a checkpoint's paths, and noted no source.


@pytest.fixture
def site(hub, checkpoint, tmp_path):  # noqa: F811
    """Every repository has the same commit hash, as copies of one do."""
    builds = tmp_path / "builds"
    builds.mkdir()
    for size, name in enumerate(("m-Q4_K_M", "m-Q8_0", "m-F16-00001-of-00002", "m-F16-00002-of-00002"), 1):
        (builds / f"{name}.gguf").write_bytes(b"GGUF".ljust(1000 * size))
    hub.repos |= {"owner/tiny": checkpoint, "owner/m-GGUF": builds, "other/m-GGUF": builds}
    return hub


@pytest.fixture
def command(trimtab_command, site):
    def succeeding(*arguments):
        status, out, err = trimtab_command(*arguments)
        assert status == 0, err
        return out

    return succeeding


@pytest.fixture
def listed(command):
    def rows():
        table = [re.split(r"  +", line) for line in command("list").splitlines()[1:]]
        return {row[0]: row[-1] for row in table}

    return rows


@pytest.fixture
def imports(import_cache):  # noqa: F811
    import_cache.mkdir()
    return import_cache


def files_under(folder):
    """But for the empty locks that the Hub's client leaves."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".locks" not in path.parts}


def retrain(folder):
    weights = bytearray((folder / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (folder / "model.safetensors").write_bytes(weights)


def test_nothing_is_listed_at_first(trimtab_command, site):
    status, out, err = trimtab_command("list")
    assert (status, out, "trimtab pull" in err) == (0, "", True)


def test_what_is_pulled_is_listed_by_a_name_that_loads_offline(command, listed, site):
    command("pull", "hf.co/owner/tiny", "owner/m-GGUF", "owner/m-GGUF:f16")
    assert listed() == {
        "owner/m-GGUF:F16": "GGUF",
        "owner/m-GGUF:Q4_K_M": "GGUF",
        "owner/tiny": "checkpoint, Q8_0 import",
    }
    assert re.search(r"owner/m-GGUF:F16 +7\.0 kB ", command("list"))
    requests = site.requests
    assert all(gguf_for(name) for name in listed())
    assert site.requests == requests


def test_pull_updates_a_model_and_says_how_to_delete_the_old_one(command, listed, site, tmp_path, caplog):
    command("pull", "owner/tiny")
    before = gguf_for("owner/tiny")
    retrain(shutil.copytree(site.repos["owner/tiny"], tmp_path / "newer"))
    site.commit("owner/tiny", tmp_path / "newer")
    assert gguf_for("owner/tiny") == before
    command("pull", "owner/tiny")
    after = gguf_for("owner/tiny")
    assert after != before
    assert listed() == dict.fromkeys(["owner/tiny", f"owner/tiny@{COMMIT}"], "checkpoint, Q8_0 import")
    command(*caplog.text.rpartition("trimtab ")[2].split())
    assert listed() == {"owner/tiny": "checkpoint, Q8_0 import"}
    assert (before[0].exists(), gguf_for("owner/tiny")) == (False, after)


def test_pull_keeps_the_copy_when_the_hub_is_out_of_reach(command, monkeypatch, caplog):
    command("pull", "owner/m-GGUF")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "is ready" in command("pull", "owner/m-GGUF")
    assert "the copy that is here stays" in caplog.text


def test_rm_says_what_it_deletes_and_touches_nothing_else(command, site, imports, tmp_path):
    site.repos["other/tiny"] = shutil.copytree(site.repos["owner/tiny"], tmp_path / "theirs")
    retrain(tmp_path / "theirs")
    command("pull", "other/tiny", "other/m-GGUF")
    (imports / "tiny-Q8_0.gguf").write_bytes(b"a file of the user's")
    (imports / RELEASED.replace("Q8_0", "F32")).write_bytes(b"GGUF, which may be of either")
    others = files_under(tmp_path)
    command("pull", "owner/tiny", "owner/tiny:F16", "owner/m-GGUF")
    [imported] = gguf_for("owner/tiny")
    everything = files_under(tmp_path)
    assert str(imported) in command("rm", "owner/tiny", "--dry-run")
    assert files_under(tmp_path) == everything
    said = command("rm", "owner/tiny", "hf.co/owner/m-GGUF:latest")
    assert (str(imported) in said, "other" in said.replace(str(tmp_path), "")) == (True, False)
    assert files_under(tmp_path) == others


def test_rm_of_one_quantisation_leaves_the_others(command, listed, tmp_path):
    command("pull", "owner/m-GGUF:Q8_0", "owner/m-GGUF:F16", "owner/tiny", "owner/tiny:F16")
    assert "delete 7.0 kB" in command("rm", "owner/m-GGUF:f16")
    command("rm", "owner/tiny:Q8_0")
    assert listed() == {"owner/m-GGUF:Q8_0": "GGUF", "owner/tiny": "checkpoint, F16 import"}
    command("rm", "owner/m-GGUF:Q8_0")
    assert not (tmp_path / "downloads" / "models--owner--m-GGUF").exists()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("owner/tinyy", "Did you mean owner/tiny?"),
        ("tiny", "Did you mean owner/tiny?"),
        ("owner/tiny:Q4_0", "has no Q4_0 here, only Q8_0"),
        *((name, "is not among") for name in ("owner", "owner/*", "", ".", "..", "/", "owner/tiny@v9", "~nobody")),
    ],
)
def test_one_wrong_name_and_nothing_is_deleted(trimtab_command, command, tmp_path, name, words):
    command("pull", "owner/tiny", "owner/m-GGUF")
    everything = files_under(tmp_path)
    status, _, err = trimtab_command("rm", "owner/m-GGUF", name)
    assert (status, words in err) == (1, True)
    assert files_under(tmp_path) == everything


@pytest.mark.parametrize(("answer", "left"), [("y", 0), ("n", 1), ("", 1)])
def test_rm_asks_in_a_terminal(trimtab_command, command, listed, monkeypatch, answer, left):
    command("pull", "owner/m-GGUF")
    monkeypatch.setattr("typer._click.termui.visible_prompt_func", lambda _: answer)
    trimtab_command("rm", "owner/m-GGUF", stdin=None)
    assert len(listed()) == left


def test_a_folders_import_goes_and_the_folder_stays(command, listed, checkpoint, imports, tmp_path):  # noqa: F811
    twin = shutil.copytree(checkpoint, tmp_path / "copy" / "tiny")
    command("pull", checkpoint, twin)
    own = files_under(checkpoint)
    assert listed() == dict.fromkeys([str(twin), str(checkpoint)], "Q8_0 import")
    assert "shares will stay" in command("rm", twin)
    assert (listed(), len(list(imports.glob("*.gguf")))) == ({str(checkpoint): "Q8_0 import"}, 1)
    command("rm", os.path.relpath(checkpoint))
    assert (files_under(imports), files_under(checkpoint)) == ({}, own)


def test_a_link_out_of_the_cache_is_not_followed(command, tmp_path):
    command("pull", "owner/m-GGUF")
    (tmp_path / "mine.gguf").write_bytes(b"GGUF")
    gguf_for("owner/m-GGUF")[0].with_name("m-Q6_K.gguf").symlink_to(tmp_path / "mine.gguf")
    command("rm", "owner/m-GGUF:m-Q6_K.gguf")
    assert (tmp_path / "mine.gguf").exists()


def test_damaged_and_unfinished_downloads_are_listed_and_removable(command, listed, tmp_path):
    command("pull", "owner/m-GGUF", "other/m-GGUF")
    (tmp_path / "downloads/models--owner--m-GGUF/refs/main").write_text("0" * 40)
    (tmp_path / "downloads/models--other--m-GGUF/blobs/abc.incomplete").write_bytes(b"GG")
    assert listed() == {
        "other/m-GGUF": "unfinished download",
        "other/m-GGUF:Q4_K_M": "GGUF",
        "owner/m-GGUF": "damaged download",
    }
    command("rm", "owner/m-GGUF", "other/m-GGUF")
    assert list((tmp_path / "downloads").glob("models--*")) == []


@pytest.mark.parametrize("name", [RELEASED, "owner/tiny", "tiny", "--stale"])
def test_the_first_releases_import_is_listed_and_removable(command, listed, imports, name):
    (imports / RELEASED).write_bytes(b"GGUF")
    (imports / RELEASED).with_suffix(".lock").touch()
    assert listed() == {RELEASED: "stale import"}
    command("rm", name)
    assert files_under(imports) == {}


def test_a_new_import_replaces_its_own_forerunners_only(checkpoint, imports, tmp_path):  # noqa: F811
    (imports / RELEASED).write_bytes(b"GGUF")
    namesake = tiny.write_llama(tmp_path / "elsewhere" / "tiny", rope_theta=5000.0)
    kept = gguf_for(str(namesake))
    for _ in range(2):
        latest = gguf_for(str(checkpoint))
        assert set(imports.glob("*.gguf")) == {*kept, *latest}
        retrain(checkpoint)


def test_rm_stale_takes_what_is_orphaned_or_cut_off_but_not_what_is_being_made(command, listed, imports, tmp_path):
    gone = tiny.write_llama(tmp_path / "gone")
    command("pull", gone, "owner/tiny")
    shutil.rmtree(gone)
    cut_off, busy = (imports / f"big-{digit * 16}-Q4_K_M.floats" for digit in "01")
    cut_off.write_bytes(b"GGUF")
    busy.write_bytes(b"GGUF")
    cut_off.with_suffix(".scratch").mkdir()
    (cut_off.with_suffix(".scratch") / "experts.safetensors").write_bytes(b"left by a check of the logits")
    with FileLock(busy.with_suffix(".lock")):
        command("rm", "--stale")
    assert listed() == {"owner/tiny": "checkpoint, Q8_0 import", busy.with_suffix(".gguf").name: "unfinished import"}
