"""The transformers engine and processor on a GPU, beside themselves on the host."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import trimtab
from tests.engines import tiny
from tests.gpu.conftest import needs_gpu
from trimtab import Knobs
from trimtab.transformers import KnobsProcessor

pytestmark = needs_gpu
PROMPTS = ["the rain in the north falls on the", "and then"]
KNOBS = [
    Knobs(seed=3, max_tokens=24, **knobs)
    for knobs in (
        {"temperature": 0},
        {"n": 3, "top_p": 0.9, "repetition_penalty": 1.3},
        {"n": 2, "dry_multiplier": 2, "xtc_probability": 0.5, "xtc_threshold": 0.01},
        {"n": 2, "regex": "[a-z]{3,9}!"},
    )
]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny.write_llama(tmp_path_factory.mktemp("tiny"))


def texts(model):
    return [[choice.text for prompt in PROMPTS for choice in model.complete(prompt, knobs).choices] for knobs in KNOBS]


@pytest.fixture(scope="module")
def expected(checkpoint):
    with trimtab.load(checkpoint, engine="transformers", device="cpu") as model:
        return texts(model)


def test_the_engine_gives_the_hosts_text_in_float32(checkpoint, expected):
    with trimtab.load(checkpoint, engine="transformers", device="cuda", dtype="float32") as model:
        assert texts(model) == expected


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_engine_follows_a_constraint_in_half_precision(checkpoint, dtype):
    with trimtab.load(checkpoint, engine="transformers", dtype=dtype) as model:
        assert all(text.endswith("!") for text in texts(model)[-1])


def test_the_processor_gives_the_engines_text(checkpoint, expected):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, padding_side="left", pad_token=tiny.END)
    network = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32").cuda()
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True).to("cuda")
    for knobs, wanted in zip(KNOBS, expected, strict=True):
        processor = KnobsProcessor(knobs, network, tokenizer, inputs["attention_mask"])
        rows = network.generate(**inputs, **processor.options())[:, inputs["input_ids"].shape[1] :]
        assert [processor._tokenizer.decode(filter(None, row)) for row in rows.tolist()] == wanted
