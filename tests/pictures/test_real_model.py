"""SmolVLM-256M as it loads by default. A tile takes seconds."""

import json

import anthropic
import ollama
import openai
import pytest

import trimtab
from tests.pictures.files import in_base64, part, saved, user
from tests.pictures.scenes import chart, landscape, shapes, sign
from tests.serving import serve

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
pytestmark = pytest.mark.trained

SCENES = [
    (sign("Platform 9 closed"), "What does the sign say?", "auto"),
    (sign("Total: 47.20 EUR", (800, 190), "navy", "white"), "What is the total?", "auto"),
    (shapes("circle", ["red", "green", "blue"], (900, 220)), "How many circles are there?", "auto"),
    (chart({"Apples": 90, "Pears": 240, "Plums": 150}), "Which bar is the tallest?", "auto"),
    (landscape(), "Describe the picture.", "low"),
    (shapes("triangle", ["green"]), "What shape is this?", "low"),
    (shapes("square", ["blue"]), "What colour is the square?", "low"),
    (sign("STOP", (400, 400), "red", "white"), "What does it say?", "low"),
    (sign("12 + 30", (300, 500)), "Read the text.", "low"),
    (landscape().convert("L").convert("RGB"), "What kind of building is this?", "low"),
]
_NEAR_TIE = 0.3  # In logits, which rounding the weights to Q8_0 moves.


@pytest.fixture(scope="module")
def model():
    with trimtab.load(SMOL_VLM, threads=1, context=2048) as model:
        yield model


@pytest.fixture(scope="module")
def reference():
    import torch
    import transformers

    torch.set_num_threads(1)
    network = transformers.AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype="float32")
    return transformers.AutoProcessor.from_pretrained(SMOL_VLM), network


@pytest.mark.parametrize(("image", "question", "detail"), SCENES, ids=[f"scene{index}" for index in range(len(SCENES))])
def test_a_greedy_answer_is_that_of_transformers_but_for_near_ties(model, reference, image, question, detail):
    import torch

    processor, network = reference
    ours = model.chat([user(part(image, detail=detail), question)], temperature=0, max_tokens=24)
    text = processor.apply_chat_template([user({"type": "image"}, question)], add_generation_prompt=True)
    inputs = processor(text=text, images=[image], do_image_splitting=detail != "low", return_tensors="pt")
    assert ours.prompt_tokens == inputs["input_ids"].shape[1]
    written = torch.tensor([token.id for token in ours.tokens])
    ids = torch.cat([inputs["input_ids"], written[None]], dim=1)
    with torch.inference_mode():
        logits = network(ids, pixel_values=inputs["pixel_values"]).logits[0, ours.prompt_tokens - 1 : -1]
    behind = (logits.max(-1).values - logits[range(len(written)), written]).max()
    print(f"\n{ours.prompt_tokens} tokens, {behind:.3f} behind their best: {ours.text!r}")
    assert behind < _NEAR_TIE


def test_a_schema_holds_and_a_seed_repeats_alone_cached_and_under_load(model):
    schema = {
        "type": "object",
        "properties": {"roof": {"enum": ["red", "blue"]}, "about": {"type": "string", "maxLength": 40}},
    }
    schema |= {"required": ["roof", "about"], "additionalProperties": False}
    chat = [user(part(landscape().resize((600, 450)), detail="low"), "Describe the house in JSON.")]
    knobs = {"json_schema": schema, "seed": 4, "logprobs": 0}
    with trimtab.load(SMOL_VLM, threads=2, context=512) as other, other.stream_complete("Once", ignore_eos=True):
        loaded = other.chat(chat, **knobs)
    alone, cached = (model.chat(chat, **knobs) for _ in range(2))
    assert json.loads(alone.text).keys() == {"roof", "about"}
    assert cached.start.cached_tokens > 64
    assert alone.choices[0].tokens == cached.choices[0].tokens == loaded.choices[0].tokens


def test_each_sdk_has_a_sign_read():
    file = saved(sign("HARBOUR", (400, 400)), "JPEG")
    question = "What does it say?"
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": in_base64(file)}}
    with (
        trimtab.load(SMOL_VLM, threads=1, context=512, picture_tokens=64, preset=trimtab.Knobs(temperature=0)) as model,
        serve(model) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none") as first,
        anthropic.Anthropic(base_url=url, api_key="none") as second,
        ollama.Client(url) as third,
    ):
        answers = [
            first.chat.completions.create(model=SMOL_VLM, messages=[user(file, question)]).choices[0].message.content,
            second.messages.create(model=SMOL_VLM, max_tokens=64, messages=[user(block, question)]).content[0].text,
            third.chat(SMOL_VLM, [{"role": "user", "content": question, "images": [file]}]).message.content,
        ]
    assert ["harbour" in answer.lower() for answer in answers] == [True] * 3
