import pytest

from tests.engines.hub import COMMIT
from trimtab import ModelError
from trimtab.local.engines.llamacpp.sources import gguf_for


@pytest.fixture
def cached(hub, tmp_path):
    (tmp_path / "builds").mkdir()
    for name in ("m-Q4_K_M.gguf", "m-Q8_0.gguf"):
        (tmp_path / "builds" / name).write_bytes(b"GGUF")
    hub.repos["owner/Little-GGUF"] = tmp_path / "builds"
    return gguf_for("owner/Little-GGUF")


@pytest.mark.parametrize(
    ("address", "file"),
    [
        ("hf.co/owner/Little-GGUF", "m-Q4_K_M.gguf"),
        ("hf.co/owner/Little-GGUF:latest", "m-Q4_K_M.gguf"),
        ("huggingface.co/owner/Little-GGUF:q8_0", "m-Q8_0.gguf"),
        ("https://huggingface.co/owner/Little-GGUF/", "m-Q4_K_M.gguf"),
        ("https://hf.co/owner/Little-GGUF:Q8_0", "m-Q8_0.gguf"),
        ("https://huggingface.co/owner/Little-GGUF/tree/main", "m-Q4_K_M.gguf"),
        (f"https://huggingface.co/owner/Little-GGUF/blob/{COMMIT}/m-Q8_0.gguf", "m-Q8_0.gguf"),
        ("https://huggingface.co/owner/Little-GGUF/resolve/main/m-Q8_0.gguf?download=true", "m-Q8_0.gguf"),
    ],
)
def test_an_address_on_the_hub_names_the_same_files(cached, address, file):
    assert gguf_for(address) == [cached[0].with_name(file)]


@pytest.mark.parametrize("engine", ["llamacpp", "transformers"])
def test_a_checkpoints_address_loads_on_either_engine(hub, checkpoint, opened, engine):
    hub.repos["owner/tiny"] = checkpoint
    assert opened("https://hf.co/owner/tiny:latest", engine=engine).name == engine


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("typed", ["owner/Litle-GGUF", "hf.co/ownr/Little-GGUF:Q8_0", "little-gguf", "me/Little-GGUF"])
def test_a_name_near_a_cached_one_suggests_it(cached, monkeypatch, typed, offline):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    with pytest.raises(ModelError, match=r"\. Did you mean owner/Little-GGUF\?$"):
        gguf_for(typed)


def test_a_name_near_a_file_suggests_it(cached, tmp_path):
    with pytest.raises(ModelError, match=r"Did you mean /.*/builds/m-Q8_0\.gguf\?$"):
        gguf_for(str(tmp_path / "builds" / "m-Q8-0.gguf"))


def test_a_mirror_that_forbids_an_unknown_name(cached, hub):
    hub.forbids_unknown = True
    with pytest.raises(ModelError, match=r"the Hub says 403 Forbidden\. Did you mean owner/Little-GGUF\?$"):
        gguf_for("owner/Litle-GGUF")
    with pytest.raises(ModelError, match=r"the Hub says 403 Forbidden\. Check its spelling"):
        gguf_for("owner/unheard-of")


@pytest.mark.parametrize(
    "typed",
    [
        "llama3.2",
        "llama3.2:3b",
        "mistral:latest",
        "qwen2.5-coder:7b-instruct-q4_K_M",
        "library/gemma3",
        "someone/dolphin:8x7b-v2",
        "https://ollama.com/library/gemma3:4b",
    ],
)
def test_one_of_ollamas_names_is_explained(hub, opened, typed):
    with pytest.raises(ModelError, match=r"not by Ollama's names.*owner/name-GGUF:Q4_K_M"):
        opened(typed)
