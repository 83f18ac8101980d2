"""A GBNF grammar means what it says, although llguidance's lexer is greedy."""

import itertools
import random

import pytest

from tests.sampling.cases import accepts
from trimtab import KnobError, Knobs
from trimtab.constraints import lexemes, preflight
from trimtab.constraints.gbnf import to_lark
from trimtab.constraints.grammar import compile_grammar

LETTERS = "aéè"  # The last two share their first byte.
LONGEST = 4
TEXTS = ["".join(letters) for length in range(LONGEST + 1) for letters in itertools.product(LETTERS, repeat=length)]
SUMS = r"""
root ::= (sum "=" gap term "\n")+
sum  ::= term ("+" term)*
term ::= [0-9]+ gap | "(" gap sum ")" gap
gap  ::= [ \n]*
"""


def joined(firsts, seconds):
    return {first + second for first in firsts for second in seconds if len(first + second) <= LONGEST}


def random_expression(rng, names, depth):
    """As GBNF, and as a function from the rules' short texts to its own."""
    kind = rng.choice(["literal", "class", "name", *["sequence", "sequence", "choice", "repeat"] * bool(depth)])
    if kind in ("literal", "class"):
        letters = "".join(rng.choices(LETTERS, k=rng.choice([1, 1, 2, 3])))
        return (f'"{letters}"', lambda _: {letters}) if kind == "literal" else (f"[{letters}]", lambda _: set(letters))
    if kind == "name":
        name = rng.choice(names)
        return name, lambda rules: rules[name]
    (left, of_left), (right, of_right) = (random_expression(rng, names, depth - 1) for _ in range(2))
    if kind == "sequence":
        return f"{left} {right}", lambda rules: joined(of_left(rules), of_right(rules))
    if kind == "choice":
        return f"({left} | {right})", lambda rules: of_left(rules) | of_right(rules)
    mark, counts = rng.choice([("*", range(5)), ("+", range(1, 5)), ("?", range(2)), ("{2}", [2]), ("{1,2}", [1, 2])])

    def repeated(rules):
        powers = list(itertools.accumulate([of_left(rules)] * 4, joined, initial={""}))
        return set().union(*(powers[count] for count in counts))

    return f"({left}){mark}", repeated


@pytest.mark.parametrize("count", [150, pytest.param(3000, marks=pytest.mark.sweep)])
def test_random_grammars_take_exactly_their_texts(count, tokenizer, monkeypatch):
    monkeypatch.setattr(preflight, "is_affordable", lambda *_: True)
    compared = 0
    for seed in range(count):
        rng = random.Random(seed)
        rules = {name: random_expression(rng, ["root", "inner", "word"], 3) for name in ("root", "inner")}
        rules["word"] = (f"[{LETTERS[:2]}]+", lambda _: {text for text in TEXTS if text and LETTERS[2] not in text})
        texts = {name: set() for name in rules}
        while (grown := {name: of(texts) for name, (_, of) in rules.items()}) != texts:
            texts = grown
        if not texts["root"]:
            continue
        source = "\n".join(f"{name} ::= {body}" for name, (body, _) in rules.items())
        try:
            grammar = compile_grammar(Knobs(grammar=source), tokenizer)
        except KnobError:
            assert not all(texts.values()), source  # Only a rule that can never end is a reason.
            continue
        taken = set()
        for text in TEXTS:
            matcher = grammar.matcher.deep_copy()
            if matcher.try_consume_tokens(list(text.encode())) == len(text.encode()) and matcher.is_accepting():
                taken.add(text)
        assert taken == texts["root"], source
        compared += 1
    assert compared > count / 2


@pytest.mark.parametrize("steps", [lexemes._MOST_STEPS, 0])
def test_a_line_can_end_after_blanks_that_take_newlines(steps, tokenizer, monkeypatch):
    monkeypatch.setattr(lexemes, "_MOST_STEPS", steps)
    good = ["1=1\n", "(1 +1)\n=2 \n\n3=3\n"]
    assert [text for text in [*good, "1=1", "=1\n"] if accepts(Knobs(grammar=SUMS), tokenizer, text)] == good


def test_a_piece_that_cannot_run_on_stays_one_lexeme():
    lark = to_lark('root ::= "[" (root | text) ("," (root | text))* "]"\ntext ::= "\'" [^\']* "\'"')
    assert [line[0] for line in lark.splitlines() if "[^" in line] == ["T"]


@pytest.mark.parametrize(
    ("body", "good", "bad"),
    [
        ('"a"+? "b"{0} ()', ["", "aa"], ["b"]),
        ('"a"{2}{2,}', ["aaaa", "aaaaaa"], ["aa", "aaaaa"]),
        ('"a" "bc" | "abc" | "a" rest\nrest ::= "bc"', ["abc"], ["ab"]),
        ("<[97]> !<[97,98]>", ["ac"], ["aa", "ab"]),
    ],
)
def test_rare_forms(body, good, bad, tokenizer):
    assert [text for text in good + bad if accepts(Knobs(grammar=f"root ::= {body}"), tokenizer, text)] == good
