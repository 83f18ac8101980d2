import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StoppingCriteriaList

import trimtab
from tests.conftest import SMOL
from tests.engines import tiny
from trimtab import KnobError, Knobs, RequestError
from trimtab.transformers import KnobsProcessor

PROMPTS = ["the rain in the north falls on the", "and then"]


def loaded(source):
    tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return AutoModelForCausalLM.from_pretrained(source, dtype="float32"), tokenizer


@pytest.fixture
def pair(checkpoint):
    return loaded(checkpoint)


def generate(pair, knobs, prompts=PROMPTS, *, alone=False, **arguments):
    inputs = pair[1](prompts, return_tensors="pt", padding=True)
    processor = KnobsProcessor(knobs, *pair, inputs["attention_mask"])
    options = {"logits_processor": [processor]} if alone else processor.options()
    return pair[0].generate(**inputs, **options | arguments)[:, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize(
    "knobs",
    [
        {"temperature": 0},
        {"n": 3, "top_p": 0.9, "min_p": 0.01},
        {"dry_multiplier": 2, "dry_allowed_length": 1, "xtc_probability": 0.5, "xtc_threshold": 0.01, "top_k": 5},
        {"mirostat": 2, "no_repeat_ngram_size": 2},
        # Padding is the end token, so a penalty that saw it would hold back the end.
        {"presence_penalty": 2, "count_prompt": True, "logit_bias": {0: 4}, "n": 4},
        {"regex": "[a-z]{3,9}!", "n": 2},
        {"logit_bias": {0: 50}, "min_tokens": 5},
    ],
)
def test_a_padded_batch_gives_what_trimtab_gives_for_each_prompt(checkpoint, pair, knobs):
    knobs = Knobs(seed=3, max_tokens=12, **knobs)
    with trimtab.load(checkpoint, engine="transformers", threads=1) as model:
        expected = [choice.text for prompt in PROMPTS for choice in model.complete(prompt, knobs).choices]
        assert [model.tokenizer.decode(filter(None, row)) for row in generate(pair, knobs)] == expected


def test_neither_the_hidden_top_k_nor_the_models_own_settings_apply(pair):
    knobs = Knobs(seed=1, temperature=50, max_tokens=30, n=8, ignore_eos=True)
    plain = generate(pair, knobs, PROMPTS[:1], do_sample=True, top_k=50)
    first_logits = pair[0](**pair[1](PROMPTS[0], return_tensors="pt")).logits[0, -1]
    assert {row[0] for row in plain} - set(first_logits.topk(50).indices.tolist())
    own = {"top_k": 2, "top_p": 0.1, "typical_p": 0.2, "min_p": 0.9, "eta_cutoff": 0.5, "temperature": 0.1}
    pair[0].generation_config.update(do_sample=True, repetition_penalty=9.0, suppress_tokens=plain[0], **own)
    assert generate(pair, knobs, PROMPTS[:1]) == plain


def test_it_works_without_options_unless_something_would_be_lost(pair):
    knobs = Knobs(seed=1, top_p=0.9)
    expected = generate(pair, knobs, max_new_tokens=6)
    assert generate(pair, knobs, alone=True, max_new_tokens=6, do_sample=True) == expected
    with pytest.raises(KnobError, match=r"max_tokens=6: .*processor.options"):
        generate(pair, knobs.replace(max_tokens=6), alone=True, max_new_tokens=9)
    pair[0].generation_config.repetition_penalty = 1.05
    with pytest.raises(RequestError, match="would add repetition_penalty"):
        generate(pair, knobs, alone=True, max_new_tokens=6)


def test_stop_ids_end_a_row_and_ignore_eos_does_not(pair):
    assert generate(pair, Knobs(logit_bias={7: 99}, stop_token_ids=[7], max_tokens=4)) == [[7], [7]]
    assert generate(pair, Knobs(logit_bias={0: 99}, ignore_eos=True, max_tokens=3)) == [[0] * 3] * 2


def test_a_row_that_the_callers_criterion_ends_leaves_the_others_alone(pair):
    knobs = Knobs(seed=2, regex="[a-z]{30}", max_tokens=6)
    first_only = StoppingCriteriaList([lambda ids, scores: torch.tensor([True, False])])
    whole = generate(pair, knobs)
    assert generate(pair, knobs, stopping_criteria=first_only) == [whole[0][:1] + [0] * 5, whole[1]]


def test_knobs_that_need_the_loop_are_refused_by_name(pair):
    knobs = {"stop": "x", "banned_phrases": ["y"], "logprobs": 0, "token_healing": True, "talker_top_k": 3}
    knobs["template_date"] = "2025-01-31"
    with pytest.raises(KnobError) as caught:
        KnobsProcessor(Knobs(**knobs), *pair)
    assert {fault.key for fault in caught.value.faults} == set(knobs)
    with pytest.raises(KnobError, match="does not exist"):
        KnobsProcessor(Knobs(banned_tokens=[tiny.VOCAB]), *pair)


def test_misuse_is_an_error_and_not_wrong_text(pair):
    (model, tokenizer), knobs = pair, Knobs(max_tokens=3, ignore_eos=True)
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    with pytest.raises(RequestError, match="needs its attention_mask"):
        model.generate(**inputs, **KnobsProcessor(knobs, *pair).options())
    options = KnobsProcessor(knobs, *pair, inputs["attention_mask"]).options()
    model.generate(**inputs, **options)
    with pytest.raises(RequestError, match="serves one call"):
        model.generate(**inputs, **options)
    with pytest.raises(RequestError, match="assistant"):
        generate(pair, Knobs(seed=1, max_tokens=9), ["the rain the rain the"], prompt_lookup_num_tokens=3)
    tokenizer.padding_side = "right"
    with pytest.raises(RequestError, match="padded on the right"):
        generate(pair, knobs)


def test_the_real_model_follows_a_schema():
    pair = loaded(SMOL)
    schema = {
        "properties": {"age": {"enum": [3, 30]}},
        "required": ["age"],
        "type": "object",
        "additionalProperties": False,
    }
    rows = generate(pair, Knobs(seed=1, json_schema=schema, max_tokens=16), ["Ann is thirty. As JSON:", "JSON:"])
    for text in pair[1].batch_decode(rows, skip_special_tokens=True):
        assert json.loads(text)["age"] in (3, 30)


def test_an_unknown_format_is_a_warning(pair):
    with pytest.warns(trimtab.TrimtabWarning, match="shoe-size"):
        KnobsProcessor(Knobs(json_schema={"type": "string", "format": "shoe-size"}), *pair)
