"""Drafts change the speed, and nothing else."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.conftest import SMOL
from tests.engines import tiny
from tests.generation.conftest import HI
from tests.scripted import THINKING_CHATML, ScriptedEngine, small_tokenizer
from trimtab import Knobs, ModelError, RequestError, TrimtabError, load, register_step
from trimtab.core.callers import Caller
from trimtab.core.events import Drafts
from trimtab.core.request import Request
from trimtab.errors import WeightsChangedError
from trimtab.knobs.steps import CUSTOM_STEPS
from trimtab.local.drafts import drafter, lookup
from trimtab.local.drafts.lookup import Corpus
from trimtab.local.drafts.policy import Offer, PassCosts, SearchBudget, draft_lengths
from trimtab.local.drafts.speculation import Speculation
from trimtab.local.engines.costs import ON_CPU, ON_GPU

LETTERS = list(b'abcd "{}:,[]1')
RECORD = {"type": "object", "properties": {"abc": {"type": "string", "maxLength": 9}, "dd": {"enum": ["aab", "bba"]}}}
RECORD |= {"required": ["abc", "dd"], "additionalProperties": False}
SAMPLING = [
    {"temperature": 0},
    {"temperature": 0.5, "top_p": 0.9},
    {"mirostat": 2, "mirostat_tau": 2},
    {"mirostat": 1},
    {"dry_multiplier": 0.8, "dry_sequence_breakers": ["a b"]},
    {"repetition_penalty": 1.2, "presence_penalty": 0.3},
    {"xtc_probability": 0.5, "min_p": 0.05},
    {"no_repeat_ngram_size": 5},
]
TEXT = [
    {},
    {"stop": ["cab", "d d"]},
    {"stop_token_ids": [ord("1")], "min_output_tokens": 9},
    {"banned_phrases": ["aba", "cc", "b a", "dab"]},
    {"regex": "([ab]{1,3}cdc:[a-d ]+,){2,}"},
    {"json_schema": RECORD},
    {"json_schema": {"type": "array", "items": {"enum": ["a", "b", "ab"]}, "uniqueItems": True, "minItems": 3}},
    {"choice": ["abcd abcd", "abcd dcba", "b"]},
    {"token_healing": True},
]
REPORTS = [{}, {}, {"logprobs": 2}, {"logprobs": 1, "logprobs_mode": "processed"}, {"n": 3}, {"trace": 2}]
PASSAGE = " ".join(f"w{number * 37 % 101}" for number in range(40))


def repetitive(engine, salt=0):
    """Logits that mostly follow the last token, so that texts repeat themselves, and partly the whole history."""

    def logits(tokens):
        row = np.full(len(engine.tokenizer), -9.0)
        row[LETTERS] = 6 * np.random.default_rng(tokens[-1]).random(len(LETTERS))
        return row + np.random.default_rng([salt, *tokens]).random(len(row))

    engine.logits = logits
    return engine


def random_requests(seed, count):
    chance = random.Random(seed)
    for _ in range(count):
        values = chance.choice(SAMPLING) | chance.choice(TEXT) | chance.choice(REPORTS)
        knobs = Knobs(seed=chance.randrange(999), max_tokens=chance.randint(10, 50), **values)
        if chance.random() < 0.3 and not knobs.token_healing:
            yield HI, knobs.replace(reasoning_budget_tokens=chance.randint(1, 12), reasoning_temperature=0.3)
        else:
            yield "".join(chance.choices("abcd ", k=chance.randint(1, 40))), knobs


def start(model, prompt, knobs):
    return model.stream_complete(prompt, knobs) if isinstance(prompt, str) else model.stream_chat(prompt, knobs)


def outcome(stream):
    """All that a caller gets, but for times and the counts of drafts."""
    try:
        result = stream.result()
    except TrimtabError as error:
        return str(error)
    choices = [replace(each, finish=replace(each.finish, seconds=0, drafts=Drafts())) for each in result.choices]
    return result.prompt_tokens, choices


def counts(result):
    return result.choices[0].finish.drafts


@pytest.fixture
def counted(monkeypatch):
    """Each finished choice's drafted and accepted tokens."""
    seen, finish = [], drafter.Drafter.finish

    def record(self, speculation, event):
        seen.append((speculation.drafted, speculation.accepted))
        return finish(self, speculation, event)

    monkeypatch.setattr(drafter.Drafter, "finish", record)
    return seen


@pytest.fixture
def eager(monkeypatch):
    """A policy that needs no clock: every pass costs the same."""
    monkeypatch.setattr(PassCosts, "seconds", lambda self, rows: 1.0)


@pytest.mark.parametrize("source", ["lookup", "model", "right or wrong"])
@pytest.mark.parametrize("seed", range(2))
def test_any_request_gives_what_it_would_without_drafts(scripted, monkeypatch, counted, eager, source, seed):
    def model(draft):
        markers = {"chat_template": THINKING_CHATML, "reasoning_markers": ("<think>", "</think>")}
        made = scripted(None, context=96, draft=draft, **markers)
        repetitive(made.engine)
        return made

    chance, requests, truths = random.Random(seed), list(random_requests(seed, 40)), {}
    advance = Speculation.advance

    def remember(self, rows):
        advance(self, rows)
        truths[self.sequence.plan.seed, self.sequence.choice] = self.sequence.tokens

    def corrupted(self, choices):
        for choice in choices:
            sequence = choice.sequence
            truth = truths.get((sequence.plan.seed, sequence.choice), [])
            ahead = truth[sequence.evaluated + len(sequence.pending) :][: chance.randint(0, 7)]
            ahead = [chance.randrange(260) if chance.random() < 0.2 else token for token in [*ahead, 256]]
            choice.draft = ahead[: min(sequence.room_to_draft, 32 - len(sequence.pending))]

    with monkeypatch.context() as patch:
        patch.setattr(Speculation, "advance", remember)
        plain = model("off")
        expected = [outcome(start(plain, *request)) for request in requests]
    assert not any(drafted for drafted, _ in counted)
    if source == "right or wrong":
        monkeypatch.setattr(drafter.Drafter, "propose", corrupted)
    small = repetitive(ScriptedEngine(None, context=80), salt=1)
    drafting = model(small if source == "model" else "lookup")
    assert [outcome(stream) for stream in [start(drafting, *request) for request in requests]] == expected
    drafted, accepted = map(sum, zip(*counted, strict=True))
    assert drafted > accepted > 50


def test_the_real_model_rewrites_with_the_same_logprobs(smol, eager):
    prompt = "def area(width, height):\n    return width * height\n\n" * 2 + "def volume("
    knobs = Knobs(temperature=0.7, seed=2, max_tokens=24, logprobs=2)
    drafted = smol.complete(prompt, knobs)
    with load(SMOL, context=256, slots=1, threads=1, draft="off") as plain:
        assert plain.complete(prompt, knobs).tokens == drafted.tokens
    assert counts(drafted).accepted > 0


@pytest.mark.parametrize("options", [{"repeatable": False}, {"engine": "transformers"}])
def test_a_model_that_drafts_for_itself_is_nearly_always_right(tmp_path, monkeypatch, eager, options):
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path))
    folder = tiny.write_llama(tmp_path / "tiny")
    with load(folder, context=128, threads=1, draft=folder, **options) as model:
        drafts = counts(model.complete("the rain", Knobs(max_tokens=60, ignore_eos=True)))
    assert drafts.accepted > 40


@pytest.mark.parametrize("where", ["prompt", "prediction", "suffix", "file"])
def test_a_copy_with_edits_takes_few_passes(scripted, eager, where):
    reply = "@" + PASSAGE.replace("w10 ", "").replace("w84", "w84 added").replace("w13", "x13")
    model = scripted(reply, infill=True)
    result = {
        "prompt": lambda: model.complete(f"{PASSAGE}>"),
        "prediction": lambda: model.complete(">", prediction=PASSAGE),
        "suffix": lambda: model.infill(">", PASSAGE),
        "file": lambda: model.infill(">", "", files={"other.py": PASSAGE}),
    }[where]()
    assert result.text == reply
    assert counts(result).accepted > 0.75 * len(reply)


def test_earlier_replies_serve_their_own_caller_alone(scripted, eager):
    model = scripted("".join(map(chr, range(63, 123))))
    accepted = [counts(model._start(Request(">", caller=Caller(user=user))).result()).accepted for user in "aba"]
    assert accepted[:2] == [0, 0]
    assert accepted[2] > 50


def test_a_draft_keeps_to_the_grammar_and_takes_in_forced_tokens(scripted, eager):
    model = scripted("abcdefgh=forced;ijklmnop")
    result = model.complete(">", Knobs(regex="[a-z]{8}=forced;[a-z]+"), prediction="abcdefgh!ijklmnop")
    passes = [bytes(call.tokens) for call in model.engine.calls if call.tokens and max(call.tokens) < 256]
    assert result.text == "abcdefgh=forced;ijklmnop"
    assert not any(b"!" in tokens for tokens in passes)
    assert any(b"gh=forced;" in tokens for tokens in passes)


@pytest.mark.filterwarnings("ignore::trimtab.TrimtabWarning")
@pytest.mark.parametrize("draft", ["lookup", "off"])
def test_a_predictions_counts_follow_from_the_texts(scripted, draft):
    result = scripted("abcXefg", draft=draft).complete(">", prediction="abcdefghi")
    assert (counts(result).prediction_accepted, counts(result).prediction_rejected) == (6, 3)


def test_a_cache_that_cannot_rewind_is_named(tmp_path):
    path = tiny.write_gguf(tmp_path, "mamba")
    with pytest.raises(RequestError, match="cannot rewind"):
        load(path, context=64, threads=1, repeatable=False, draft="lookup")


def test_a_wrong_draft_model_is_named(scripted, tmp_path, monkeypatch):
    other = ScriptedEngine(tokenizer=small_tokenizer(words=[f"w{n}" for n in range(600)]))
    with pytest.raises(RequestError, match="another vocabulary"):
        scripted(draft=other)
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path))
    with pytest.raises(RequestError, match="draft='lokup'"):
        scripted(draft="lokup")
    with pytest.raises(ModelError, match='draft must be "lookup", "off", or a model'):
        load(tiny.write_llama(tmp_path / "tiny"), context=64, threads=1, draft=tmp_path / "missing.gguf")


def test_a_failing_draft_model_fails_no_request(scripted, eager, caplog):
    small = ScriptedEngine()
    small.fault = lambda call: call.tokens and OSError("broken")
    assert scripted(draft=small).complete(">").text == "Hello there"
    assert "Drafting failed" in caplog.text


def test_a_draft_model_whose_file_is_overwritten_is_given_up(scripted, eager, counted, caplog):
    small = ScriptedEngine()
    small.fault = lambda call: call.tokens and WeightsChangedError("small.gguf was overwritten")
    model = scripted("one two three", draft=small)
    assert [model.complete(">").text for _ in range(2)] == ["one two three"] * 2
    warned = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert warned == ["Drafting goes on without the draft model: small.gguf was overwritten."]
    assert sum(bool(call.tokens) for call in small.calls) == 1
    assert counted[-1][1] > 0  # Lookup still drafts, from the first reply.


def test_a_step_of_ones_own_is_called_once_for_each_token(scripted, eager):
    calls = []
    register_step("counting")(lambda logits, history: calls.append(len(history.output)))
    try:
        model = scripted("abcdefgh", draft=ScriptedEngine("abcdefgh"))
        model.complete(">", Knobs(order=["counting"]))
    finally:
        del CUSTOM_STEPS["counting"]
    assert calls == list(range(9))


def measured(seconds):
    costs = PassCosts(ON_CPU)
    for rows in (1, 2, 3, *range(4, 65, 4)):
        costs.record(rows, seconds(rows))
    return costs


def chances(each):
    return [each**length for length in range(1, 32)]


@pytest.mark.parametrize(
    ("seconds", "offer", "length"),
    [
        (lambda rows: 1, Offer(chances(0.99)), 31),
        (lambda rows: rows, Offer(chances(0.99)), 0),
        (lambda rows: max(1, rows / 4), Offer(chances(0.9)), 3),
        (lambda rows: 1 + rows / 4, Offer(chances(0.15)), 0),
        (lambda rows: 1, Offer(chances(0.7), token_seconds=0.8), 0),
    ],
)
def test_the_length_follows_the_cost_of_a_pass_and_the_chances(seconds, offer, length):
    assert draft_lengths([offer], 1, 128, measured(seconds)) == [length]


def test_under_load_rows_go_to_the_likeliest_and_nobody_waits_long():
    offers = [Offer(chances(0.999)), Offer(chances(0.3)), Offer([]), Offer([])]
    assert draft_lengths(offers, 4, 128, measured(lambda rows: 2 + rows / 4)) == [16, 0, 0, 0]


def test_a_size_that_was_slow_once_is_tried_again():
    costs = PassCosts(ON_CPU)
    costs.record(4, 100)
    for _ in range(30):
        costs.record(1, 1)
    assert costs.seconds(4) < 2


def test_a_gpu_takes_drafts_that_a_cpu_would_not():
    offers = [Offer(chances(0.6))] * 16
    assert draft_lengths(offers, 16, 512, PassCosts(ON_CPU)) == [0] * 16
    assert min(draft_lengths(offers, 16, 512, PassCosts(ON_GPU))) >= 2


@pytest.mark.parametrize(("spent", "saved", "share"), [(0.01, 0, 1), (1, 0, 0.02), (1, 0.9, 0.2), (1, 2, 1)])
def test_searching_takes_a_fiftieth_of_the_time_and_what_it_saves(spent, saved, share):
    budget, searches = SearchBudget(), 0
    for _ in range(1000):
        if budget.allows_search:
            searches += 1
            budget.record(spent=spent, saved=saved)
        budget.earn(pass_seconds=1)
    assert searches == pytest.approx(1000 * share, abs=1)


def test_a_lookup_that_has_rested_searches_twice_however_long_the_rest(monkeypatch):
    resting, searched = lookup.Lookup(Corpus(range(300)), Corpus(), Corpus()), []
    monkeypatch.setattr(
        lookup, "grams_of", lambda recent, real=lookup.grams_of: searched.append(recent) or real(recent)
    )
    resting.follow(list(range(1000, 1040)))
    assert [recent[-1] for recent in searched] == [1000, 1039]


def test_a_lookup_that_has_rested_finds_its_place():
    resting = lookup.Lookup(Corpus(range(300)), Corpus(), Corpus())
    resting.follow(list(range(100, 200)))
    assert (resting.cursor.match.guess, resting.cursor.match.length) == (200, 16)
    resting.follow([*range(500, 600), 500, 501])
    assert resting.cursor.match.guess == 502


def test_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(lookup, "_MOST_TOKENS", 50)
    corpus, replies = Corpus(range(500)), drafter.Drafter(ScriptedEngine())._replies_to
    for token in range(500, 1000):
        corpus.extend([token])
        replies(str(token))
    assert len(corpus.tokens) <= 100
    assert len(corpus._text) <= 100
    assert corpus.find((960, 961), lookup.grams_of((960, 961))).guess == 962
    assert replies.cache_info().currsize == 16
