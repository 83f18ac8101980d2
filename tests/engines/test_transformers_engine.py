import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import trimtab
from tests.conftest import SMOL
from tests.engines import tiny
from tests.engines.calls import decode, prefill
from trimtab import Knobs, ModelError, RequestError
from trimtab.local.engines.transformers.abilities import Abilities

FULL = Abilities(caches=True, extends=True, batches=True)
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.parametrize(
    ("kind", "settings", "abilities"),
    [
        ("mistral", {"sliding_window": 4}, FULL),
        ("bloom", {}, FULL),
        ("bamba", {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}, FULL),
        ("openai-gpt", {}, Abilities()),
    ],
)
def test_a_batch_of_unlike_lengths_agrees_with_the_plain_model(tmp_path, opened, kind, settings, abilities):
    network = tiny.write_network(tmp_path, kind, **tiny.SIZES | settings)
    engine, texts = opened(tmp_path, engine="transformers"), [tiny.tokens(length, length) for length in (20, 3, 9)]
    assert (engine.name, engine.abilities) == ("transformers", abilities)
    for slot, text in enumerate(texts):
        prefill(engine, slot, 0, text[:-1])
    rows = decode(engine, [(slot, len(text) - 1, text[-1]) for slot, text in enumerate(texts)])
    with torch.no_grad():
        expected = [network(torch.tensor([text])).logits[0, -1].numpy() for text in texts]
    np.testing.assert_allclose(rows, expected, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_keeps_its_cache_and_gives_float32(checkpoint, opened, dtype):
    engine = opened(checkpoint, engine="transformers", dtype=dtype)
    assert (engine.abilities, engine.info.quantization) == (FULL, dtype)
    assert prefill(engine, 0, 0, [1, 2]).dtype == np.float32


def test_a_batch_is_one_pass_and_a_failed_one_can_be_repeated(checkpoint, opened):
    engine, passes = opened(checkpoint, engine="transformers"), []
    steps = [(0, 5, 7), (2, 2, 8)]
    for slot, position, _ in steps:
        prefill(engine, slot, 0, tiny.tokens(position))
        engine.copy(slot, slot + 1)

    def fail_once(layer, inputs):
        passes.append(len(inputs[0]))
        if len(passes) == 1:
            raise torch.OutOfMemoryError("in /a/local/path")

    engine._network.model.layers[1].register_forward_pre_hook(fail_once)  # The first layer has already cached.
    with pytest.raises(trimtab.GenerationError, match=r"^the GPU is out of memory[^/]*$"):
        decode(engine, steps)
    again = decode(engine, steps)
    np.testing.assert_array_equal(again, decode(engine, [(slot + 1, *rest) for slot, *rest in steps]))
    assert passes == [2, 2, 2]


def test_gpt2_is_given_to_transformers_and_writes_what_generate_does():
    with trimtab.load("openai-community/gpt2", threads=1) as model:
        assert (model.engine.name, model.context, model.engine.abilities) == ("transformers", 1024, FULL)
        prompt = model.tokenizer.encode("The capital of France is")
        reply = model.complete(prompt, Knobs(temperature=0, max_tokens=4))
        expected = model.engine._network.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)
        assert reply.text == model.tokenizer.decode(expected[0, len(prompt) :].tolist())


def test_the_real_model_agrees_with_its_import(opened):
    ours, theirs = opened(SMOL, engine="transformers"), opened(SMOL)
    text = "<|im_start|>user\nWhat is 12 × 3, naïvely?<|im_end|>\n"
    tokens = ours.tokenizer.encode(text, parse_special=True)
    assert tokens == theirs.tokenizer.encode(text, parse_special=True)
    for name in ("pieces", "end_tokens", "special", "bos"):
        assert getattr(ours.tokenizer, name) == getattr(theirs.tokenizer, name)
    assert (ours.abilities, ours.info.chat_template) == (FULL, theirs.info.chat_template)
    rows = [prefill(engine, 0, 0, tokens)[0] for engine in (ours, theirs)]
    assert rows[0].argmax() == rows[1].argmax()
    assert np.corrcoef(rows)[0, 1] > 0.99


def test_a_models_own_code_runs_only_when_trusted(tmp_path, import_cache, opened, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    folder = tiny.write_llama(tmp_path / "own", model_type="own", architectures=["OwnModel"], auto_map=auto_map)
    mark = tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w').close()\n{OWN_CODE}")
    with pytest.raises(ModelError, match="--trust-remote-code"):
        opened(folder)
    with pytest.raises(RequestError, match="must be True or False"):
        opened(folder, trust_remote_code="false")
    assert not mark.exists()
    assert opened(folder, trust_remote_code=True).abilities == FULL
    assert mark.exists()


def _drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensors[name].clone() for name in list(tensors)[1:]}, folder / "model.safetensors")


def _configure(**settings):
    def change(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))

    return change


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_drop_a_tensor, "lacks 1 of its model's tensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"\0" * 64), "cannot load"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (_configure(model_type="t5", architectures=["T5Model"]), "no causal language model for T5Model"),
        (_configure(model_type="bert", architectures=["BertForMaskedLM"]), "no causal language model"),
    ],
)
def test_a_checkpoint_that_would_give_nonsense_is_refused(checkpoint, opened, damage, message):
    damage(checkpoint)
    with pytest.raises(ModelError, match=message):
        opened(checkpoint, engine="transformers")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:999", "engine": "transformers"}, "PyTorch finds"),
        ({"device": "gpu"}, "must be auto, cpu, cuda"),
        ({"context": 1025, "engine": "transformers"}, "trained on 1024"),
        ({"context": 1025, "engine": "llamacpp"}, "trained on 1024"),
        ({"slots": 0}, "from 1 to 256"),
        ({"engine": "vllm"}, "must be one of"),
    ],
)
def test_an_option_that_cannot_be_met_is_named(checkpoint, opened, options, message):
    with pytest.raises(RequestError, match=message) as caught:
        opened(checkpoint, **options)
    assert caught.value.param == next(iter(options))
