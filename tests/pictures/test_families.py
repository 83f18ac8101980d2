"""Tiny random Qwen-VL and Gemma checkpoints against transformers: M-RoPE, and pictures without the causal mask."""

import json

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

import trimtab
from tests.conftest import SMOL
from tests.pictures.files import noise, user
from tests.scripted import CHATML
from trimtab.core.messages import checked_messages
from trimtab.core.request import Chat, Request
from trimtab.local.engines.checkpoint import folder_of
from trimtab.local.engines.vision import PLACEHOLDER

pytestmark = pytest.mark.sweep

TEXT = {
    "vocab_size": 49_160,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
OPEN, CLOSE, CELL = range(49_152, 49_155)
NORMALISED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def write(folder, config, markers):
    import torch
    import transformers

    torch.manual_seed(0)
    network = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, weights in network.named_parameters():
        if "mm_input_projection" in name:  # It starts at zero.
            torch.nn.init.normal_(weights, std=0.3)
    network.save_pretrained(folder)
    real = folder_of(SMOL, lambda *_: None)  # The converter knows a tokenizer by its output.
    tokenizer = tokenizers.Tokenizer.from_file(str(real / "tokenizer.json"))
    tokenizer.add_special_tokens(markers)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "preprocessor_config.json").write_text(json.dumps(NORMALISED))
    return network


def qwen(folder, pictures):
    import transformers

    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
    config = transformers.Qwen2VLConfig(
        text_config=TEXT | {"rope_parameters": rope},
        vision_config={"depth": 3, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "initializer_range": 0.1},
        vision_start_token_id=OPEN,
        vision_end_token_id=CLOSE,
        image_token_id=CELL,
    )
    network = write(folder, config, ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>"])
    processor = transformers.Qwen2VLImageProcessorPil(**NORMALISED)
    return network, dict(processor(pictures, return_tensors="pt")), "mm_token_type_ids"


def published_gemma(folder, pictures):
    """With the names that Google's checkpoints have, which transformers does not keep when it saves one."""
    made = gemma(folder, pictures)
    saved = load_file(folder / "model.safetensors")
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in saved.items()}
    save_file(renamed, folder / "model.safetensors")
    return made


def gemma(folder, pictures):
    import transformers

    layers = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 512}
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=TEXT | layers | {"head_dim": 32, "query_pre_attn_scalar": 32},
        vision_config=tower | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
        boi_token_index=OPEN,
        eoi_token_index=CLOSE,
        image_token_index=CELL,
    )
    network = write(folder, config, ["<start_of_image>", "<end_of_image>", "<image_soft_token>"])
    processor = transformers.Gemma3ImageProcessorPil(size={"height": 896, "width": 896}, **NORMALISED)
    return network, dict(processor(pictures, return_tensors="pt")), "token_type_ids"


@pytest.mark.parametrize(
    ("family", "sizes"),
    [(qwen, [(504, 280), (112, 168)]), (gemma, [(896, 896)] * 2), (published_gemma, [(896, 896)] * 2)],
)
def test_the_logits_after_two_pictures_are_those_of_transformers(tmp_path, import_cache, family, sizes):
    import torch

    pictures = [noise(*size, seed) for seed, size in enumerate(sizes)]
    network, inputs, kinds_key = family(tmp_path / "tiny", pictures)
    messages = [user("Compare", pictures[0], "with", pictures[1], "please.")]
    with trimtab.load(tmp_path / "tiny", dtype="float32", threads=1, context=1024) as model:
        found = []
        prompt = model.planner.plan(Request(Chat(checked_messages(messages, [], found), pictures=found))).prompt
        reply = model.chat(messages, temperature=0, max_tokens=4, logprobs=20).choices[0].tokens
    ids = torch.tensor([[CELL if token == PLACEHOLDER else token for token in prompt] + [each.id for each in reply]])
    with torch.inference_mode():
        logits = network(ids, **inputs, **{kinds_key: (ids == CELL).long()}).logits[0, len(prompt) - 1 :]
    for token, theirs in zip(reply, logits.log_softmax(-1), strict=False):
        ours = [each.logprob for each in token.top]
        np.testing.assert_allclose(ours, theirs[[each.id for each in token.top]], atol=0.02)
