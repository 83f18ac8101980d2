"""Everything that a user may call a model."""

import re
import shutil
import subprocess
import sys
from contextlib import closing

import gguf
import numpy as np
import pytest

from tests.engines import tiny
from tests.engines.calls import prefill
from trimtab import ModelError, RequestError
from trimtab.local.engines.llamacpp import weights
from trimtab.local.engines.llamacpp.sources import choose_gguf, gguf_for
from trimtab.local.engines.llamacpp.weights import Weights


def rewrite(source, target, architecture="llama", **options):
    """A copy of a GGUF file; with `split_max_tensors`, in parts."""
    reader = gguf.GGUFReader(source)
    target.parent.mkdir(parents=True, exist_ok=True)
    with closing(gguf.GGUFWriter(target, architecture, **options)) as writer:
        for key, field in reader.fields.items():
            if not key.startswith(("GGUF.", "general.architecture")):
                writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
        for tensor in reader.tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


@pytest.fixture
def builds(checkpoint, tmp_path):
    """A folder like a GGUF repository: one file, a split one in a subfolder, and a vision projector."""
    folder = tmp_path / "builds"
    rewrite(*gguf_for(str(checkpoint), "float16"), folder / "F16" / "tiny-F16.gguf", split_max_tensors=8)
    shutil.copy(*gguf_for(str(checkpoint)), folder / "tiny-Q8_0.gguf")
    (folder / "mmproj-tiny-Q8_0.gguf").write_bytes(b"GGUF")
    return folder


def last_row(engine):
    return prefill(engine, 0, 0, [3, 4, 5])[0]


def test_a_file_a_folder_and_any_part_of_a_split_file(builds, checkpoint, opened):
    whole, split = last_row(opened(checkpoint)), last_row(opened(checkpoint, dtype="float16"))
    for source in (builds / "tiny-Q8_0.gguf", builds, f"{builds}:q8_0"):
        np.testing.assert_array_equal(last_row(opened(source)), whole)
    for source in (builds / "F16" / "tiny-F16-00002-of-00003.gguf", builds / "F16", f"{builds}:F16"):
        np.testing.assert_array_equal(last_row(opened(source)), split)
    (builds / "F16" / "tiny-F16-00003-of-00003.gguf").unlink()
    with pytest.raises(ModelError, match=r"a part of the model is missing: .*00003-of-00003"):
        opened(f"{builds}:F16")


@pytest.mark.parametrize(
    ("quant", "chosen"),
    [("", "m.Q4_K_M.gguf"), ("Q4_K", "m-Q4_K.gguf"), ("f16", "m-F16.gguf"), ("m-BF16.gguf", "m-BF16.gguf")],
)
def test_a_quantisation_is_matched_whole(quant, chosen):
    names = ["m.Q4_K_M.gguf", "m-Q4_K.gguf", "m-IQ4_K.gguf", "m-F16.gguf", "m-BF16.gguf", "m-Q8_0.gguf", "README.md"]
    assert choose_gguf(names, quant, "repo") == [chosen]


def test_only_the_named_quantisation_is_fetched_and_then_the_hub_is_left_alone(hub, builds, opened):
    hub.repos["owner/tiny-GGUF"] = builds
    assert opened("owner/tiny-GGUF:F16").info.quantization == "F16"
    parts = [f"F16/tiny-F16-0000{part}-of-00003.gguf" for part in (1, 2, 3)]
    assert sorted(hub.fetched) == [*parts, "mmproj-tiny-Q8_0.gguf"]
    assert opened("owner/tiny-GGUF:Q8_0").info.quantization == "Q8_0"
    requests = hub.requests
    for source in ("owner/tiny-GGUF:F16", "owner/tiny-GGUF"):
        opened(source)
    assert (hub.requests, hub.fetched[4:]) == (requests, ["tiny-Q8_0.gguf"])


def test_a_checkpoint_is_fetched_once_for_both_engines(hub, checkpoint, opened):
    (checkpoint / "pytorch_model.bin").write_bytes(b"the same weights again")
    hub.repos["owner/tiny"] = checkpoint
    assert opened("owner/tiny").name == "llamacpp"
    assert (hub.fetched[-1], len(hub.fetched)) == ("model.safetensors", 4)
    requests = hub.requests
    assert [opened("owner/tiny", engine=engine).name for engine in ("auto", "transformers")] == [
        "llamacpp",
        "transformers",
    ]
    assert hub.requests == requests


def test_what_cannot_be_imported_is_refused_before_its_weights_come(hub, tmp_path, opened, without_torch):
    hub.repos["owner/scaled"] = tiny.write_llama(
        tmp_path / "scaled", rope_scaling={"rope_type": "linear", "factor": 2.0}
    )
    with pytest.raises(ModelError, match=r"needs the transformers extra.*GGUF build.*--engine transformers"):
        opened("owner/scaled", engine="llamacpp")
    assert "model.safetensors" not in hub.fetched
    assert opened("owner/scaled").name == "transformers"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("owner/tiny-GGUF:Q5_K", "no single GGUF file for 'Q5_K'.*tiny-Q8_0.gguf"),
        ("owner/absent", "not a path here, nor a model on the Hub"),
        ("owner/gated", "gated.*hf auth login"),
        ("owner/empty", "has no config.json"),
        ("models/absent.gguf", "is not a file, a folder, or a Hub id"),
        ("../absent", "is not a file, a folder, or a Hub id"),
        ("~nobody-at-all/model", "cannot look for"),
        pytest.param("a prompt by mistake " * 20, "cannot look for|is not a file", id="long"),
        ("", "is not a file, a folder, or a Hub id"),
    ],
)
def test_a_source_that_is_not_there_says_why(hub, builds, tmp_path, opened, source, message):
    hub.repos |= {"owner/tiny-GGUF": builds, "owner/gated": builds, "owner/empty": tmp_path / "nothing"}
    hub.gated.add("owner/gated")
    with pytest.raises(ModelError, match=message):
        opened(source)


def test_offline_and_not_cached(hub, opened, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="not a path here or in the cache, and fetching it failed"):
        opened("owner/tiny")


def test_options_that_a_gguf_file_cannot_honour(builds, opened):
    for source in (builds, builds / "tiny-Q8_0.gguf"):
        with pytest.raises(RequestError, match="whose type is fixed"):
            opened(source, dtype="float32")
    with pytest.raises(ModelError, match="is for the llamacpp engine"):
        opened(builds / "tiny-Q8_0.gguf", engine="transformers")


def test_a_gpu_that_llamacpp_lacks_is_not_quietly_a_cpu(builds, opened, monkeypatch):
    monkeypatch.setattr(weights.llama, "llama_supports_gpu_offload", lambda: False)
    with pytest.raises(ModelError, match="finds no GPU"):
        opened(builds / "tiny-Q8_0.gguf", device="cuda")


def test_an_architecture_that_llamacpp_does_not_know(builds, tmp_path, opened):
    rewrite(builds / "tiny-Q8_0.gguf", tmp_path / "new.gguf", "brandnew")
    with pytest.raises(ModelError, match=r"unknown model architecture: 'brandnew'.*newer llama\.cpp"):
        opened(tmp_path / "new.gguf")


def test_a_model_that_is_not_causal(builds, opened, monkeypatch):
    monkeypatch.setattr(Weights, "metadata", lambda _, key: "false" if key.endswith("attention.causal") else None)
    with pytest.raises(ModelError, match="not a causal language model"):
        opened(builds)


def test_missing_engines_are_named_with_their_commands(checkpoint):
    code = "import sys, trimtab, trimtab_engine; trimtab_engine.NAME = ''; sys.modules['torch'] = None; "
    code += "trimtab.load(sys.argv[1])"
    error = subprocess.run([sys.executable, "-c", code, checkpoint], capture_output=True, text=True, check=False).stderr
    assert re.search(r"(?s)ModelError: no engine.*trimtab build-engine.*pip install .*\[transformers\]", error)
