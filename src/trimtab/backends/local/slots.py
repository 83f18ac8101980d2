"""The engine's slots, and what each still holds that a later prompt can reuse."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from trimtab.engines.protocol import Engine
from trimtab.errors import GenerationError

_WORTH_COPYING = 8  # Tokens. A copy costs about as much as evaluating one or two.


@dataclass(eq=False)
class Slot:
    index: int
    length: int = 0  # Tokens that the engine holds,
    reusable: list[int] = field(default_factory=list)  # of which these, the first, may serve another prompt.
    busy: bool = False
    last_used: int = 0

    def discard(self) -> None:
        self.length = 0
        self.reusable = []


def common_length(left: Sequence[int], right: Sequence[int]) -> int:
    low, high = 0, min(len(left), len(right))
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
        source = max(lengths, key=lengths.__getitem__)
        saves_a_pass = lengths[source] == len(prompt) > lengths[slot]
        if not (saves_a_pass or lengths[source] >= lengths[slot] + _WORTH_COPYING):
            source = slot
        self._fill(slot, source, prompt[: lengths[source]])
        slot.busy = True
        return slot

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
        if slot.length > length:
            slot.length = self._engine.truncate(slot.index, length)
            del slot.reusable[slot.length :]
            if slot.length != length:
                raise GenerationError("this model cannot take tokens back, which banned_phrases needs")

    def release(self, slot: Slot, repeated: list[int]) -> None:
        """`repeated` is the reply, if the next request is likely to repeat it after this one's prompt."""
        slot.busy = False
        slot.last_used = next(self._clock)

    def work_ahead(self) -> bool:
        """Do a little of what a later request will need. Returns whether there was anything."""
        return False

    def _shared(self, prompt: list[int], reusable: int) -> dict[Slot, int]:
        return {slot: min(common_length(slot.reusable, prompt), reusable) for slot in self._slots}

    def _fill(self, slot: Slot, source: Slot, tokens: list[int]) -> None:
        """Leave in `slot` just these first tokens of `source`, or as many of them as the engine can keep."""
        slot.discard()  # True whatever fails below.
        if source is not slot:
            self._engine.copy(source.index, slot.index)
        slot.length = self._engine.truncate(slot.index, len(tokens))
        slot.reusable = tokens[: slot.length]
        if slot.length < len(tokens):
            self._truncates = False
