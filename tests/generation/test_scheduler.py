"""Batching, caching, cancellation and faults."""

import random
from functools import partial

import numpy as np
import pytest

from tests.generation.conftest import eventually, together
from tests.scripted import ScriptedEngine
from trimtab import GenerationError, Knobs, Result, SamplingError, TrimtabError
from trimtab.core.request import Request
from trimtab.local.drafts.drafter import Drafter
from trimtab.local.job import Job
from trimtab.local.planner import Planner
from trimtab.local.scheduler import Scheduler

SHORT = Knobs(seed=1, max_tokens=6)
LONG_PROMPT = "".join(random.Random(0).choices("abcdxyz", k=100))


class Manual:
    """A scheduler that the test steps by hand."""

    def __init__(self, clock=lambda: 0.0, **options):
        self.engine = ScriptedEngine(None, **options)
        self.scheduler = Scheduler(self.engine, clock, Drafter(self.engine, "off"))

    def add(self, prompt, knobs=SHORT):
        events = []
        job = Job(Planner(self.engine.tokenizer, self.engine.context).plan(Request(prompt, knobs)), events.append)
        self.scheduler.waiting.add([job])
        return job, events

    def step(self, count=1):
        for _ in range(count):
            self.scheduler.step()


def test_requests_share_decode_steps(scripted):
    model = scripted(None, slots=3, draft="off")
    streams = together(model, *(partial(model.stream_complete, prompt, SHORT) for prompt in ("aa", "bb", "cc", "dd")))
    assert [stream.result().output_tokens for stream in streams] == [6] * 4
    assert [len(call.slots) for call in model.engine.calls if call.kind == "decode"] == [3] * 5 + [1] * 5


def test_prompts_forced_tokens_and_draws_share_a_pass():
    manual = Manual()
    manual.add("aa", SHORT.replace(regex="[ab]cde[0-9]+"))
    manual.add("bb")
    manual.step()
    manual.add("ccc")
    manual.step()
    passes = [call for call in manual.engine.calls if call.tokens]
    assert [(len(call.slots), len(call.tokens)) for call in passes] == [(2, 2 + 2), (3, 4 + 1 + 3)]


def test_a_keystroke_costs_one_token(scripted):
    model = scripted(None)
    starts = [model.complete(LONG_PROMPT[:length], Knobs(max_tokens=1)).start for length in (50, 51, 52)]
    assert [start.prompt_tokens - start.cached_tokens for start in starts] == [50, 1, 1]


@pytest.mark.parametrize("length", range(2, 20))
def test_a_prompt_goes_in_chunks(scripted, length):
    model = scripted(chunk=4)
    model.complete(LONG_PROMPT[:length], max_tokens=1)
    chunks = [call.tokens for call in model.engine.calls if call.tokens]
    assert sum(chunks, ()) == tuple(LONG_PROMPT[:length].encode())
    assert all(len(chunk) == 4 for chunk in chunks[:-1])


@pytest.mark.parametrize("n", [1, 3])
def test_a_long_prompt_holds_up_nobody(n):
    manual = Manual(chunk=4)
    (_, long), (_, short) = manual.add(LONG_PROMPT, SHORT.replace(n=n)), manual.add("abc")
    manual.step(8)
    assert (long, short[-1]) == ([], None)


def test_short_prompts_do_not_starve_a_long_one():
    manual = Manual(chunk=4)
    _, events = manual.add(LONG_PROMPT)
    for step in range(60):
        manual.add(f"{step:04}"[::-1], Knobs(max_tokens=1))
        manual.step()
    assert events[-1] is None


def test_a_shared_prefix_is_not_evaluated_again(scripted):
    model = scripted(None)
    assert model.complete(LONG_PROMPT, SHORT).start.cached_tokens == 0
    assert model.complete(LONG_PROMPT + "123", SHORT).start.cached_tokens == 100
    assert model.complete(LONG_PROMPT, SHORT).start.cached_tokens == 99
    assert model.engine.evaluated() == 100 + 3


@pytest.mark.parametrize("endings", [["", "", ""], ["111", "22", "3333"]])
def test_prompts_that_arrive_together_share_what_they_have_in_common(scripted, endings):
    model, prompts = scripted(None, draft="off"), [LONG_PROMPT + ending for ending in endings]
    results = [
        stream.result() for stream in together(model, *(partial(model.stream_complete, p, SHORT) for p in prompts))
    ]
    evaluated = sum(len(call.tokens) for call in model.engine.calls) - 3 * 5  # Less the replies.
    assert evaluated == 100 + (len("".join(endings)) or 1 + 1)
    assert evaluated == sum(result.prompt_tokens - result.start.cached_tokens for result in results)
    assert [result.text for result in results] == [scripted(None).complete(prompt, SHORT).text for prompt in prompts]


def test_prompts_that_arrive_together_finish_on_an_engine_that_cannot_truncate(scripted):
    model = scripted(None, chunk=8)
    model.engine.can_truncate = False
    prompts = [LONG_PROMPT[:length] + "-" * (200 - 2 * length) for length in (50, 60, 70)]
    streams = together(model, *(partial(model.stream_complete, prompt, SHORT) for prompt in prompts))
    assert [stream.result().text for stream in streams] == [scripted(None).complete(p, SHORT).text for p in prompts]


def test_a_shared_preamble_is_copied_and_evicts_no_chat(scripted):
    model = scripted(None, slots=2)
    model.complete(LONG_PROMPT, SHORT)
    assert model.complete(LONG_PROMPT[:20] + "123", SHORT).start.cached_tokens == 20
    assert model.complete(LONG_PROMPT + "123", SHORT).start.cached_tokens == 100


@pytest.mark.parametrize("slots", [1, 2, 8])
def test_choices_come_from_one_evaluation_however_many_slots(scripted, slots):
    model = scripted(None, slots=slots)
    texts = [choice.text for choice in model.complete(LONG_PROMPT, SHORT.replace(n=5)).choices]
    assert model.engine.evaluated() == 100
    assert len(set(texts)) == 5
    assert texts == [choice.text for choice in scripted(None).complete(LONG_PROMPT, SHORT.replace(n=5)).choices]


@pytest.mark.parametrize("can_truncate", [True, False])
def test_a_seed_gives_the_same_text_amid_any_traffic(scripted, can_truncate):
    chance = random.Random(5)
    extras = [{}, {"n": 3}, {"regex": "ab[a-z]cde[0-9]+"}, {"token_healing": True}, {"logprobs": 1}]
    extras += [{"banned_phrases": [a + b for a in "abcdef" for b in "abcdefghijklm"]}]
    requests = [(LONG_PROMPT[: chance.randint(1, 24)], SHORT.replace(**chance.choice(extras))) for _ in range(40)]
    expected = [scripted(None).complete(*request).choices for request in requests]
    requests += [(prompt + choices[0].text, SHORT) for (prompt, _), choices in zip(requests, expected, strict=True)]
    expected += [scripted(None).complete(*request).choices for request in requests[40:]]
    model = scripted(None, slots=3, chunk=8)
    model.engine.can_truncate = can_truncate
    order = chance.sample(range(80), 80)
    for index, stream in [(index, model.stream_complete(*requests[index])) for index in order]:
        assert [choice.tokens for choice in stream.result().choices] == [choice.tokens for choice in expected[index]]


def test_shared_passes_give_each_request_its_own_rows_amid_traffic_and_faults(scripted):
    def exact(**options):
        """Its logits depend on the tokens alone, however they were evaluated."""
        model = scripted(**options)
        model.engine.logits = lambda tokens: 4 * np.random.default_rng(tokens).random(len(model.tokenizer))
        return model

    def outcome(stream):
        result = stream.result()
        return result.start.prompt, [choice.tokens for choice in result.choices]

    chance, alone, model = random.Random(8), exact(), exact(slots=5, chunk=8)
    extras = [{}, {"n": 3}, {"regex": "ab[a-z]cde[0-9]+"}, {"regex": "[ab]cd[ef]gh", "logprobs": 1}, {"logprobs": 2}]
    requests = [(LONG_PROMPT[: chance.randint(1, 40)], SHORT.replace(**chance.choice(extras))) for _ in range(80)]
    expected = [outcome(alone.stream_complete(*request, echo=True)) for request in requests]
    model.engine.fault = lambda call: len(call.slots) > 2 and chance.random() < 0.1 and GenerationError("a fault")
    assert list(map(outcome, [model.stream_complete(*request, echo=True) for request in requests])) == expected
    assert any(call.kind == "prefill" and len(call.slots) > 2 for call in model.engine.calls)


def test_a_reply_serves_the_next_prompt(scripted):
    model = scripted("123456")
    model.complete(LONG_PROMPT, SHORT)
    assert model.complete(LONG_PROMPT + "123456>>", SHORT).start.cached_tokens == 105


@pytest.mark.parametrize("prompt", ["abc", LONG_PROMPT])
def test_cancelling_frees_every_slot_in_one_step(prompt):
    manual = Manual(chunk=4, slots=2)
    running, _ = manual.add(prompt, Knobs(n=4))
    manual.step(3)
    queued, events = manual.add("abc")
    running.cancel()
    queued.cancel()
    manual.engine.calls.clear()
    assert not manual.scheduler.step()
    assert (len(manual.scheduler.running), manual.engine.calls, events) == (0, [], [])


@pytest.mark.parametrize("kind", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("error", "message"), [(GenerationError("the KV cache is full"), "KV cache"), (OSError("/secret"), "with OSError;")]
)
def test_an_engine_fault_fails_only_the_request_concerned(scripted, kind, error, message):
    model, good = scripted(None), SHORT.replace(banned_tokens=[ord("!")])
    expected = model.complete("good", good).text
    model.engine.fault = lambda call: call.kind == kind and ord("!") in call.tokens and error
    bad, other = together(
        model,
        lambda: model.stream_complete("bad!", Knobs(allowed_tokens=[ord("!")], n=2)),
        lambda: model.stream_complete("good", good),
    )
    with pytest.raises(GenerationError, match=message):
        bad.result()
    assert other.result().text == model.complete("good", good).text == expected


def test_a_fault_in_a_shared_pass_spares_the_other_prompts_and_replies(scripted):
    manual = Manual()
    manual.engine.fault = lambda call: ord("?") in call.tokens and GenerationError("a fault")
    knobs = SHORT.replace(banned_tokens=[ord("?")])
    _, replying = manual.add("first", knobs)
    manual.step()
    (_, bad), (_, good) = manual.add("bad?"), manual.add("good", knobs)
    manual.step(7)
    assert any(len(call.slots) == 3 and ord("?") in call.tokens for call in manual.engine.calls)
    assert list(map(str, bad)) == ["a fault"]
    for prompt, events in (("first", replying), ("good", good)):
        assert Result.of(events[:-1]).text == scripted(None).complete(prompt, knobs).text


def test_nan_logits_and_an_empty_mask_fail_one_request(scripted):
    model = scripted()
    model.engine.logits = lambda tokens: np.full(len(model.tokenizer), np.nan if tokens[0] == 0 and tokens[3:] else 0)
    nan, masked, good = together(
        model,
        lambda: model.stream_complete([0, 1], Knobs(allowed_tokens=[1])),
        lambda: model.stream_complete("a", Knobs(regex="ab", banned_tokens=list(b"b"))),
        lambda: model.stream_complete("a", SHORT.replace(ignore_eos=True)),
    )
    with pytest.raises(SamplingError, match="NaN"):
        nan.result()
    with pytest.raises(SamplingError):
        masked.result()
    assert good.result().output_tokens == 6


def test_random_faults_never_change_another_requests_text(scripted):
    chance, model = random.Random(2), scripted(None, chunk=8)
    requests = [(LONG_PROMPT[: 2 + index % 30], SHORT.replace(seed=index, n=1 + index % 3)) for index in range(80)]
    expected = [[choice.text for choice in model.complete(*request).choices] for request in requests]
    model.engine.fault = lambda call: chance.random() < 0.04 and GenerationError("a fault")
    served = 0
    for stream, texts in zip([model.stream_complete(*request) for request in requests], expected, strict=True):
        try:
            assert [choice.text for choice in stream.result().choices] == texts
            served += 1
        except TrimtabError as error:
            assert str(error) == "a fault"
    assert 20 < served < 80
    eventually(lambda: len(model.worker.scheduler.running) == 0)


def test_a_failing_reader_fails_alone(scripted):
    model = scripted()
    model.worker.submit([Job(model.planner.plan(Request(">")), lambda event: 1 / 0)])
    assert model.complete(">").text == "Hello there"


def test_cancelled_requests_do_not_count_as_waiting(scripted):
    model = scripted(slots=1)
    with model.engine.held():
        running = model.stream_complete(">")
        assert model.engine.waiting.wait(30)
        cancelled, queued = model.stream_complete(">"), model.stream_complete(">")
        assert model.worker.waiting == 2
        cancelled.close()
        assert model.worker.waiting == 1
    assert running.result().text == queued.result().text == "Hello there"
