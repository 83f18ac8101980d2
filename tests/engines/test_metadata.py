"""A GGUF file's own sampling settings mean what they mean to llama.cpp."""

import pytest

from tests.engines import tiny
from trimtab import load

PENALTY = {"penalty_repeat": 1.5}


def reply_of(folder, sampling, more=None, **knobs):
    metadata = {f"general.sampling.{key}": value for key, value in sampling.items()} | (more or {})
    with load(tiny.write_gguf(folder, "mamba", metadata), context=64, slots=1, threads=1, strict=True) as model:
        return model.complete([1, 2], **{"max_tokens": 1} | knobs)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({"temp": 0.5, "top_k": 7}, {"temperature": 0.5, "top_k": 7, "min_p": 0}),
        (PENALTY | {"penalty_last_n": 0}, {"repetition_penalty": 1}),
        (PENALTY | {"penalty_last_n": -1}, {"repetition_penalty": 1.5, "penalty_window": 0}),
        (PENALTY | {"penalty_last_n": 9}, {"repetition_penalty": 1.5, "penalty_window": 9}),
        ({"temp": 0.5, "top_k": 7, "top_p": 0.5, "sequence": "top_p;temperature"}, {"steps": ("top_p", "temperature")}),
        ({"temp": 0.5, "top_p": 7.0, "min_p": "much", "sequence": "magic"}, {"steps": ("temperature",)}),
    ],
)
def test_its_sampling_keys_are_the_defaults(tmp_path, sampling, expected):
    knobs = reply_of(tmp_path, sampling).start.knobs
    assert {name: getattr(knobs, name) for name in expected} == expected


def test_its_suppressed_tokens_are_never_drawn(tmp_path):
    suppressed = {"tokenizer.ggml.suppress_tokens": [5, 6]}
    reply = reply_of(tmp_path, {}, suppressed, max_tokens=4, logit_bias={5: 90, 6: 90, 7: 50})
    assert [token.id for token in reply.tokens] == [7] * 4
