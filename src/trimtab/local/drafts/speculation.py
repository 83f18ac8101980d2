"""One choice's drafts: proposing them, and counting how many were right."""

from __future__ import annotations

from trimtab.errors import SamplingError
from trimtab.local.drafts.lookup import Acceptance, Lookup
from trimtab.local.drafts.model import DraftModel, accept_forced
from trimtab.local.drafts.policy import Offer
from trimtab.local.job import Job
from trimtab.local.sequence import Sequence
from trimtab.local.slots import common_length
from trimtab.sampling.native import Logits
from trimtab.sampling.sampler import Sampler

_LONGEST_DRAFT = 47  # With the token before it, a whole number of fours.
_LEAST_CHANCE = 0.12  # Not even a pass that waits for memory takes a row so cheaply.
_MODEL_PRIOR = 0.7


class Speculation:
    """A step is `offer`, then `take`, then `advance`. With neither of the first two, it has no draft."""

    def __init__(self, job: Job, sequence: Sequence, slot: int) -> None:
        self.job = job
        self.sequence = sequence
        self.lookup: Lookup | None = None  # Made at the first offer, so that the first token does not wait for it.
        self.draft: list[int] = []
        self.drafted = 0
        self.accepted = 0
        self._slot = slot
        self._followed = 0  # Tokens that the lookup has seen.
        self._looked_up: list[int] = []
        self._model: DraftModel | None = None  # If the latest offer is its.
        self._model_acceptance = Acceptance(_MODEL_PRIOR)

    def offer(self, lookup: Lookup, model: DraftModel | None) -> Offer:
        """From the source that is likelier to be right."""
        sequence = self.sequence
        pending = sequence.pending
        unseen = sequence.tokens[self._followed : sequence.evaluated]
        unseen += pending[max(self._followed - sequence.evaluated, 0) :]
        lookup.follow(unseen)
        self._followed += len(unseen)
        room = min(sequence.room_to_draft, _LONGEST_DRAFT)
        self._looked_up, chances = self._look_up(lookup, room)
        self._model = None
        chance = self._model_acceptance.chance
        # A step of the user's own may keep state, which a draw ahead would disturb.
        if model is None or sequence.sampler.has_custom_steps or (chances and chances[0] >= chance):
            return Offer(chances)
        self._model = model
        room = min(room, model.context - len(sequence.plan.prompt) - self._followed)
        chances = [chance**length for length in range(1, room + 1) if chance**length >= _LEAST_CHANCE]
        return Offer(chances, model.token_seconds)

    def take(self, length: int) -> None:
        sequence = self.sequence
        if self._model is None:
            self.draft = self._looked_up[:length]
        elif length:
            plan = sequence.plan
            text = plan.prompt_text + sequence.tokens[: sequence.evaluated] + sequence.pending
            self.draft = self._model.draft(self._slot, text, plan.cache_identity, sequence.fork_sampler(), length)
        else:
            self._model_acceptance.record(_MODEL_PRIOR)  # So that it is tried again after a bad spell.

    def advance(self, rows: Logits) -> None:
        """`rows` end with one for each token of the draft."""
        sequence = self.sequence
        draft = self.draft
        self.draft = []
        start = sequence.evaluated + len(sequence.pending)
        sequence.advance(rows, draft)
        self._followed = min(self._followed, sequence.evaluated)  # It may have taken tokens back.
        if draft:
            self._count(draft, common_length(draft, sequence.tokens[start:]))

    def _count(self, draft: list[int], right: int) -> None:
        self.drafted += len(draft)
        self.accepted += right
        if self._model:
            for _ in range(right):
                self._model_acceptance.record(True)
            if right < len(draft):
                self._model_acceptance.record(False)

    def _look_up(self, lookup: Lookup, room: int) -> tuple[list[int], list[float]]:
        """The guesses that the constraint allows, with what it forces after each, and their chances."""
        tokens: list[int] = []
        chances: list[float] = []
        cursor = lookup.cursor
        chance = 1.0
        sampler: Sampler | None = None
        while len(tokens) < room and cursor.match and (guess := cursor.match.guess) is not None:
            chance *= lookup.acceptance(cursor.match).chance
            if chance < _LEAST_CHANCE:
                break
            following = [guess]
            if self.sequence.sampler.is_constrained:
                sampler = sampler or self.sequence.fork_sampler()
                try:
                    sampler.accept(guess)
                    following += accept_forced(sampler)
                except SamplingError:
                    break
            for token in following:
                cursor = lookup.after(cursor, token)
            tokens += following
            chances += [chance] * len(following)
        return tokens[:room], chances[:room]
