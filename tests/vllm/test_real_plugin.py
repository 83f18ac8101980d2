"""The plug-in in real vLLM, against Trimtab's transformers engine."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

import trimtab
from tests.engines import tiny
from tests.vllm.conftest import CROWDED
from tests.vllm.real import MODEL, vllm_server
from trimtab import Knobs

pytestmark = pytest.mark.vllm
PROMPT = "The captain nodded, and the ship moved on. The pilot nodded, and the boat moved on. The captain nodded, and"
LENGTH = 20
SEEDED = [
    {"seed": 1, "dry_multiplier": 1.5, "min_p": 0.05},
    {"seed": 2, "xtc_probability": 0.5, "xtc_threshold": 0.1, "top_p": 0.9},
    {"seed": 3, "mirostat": 2, "mirostat_tau": 3, "mirostat_eta": 0.5},
    {"seed": 4, "order": ["top_k", "typical", "temperature", "repetition"], "top_k": 9, "typical_p": 0.9}
    | {"temperature": 1.4, "repetition_penalty": 1.2},
]


def post(url, knobs, prompt=PROMPT, **fields):
    body = {"model": MODEL, "prompt": prompt, "max_tokens": LENGTH, "ignore_eos": True, "return_token_ids": True}
    if knobs is not None:
        body["vllm_xargs"] = {"trimtab": json.dumps(knobs)}
    return httpx.post(f"{url}/v1/completions", json=body | fields, timeout=900, trust_env=False)


def tokens_of(reply):
    assert reply.is_success, reply.text
    return [choice["token_ids"] for choice in reply.json()["choices"]]


def expected(model, knobs, prompt=PROMPT, **more):
    result = model.complete(prompt, Knobs(**{"max_tokens": LENGTH, "ignore_eos": True} | knobs | more))
    return [[token.id for token in choice.tokens] for choice in result.choices]


def counter(url, name):
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text)
    return sum(sample.value for family in families for sample in family.samples if sample.name == f"vllm:{name}_total")


def test_seeded_requests_give_the_engines_tokens_through_chunks_drafts_and_preemptions(with_plugin, local):
    with ThreadPoolExecutor(5) as pool:
        replies = pool.map(lambda knobs: post(with_plugin, knobs), SEEDED)
        untouched = pool.submit(post, with_plugin, None, temperature=0)
    assert list(map(tokens_of, replies)) == [expected(local, knobs) for knobs in SEEDED]
    assert tokens_of(untouched.result()) == expected(local, {"temperature": 0})
    assert counter(with_plugin, "num_preemptions") > 0
    assert (
        0
        < counter(with_plugin, "spec_decode_num_accepted_tokens")
        < counter(with_plugin, "spec_decode_num_draft_tokens")
    )


def test_choices_and_vllms_own_fields(with_plugin, local):
    fields = {"n": 3, "seed": 5, "temperature": 1.5, "repetition_penalty": 1.3, "max_tokens": 5}
    choices = tokens_of(post(with_plugin, {"top_a": 0.1}, "Once", **fields))
    assert choices == expected(local, {"top_a": 0.1}, "Once", **fields)
    assert len(set(map(tuple, choices))) == 3


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"dry_multiplyer": 1}, "dry_multiplier"),
        ({"banned_tokens": [49_152]}, "token 49152 does not exist"),
        ({"reasoning_top_k": 3}, "which this model lacks"),
        ({"token_healing": True}, "token_healing=True: cannot be done"),
    ],
)
def test_a_fault_is_a_400_in_trimtabs_words(with_plugin, knobs, message):
    reply = post(with_plugin, knobs)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


def test_a_row_with_no_token_left_fails_its_request_and_no_other(with_plugin, local):
    with ThreadPoolExecutor(2) as pool:
        sound = pool.submit(post, with_plugin, SEEDED[0])
        cornered = post(with_plugin, {"allowed_tokens": [5], "no_repeat_ngram_size": 1}, [7, 8])
    assert cornered.status_code == 500, cornered.text
    assert tokens_of(sound.result()) == expected(local, SEEDED[0])


def test_two_ranks_with_the_triton_kernels_and_stages(tmp_path):
    """A rank that drew other tokens would hold another cache, and then the log probabilities would be wrong."""
    checkpoint = tiny.write_llama(tmp_path / "tiny", hidden_size=128)
    settings = json.loads((checkpoint / "tokenizer_config.json").read_text())
    settings |= {"extra_special_tokens": ["<think>", "</think>"], "chat_template": tiny.TEMPLATE + "<think>"}
    (checkpoint / "tokenizer_config.json").write_text(json.dumps(settings))
    flags = [*CROWDED, "--tensor-parallel-size", "2", "--distributed-executor-backend", "mp"]
    with (
        trimtab.load(checkpoint, engine="transformers", device="cpu", threads=1) as model,
        vllm_server(checkpoint, tmp_path, *flags, INTERPRET_TRIMTABS_KERNELS="1") as (url, _),
    ):
        closing = model.tokenizer.find("</think>")
        knobs = {"seed": 1, "reasoning_logit_bias": {closing: 4}, "answer_top_k": 2, "presence_penalty": 0.1}
        messages = [{"role": "user", "content": "the rain in the north"}]
        [choice] = model.chat(messages, Knobs(**knobs, max_tokens=LENGTH, ignore_eos=True)).choices
        assert choice.reasoning and choice.text
        assert tokens_of(post(url, knobs, "the rain in the north\n<think>")) == [[token.id for token in choice.tokens]]

        for unseeded in ({"top_p": 0.9}, {"mirostat": 2}):
            [drawn] = post(url, unseeded, [5, 6], logprobs=0, max_tokens=8).json()["choices"]
            assert drawn["logprobs"]["token_logprobs"] == pytest.approx(
                scores(checkpoint, [5, 6], drawn["token_ids"]), abs=1e-3
            )


def scores(checkpoint, prompt, output):
    import torch
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
    logits = network(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(output)), output].tolist()
