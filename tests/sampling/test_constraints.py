"""A Sampler under a constraint, with a user's own tokenizer."""

import copy
import re

import numpy as np
import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from tests.conftest import SMOL
from trimtab import Knobs, Sampler, SamplingError, Tokenizer
from trimtab.constraints.final_check import Acceptor
from trimtab.constraints.grammar import compile_grammar


def allowed(sampler, tokenizer):
    return {tokenizer.pieces[token] for token in np.flatnonzero(sampler.probabilities(np.zeros(len(tokenizer))))}


def after(text, tokenizer, grammar=None, **values):
    sampler = Sampler(Knobs(**values), tokenizer=tokenizer, grammar=grammar)
    for token in tokenizer.encode(text):
        sampler.accept(token)
    return sampler


def finish(sampler, tokenizer, seed=0):
    rng = np.random.default_rng(seed)
    while not sampler.finished:
        sampler.sample(rng.normal(size=len(tokenizer)))
    return tokenizer.decode(sampler.tokens)


def test_the_mask_comes_before_truncation(tokenizer):
    row = np.zeros(len(tokenizer))
    row[list(b"xy7")] = 9, 8, 1
    assert after("", tokenizer, regex=r"\d", top_k=1, order=["top_k"]).sample(row) == ord("7")


def test_end_tokens_and_stop_ids_wait_until_the_grammar_accepts(tokenizer):
    values = {"regex": "[12;]{2,3}", "stop_token_ids": [ord(";")]}
    assert allowed(after("1", tokenizer, **values), tokenizer) == {b"1", b"2", b"12"}
    assert allowed(after("11", tokenizer, **values), tokenizer) == {b"1", b"2", b";", b"<end>"}
    assert allowed(after("11", tokenizer, **values, ignore_eos=True), tokenizer) == {b"1", b"2", b";"}


def test_a_finished_grammar_ends_before_the_minimum_length(tokenizer):
    values = {"regex": "1{1,2}", "min_output_tokens": 9}
    assert allowed(after("1", tokenizer, **values), tokenizer) == {b"1"}
    sampler = after("11", tokenizer, **values)
    assert sampler.finished and allowed(sampler, tokenizer) == {b"<end>"}


def test_text_never_matches_a_control_token(tokenizer):
    assert not allowed(after("", tokenizer, regex=".+"), tokenizer) & {b"<tool>", b"<end>", b"\xff"}


def test_forced_tokens_spell_what_leaves_no_choice(tokenizer):
    values = {"regex": "[xy]: the [0-9]"}
    assert after("", tokenizer, **values).forced_tokens() == []
    assert tokenizer.decode(after("x", tokenizer, **values).forced_tokens()) == ": the "
    assert after("x", tokenizer, **values, banned_tokens=[ord("t")]).forced_tokens() == []


def test_a_token_outside_the_grammar_is_refused_and_harms_nothing(tokenizer):
    sampler = after("x", tokenizer, choice=["xyz"])
    with pytest.raises(SamplingError, match="does not allow token 33"):
        sampler.accept(33)
    assert finish(sampler, tokenizer) == "xyz"


def test_rewinding_and_copying_take_the_grammar_along(tokenizer):
    sampler = after("x1", tokenizer, regex="x[12]|y[34]")
    sampler.accept(tokenizer.end_tokens[0])
    twin = copy.deepcopy(sampler)
    sampler.rewind(2)
    assert (sampler.finished, allowed(sampler, tokenizer)) == (False, {b"1", b"2"})
    twin.rewind(3)
    assert (allowed(twin, tokenizer), allowed(sampler, tokenizer)) == ({b"x", b"y"}, {b"1", b"2"})


def test_a_prefix_comes_before_the_constraint_or_lapses_without_one(tokenizer):
    healed = compile_grammar(Knobs(regex="c?!"), tokenizer, prefix="ab")
    assert allowed(after("", tokenizer, healed), tokenizer) == {b"a", b"ab", b"abc"}
    assert allowed(after("ab", tokenizer, healed), tokenizer) == {b"c", b"!"}
    alone = compile_grammar(Knobs(), tokenizer, prefix="ab")
    assert allowed(after("", tokenizer, alone), tokenizer) == {b"a", b"ab", b"abc"}
    assert len(allowed(after("ab", tokenizer, alone), tokenizer)) == len(tokenizer)


def test_an_acceptor_tells_where_the_output_may_be_cut(tokenizer):
    acceptor = Acceptor(compile_grammar(Knobs(regex="(ab)+"), tokenizer))
    acceptor.advance("aba")
    assert [acceptor.accepts(ending) for ending in ("", "x", "b", "ba", "bab")] == [False, False, True, False, True]


def test_a_hugging_face_tokenizer_with_padded_logits():
    source = tokenizers.Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    source.normalizer = tokenizers.normalizers.NFC()  # As Qwen's has; it would respell the forced "e\u0301".
    tokenizer = Tokenizer.from_huggingface(source, vocab_size=49_200, end_tokens=[2])
    pattern = "[a-z]{2,9} cafe\u0301 (🦊|語)[^\n]{3}"
    for seed in range(10):
        sampler = after("", tokenizer, regex=pattern, seed=seed, logit_bias={49_199: 50})
        assert re.fullmatch(pattern, finish(sampler, tokenizer, seed))
        assert max(sampler.tokens) < 49_152
