"""A trial's prompts and controls, and the rule that makes a verdict of several trials."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple, TypeAlias

from trimtab.apis.body import Json
from trimtab.cli.endpoints import NoReplyError
from trimtab.cli.probe.client import ProbeClient, ProbeReply
from trimtab.cli.probe.findings import ACQUITTALS, Finding, Verdict

# Trials are a random walk. If each goes against an honest server with a chance p ≤ 1/4, as rounding may make it, the
# walk ever reaches a lead of 7 with a chance of (p / (1 - p))^7 ≤ 1/2187.
_LEAD_TO_ACCUSE = 7
_LEAD_TO_ACQUIT = 3
_SPARE_VOIDS = 4  # An experiment is given up when it has more void trials than these, and two for each that counted.
_MOST_TRIALS = 30
HOT = 1.5

_FORMS = ("story", "legend", "letter", "rumour", "fable", "report")
TRAITS = ("quiet", "greedy", "tiny", "proud", "lost", "golden", "clumsy", "ancient", "sleepy", "bold", "wet", "lucky")
THINGS = ("otter", "clock", "baker", "moth", "ship", "king", "goat", "lamp", "robot", "witch", "river", "spoon")


class VoidTrialError(Exception):
    """A control failed, so the trial shows nothing."""


def require(control: object, failure: str) -> None:
    if not control:
        raise VoidTrialError(failure)


class Outcome(NamedTuple):
    verdict: Verdict
    words: str
    is_proof: bool = False  # No rounding could bring it about, so one such accusation is enough.


@dataclass(frozen=True)
class Trial:
    """Each has prompts of its own, so that a near tie between two tokens misleads only one."""

    client: ProbeClient
    form: str
    subject: str
    seed: int

    @property
    def story(self) -> str:
        """Leaves the model unsure from the first token."""
        return f"Write a strange {self.form} about the {self.subject}. Begin with a rare word."

    @property
    def question(self) -> str:
        """Has a short answer."""
        return f"What is {self.seed % 7 + 2} + {self.seed % 89}? Answer with only the number, and no JSON."

    async def sample(self, limit: int, temperature: float = HOT, **more: Any) -> ProbeReply:
        """A story, at the server's own temperature if it takes none so high."""
        return await self.client.ask(self.story, limit, **await self._heat(temperature), **more)

    async def greedy(self, prompt: str, limit: int, **more: Any) -> ProbeReply:
        return await self.client.ask(prompt, limit, temperature=0, **more)

    async def steady(self, prompt: str, limit: int) -> ProbeReply:
        """The greedy reply, if the server gives it twice."""
        reply = await self.greedy(prompt, limit)
        require(reply.text, "the replies were empty")
        require((await self.greedy(prompt, limit, take=1)).text == reply.text, "greedy replies did not repeat")
        return reply

    async def unsure(self, limit: int) -> ProbeReply:
        """The steady story, if sampling twice leaves it."""
        greedy = await self.steady(self.story, limit)
        for take in range(2):
            require((await self.sample(limit, take=take)).text != greedy.text, "sampling gave the greedy reply")
        return greedy

    async def seeded(self, limit: int, temperature: float = HOT) -> ProbeReply:
        """A sampled story, if its seed gives it twice."""
        reply = await self.sample(limit, temperature, seed=self.seed)
        require(reply.text, "the replies were empty")
        again = await self.sample(limit, temperature, seed=self.seed, take=1)
        require(again.text == reply.text, "seeded replies did not repeat")
        return reply

    async def _heat(self, temperature: float) -> Json:
        return {"temperature": temperature} if await self.client.takes(temperature=HOT) else {}


Experiment: TypeAlias = Callable[[Trial], Awaitable[Outcome]]


def trials_for(client: ProbeClient, seed: int | None) -> list[Trial]:
    generator = random.Random(seed)
    subjects = generator.sample([f"{trait} {thing}" for trait, thing in product(TRAITS, THINGS)], _MOST_TRIALS)
    return [Trial(client, generator.choice(_FORMS), subject, generator.randrange(1, 2**30)) for subject in subjects]


async def judge(experiment: Experiment, trials: Iterable[Trial]) -> Finding:
    counts = Counter[Verdict]()
    voids = Counter[str]()
    for trial in trials:
        trial.client.exchanges.clear()
        try:
            outcome = await experiment(trial)
        except (VoidTrialError, NoReplyError) as error:
            voids[str(error)] += 1
            if voids.total() > _SPARE_VOIDS + 2 * counts.total():
                break
            continue
        counts[outcome.verdict] += 1
        if _settles(outcome, counts):
            share = f", in {counts[outcome.verdict]} of {counts.total()} trials" if counts.total() > 1 else ""
            return Finding(outcome.verdict, outcome.words + share, tuple(trial.client.exchanges))
    if voids.total() > counts.total():
        return Finding("unknown", voids.most_common(1)[0][0])
    return Finding("unknown", "the trials disagree: " + ", ".join(f"{n} {verdict}" for verdict, n in counts.items()))


def _settles(outcome: Outcome, counts: Counter[Verdict]) -> bool:
    lead = 2 * counts[outcome.verdict] - counts.total()
    if outcome.verdict in ACQUITTALS:
        return lead >= _LEAD_TO_ACQUIT
    return outcome.is_proof or lead >= _LEAD_TO_ACCUSE
