"""For each knob, a setting whose outcome is all but certain, and controls which show that it would have been seen."""

from __future__ import annotations

import asyncio
import json
import random
import re
from contextlib import suppress
from dataclasses import replace
from string import ascii_lowercase
from typing import Any

from trimtab.apis.body import Json
from trimtab.cli.probe.client import ProbeClient, ProbeReply, RefusedError
from trimtab.cli.probe.findings import Finding
from trimtab.cli.probe.trials import HOT, Experiment, Outcome, Trial, VoidTrialError, require

# Length limits, in tokens.
_SHORT = 6
_MEDIUM = 16
_LONG = 32
_LONGEST = 64  # Only before an accusation.
_COOL = 0.3  # Some cuts, such as top-a, find nothing to cut until one token stands out.
_SCALDING = 100  # A temperature at which all tokens are about as likely.
_LOAD = 4  # Requests at once.

_CONTROL_WORDS = 100
_WORDS_PAST = 64
_COMMON_CONTEXT = 4096  # Tried where the real one is not known, or costs too much.


def _part_at_once(first: ProbeReply, second: ProbeReply) -> bool:
    """False for equal texts. Rounding and ties often move one of several tokens, so a later difference is void."""
    if first.text.split()[:1] != second.text.split()[:1]:
        return True
    require(first.text == second.text, "replies began alike and then parted, as rounding can make them")
    return False


async def _length_limit(trial: Trial) -> Outcome:
    reply = await trial.client.ask(trial.story, _SHORT)
    tokens = max(reply.output_tokens - reply.reasoning_tokens, len(reply.answer.split()) // 2)
    if tokens > 2 * _SHORT and not reply.reasoning:
        return Outcome("ignored", f"a limit of {_SHORT} tokens gave {tokens} or more", is_proof=True)
    require(reply.is_cut, "the replies ended by themselves")
    return Outcome("honoured", "the reply was cut at the limit")


async def _temperature(trial: Trial) -> Outcome:
    greedy = await trial.greedy(trial.story, _SHORT)
    require(greedy.text, "the replies were empty")
    if _part_at_once(greedy, await trial.greedy(trial.story, _SHORT, take=1)):
        return Outcome("ignored", "at 0, two replies to one request differed from their first word")
    for limit in (_SHORT, _LONGEST):
        greedy = await trial.greedy(trial.story, limit)
        if (await trial.sample(limit)).text != greedy.text:
            return Outcome("honoured", "0 gave the same text twice, and a high value another")
    require(greedy.is_cut and not greedy.reasoning, "the model was too sure of its replies")
    return Outcome("ignored", f"a high value gave the same {_LONGEST} tokens as 0")


def _leaves_the_best(**knobs: Any) -> Experiment:
    async def experiment(trial: Trial) -> Outcome:
        greedy = await trial.unsure(_SHORT)
        if _part_at_once(greedy, await trial.sample(_SHORT, **knobs)):
            return Outcome("ignored", f"{_shown(knobs)} should leave only the best token, and another was drawn")
        return Outcome("honoured", f"{_shown(knobs)} made sampling give the greedy text")

    return experiment


def _follows_temperature(**knobs: Any) -> Experiment:
    """After so high a temperature this cut leaves many tokens, and before it only the best."""

    async def experiment(trial: Trial) -> Outcome:
        greedy = await trial.unsure(_SHORT)
        require((await trial.sample(_SHORT, 1, **knobs)).text == greedy.text, "the cut left several tokens even at 1")
        if (await trial.sample(_SHORT, _SCALDING, top_k=1000, **knobs)).text != greedy.text:  # Over a server's top-k.
            return Outcome("honoured", "it cuts after the temperature")
        texts = {(await trial.sample(_SHORT, heat, seed=trial.seed)).text for heat in (2, _SCALDING)}
        require(len(texts) == 2, "the server seems to cap the temperature")
        return Outcome("other_meaning", f"it cuts before the temperature: {_SCALDING} did not widen {_shown(knobs)}")

    return experiment


async def _seed(trial: Trial) -> Outcome:
    """The control goes first, so that both replies that are compared find their prompt in the cache."""
    other = await trial.sample(_SHORT, 1, seed=trial.seed + 1)
    first, second = [await trial.sample(_SHORT, 1, seed=trial.seed, take=take) for take in range(2)]
    if _part_at_once(first, second):
        return Outcome("ignored", "two replies with one seed differed from their first word")
    require(first.text != other.text, "another seed gave the same reply")
    return Outcome("honoured", "one seed gave the same text twice, and another seed did not")


def _moves_seeded_text(**knobs: Any) -> Experiment:
    async def experiment(trial: Trial) -> Outcome:
        for temperature in (HOT, _COOL):
            seeded = await trial.seeded(_MEDIUM, temperature)
            if (await trial.sample(_MEDIUM, temperature, seed=trial.seed, **knobs)).text != seeded.text:
                return Outcome("honoured", f"{_shown(knobs)} changed a seed's text")
        greedy = await trial.unsure(_SHORT)
        require(not (await trial.seeded(_MEDIUM)).text.startswith(greedy.text), "sampling gave the greedy reply")
        return Outcome("ignored", f"{_shown(knobs)} left a seed's text as it was")

    return experiment


def _penalises(knob: str, against: float, towards: float) -> Experiment:
    async def experiment(trial: Trial) -> Outcome:
        for limit, value in ((_MEDIUM, against), (_MEDIUM, towards), (_LONGEST, against), (_LONGEST, towards)):
            greedy = await trial.steady(trial.story, limit)
            if (await trial.greedy(trial.story, limit, **{knob: value})).text != greedy.text:
                return Outcome("honoured", "it changed the greedy text")
        words = greedy.text.split()
        require(len(words) - len(set(words)) >= 4, "the replies repeated too few words")
        await trial.unsure(_SHORT)
        return Outcome("ignored", f"neither {against} nor {towards} changed a greedy text that repeats words")

    return experiment


async def _moves_first_token(trial: Trial, knob: str, *values: float) -> bool:
    """Only a penalty that sees the prompt can. This one has a word to push forward, and likely ones to hold back."""
    # A model may be too sure of how it opens one of these.
    task = trial.story if trial.seed % 2 else f"Write a {trial.form} about the {trial.subject}."
    prompt = f"{'so ' * 20}\nThe\nIn\nOnce\nA\n{task}"
    greedy = await trial.steady(prompt, 1)
    for value in values:
        if (await trial.greedy(prompt, 1, **{knob: value})).text != greedy.text:
            return True
    return False


_COUNTS_PROMPT = Outcome("other_meaning", "it counts the prompt's tokens too: it changed a reply's first token")
_SPARES_PROMPT = Outcome("honoured", "it left a reply's first token alone")


async def _frequency_scope(trial: Trial) -> Outcome:
    return _COUNTS_PROMPT if await _moves_first_token(trial, "frequency_penalty", -2) else _SPARES_PROMPT


async def _presence_scope(trial: Trial) -> Outcome:
    """It is too weak to move every token, so where its sibling counts the prompt, no change is no evidence."""
    if await _moves_first_token(trial, "presence_penalty", 2, -2):
        return _COUNTS_PROMPT
    require(await _frequency_scope(trial) == _SPARES_PROMPT, "frequency_penalty counts the prompt, and this may too")
    return _SPARES_PROMPT


async def _repetition_scope(trial: Trial) -> Outcome:
    if await _moves_first_token(trial, "repetition_penalty", 0.1, 2):
        return Outcome("honoured", "it sees the prompt")
    return Outcome("other_meaning", "it passes over the prompt: neither 0.1 nor 2 changed a reply's first token")


def _breaks_loop(**knobs: Any) -> Experiment:
    async def experiment(trial: Trial) -> Outcome:
        prompt = "Continue this exactly:" + f" the {trial.subject} ran," * 4
        greedy = await trial.steady(prompt, _LONG)
        if (await trial.greedy(prompt, _LONG, **knobs)).text != greedy.text:
            return Outcome("honoured", f"{_shown(knobs)} changed a greedy text that repeats")
        require(greedy.text.count(f"{trial.subject} ran,") > 1, "the model would not repeat itself")
        return Outcome("ignored", f"{_shown(knobs)} let a greedy text repeat itself")

    return experiment


def _forces_token(knob: str) -> Experiment:
    async def experiment(trial: Trial) -> Outcome:
        token = 70 + trial.seed % 20  # Every vocabulary has these, and in most they are letters.
        greedy = await trial.steady(trial.story, _SHORT)
        forced = await trial.greedy(trial.story, _SHORT, **{knob: {token: 100} if knob == "logit_bias" else [token]})
        if forced.text == greedy.text:
            return Outcome("ignored", "forcing one token left the greedy text as it was")
        return Outcome("honoured", "forcing one token changed the greedy text")

    return experiment


async def _inner_word(trial: Trial) -> tuple[str, str]:
    """The greedy answer, and a word that first comes inside it."""
    answer = (await trial.steady(trial.story, _MEDIUM)).answer
    for word in re.finditer(r"(?<=\S )\w{3,}(?= \w)", answer):
        if answer.index(word[0]) == word.start():
            return answer, word[0]
    raise VoidTrialError("the answers were too short")


async def _stop(trial: Trial) -> Outcome:
    answer, word = await _inner_word(trial)
    stopped = await trial.greedy(trial.story, _MEDIUM, stop=[word])
    before, found, after = stopped.answer.partition(word)
    if after.strip():
        return Outcome("ignored", "the text went on past the stop", is_proof=True)
    require(before.strip() == answer.partition(word)[0].strip(), "greedy replies did not repeat")
    if found:
        return Outcome("other_meaning", "the stop's own text was left in the reply", is_proof=True)
    return Outcome("honoured", "the text ended before the stop")


async def _banned_phrases(trial: Trial) -> Outcome:
    answer, word = await _inner_word(trial)
    if (await trial.greedy(trial.story, _MEDIUM, banned_phrases=[word])).answer == answer:
        return Outcome("ignored", "banning a word of the greedy text left it there")
    return Outcome("honoured", "banning a word of the greedy text changed it")


def _outlasts_end(**knobs: Any) -> Experiment:
    async def experiment(trial: Trial) -> Outcome:
        tokens = (await trial.steady(trial.question, _MEDIUM)).output_tokens
        require(0 < tokens < _MEDIUM - 2, "no reply was seen to end early")
        if (await trial.greedy(trial.question, _MEDIUM, **knobs)).output_tokens > tokens:
            return Outcome("honoured", f"{_shown(knobs)} made a short reply go on")
        return Outcome("ignored", f"{_shown(knobs)} let a short reply end where it did")

    return experiment


async def _choices(trial: Trial) -> Outcome:
    if (await trial.sample(2, n=2)).choices == 2:
        return Outcome("honoured", "n=2 gave two choices")
    return Outcome("ignored", "n=2 did not give two choices", is_proof=True)


async def _logprobs(trial: Trial) -> Outcome:
    reply = await trial.client.ask(trial.story, 2, logprobs=2)
    if reply.has_logprobs:
        return Outcome("honoured", "the reply had log probabilities")
    require(reply.answer.strip(), "the answers were empty")
    return Outcome("ignored", "the reply had no log probabilities", is_proof=True)


def _constrains(knob: str) -> Experiment:
    """The constraint allows one reply, and the prompt asks for another."""

    async def experiment(trial: Trial) -> Outcome:
        word = trial.subject.split()[-1]
        properties = {"a": {"type": "string", "enum": [word]}}
        schema = {"type": "object", "properties": properties, "required": ["a"], "additionalProperties": False}
        constraints: Json = {"json_schema": schema, "regex": word, "grammar": f'root ::= "{word}"', "choice": [word]}
        reply = await trial.client.ask(trial.question, _LONG, **{knob: constraints[knob]})
        with suppress(ValueError):
            if json.loads(reply.answer) == {"a": word} if knob == "json_schema" else reply.answer.strip() == word:
                return Outcome("honoured", "it was enforced against the prompt")
        require(reply.answer.strip() and not reply.is_cut, "no answer was finished")
        return Outcome("ignored", "a finished reply broke it", is_proof=True)

    return experiment


async def _seed_under_load(trial: Trial) -> Outcome:
    """The prompt is long and new, since how it is cut into batches moves the logits too."""
    trial = replace(trial, subject=" and the ".join([trial.subject] * 16))
    others = (trial.client.ask(f"Count from {trial.seed % 999 + start}.", _MEDIUM) for start in range(_LOAD - 1))
    *_, loaded = await asyncio.gather(*others, trial.sample(_MEDIUM, seed=trial.seed, take=2))
    if loaded.text == (await trial.seeded(_MEDIUM)).text:
        return Outcome("passed", f"a seed gave the same text alone as among {_LOAD} requests at once")
    return Outcome("failed", f"a seed that repeats alone gave another text among {_LOAD} requests", is_proof=True)


async def _stream(trial: Trial) -> Outcome:
    plain = await trial.steady(trial.story, _MEDIUM)
    streamed = await trial.greedy(trial.story, _MEDIUM, stream=True)
    if streamed.text == plain.text:
        return Outcome("passed", "the stream's text was the plain reply's")
    for first, stream in ((streamed, True), (plain, False)):
        again = await trial.greedy(trial.story, _MEDIUM, stream=stream, take=2)
        require(again.text == first.text, "greedy replies did not repeat")
    return Outcome("failed", "the stream's text was not the plain reply's")


async def check_long_prompt(client: ProbeClient) -> Finding:
    """Whether a prompt past the context is cut without a word. The server's own count tells: a word is a token or more.

    It has one trial, since that is costly and rounding has no part in it.
    """
    counts = (await client.ask(_letters(_CONTROL_WORDS), 1)).prompt_tokens >= _CONTROL_WORDS
    context = (await client.upstream.describe(client.model)).context  # Ollama tells only once the model is loaded.
    prompt = _letters((context or _COMMON_CONTEXT) + _WORDS_PAST)
    if not client.can_afford(prompt, 1):
        prompt = _letters(_COMMON_CONTEXT + _WORDS_PAST)
    words = len(prompt.split())
    try:
        tokens = (await client.ask(prompt, 1)).prompt_tokens
    except RefusedError as error:
        return Finding("passed", f"for a prompt of {words} words, {error}")
    if not (counts and tokens):
        return Finding("unknown", "the server does not count a prompt's tokens")
    if tokens < words:
        return Finding("failed", f"a prompt of {words} words was cut to {tokens} tokens, with no error")
    return Finding("unknown", f"a prompt of {words} words was read whole, and no longer one was tried")


def _letters(words: int) -> str:
    """Fresh each time, since some servers leave what they have cached out of the count."""
    return " ".join(random.choices(ascii_lowercase, k=words))


def _shown(knobs: Json) -> str:
    return " with ".join(f"{knob}={value}" for knob, value in knobs.items())


# In the order in which they run, so that a small budget goes to those that most people use.
KNOB_EXPERIMENTS: dict[str, Experiment] = {
    "max_output_tokens": _length_limit,
    "temperature": _temperature,
    "top_p": _leaves_the_best(top_p=0.001),
    "top_k": _leaves_the_best(top_k=1),
    "min_p": _leaves_the_best(min_p=0.999),
    "seed": _seed,
    "stop": _stop,
    "json_schema": _constrains("json_schema"),
    "repetition_penalty": _penalises("repetition_penalty", 2, 0.5),
    "frequency_penalty": _penalises("frequency_penalty", 2, -2),
    "presence_penalty": _penalises("presence_penalty", 2, -2),
    "logit_bias": _forces_token("logit_bias"),
    "logprobs": _logprobs,
    "n": _choices,
    "typical_p": _moves_seeded_text(typical_p=0.001),
    "top_n_sigma": _leaves_the_best(top_n_sigma=1e-5),
    "tail_free_z": _leaves_the_best(tail_free_z=0.001),
    "epsilon_cutoff": _leaves_the_best(epsilon_cutoff=0.999),
    "top_a": _moves_seeded_text(top_a=1),
    "eta_cutoff": _moves_seeded_text(eta_cutoff=0.999),
    "xtc_probability": _moves_seeded_text(xtc_probability=1, xtc_threshold=0.01),
    "mirostat": _moves_seeded_text(mirostat=2, mirostat_tau=0.1),
    "dynatemp_range": _moves_seeded_text(dynatemp_range=1.4),
    "smoothing_factor": _moves_seeded_text(smoothing_factor=10),
    "dry_multiplier": _breaks_loop(dry_multiplier=100),
    "no_repeat_ngram_size": _breaks_loop(no_repeat_ngram_size=2),
    "banned_phrases": _banned_phrases,
    "allowed_tokens": _forces_token("allowed_tokens"),
    "min_output_tokens": _outlasts_end(min_output_tokens=_MEDIUM),
    "ignore_eos": _outlasts_end(ignore_eos=True),
    **{knob: _constrains(knob) for knob in ("regex", "grammar", "choice")},
}
# For a knob that acts: whether it means what it does here.
MEANING_EXPERIMENTS: dict[str, Experiment] = {
    "top_p": _follows_temperature(top_p=0.06),
    "min_p": _follows_temperature(min_p=0.97),
    "repetition_penalty": _repetition_scope,
    "frequency_penalty": _frequency_scope,
    "presence_penalty": _presence_scope,
}
CHECK_EXPERIMENTS: dict[str, Experiment] = {"stream": _stream, "seed_under_load": _seed_under_load}
