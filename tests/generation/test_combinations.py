"""Random mixtures of every text-side feature, held to what is promised of each."""

import random
import re

import numpy as np
import pytest

from tests.generation.conftest import HI
from tests.scripted import THINKING_CHATML, small_tokenizer
from trimtab import Knobs, SamplingError

WORDS = ("ab", "ba", "abc", "cé", " a", "<think>", "</think>", "</", "think>", "think>a")
PATTERNS = ("[abc]{1,6}", "ab[abc é]*cba", "(a|bcb| é)+", "abcabcabc[ab]")


def random_knobs(chance):
    def texts(shortest):
        return ["".join(chance.choices("abc é", k=chance.randint(shortest, 4))) for _ in range(chance.randint(1, 3))]

    limit = chance.randint(1, 40)
    options = {
        "stop": texts(1),
        "banned_phrases": texts(2),
        "regex": chance.choice(PATTERNS),
        "min_tokens": chance.randint(0, limit),
        "stop_token_ids": [ord("!")],
        "reasoning_budget_tokens": chance.randint(0, 9),
        "n": 3,
        "top_k": 3,
        "temperature": 0,
        "dry_multiplier": 1,
        "mirostat": 2,
        **dict.fromkeys(("include_stop", "ignore_eos"), True),
    }
    chosen = {key: value for key, value in options.items() if chance.random() < 0.3}
    return Knobs(seed=chance.getrandbits(32), max_tokens=limit, **chosen)


def check(choice, knobs):
    finish, text = choice.finish, choice.text
    assert len(choice.tokens) <= finish.tokens <= knobs.max_output_tokens
    assert not any(phrase in part for phrase in knobs.banned_phrases for part in (text, choice.reasoning))
    if knobs.regex and finish.reason == "stop":
        assert re.fullmatch(knobs.regex, text)
    if not (knobs.regex or knobs.min_output_tokens or knobs.include_stop):
        assert not any(stop in text for stop in knobs.stop)
    if finish.reason == "stop" and not knobs.regex and (text or not finish.reasoning_tokens):
        assert finish.tokens - finish.reasoning_tokens > knobs.min_output_tokens


@pytest.mark.parametrize("rounds", [100, pytest.param(4000, marks=pytest.mark.sweep)])
def test_features_keep_their_promises_together(scripted, rounds):
    chance, tokenizer = random.Random(rounds), small_tokenizer(WORDS)
    model = scripted(chat_template=THINKING_CHATML, tokenizer=tokenizer, context=56, chunk=6, slots=2)
    favoured = np.bincount([*"abc é!".encode(), *range(256, len(tokenizer))]) * 12.0
    model.engine.logits = lambda tokens: favoured + np.random.default_rng(tokens[-3:]).random(len(favoured))
    served = 0
    for _ in range(rounds):
        knobs, prompt = random_knobs(chance), chance.choice([HI, HI, ">a", ">abc", ">c"])
        ask = model.chat if prompt is HI else model.complete
        if prompt is not HI:
            knobs = knobs.replace(token_healing=chance.random() < 0.5, reasoning_budget_tokens=None)
        try:
            plain = ask(prompt, knobs)
        except SamplingError:
            assert knobs.regex and knobs.banned_phrases, knobs  # Only these two together can leave no way on.
            continue
        served += 1
        for choice, scored in zip(plain.choices, ask(prompt, knobs.replace(logprobs=1)).choices, strict=True):
            check(choice, knobs)
            assert [token.id for token in scored.tokens] == [token.id for token in choice.tokens]
            assert (scored.text, scored.finish.cause) == (choice.text, choice.finish.cause)
            assert all(token.logprob is not None for token in scored.tokens)
    assert served > 0.9 * rounds
