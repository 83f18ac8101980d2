"""On an engine that computes while the host goes on, writing overlaps the next pass. That changes only the speed."""

import itertools
import random

import numpy as np
import pytest

from tests.generation.conftest import HI, together
from tests.generation.test_checked_calls import FAULTY, WEATHER, correcting
from tests.generation.test_combinations import WORDS, random_knobs
from tests.generation.test_drafts import outcome, start
from tests.generation.test_formats import calls_of, drawing_from
from tests.generation.test_scheduler import SHORT, Manual
from tests.scripted import THINKING_CHATML, small_tokenizer
from tests.text.families import FAMILIES
from trimtab import GenerationError, Knobs
from trimtab.core.events import Delta, Result
from trimtab.errors import BadLogitsError
from trimtab.local import backlog, passes
from trimtab.local.engines.costs import ON_CPU, ON_GPU
from trimtab.local.streak import Streak


def written(events):
    return [len(event.tokens) for event in events if isinstance(event, Delta)]


@pytest.mark.parametrize("repeatability", ["batch-invariant", "isolated"])
@pytest.mark.parametrize("burst", [0, 100])
def test_any_request_gives_what_it_would_without_overlap(scripted, monkeypatch, repeatability, burst):
    def model(costs):
        options = {"chat_template": THINKING_CHATML, "context": 56, "chunk": 6, "slots": 8}
        made = scripted(tokenizer=tokenizer, costs=costs, repeatability=repeatability, **options)
        made.engine.logits = lambda tokens: favoured + np.random.default_rng(tokens[-3:]).random(len(favoured))
        return made

    def request():
        knobs = random_knobs(chance) if chance.random() < 0.6 else Knobs(seed=chance.getrandbits(32), max_tokens=70)
        return (HI, knobs) if chance.random() < 0.5 else (">ab", knobs.replace(reasoning_budget_tokens=None))

    monkeypatch.setattr(backlog, "_BURST_SECONDS", burst)
    chance, tokenizer = random.Random(burst), small_tokenizer(WORDS)
    favoured = np.bincount([*"abc é€!".encode(), *range(258, len(tokenizer))]).clip(max=1) * 12.0
    requests = [request() for _ in range(60)]
    plain, overlapping = model(ON_CPU), model(ON_GPU)
    expected = [outcome(start(plain, *each)) for each in requests]
    assert [outcome(stream) for stream in [start(overlapping, *each) for each in requests]] == expected


@pytest.mark.parametrize("first", FAULTY.values(), ids=FAULTY)
def test_a_call_that_fails_while_its_next_pass_runs_is_written_again(scripted, first):
    def reply(costs):
        return correcting(scripted(costs=costs), first).chat(HI, tools=WEATHER, temperature=0)

    result = reply(ON_GPU)
    assert calls_of(result) == [("weather", {"town": "Oslo"})]
    assert result.tokens == reply(ON_CPU).tokens


def test_a_pass_is_made_again_when_the_token_before_it_turns_out_to_force_others(family):
    def reply(costs):
        def row_after(written):
            row = np.random.default_rng([0, *written]).random(len(model.tokenizer))
            row[model.tokenizer.encode("<tool_call>", parse_special=True)] += 0 if written[1:] else 40 * len(written)
            return row

        model = family(next(iter(FAMILIES)), costs=costs, draft="off")
        result = drawing_from(model, row_after).chat(HI, tools=WEATHER, seed=0, max_tokens=50)
        return result.tokens, sum(bool(call.tokens) for call in model.engine.calls)

    (tokens, passes), (overlapped, more_passes) = reply(ON_CPU), reply(ON_GPU)
    assert b'"name": "weather"' in b"".join(token.bytes for token in tokens)
    assert (overlapped, more_passes) == (tokens, passes + 1)


@pytest.mark.parametrize(("costs", "at_launch"), [(ON_CPU, [0, 1, 2, 3, 4, 5]), (ON_GPU, [0, 1, 1, 2, 3, 4])])
def test_each_token_is_out_before_the_next_ones_logits_are_read(costs, at_launch):
    def evaluate(runs):
        launched.append(len(written(events)))
        return Coming(evaluate_at_once(runs))

    class Coming(list):
        def __getitem__(self, index):
            read.append(len(written(events)))
            return super().__getitem__(index)

    manual, launched, read = Manual(costs=costs), [], []
    _, events = manual.add("abc", SHORT.replace(stop="\n"))
    evaluate_at_once, manual.engine.evaluate = manual.engine.evaluate, evaluate
    manual.step(6)
    assert (launched, read) == (at_launch, [0, 1, 2, 3, 4, 5])
    assert events[-1] is None  # The last token has not waited for a pass.


def test_tokens_that_come_fast_are_written_in_bursts():
    manual = Manual(costs=ON_GPU)  # Its clock stands still.
    _, events = manual.add("abc")
    manual.step(6)
    assert written(events) == [1, 5]


def test_a_pass_that_fails_loses_no_earlier_token():
    manual = Manual(costs=ON_GPU)
    _, events = manual.add("abc")
    manual.step(4)
    manual.engine.fault = lambda call: GenerationError("a fault")
    manual.step()
    assert (sum(written(events)), type(events[-1])) == (4, GenerationError)


def test_rows_are_sampled_together_and_a_bad_one_fails_alone(scripted, monkeypatch):
    def sample_plain(samplers, rows, threads):
        sizes.append(len(rows))
        return real(samplers, rows, threads)

    real, sizes = passes.sample_plain, []
    monkeypatch.setattr(passes, "sample_plain", sample_plain)
    model = scripted(slots=6, costs=ON_GPU, draft="off")
    row = np.where(np.arange(len(model.tokenizer)) == ord("x"), 0, -np.inf)
    model.engine.logits = lambda tokens: row * np.nan if tokens == list(b"axxx") else row
    bad, *others = together(model, *(lambda prompt=prompt: model.stream_complete(prompt, SHORT) for prompt in "abcdef"))
    assert [stream.result().text for stream in others] == ["xxxxxx"] * 5
    texts = []
    with pytest.raises(BadLogitsError):
        texts.extend(delta.text for delta in bad)
    assert "".join(texts) == "xxx"
    assert [size for size in sizes if size] == [6, 6, 6, 5, 5]


@pytest.fixture
def repeated(monkeypatch):
    """How many runs each pass had that was not scheduled."""
    sizes, next_runs = [], Streak.next_runs

    def counting(streak):
        sizes.append(len(streak.tasks))
        return next_runs(streak)

    monkeypatch.setattr(Streak, "next_runs", counting)
    return sizes


def test_a_pass_like_the_last_is_not_scheduled(repeated):
    manual = Manual(costs=ON_GPU)
    replies = [manual.add(prompt, SHORT.replace(max_output_tokens=20))[1] for prompt in "abc"]
    manual.step(20)
    assert repeated == [3] * 17  # All but those for the first two tokens and the last.
    assert [(sum(written(events)), events[-1]) for events in replies] == [(20, None)] * 3


@pytest.mark.parametrize("cells", [70, 224])
@pytest.mark.parametrize("tick", [0, 0.001, 1])
def test_streaks_change_no_reply_whoever_comes_or_goes(repeated, cells, tick):
    def replies(costs):
        chance = random.Random(cells)
        options = {"tokenizer": tokenizer, "context": 56, "cells": cells, "chunk": 6}
        manual = Manual(itertools.count(0, tick).__next__, costs=costs, **options)
        manual.engine.logits = lambda tokens: favoured + np.random.default_rng(tokens).random(len(favoured))
        kept = []
        for _ in range(60):
            text = chance.choice([{}, {}, {"ignore_eos": True}, {"stop": "cab"}, {"n": 2}, {"regex": "[abc]{4}"}])
            knobs = Knobs(seed=chance.getrandbits(32), max_tokens=chance.randint(1, 70), **text)
            job, events = manual.add("".join(chance.choices("ab", k=chance.randint(1, 12))), knobs)
            manual.step(chance.randint(0, 20))
            if chance.random() < 0.2:
                job.cancel()
            else:
                kept.append(events)
        while manual.scheduler.step():
            pass
        manual.engine.close()
        assert all(events[-1] is None for events in kept)
        choices = [choice for events in kept for choice in Result.of(events[:-1]).choices]
        return [(choice.text, choice.tokens, choice.finish.cause, choice.finish.tokens) for choice in choices]

    tokenizer = small_tokenizer(WORDS)
    favoured = np.bincount([*"abc é€!".encode(), *range(258, len(tokenizer))]).clip(max=1) * 12.0
    favoured[258] = 11  # An end token.
    expected = replies(ON_CPU)
    assert not repeated
    assert replies(ON_GPU) == expected
    assert len(repeated) > 150


def test_a_newcomer_does_not_wait_for_a_streak(repeated):
    manual = Manual(costs=ON_GPU)
    manual.add("abc", SHORT.replace(max_output_tokens=50))
    manual.step(5)
    _, events = manual.add("def")
    manual.step()
    assert (len(repeated), written(events)) == (3, [1])


def test_a_streaks_tokens_are_reused_by_the_next_turn(scripted):
    model = scripted("x" * 30, costs=ON_GPU, draft="off")
    reply = model.complete("abc", max_tokens=25)
    assert model.complete(f"abc{reply.text}!", max_tokens=1).start.cached_tokens == 3 + 24


def test_a_choice_that_fails_loses_no_token_of_its_sibling():
    manual = Manual(costs=ON_GPU)
    _, events = manual.add("abc", SHORT.replace(n=2, max_output_tokens=50))
    manual.step(6)
    doomed = [token for token, _ in manual.engine.cache[0]]
    row = np.where(np.arange(len(manual.engine.tokenizer)) == ord("x"), 0, -np.inf)
    manual.engine.logits = lambda tokens: row * np.nan if tokens[:-1] == doomed else row
    manual.step()
    choices = [event.choice for event in events if isinstance(event, Delta) for _ in event.tokens]
    assert (choices.count(0), choices.count(1), type(events[-1])) == (6, 7, BadLogitsError)
