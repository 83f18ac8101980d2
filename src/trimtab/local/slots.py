"""The engine's slots, and what each still holds that a later prompt can reuse.

An isolated request (see `Plan.isolated`) must get the logits that it would get on an empty engine. So its prompt is
evaluated in chunks that end at multiples of the engine's, and it reuses only whole chunks that were evaluated so.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from rapidfuzz.distance import Prefix

from trimtab.local.cache_identity import CacheIdentity
from trimtab.local.engines.protocol import CheckpointingEngine, Engine, Run
from trimtab.local.plan import Plan

_WORTH_COPYING = 8  # Tokens. A copy costs about as much as evaluating one or two.
# For a model that can go back only to a checkpoint. A chat's next turn may differ from this one in the last few
# tokens, which open the assistant's reply.
_PROMPT_TAIL = 16
_CHECKPOINT_INTERVAL = 512


@dataclass(eq=False)
class Slot:
    index: int
    tokens: list[int] = field(default_factory=list)  # Those that the engine holds.
    identity: CacheIdentity = field(default_factory=CacheIdentity)
    isolated_length: int = 0  # How many of the first tokens were evaluated as an isolated request's prompt.
    planned_checkpoints: list[int] = field(default_factory=list)  # Lengths, in order.
    busy: bool = False
    last_used: int = 0

    @property
    def length(self) -> int:
        return len(self.tokens)

    def append(self, tokens: Sequence[int], plan: Plan) -> None:
        """The engine has evaluated these tokens for that plan."""
        self.tokens += tokens
        if plan.isolated and self.length <= len(plan.prompt):
            self.isolated_length = self.length

    def after(self, tokens: Sequence[int], plan: Plan) -> Slot:
        """A copy, as it will be once they are appended."""
        later = replace(self, tokens=self.tokens.copy())
        later.append(tokens, plan)
        return later

    def discard(self) -> None:
        self.tokens = []
        self.isolated_length = 0


def common_length(left: Sequence[int], right: Sequence[int]) -> int:
    return Prefix.similarity(left, right)


class Slots:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._clock = itertools.count(1)
        self._slots = [Slot(index) for index in range(engine.slots)]
        self._checkpointing = cast(CheckpointingEngine, engine) if engine.runtime.checkpoints else None
        self._truncates = True  # Until the engine has had to drop more than it was asked to.

    @property
    def chunk(self) -> int:
        return self._engine.chunk

    def take(self, plan: Plan, reusable: int) -> Slot:
        """A free slot that holds as much as any does of the prompt's first `reusable` tokens, and nothing else."""
        lengths = {slot: self._shared(slot, plan, reusable) for slot in self._slots}
        free = [slot for slot in self._slots if not slot.busy]
        # A slot that is mostly this prompt, else the stalest: a shared preamble must not evict a whole chat.
        mostly = [slot for slot in free if 2 * lengths[slot] > slot.length]
        slot = max(mostly, key=lengths.__getitem__) if mostly else min(free, key=lambda slot: slot.last_used)
        usable = {each: self._surely_kept(each, length) for each, length in lengths.items()}
        source = max(usable, key=usable.__getitem__)
        saves_a_pass = usable[source] == len(plan.prompt) > usable[slot]
        if not (saves_a_pass or usable[source] >= usable[slot] + _WORTH_COPYING):
            source = slot
        self._fill(slot, source, plan, lengths[source])
        slot.busy = True
        if self._checkpointing:
            places = self._checkpoint_places(plan, branch=max(lengths.values()))
            slot.planned_checkpoints = sorted(place for place in places if place > slot.length)
        return slot

    def release(self, slot: Slot) -> None:
        slot.busy = False
        slot.last_used = next(self._clock)

    def catch_up(self, slot: Slot, plan: Plan, reusable: int, coming: Iterable[Slot]) -> bool:
        """Copy what another slot has evaluated of the prompt meanwhile, as when like prompts arrive together.

        `coming` are other slots as they are about to be. Returns False if it is better to wait for one of them.
        """
        lengths = {each: self._shared(each, plan, reusable) for each in self._slots}
        source = max(lengths, key=lengths.__getitem__)
        soon = max((self._shared(each, plan, reusable) for each in coming), default=0)
        if self._truncates and max(lengths[source], soon) >= slot.length + _WORTH_COPYING:
            if soon > lengths[source]:
                return False
            self._fill(slot, source, plan, lengths[source])
        return True

    def next_chunk(self, slot: Slot, plan: Plan) -> int:
        """The most tokens of the prompt that the slot's next pass may take."""
        ends = [len(plan.prompt), slot.length + self.chunk, *slot.planned_checkpoints]
        return min(end for end in ends if end > slot.length) - slot.length

    def save_if_due(self, slot: Slot) -> None:
        """Call it before each pass that the slot takes part in."""
        if self._checkpointing and slot.planned_checkpoints and slot.planned_checkpoints[0] <= slot.length:
            slot.planned_checkpoints = [place for place in slot.planned_checkpoints if place > slot.length]
            self._checkpointing.checkpoint(slot.index)

    def rewind(self, slot: Slot, plan: Plan, length: int) -> None:
        """Where the engine cannot cut the slot to this length, what it drops besides is evaluated again."""
        if slot.length <= length:
            return
        tokens = slot.tokens
        self._fill(slot, slot, plan, length)
        if slot.length == length:
            return
        while slot.length < length:
            start = slot.length
            end = min(start + self.chunk, length)
            if plan.isolated:  # In the passes that it had: the prompt's chunks, and then each token alone.
                end = max(min(end, len(plan.prompt)), start + 1)
            self._engine.evaluate([Run(slot.index, start, tokens[start:end])])
            slot.append(tokens[start:end], plan)
        if self._checkpointing:
            self._checkpointing.checkpoint(slot.index)

    def _shared(self, slot: Slot, plan: Plan, reusable: int) -> int:
        """How many of the slot's tokens may serve the plan's prompt."""
        allowed = slot.identity.shared_length(plan.cache_identity)
        length = min(common_length(slot.tokens, plan.prompt), allowed, reusable)
        if not plan.isolated or length == slot.isolated_length == len(plan.prompt):
            return length
        return self._whole_chunks(min(length, slot.isolated_length))

    def _whole_chunks(self, length: int) -> int:
        return length - length % self.chunk

    def _surely_kept(self, slot: Slot, length: int) -> int:
        """How many tokens remain, at the least, of a slot that is cut to this length."""
        if self._checkpointing and length < slot.length:
            return self._checkpointing.checkpoint_within(slot.index, length)
        return length

    def _checkpoint_places(self, plan: Plan, branch: int) -> set[int]:
        """Where this prompt has branched off, the next may too, as after a system message that they share."""
        places = {branch, len(plan.prompt) - _PROMPT_TAIL}
        places.update(range(_CHECKPOINT_INTERVAL, self._engine.context, _CHECKPOINT_INTERVAL))
        return {*map(self._whole_chunks, places), len(plan.prompt)} if plan.isolated else places

    def _fill(self, slot: Slot, source: Slot, plan: Plan, length: int) -> None:
        """Leave in `slot` just the first `length` tokens of `source`, or as many of them as the engine can keep."""
        tokens = source.tokens
        isolated_length = source.isolated_length
        slot.discard()  # True whatever fails below.
        slot.identity = plan.cache_identity
        if source is not slot:
            self._engine.copy(source.index, slot.index)
        kept = self._engine.truncate(slot.index, length)
        slot.tokens = tokens[:kept]
        slot.isolated_length = isolated_length if kept >= isolated_length else self._whole_chunks(kept)
        if kept < length:
            self._truncates = False
