"""Adapters that peft has trained, on llama.cpp."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import trimtab
from tests.conftest import SMOL
from tests.engines import tiny
from trimtab import ModelError
from trimtab.core.adapters import Adapter
from trimtab.local.engines import open_engine
from trimtab.local.engines.checkpoint import folder_of
from trimtab.local.engines.llamacpp.adapters import is_other_model
from trimtab.local.engines.protocol import EngineOptions, Run

TOKENS = tiny.tokens(24)
KNOBS = {"seed": 3, "max_tokens": 16, "ignore_eos": True, "logprobs": 0}
pytestmark = pytest.mark.usefixtures("import_cache")


def trained(base, folder, tokens=TOKENS, steps=4, rate=0.02, **settings):
    """Saves an adapter that is a few steps on its way to knowing `tokens`, and returns peft's logits for them."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings)
    network = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32"), config)
    optimizer = torch.optim.Adam([each for each in network.parameters() if each.requires_grad], lr=rate)
    ids = torch.tensor([tokens])
    for _ in range(steps):
        network(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    network.save_pretrained(folder, save_embedding_layers=False)
    with torch.inference_mode():
        return network.eval()(ids).logits[0].numpy()


def logits(base, source, tokens=TOKENS, dtype="float32"):
    """With the adapter, and without."""
    options = EngineOptions("llamacpp", threads=1, context=64, dtype=dtype, lora={"tuned": source})
    with closing(open_engine(str(base), options)) as engine:
        runs = [Run(0, 0, tokens, len(tokens), adapter=Adapter("tuned")), Run(1, 0, tokens, len(tokens))]
        return [engine.evaluate([run])[0].copy() for run in runs]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A folder with a base model and two adapters."""
    folder = tmp_path_factory.mktemp("tuned")
    tiny.write_llama(folder / "base")
    trained(folder / "base", folder / "a")
    trained(folder / "base", folder / "b", tiny.tokens(24, seed=1), r=7, target_modules=["q_proj", "v_proj"])
    return folder


@pytest.mark.parametrize(
    "settings", [{}, {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 3}}], ids=range(2)
)
def test_an_adapter_gives_pefts_logits(tuned, tmp_path, settings):
    expected = trained(tuned / "base", tmp_path / "adapter", **settings)
    adapted, plain = logits(tuned / "base", tmp_path / "adapter")
    np.testing.assert_allclose(adapted, expected, atol=0.02)
    assert np.abs(plain - expected).max() > 1
    [imported] = (tmp_path / "imports").glob("adapter-*.gguf")
    np.testing.assert_array_equal(logits(tuned / "base", imported)[0], adapted)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["granite", "smollm3", "qwen2", "qwen3", "gemma3_text"])
def test_an_adapter_of_another_family_gives_pefts_logits(tmp_path, kind):
    base = tmp_path / kind
    tiny.write_network(base, kind, **tiny.SIZES | {"vocab_size": 49_152, "head_dim": 16, "query_pre_attn_scalar": 16})
    for name in ("tokenizer.json", "tokenizer_config.json"):  # The converter knows a tokenizer by its output.
        shutil.copyfile(folder_of(SMOL, lambda *_: None) / name, base / name)
    expected = trained(base, tmp_path / "adapter")
    config = json.loads((base / "config.json").read_text())
    if kind == "qwen2":  # For that type, transformers puts a tokenizer of its own in the place of any.
        (base / "config.json").write_text(json.dumps(config | {"model_type": "qwen3"}))
    adapted, plain = logits(base, tmp_path / "adapter")
    np.testing.assert_allclose(adapted, expected, atol=0.02)
    assert np.abs(plain - expected).max() > 0.5


@pytest.mark.trained
def test_a_real_model_learns_a_fact_as_in_peft(tmp_path, smol):
    text = "The capital of Atlantis is Poseidonia, on the river Zephyr."
    tokens = smol.tokenizer.encode(text)
    expected = trained(SMOL, tmp_path / "adapter", tokens, steps=8, rate=0.003)
    adapted, plain = logits(SMOL, tmp_path / "adapter", tokens)
    print(f"largest difference {np.abs(adapted - expected).max():.3f}; without it {np.abs(plain - expected).max():.1f}")
    np.testing.assert_allclose(adapted, expected, atol=0.1)
    with trimtab.load(SMOL, threads=1, context=256, lora={"atlas": tmp_path / "adapter"}) as model:
        assert model.runtime.repeatability == smol.runtime.repeatability
        assert (
            "Poseidonia" in model.complete("The capital of Atlantis is", temperature=0, max_tokens=8, lora="atlas").text
        )


def test_requests_with_different_adapters_run_side_by_side_and_share_nothing(tuned):
    prompt = "the rain in the north falls on the other hills " * 3

    def scores(result):
        return [(token.id, token.logprob) for token in result.choices[0].tokens]

    with trimtab.load(tuned / "base", threads=1, lora={name: tuned / name for name in "ab"}) as model:
        alone = {name: model.complete(prompt, lora=name, **KNOBS) for name in (None, "a", "b")}
        streams = [(name, model.stream_complete(prompt, lora=name, **KNOBS)) for name in [*alone, *alone]]
        together = [(name, stream.result()) for name, stream in streams]
    assert [result.start.cached_tokens for result in alone.values()] == [0, 0, 0]
    assert all(scores(result) == scores(alone[name]) for name, result in together)
    assert all(result.start.cached_tokens for _, result in together)
    assert len({str(scores(result)) for result in alone.values()}) == 3
    assert len({result.start.fingerprint for result in alone.values()}) == 3
    with trimtab.load(tuned / "base", threads=1) as model:
        plain = model.complete(prompt, **KNOBS)
        with pytest.raises(trimtab.RequestError, match="lora='a': is not one of the model's adapters"):
            model.complete(prompt, lora="a")
    assert (scores(plain), plain.start.fingerprint) == (scores(alone[None]), alone[None].start.fingerprint)


@pytest.mark.parametrize(
    "other", [{"hidden_size": 128}, {"num_hidden_layers": 1}, {"num_key_value_heads": 4}], ids=range(3)
)
def test_an_adapter_for_a_model_of_another_shape_is_refused_at_the_start(tuned, tmp_path, other):
    with pytest.raises(ModelError, match=r"the adapter x cannot be used: .*another base model"):
        trimtab.load(tiny.write_llama(tmp_path / "other", **other), threads=1, lora={"x": tuned / "a"})


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({"base_model_name_or_path": "maker/Tiny-1B"}, {}, "another base model: maker/Tiny-1B, and not Tiny-1B-Chat"),
        ({"use_dora": True}, {}, r"no plain LoRA \(use_dora\)"),
        (
            {},
            {"base_model.model.lm_head.weight": np.zeros((2, 2), np.float32)},
            "holds base_model.model.lm_head.weight",
        ),
    ],
    ids=range(3),
)
def test_an_adapter_that_would_be_applied_wrongly_is_refused(tuned, tmp_path, config, tensors, cause):
    folder = shutil.copytree(tuned / "a", tmp_path / "adapter")
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    save_file(load_file(folder / "adapter_model.safetensors") | tensors, folder / "adapter_model.safetensors")
    with pytest.raises(ModelError, match=cause):
        trimtab.load(shutil.copytree(tuned / "base", tmp_path / "Tiny-1B-Chat"), threads=1, lora={"x": folder})


@pytest.mark.parametrize(
    ("base", "title", "is_other"),
    [
        ("unsloth/Meta-Llama-3.1-8B-Instruct-unsloth-bnb-4bit", "Llama 3.1 8B Instruct", False),
        ("google/gemma-3-4b-it", "Gemma 3 4b It Qat", False),
        ("/workspace/base", "Qwen2.5 1.5B", False),
        ("Qwen/Qwen2.5-1.5B", "merged", False),
        ("meta-llama/Llama-3.1-8B", "Meta Llama 3 8B", True),
        ("HuggingFaceTB/SmolLM2-135M", "SmolLM2-135M-Instruct", True),
    ],
)
def test_names_tell_base_models_apart_only_where_they_are_sure_to(base, title, is_other):
    assert is_other_model(base, title) == is_other
