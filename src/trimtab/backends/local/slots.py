"""The engine's slots, and what each still holds that a later prompt can reuse."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import cast

from trimtab.engines.protocol import CheckpointingEngine, Engine, Run, runtime_of

_WORTH_COPYING = 8  # Tokens. A copy costs about as much as evaluating one or two.
# For a model that can go back only to a checkpoint. A chat's next turn may differ from this one in the last few
# tokens, which open the assistant's reply.
_PROMPT_TAIL = 16
_CHECKPOINT_INTERVAL = 512


@dataclass(eq=False)
class Slot:
    index: int
    length: int = 0  # Tokens that the engine holds,
    reusable: list[int] = field(default_factory=list)  # of which these, the first, may serve another prompt.
    unshared: list[int] = field(default_factory=list)  # The others.
    planned_checkpoints: list[int] = field(default_factory=list)  # Lengths, in order.
    busy: bool = False
    last_used: int = 0

    def discard(self) -> None:
        self.length = 0
        self.reusable = []
        self.unshared = []


def common_length(left: Sequence[int], right: Sequence[int]) -> int:
    low = 0
    high = min(len(left), len(right))
    while low < high:  # Comparing slices in C beats a Python loop by far.
        middle = (low + high + 1) // 2
        if left[low:middle] == right[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


class Slots:
    """There is one kind of token: whatever a slot holds, prefilled or decoded, may serve any prompt."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._clock = itertools.count(1)
        self._slots = [Slot(index) for index in range(engine.slots)]
        self._checkpointing = cast(CheckpointingEngine, engine) if runtime_of(engine).checkpoints else None
        self._truncates = True  # Until the engine has had to drop more than it was asked to.

    def most_reusable(self, prompt: list[int]) -> int:
        """How much of a prompt may come from a cache, when the logits after it are needed."""
        return max(len(prompt) - 1, 0)

    def prefill_size(self, left: int, budget: int) -> int:
        """How many of the tokens that are left of a prompt go into the next pass. It may be none."""
        return min(left, budget)

    def take(self, prompt: list[int], reusable: int) -> Slot:
        """A free slot that holds as much as any does of the prompt's first `reusable` tokens, and nothing else."""
        lengths = self._shared(prompt, reusable)
        free = [slot for slot in self._slots if not slot.busy]
        # A slot that is mostly this prompt, else the stalest: a shared preamble must not evict a whole chat.
        mostly = [slot for slot in free if 2 * lengths[slot] > len(slot.reusable)]
        slot = max(mostly, key=lengths.__getitem__) if mostly else min(free, key=lambda slot: slot.last_used)
        usable = {each: self._surely_kept(each, length) for each, length in lengths.items()}
        source = max(usable, key=usable.__getitem__)
        saves_a_pass = usable[source] == len(prompt) > usable[slot]
        if not (saves_a_pass or usable[source] >= usable[slot] + _WORTH_COPYING):
            source = slot
        self._fill(slot, source, prompt[: lengths[source]])
        slot.busy = True
        if self._checkpointing:
            # Where this prompt has branched off, the next may too, as after a system message that they share.
            places = {max(lengths.values()), len(prompt) - _PROMPT_TAIL}
            places.update(range(_CHECKPOINT_INTERVAL, self._engine.context, _CHECKPOINT_INTERVAL))
            slot.planned_checkpoints = sorted(place for place in places if place > slot.length)
        return slot

    def before_checkpoint(self, slot: Slot, budget: int) -> int:
        """How much of a budget a prefill may spend without passing the place of a checkpoint."""
        if not slot.planned_checkpoints:
            return budget
        return min(budget, max(slot.planned_checkpoints[0] - slot.length, 2))  # No engine likes a lone token.

    def save_if_due(self, slot: Slot) -> None:
        """Call it before each pass that the slot takes part in."""
        if self._checkpointing and slot.planned_checkpoints and slot.planned_checkpoints[0] <= slot.length:
            slot.planned_checkpoints = [place for place in slot.planned_checkpoints if place > slot.length]
            self._checkpointing.checkpoint(slot.index)

    def catch_up(self, slot: Slot, prompt: list[int], reusable: int, coming: Iterable[list[int]]) -> bool:
        """Copy what another slot has evaluated of the prompt meanwhile, as when like prompts arrive together.

        `coming` is what other slots are about to hold. Returns False if it is better to wait for one of them.
        """
        lengths = self._shared(prompt, reusable)
        source = max(lengths, key=lengths.__getitem__)
        soon = max((min(common_length(tokens, prompt), reusable) for tokens in coming), default=0)
        if self._truncates and max(lengths[source], soon) >= slot.length + _WORTH_COPYING:
            if soon > lengths[source]:
                return False
            self._fill(slot, source, prompt[: lengths[source]])
        return True

    def record(self, slot: Slot, tokens: Sequence[int], *, prefill: bool) -> None:
        """The engine has evaluated these tokens in the slot."""
        slot.length += len(tokens)
        slot.reusable += tokens

    def rewind(self, slot: Slot, length: int) -> None:
        """Where the engine cannot cut the slot to this length, what it drops besides is evaluated again."""
        if slot.length <= length:
            return
        shared = slot.reusable[:length]
        unshared = slot.unshared[: length - len(shared)]
        slot.discard()  # True whatever fails below.
        kept = self._engine.truncate(slot.index, length)
        if kept < length:
            tokens = shared + unshared
            while kept < length:
                size = self.prefill_size(len(shared) - kept, self._engine.chunk) if kept < len(shared) else 1
                self._engine.evaluate([Run(slot.index, kept, tokens[kept : kept + size])])
                kept += size
            if self._checkpointing:
                self._checkpointing.checkpoint(slot.index)
        slot.length = length
        slot.reusable = shared
        slot.unshared = unshared

    def release(self, slot: Slot, repeated: list[int]) -> None:
        """`repeated` is the reply, if the next request is likely to repeat it after this one's prompt."""
        slot.busy = False
        slot.last_used = next(self._clock)

    def work_ahead(self) -> bool:
        """Do a little of what a later request will need. Returns whether there was anything."""
        return False

    def _shared(self, prompt: list[int], reusable: int) -> dict[Slot, int]:
        return {slot: min(common_length(slot.reusable, prompt), reusable) for slot in self._slots}

    def _surely_kept(self, slot: Slot, length: int) -> int:
        """How many tokens remain, at the least, of a slot that is cut to this length."""
        if self._checkpointing and length < slot.length:
            return self._checkpointing.checkpoint_within(slot.index, length)
        return length

    def _fill(self, slot: Slot, source: Slot, tokens: list[int]) -> None:
        """Leave in `slot` just these first tokens of `source`, or as many of them as the engine can keep."""
        slot.discard()  # True whatever fails below.
        if source is not slot:
            self._engine.copy(source.index, slot.index)
        slot.length = self._engine.truncate(slot.index, len(tokens))
        slot.reusable = tokens[: slot.length]
        if slot.length < len(tokens):
            self._truncates = False
