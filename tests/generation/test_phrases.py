import random
import string

import numpy as np
import pytest

from tests.generation.conftest import HI
from tests.scripted import THINKING_CHATML, small_tokenizer
from trimtab import Knobs, SamplingError
from trimtab.local.phrases import Phrases
from trimtab.text.piece_index import PieceIndex

WORDS = ("aa", "ab", "ba", "bc", "cab", "abc", "cc")


def prefers(model, ranking):
    """`ranking` gives, for the text so far, the pieces that may follow, best first."""

    def logits(tokens):
        row = np.full(len(model.tokenizer), -np.inf)
        for rank, piece in enumerate(ranking(model.tokenizer.decode(tokens))):
            row[model.tokenizer.find(piece)] = -50.0 * rank
        return row

    model.engine.logits = logits
    return model


@pytest.mark.parametrize("seed", range(30))
def test_no_phrase_appears_however_it_is_tokenized(scripted, seed):
    chance, model = random.Random(seed), scripted(None, tokenizer=small_tokenizer(WORDS))
    phrases = ["".join(chance.choices("abc", k=chance.randint(2, 5))) for _ in range(5)]
    allowed = [*map(model.tokenizer.find, (*"abcd", *WORDS)), 257]
    knobs = Knobs(seed=seed, banned_phrases=phrases, allowed_tokens=allowed, max_tokens=60, logit_bias={257: 40})
    knobs = knobs.replace(frequency_penalty=0.1, logprobs=0)
    result = model.complete(">", knobs)
    assert [phrase for phrase in phrases if phrase in result.text] == []
    assert result.output_tokens == len(result.tokens) == 60
    assert "".join(token.text for token in result.tokens if not token.special) == result.text
    assert model.complete(">", knobs).tokens == result.tokens


def test_a_phrase_is_redrawn_from_its_start(scripted):
    following = {">": "x", "x": "ay", "a": "b", "b": "cz", "y": ["<|im_end|>"]}
    model = prefers(scripted(), lambda text: following[text[-1]])
    assert [delta.text for delta in model.stream_complete(">", Knobs(banned_phrases="abc"))] == ["x", "y"]
    assert model.engine.text_in() == ">xy"


def test_a_redraw_cannot_complete_a_phrase_that_began_in_released_text(scripted):
    following = {">": "a", "a": "cbx", "c": "d"}
    model = prefers(scripted(), lambda text: following.get(text[-1], ["<|im_end|>"]))
    assert model.complete(">", Knobs(banned_phrases=["ab", "cd"])).text == "ax"


def test_phrases_that_never_come_change_nothing(scripted):
    model, knobs = scripted(None), Knobs(seed=4, max_tokens=50)
    plain = model.complete(">", knobs)
    assert (
        model.complete(">", knobs.replace(banned_phrases=[plain.text[3:9] + "\0", plain.text + "!"])).tokens
        == plain.tokens
    )


def test_the_start_of_a_phrase_may_end_the_text(scripted):
    assert scripted("Hello there").complete(">", Knobs(banned_phrases="there now")).text == "Hello there"


def test_work_is_bounded_when_every_start_leads_to_a_phrase(scripted):
    model = prefers(scripted(draft="off"), lambda text: string.ascii_lowercase if text[-1] in ">?" else "-?")
    phrases = [letter + "-" * 20 for letter in string.ascii_lowercase]
    result = model.complete(">", Knobs(banned_phrases=phrases, max_tokens=100))
    assert "-" * 20 not in result.text
    assert model.engine.evaluated("decode") <= 64 + 3 * 100


def test_phrases_may_rule_out_most_of_the_vocabulary(scripted):
    words = [a + b + c for a in "ab" for b in string.ascii_lowercase for c in string.ascii_lowercase]
    model = scripted(None, tokenizer=small_tokenizer(words))
    knobs = Knobs(banned_phrases=["a", "xb"], allowed_tokens=[ord("x"), *range(259, 259 + len(words))], max_tokens=40)
    text = model.complete(">", knobs.replace(seed=1, logit_bias={ord("x"): 9})).text
    assert ("a" in text, "xb" in text, "x" in text) == (False, False, True)


def test_a_constraint_moves_the_redraw_or_leaves_nothing(scripted):
    model = scripted("abc")
    assert model.complete(">", Knobs(regex="ab[cd]", banned_phrases="abc")).text == "abd"
    with pytest.raises(SamplingError, match="banned_phrases"):
        model.complete(">", Knobs(regex="abc", banned_phrases="abc"))


def test_a_phrase_does_not_ban_the_marker_that_ends_reasoning(scripted):
    model = scripted("<think>Hm</think>Yes", chat_template=THINKING_CHATML)
    result = model.chat(HI, Knobs(banned_phrases="think"))
    assert (result.reasoning, result.text) == ("Hm", "Yes")


def test_a_model_that_cannot_cut_its_cache_evaluates_the_text_again(scripted):
    model, knobs = scripted("abcd"), Knobs(banned_phrases="bcd", seed=0, max_tokens=8)
    model.engine.can_truncate = False
    assert model.complete(">", knobs).text == scripted("abcd").complete(">", knobs).text


@pytest.mark.parametrize("seed", range(5))
def test_the_tokens_that_complete_a_phrase_are_those_that_a_search_finds(seed):
    chance = random.Random(seed)

    def texts(count, longest):
        return ["".join(chance.choices("aaaab\0", k=chance.randint(2, longest))) for _ in range(count)]

    tokenizer, banned = small_tokenizer(texts(300, 14)), texts(12, 12)
    phrases = Phrases(banned, PieceIndex(tokenizer))
    for before in (text.encode() for text in texts(20, 8)):
        assert phrases.completing(before) == {
            token
            for token, piece in enumerate(tokenizer.pieces)
            for phrase in map(str.encode, banned)
            if phrase in before[1 - len(phrase) :] + piece
        }
