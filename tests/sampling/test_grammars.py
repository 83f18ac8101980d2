"""The notations, what is refused, and the bounds on compiling."""

import gc
import sys
import weakref

import pytest

from tests.sampling.cases import accepts
from trimtab import KnobError, Knobs, Sampler, SamplingError, Tokenizer, TrimtabError
from trimtab.constraints import grammar, preflight
from trimtab.constraints.grammar import compile_grammar

NESTED = """
# Lists of numbers.
root  ::= "[" ws (value ("," ws value)*)? "]"  # A trailing comment.
value ::= root | (
    [0-9]{1,2}
)
ws ::= | " "
"""


@pytest.mark.parametrize(
    ("values", "good", "bad"),
    [
        ({"regex": r"^\d+/\w$"}, ["12/a"], ["12/", "x12/a", "٣/a", "1/é"]),
        ({"choice": ["a", "ab", "", 'é"\\\n\x7f']}, ["a", "ab", "", 'é"\\\n\x7f'], ["b", "aab"]),
        ({"grammar": 'start: "(" start ")" | WORD\nWORD: /[a-z]+/'}, ["((ab))"], ["(ab", "()"]),
        ({"grammar": NESTED}, ["[]", "[ 1, [22,3]]"], ["[1,]", "[123]", "[  ]"]),
        ({"grammar": r'root ::= "\u00e9\x41\U0001F98A\"\[#" [\u00e0-\u00e2]'}, ['éA🦊"[#á'], ['éA🦊"[#é']),
        ({"grammar": r"root ::= [a&&b[^/-] [^\]\n-\r] ."}, ["&x\n", "[^x", "-a語", "^aa"], ["cxx", "a]x", "a\rx"]),
        ({"grammar": 'root ::= word "s"\nword ::= [a-z]+'}, ["cats", "ss"], ["cat", "s"]),
        (
            {"grammar": 'root ::= start 1st a-b aB\nstart ::= "s"\n1st ::= "1"\na-b ::= "-"\naB ::= "B"'},
            ["s1-B"],
            ["s"],
        ),
        ({"grammar": 'root ::= call | "x"\ncall ::= <tool> "y"'}, ["x"], ["<tool>y"]),
    ],
)
def test_a_notation_means_what_it_does_elsewhere(values, good, bad, tokenizer):
    assert [text for text in good + bad if accepts(Knobs(**values), tokenizer, text)] == good


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("regex", "(a", "unclosed group"),
        ("regex", "a(?=b)", "look-ahead"),
        ("regex", "a\\", "lone backslash"),
        ("ebnf", "root ::= other", "'other' is not defined"),
        ("grammar", 'main ::= "a"', "'root' is not defined"),
        ("grammar", 'root ::= ("a"', "unmatched parenthesis"),
        ("grammar", 'root ::= b\nb ::= "a', "line 2 is not GBNF"),
        ("grammar", r'root ::= "\q"', "not one of GBNF's escapes"),
        ("grammar", "start: missing", "missing"),
        ("grammar", "start: start", "no text"),
        ("grammar", "start: a\na[temperature=0]: /a+/", "temperature"),
        ("choice", ["a" * 40_000], "no choice"),
        ("json_schema", {"enum": []}, "Unsatisfiable"),
        ("json_schema", {"$ref": "other.json"}, "does not fetch"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_constraint_is_refused_under_the_name_it_was_given(name, value, words, tokenizer):
    with pytest.raises(KnobError) as caught:
        compile_grammar(Knobs(**{name: value}), tokenizer)
    assert caught.value.param == name and caught.match(words) and len(str(caught.value)) < 600


def chain_of_rules(length):
    return "".join(f"r{index}: r{index + 1}\n" for index in range(length)) + f'r{length}: "a"'


def chain_of_references(length):
    steps = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": steps | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    "values",
    [
        {"json_schema": chain_of_references(9000)},
        {"grammar": "start: <tool> <[265]> r0\n" + chain_of_rules(30_000)},
        {"regex": "a?" * 100_000},
        {"regex": r"\p{L}" * 200_000},
    ],
    ids=["stack in a schema", "stack in a grammar", "time", "memory"],
)
def test_what_would_crash_or_stall_the_process_is_refused(values, tokenizer):
    with pytest.raises(KnobError, match="too complex"):
        compile_grammar(Knobs(**values), tokenizer, seconds=1)


def test_large_but_sane_schemas_are_taken(tokenizer):
    wide = {"type": "object", "properties": {f"p{index}": {"type": "null"} for index in range(700)}}
    assert accepts(Knobs(json_schema=wide), tokenizer, '{"p3": null, "p600": null}')
    assert accepts(Knobs(json_schema=chain_of_references(100)), tokenizer, "null")


@pytest.mark.parametrize("rule", ["endless", '"' + "z" * 40_000 + '"'], ids=["endless", "huge"])
def test_a_runaway_forced_text_fails_its_own_sampler(tokenizer, rule):
    sampler = Sampler(Knobs(grammar=f'start: "x" | "y" {rule}\nendless: "z" endless'), tokenizer=tokenizer)
    with pytest.raises(SamplingError, match="the constraint failed"):
        sampler.accept(ord("y"))
        for _ in range(3):
            for token in sampler.forced_tokens():
                sampler.accept(token)


@pytest.mark.parametrize("executable", ["missing", "false"])
def test_a_preflight_that_cannot_start_is_one_of_our_errors(tokenizer, monkeypatch, executable):
    monkeypatch.setattr(sys, "executable", executable)
    with pytest.raises(TrimtabError, match="no process could be started"):
        compile_grammar(Knobs(regex=executable), tokenizer)


@pytest.fixture
def preflights(monkeypatch):
    tried = []
    monkeypatch.setattr(preflight, "is_affordable", lambda source, *_: tried.append(source) is None)
    return tried


@pytest.mark.parametrize(("bound", "most", "count"), [("CACHE_PLACES", 2, 4), ("SECONDS_PER_PLACE", 1e-9, 6)])
def test_the_cache_drops_the_least_recently_used(tokenizer, monkeypatch, preflights, bound, most, count):
    monkeypatch.setattr(grammar, "_COMPILERS", {})
    monkeypatch.setattr(grammar, "SECONDS_PER_PLACE", 1000)
    monkeypatch.setattr(grammar, bound, most)
    for letter in "aabacab":
        compile_grammar(Knobs(regex=bound + letter), tokenizer)
    assert len(preflights) == count


def test_the_cache_goes_with_its_tokenizer(preflights):
    tokenizer = Tokenizer([b"a", b"<end>"], lambda text, _: [0] * len(text), end_tokens=[1])
    compile_grammar(Knobs(regex="a+"), tokenizer)
    held = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert held() is None
