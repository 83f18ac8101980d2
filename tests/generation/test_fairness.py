"""No request holds up another: slots go round, and prefill is sized by time. The clock is simulated."""

import itertools
import random
from statistics import median

import pytest

from tests.scripted import ScriptedEngine
from trimtab import Knobs
from trimtab.core.events import Delta, Finish, Start
from trimtab.core.request import Request
from trimtab.local.drafts.drafter import Drafter
from trimtab.local.job import Job, one_call
from trimtab.local.planner import Planner
from trimtab.local.scheduler import Scheduler

ROWS = [float(token == ord("a")) for token in range(271)]


class Simulation:
    """A pass costs `per_pass` seconds, and each token in it `per_token`, which doubles every 600 positions."""

    def __init__(self, per_pass=0.1, per_token=0.01, **options):
        self.now = 0.0
        self.engine = engine = ScriptedEngine(**{"context": 2048, "chunk": 128} | options)
        engine.logits = lambda tokens: ROWS
        evaluate = engine.evaluate

        def timed(runs):
            self.now += per_pass + sum(per_token * len(run.tokens) * (1 + run.start / 600) for run in runs)
            return evaluate(runs)

        engine.evaluate = timed
        self.scheduler = Scheduler(engine, lambda: self.now, Drafter(engine, "off"))
        self._planner = Planner(engine.tokenizer, engine.context)
        self._chance = random.Random(0)

    def call(self, prompts=1, length=4, **knobs):
        """Submits unlike prompts together. Returns their events, each with its time, in a list that grows."""
        events = []
        jobs = []
        with one_call():
            for _ in range(prompts):
                request = Request(self._chance.choices(range(97, 123), k=length), Knobs(temperature=0, **knobs))
                jobs.append(Job(self._planner.plan(request), lambda event: events.append((self.now, event))))
        self.scheduler.waiting.add(jobs)
        return events

    def run_until(self, condition):
        for _ in range(5000):
            if condition():
                return
            self.scheduler.step()
        raise AssertionError("the condition never came to hold")


def times(events, kind):
    return [time for time, event in events if isinstance(event, kind)]


def gaps(moments):
    return [later - earlier for earlier, later in itertools.pairwise(moments)]


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("batch", [{"n": 128}, {"prompts": 512}, {"prompts": 64, "n": 4}], ids=str)
def test_a_newcomer_gets_the_next_slot_that_a_batch_frees(slots, batch):
    simulation = Simulation(slots=slots)
    large = simulation.call(max_tokens=8, **batch)
    simulation.run_until(lambda: len(times(large, Delta)) > 20)
    finished = len(times(large, Finish))
    newcomer = simulation.call(max_tokens=1)
    simulation.run_until(lambda: len(times(large, Finish)) > finished)
    simulation.scheduler.step()
    assert times(newcomer, Finish)


def test_a_newcomer_takes_a_free_slot_while_a_prompt_of_many_choices_is_prefilled():
    simulation = Simulation()
    large = simulation.call(length=1000, n=128)
    simulation.scheduler.step()
    newcomer = simulation.call(max_tokens=1)
    simulation.run_until(lambda: times(newcomer, Finish))
    assert not large


@pytest.mark.parametrize("slots", [1, 3, 4])
def test_two_batches_advance_together(slots):
    simulation = Simulation(slots=slots)
    first = simulation.call(prompts=40, max_tokens=3)
    second = simulation.call(prompts=40, max_tokens=3)
    simulation.run_until(lambda: len(times(first, Finish)) >= 20)
    assert 14 <= len(times(second, Finish)) <= 28


def test_a_stream_of_newcomers_does_not_starve_a_batch():
    simulation = Simulation(slots=1)
    large = simulation.call(prompts=5, max_tokens=1)
    for _ in range(60):
        simulation.call(max_tokens=1)
        simulation.scheduler.step()
    assert len(times(large, Finish)) == 5


def test_long_prompts_that_take_turns_are_not_prefilled_again_for_every_short_choice():
    simulation = Simulation(slots=1)
    calls = [simulation.call(length=200, n=10, max_tokens=3) for _ in range(2)]
    simulation.run_until(lambda: all(len(times(call, Finish)) == 10 for call in calls))
    assert simulation.engine.evaluated() == 2 * 200


@pytest.mark.parametrize(("per_pass", "per_token"), [(0.01, 0.002), (0.3, 0.05), (0.02, 0.0002)])
@pytest.mark.parametrize(
    "large", [{"length": 1500}, {"length": 1500, "prompts": 2}, {"length": 30, "prompts": 40}], ids=str
)
def test_prefill_pauses_a_stream_for_a_few_gaps_at_most(large, per_pass, per_token):
    simulation = Simulation(per_pass, per_token)
    stream = simulation.call(max_tokens=2000)
    simulation.run_until(lambda: len(stream) > 10)
    usual = median(gaps(times(stream, Delta)))
    events = simulation.call(max_tokens=1, **large)
    simulation.run_until(lambda: len(times(events, Start)) == large.get("prompts", 1))
    assert max(gaps(times(stream, Delta))) <= 5 * usual


def test_a_prompt_keeps_most_of_the_time_when_decoding_has_become_slower():
    simulation = Simulation(per_pass=0.01, per_token=0.01, slots=16)
    stream = simulation.call(max_tokens=2000)
    simulation.run_until(lambda: len(stream) > 10)
    simulation.call(n=14, max_tokens=2000)
    events = simulation.call(length=1000, max_tokens=1)
    began = simulation.now
    simulation.run_until(lambda: events)
    alone = sum(0.01 * (1 + position / 600) for position in range(1000))
    assert simulation.now - began < 2.5 * alone


def test_a_call_that_has_the_model_to_itself_is_prefilled_in_whole_chunks():
    simulation = Simulation()
    events = simulation.call(prompts=3, length=512, max_tokens=20)
    simulation.run_until(lambda: len(times(events, Finish)) == 3)
    prefills = [call for call in simulation.engine.calls if call.kind == "prefill"]
    assert [len(call.tokens) - len(call.slots) + 1 for call in prefills] == [128] * 12  # Less the decoded tokens.


def test_choices_that_end_at_once_do_not_all_start_in_one_step():
    simulation = Simulation()
    stream = simulation.call(max_tokens=2000)
    simulation.run_until(lambda: len(stream) > 10)

    def slow_to_start(call):
        if call.kind == "truncate":
            simulation.now += 0.05

    simulation.engine.fault = slow_to_start
    events = simulation.call(n=128, max_tokens=1)
    simulation.run_until(lambda: len(times(events, Finish)) == 128)
    assert max(gaps(times(stream, Delta))) <= 5 * 0.11
