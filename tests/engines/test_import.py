"""Checkpoints imported for llama.cpp mean what they meant to transformers."""

import json
import subprocess
import sys

import gguf
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

import trimtab
from tests.engines import tiny
from tests.engines.calls import prefill
from trimtab import Knobs, ModelError
from trimtab.local.engines.llamacpp.sources import gguf_for


def assert_engines_agree(opened, folder, dtype="float32", tolerance=0.01):
    engines = opened(folder, engine="llamacpp", dtype=dtype), opened(folder, engine="transformers")
    ours, theirs = (prefill(engine, 0, 0, tiny.tokens(40), every_row=True) for engine in engines)
    np.testing.assert_allclose(ours, theirs, atol=tolerance)
    return engines


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 0.01), ("float16", 0.02), ("bfloat16", 0.1), ("auto", 0.2)]
)
def test_each_type_keeps_the_logits(checkpoint, opened, dtype, tolerance):
    assert_engines_agree(opened, checkpoint, dtype, tolerance)


def test_bfloat16_shards_with_tied_embeddings_and_another_rope(tmp_path, import_cache, opened):
    settings = {"tie_word_embeddings": True, "head_dim": 32, "rope_parameters": {"rope_theta": 50.0}}
    network = tiny.write_network(tmp_path / "whole", "llama", **tiny.SIZES | settings)
    network.bfloat16().save_pretrained(tmp_path / "sharded", max_shard_size="60KB")
    tiny.write_tokenizer(tmp_path / "sharded")
    assert_engines_agree(opened, tmp_path / "sharded")


def test_a_sentencepiece_vocabulary(checkpoint, opened):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁the", "▁t", "he", "▁the"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    source = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True)
    )
    source.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    source.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    source.add_special_tokens(pieces[:3])
    source.save(str(checkpoint / "tokenizer.json"))
    (checkpoint / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    tokenizer = opened(checkpoint).tokenizer
    assert tokenizer.start(tokenizer.encode("the café, the")) == source.encode("the café, the").ids


def test_the_models_own_settings_and_end_tokens_come_along(checkpoint):
    (checkpoint / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 9], "top_k": 7}))
    for engine in ("llamacpp", "transformers"):
        with trimtab.load(checkpoint, engine=engine, threads=1, context=64) as model:
            assert model.tokenizer.end_tokens == (0, 9)
            assert model.complete("the", Knobs(max_tokens=1)).start.knobs.top_k == 7


def test_it_is_cached_until_the_checkpoint_changes(checkpoint):
    (first,) = gguf_for(str(checkpoint))
    written = first.stat().st_mtime_ns
    assert (gguf_for(str(checkpoint)), first.stat().st_mtime_ns) == ([first], written)
    (checkpoint / "chat_template.jinja").write_text("another")
    assert gguf_for(str(checkpoint)) != [first]


def test_a_first_load_shows_progress_and_needs_no_pytorch(hub, checkpoint):
    hub.repos["owner/tiny"] = checkpoint
    code = "import sys, trimtab.local.engines as e; sys.modules['torch'] = None; "
    code += "e.open_engine('owner/tiny', e.EngineOptions())"
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr
    assert "Fetching 1 files: 100%" in shown
    assert "Importing tiny" in shown


@pytest.mark.parametrize(
    "settings",
    [
        {"architectures": ["Qwen2ForCausalLM"]},
        {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "yarn"}},
        {"attention_bias": True},
        {"quantization_config": {"quant_method": "awq"}},
    ],
)
def test_anything_but_a_plain_llama_needs_pytorch_and_says_so(tmp_path, import_cache, opened, without_torch, settings):
    with pytest.raises(ModelError, match=r"needs the transformers extra.*Use a GGUF build.*--engine transformers"):
        opened(tiny.write_llama(tmp_path, **settings), engine="llamacpp")


@pytest.mark.parametrize("quant", ["Q4_K_M", "q6_k", "Q8_0", "F16"])
def test_a_name_after_a_colon_quantises_a_checkpoint(hub, tmp_path, import_cache, opened, quant):
    hub.repos["owner/wide"] = folder = tiny.write_llama(tmp_path / "wide", **tiny.WIDE)
    engine = opened(f"owner/wide:{quant}")
    file_type = gguf.GGUFReader(*engine.info.files).fields["general.file_type"].contents()
    assert file_type == gguf.LlamaFileType[f"MOSTLY_{quant.upper()}"]
    rows = [prefill(each, 0, 0, tiny.tokens(9))[0] for each in (engine, opened(folder, dtype="float32"))]
    assert np.corrcoef(rows)[0, 1] > 0.9
    assert {path.suffix for path in import_cache.glob("*.*")} == {".gguf", ".lock"}
    requests = hub.requests
    assert (opened(f"owner/wide:{quant}").info.files, hub.requests) == (engine.info.files, requests)


def test_an_unknown_quantisation_is_refused_before_the_download(hub, checkpoint, opened):
    hub.repos["owner/tiny"] = checkpoint
    with pytest.raises(ModelError, match=r"cannot be quantised to 'Q4_KM'.*Q4_K_M"):
        opened("owner/tiny:Q4_KM")
    assert not hub.fetched


def test_a_tokenizer_that_llamacpp_would_change_goes_to_transformers(checkpoint, import_cache, opened):
    source = tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    source.normalizer = tokenizers.normalizers.Lowercase()
    source.save(str(checkpoint / "tokenizer.json"))
    with pytest.raises(ModelError, match="does not tokenize as"):
        opened(checkpoint, engine="llamacpp")
    assert not [path for path in import_cache.glob("*.*") if path.suffix not in (".lock", ".refused")]
    assert opened(checkpoint).name == "transformers"


@pytest.mark.parametrize(
    "settings",
    [
        {"vocab_size": 100},
        {"num_key_value_heads": 3},
        {"num_attention_heads": 0},
        {"hidden_size": "64"},
        {"hidden_size": None},
        {"intermediate_size": 96},
        {"num_hidden_layers": 3},
    ],
)
def test_a_config_that_does_not_fit_its_files(checkpoint, opened, settings):
    config = checkpoint / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(ModelError, match=r"config\.json"):
        opened(checkpoint, engine="llamacpp")


def test_an_untied_model_without_its_output_layer(checkpoint, opened):
    tensors = load_file(checkpoint / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, checkpoint / "model.safetensors")
    with pytest.raises(ModelError, match=r"lacks the tensor output\.weight"):
        opened(checkpoint, engine="llamacpp")


def test_a_tokenizer_with_more_ids_than_the_model(tmp_path, import_cache, opened, without_torch):
    with pytest.raises(ModelError, match="has ids past the vocab_size"):
        opened(tiny.write_llama(tmp_path, vocab_size=256), engine="llamacpp")
