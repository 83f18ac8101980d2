"""Infill that fits the cursor: a healed prefix, and no repeat of the suffix."""

import pytest

from tests.scripted import CONTROLS, INFILL_CONTROLS, small_tokenizer
from trimtab import Knobs


def test_healing_takes_the_partial_token_off_the_prefix(scripted):
    model = scripted(".loads(x)", tokenizer=small_tokenizer((".loads", ".lo"), CONTROLS + INFILL_CONTROLS))
    result = model.infill("json.lo", "\n", Knobs(token_healing=True))
    assert result.text == "ads(x)"
    assert model.engine.text_in().startswith("<|fim_prefix|>json<|fim_suffix|>\n<|fim_middle|>.loads")


def test_healing_leaves_an_empty_prefix_and_the_path_before_it(scripted):
    model = scripted("x", infill=True)
    model.infill("", "", Knobs(token_healing=True), path="a.py")
    assert "a.py\n<|fim_prefix|><|fim_suffix|>" in model.engine.text_in()


@pytest.mark.parametrize(
    ("suffix", "repeat"),
    [
        ("\n\nprint(fib(10))\nmore", "\nprint(fib(10))\nother"),
        ("\r\nprint(fib(10))\r\n", "\r\n\r\nprint(fib(10))"),
        (")\n    return x\n", ")\n    return x\n"),
        ("\n}\n", "\n}\n"),
        ("    return total\n", "    return total"),
    ],
)
def test_a_repeat_of_the_suffix_ends_the_completion_and_is_left_out(scripted, suffix, repeat):
    model = scripted("f(a)" + repeat, infill=True)
    result = model.infill("=", suffix, Knobs(stop_at_suffix=True, logprobs=0))
    assert (result.text, result.finish_reason) == ("f(a)", "stop")
    assert "".join(token.text for token in result.tokens) == "f(a)"
    assert model.infill("=", suffix).text == "f(a)" + repeat


@pytest.mark.parametrize(
    ("suffix", "middle"),
    [
        (")", "f(a)"),
        ("\n}\n", "{\n  }"),
        ("\nprint(fib(10))", "a\nprint(fib(9))"),
        ("\nprint(fib(10))", "a\nprint"),
        ("", "a\n"),
    ],
)
def test_what_only_resembles_the_suffix_stays(scripted, suffix, middle):
    assert scripted(middle, infill=True).infill("=", suffix, Knobs(stop_at_suffix=True)).text == middle


def test_a_repeat_that_is_cut_off_is_left_out_and_stops_still_hold(scripted):
    model, knobs = scripted("a\nprint(fib(9))", infill=True), Knobs(stop_at_suffix=True)
    assert model.infill("=", "\nprint(fib(10))", knobs, max_tokens=6).text == "a"
    assert model.infill("=", "\nprint(fib(10))", knobs, stop="fib").text == "a\nprint("
