"""Work that grows with a request's knobs is done once, and never on the engine's thread."""

import threading

import pytest

from tests.generation.conftest import HI
from tests.scripted import THINKING_CHATML
from trimtab import Knobs
from trimtab.constraints import parts
from trimtab.knobs.rules import Rule
from trimtab.sampling import breakers
from trimtab.sampling.tables import TokenTables

KNOBS = {
    "dry_multiplier": 1,
    "dry_sequence_breakers": [f"word {number}" for number in range(256)],
    "logit_bias": dict.fromkeys(range(100), 0.5),
    "banned_tokens": [1, 2],
    "allowed_tokens": list(range(271)),
    "stop_token_ids": [3],
    "grammar": "root ::= [a-z]+",
    "min_tokens": 2,
    "max_tokens": 8,
    "n": 3,
}


@pytest.fixture
def work(monkeypatch):
    """Each piece of such work that is done, with whether it was on the caller's thread."""
    done = []
    caller = threading.current_thread()

    def spy(owner, name, label, counts=lambda *_: True):
        original = getattr(owner, name)

        def spied(*arguments):
            if counts(*arguments):
                done.append((label, threading.current_thread() is caller))
            return original(*arguments)

        monkeypatch.setattr(owner, name, spied)

    spy(TokenTables, "__init__", "tables")
    spy(breakers, "_tokens_holding", "breakers")
    spy(parts, "to_lark", "grammar")
    spy(Rule, "check", "check", lambda rule, value: isinstance(value, tuple | dict))
    return done


def test_all_prompts_and_choices_share_it(scripted, work):
    model = scripted()
    knobs = Knobs(**KNOBS)
    work.clear()
    assert len(model.complete(["a", "b", "c", "d"], knobs)) == 4
    assert sorted(work) == [("breakers", True), ("grammar", True), ("tables", True)]


def test_a_change_of_stage_repeats_none_of_it(scripted, work):
    model = scripted(["<think>", "Hm", "</think>", "yes"], chat_template=THINKING_CHATML)
    knobs = Knobs(**KNOBS, temperature=0)
    work.clear()
    results = model.chat([HI, HI], knobs)
    assert [result.reasoning for result in results] == ["Hm", "Hm"]
    assert sorted(work) == [("breakers", True), ("grammar", True), ("tables", True), ("tables", True)]
