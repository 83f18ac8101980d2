"""The engine's slots, and what each still holds that a later prompt can reuse. There may be more than can be busy.

An isolated request (see `Plan.isolated`) must get the logits that it would get on an empty engine. So its prompt is
evaluated in chunks that end at multiples of the engine's, and it reuses only whole chunks that were evaluated so.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from rapidfuzz.distance import Prefix

from trimtab.local.cache_identity import CacheIdentity
from trimtab.local.engines.protocol import CheckpointingEngine, Engine
from trimtab.local.plan import Plan

_WORTH_COPYING = 8  # Tokens. A copy costs about as much as evaluating one or two.
# For a model that can go back only to a checkpoint. A chat's next turn may differ from this one in the last few
# tokens, which open the assistant's reply.
_PROMPT_TAIL = 16
_CHECKPOINT_INTERVAL = 512
_REPLY_OPENING = 4  # The last tokens of a prompt that its next turn may lack, such as an empty pair of thinking tags.
_COMPARED_AT_ONCE = 256


@dataclass(eq=False)
class Slot:
    index: int
    tokens: list[int] = field(default_factory=list)  # Those that the engine holds.
    identity: CacheIdentity = field(default_factory=CacheIdentity)
    prompt_length: int = 0  # Of its latest request.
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


def common_length(left: list[int], right: list[int]) -> int:
    """A block at a time, since most texts differ early, and comparing lists is quicker than converting them."""
    start = 0
    end = _COMPARED_AT_ONCE
    while end < len(left) and left[start:end] == right[start:end]:
        start = end
        end += _COMPARED_AT_ONCE
    return start + Prefix.similarity(left[start:end], right[start:end])


class Slots:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._clock = itertools.count(1)
        self._slots = [Slot(index) for index in range(engine.sequences)]
        self._checkpointing = cast(CheckpointingEngine, engine) if engine.runtime.checkpoints else None
        self._surely_free = 0  # Cells. Only a pass takes any, so they need not be counted before each.
        self._truncates = True  # Until the engine has had to drop more than it was asked to.

    @property
    def chunk(self) -> int:
        return self._engine.chunk

    def take(self, plan: Plan, reusable: int) -> Slot:
        """A free slot that holds as much as any does of the prompt's first `reusable` tokens, and nothing else."""
        lengths = {slot: self._shared(slot, plan, reusable) for slot in self._slots}
        free = [slot for slot in self._slots if not slot.busy]
        own = [slot for slot in free if self._is_continued(slot, plan, lengths[slot])]
        slot = max(own, key=lengths.__getitem__) if own else min(free, key=lambda slot: slot.last_used)
        usable = {each: self._surely_kept(each, length) for each, length in lengths.items()}
        source = max(usable, key=usable.__getitem__)
        saves_a_pass = usable[source] == len(plan.prompt) > usable[slot]
        if not (saves_a_pass or usable[source] >= usable[slot] + _WORTH_COPYING):
            source = slot
        self._fill_for(plan, slot, source, lengths[source])
        slot.busy = True
        slot.last_used = next(self._clock)
        slot.prompt_length = len(plan.prompt)
        self._plan_checkpoints(slot, plan, branch=max(lengths.values()))
        return slot

    def release(self, slot: Slot) -> None:
        slot.busy = False
        slot.last_used = next(self._clock)

    def can_hold(self, lengths: Mapping[Slot, int]) -> bool:
        """Whether the pool has the cells for these slots to grow to these lengths, if all others give way."""
        if sum(lengths.values()) <= self._engine.cells:
            return True
        growth = sum(length - slot.length for slot, length in lengths.items())
        return self._engine.cells_held([slot.index for slot in lengths]) + growth <= self._engine.cells

    def make_room(self, cells: int, paused: Mapping[Slot, Plan]) -> bool:
        """Free so many cells, if that can be done: from the idle slots' ends, the stalest first, and then `paused`."""
        self._surely_free -= cells
        if self._surely_free >= 0 or not self._shortfall(cells):
            return True
        idle = sorted((slot for slot in self._slots if not slot.busy), key=lambda slot: slot.last_used)
        for slot in (*idle, *paused):
            while shortfall := self._shortfall(cells):
                self._fill(slot, slot, max(slot.length - max(shortfall, self.chunk), 0))
                if slot in paused:
                    self._plan_checkpoints(slot, paused[slot], branch=0)
                if not slot.length:
                    break
        return not self._shortfall(cells)

    def catch_up(self, slot: Slot, plan: Plan, reusable: int, coming: Iterable[Slot]) -> bool:
        """Copy what another slot has evaluated of the prompt meanwhile, as when like prompts arrive together.

        `coming` are other slots as they are about to be. Returns False if it is better to wait for one of them.
        """
        recent = [each for each in self._slots if each.busy or each.last_used > slot.last_used]
        lengths = {each: self._shared(each, plan, reusable) for each in recent}
        source = max(lengths, key=lengths.__getitem__)
        soon = max((self._shared(each, plan, reusable) for each in coming), default=0)
        if self._truncates and max(lengths[source], soon) >= slot.length + _WORTH_COPYING:
            if soon > lengths[source]:
                return False
            self._fill_for(plan, slot, source, lengths[source])
        return True

    def next_chunk(self, slot: Slot, plan: Plan, length: int) -> int:
        """The most tokens that the slot's next pass may take, on its way to this length."""
        if plan.isolated and slot.length >= len(plan.prompt):  # A reply's tokens come alone, as they first did.
            return 1
        if (placed := plan.tile_at(slot.length)) and placed.tile.whole:
            return placed.end - slot.length
        chunk_start = self._whole_chunks(slot.length) if plan.isolated else slot.length
        ends = [length, len(plan.prompt), chunk_start + self.chunk, *slot.planned_checkpoints]
        ends += [edge for placed in plan.tiles for edge in (placed.start, placed.end)]
        return min(end for end in ends if end > slot.length) - slot.length

    def save_if_due(self, slot: Slot) -> None:
        """Call it before each pass that the slot takes part in."""
        if self._checkpointing and slot.planned_checkpoints and slot.planned_checkpoints[0] <= slot.length:
            slot.planned_checkpoints = [place for place in slot.planned_checkpoints if place > slot.length]
            self._checkpointing.checkpoint(slot.index)

    def rewind(self, slot: Slot, plan: Plan, length: int) -> None:
        """Where the engine cannot cut the slot to this length, it is left shorter."""
        self._fill_for(plan, slot, slot, length)
        if self._checkpointing and slot.length < length:  # So that the next rewind need not go back as far.
            slot.planned_checkpoints = sorted({length, *slot.planned_checkpoints})

    def _shared(self, slot: Slot, plan: Plan, reusable: int) -> int:
        """How many of the slot's tokens may serve the plan's prompt."""
        allowed = slot.identity.shared_length(plan.cache_identity)
        length = min(common_length(slot.tokens, plan.prompt), allowed, reusable)
        if plan.isolated and not length == slot.isolated_length == len(plan.prompt):
            length = self._whole_chunks(min(length, slot.isolated_length))
        return placed.start if (placed := plan.tile_at(length)) else length

    def _shortfall(self, cells: int) -> int:
        engine = self._engine
        if engine.cells >= engine.sequences * engine.context:
            return 0
        self._surely_free = engine.cells - engine.cells_held(range(engine.sequences)) - cells
        return max(-self._surely_free, 0)

    def _is_continued(self, slot: Slot, plan: Plan, shared: int) -> bool:
        """Whether a prompt should take this slot's place, and not the stalest one's.

        With slots to spare, only a conversation's own next turn should: others may share a long preamble with it.
        """
        if len(self._slots) > self._engine.slots and plan.infill_prefix is None:
            return shared >= slot.prompt_length - _REPLY_OPENING and 2 * shared > slot.prompt_length
        return 2 * shared > slot.length

    def _whole_chunks(self, length: int) -> int:
        return length - length % self.chunk

    def _surely_kept(self, slot: Slot, length: int) -> int:
        """How many tokens remain, at the least, of a slot that is cut to this length."""
        if self._checkpointing and length < slot.length:
            return self._checkpointing.checkpoint_within(slot.index, length)
        return length

    def _plan_checkpoints(self, slot: Slot, plan: Plan, branch: int) -> None:
        """Where this prompt has branched off, the next may too, as after a system message that they share."""
        if not self._checkpointing:
            return
        places = {branch, len(plan.prompt) - _PROMPT_TAIL}
        places.update(range(_CHECKPOINT_INTERVAL, self._engine.context, _CHECKPOINT_INTERVAL))
        if plan.isolated:
            places = {*map(self._whole_chunks, places), len(plan.prompt)}
        slot.planned_checkpoints = sorted(place for place in places if place > slot.length)

    def _fill_for(self, plan: Plan, slot: Slot, source: Slot, length: int) -> None:
        slot.identity = plan.cache_identity
        self._fill(slot, source, length)
        if slot.length < length:
            self._truncates = False

    def _fill(self, slot: Slot, source: Slot, length: int) -> None:
        """Leave in `slot` just the first `length` tokens of `source`, or as many of them as the engine can keep."""
        tokens = source.tokens
        isolated_length = source.isolated_length
        slot.discard()  # True whatever fails below.
        if source is not slot:
            self._engine.copy(source.index, slot.index)
        kept = self._engine.truncate(slot.index, length)
        slot.tokens = tokens[:kept]
        slot.isolated_length = isolated_length if kept >= isolated_length else self._whole_chunks(kept)
