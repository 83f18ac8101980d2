"""The engine's slots, and what each still holds that a later prompt can reuse."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from trimtab.engines.protocol import Engine, Run
from trimtab.errors import GenerationError

_WORTH_COPYING = 8  # Tokens. A copy costs about as much as evaluating one or two.
_REFRESH_CHUNK = 8  # A request that arrives meanwhile waits for it, about as long as for three tokens.


@dataclass(eq=False)
class Slot:
    index: int
    length: int = 0  # Tokens that the engine holds,
    prompt: list[int] = field(default_factory=list)  # of which these, the first, may serve another prompt.
    reply: list[int] = field(default_factory=list)  # Tokens likely to follow `prompt` in the next request.
    busy: bool = False
    last_used: int = 0


def common_length(left: Sequence[int], right: Sequence[int]) -> int:
    low, high = 0, min(len(left), len(right))
    while low < high:  # Comparing slices in C beats a Python loop by far.
        middle = (low + high + 1) // 2
        low, high = (middle, high) if left[low:middle] == right[low:middle] else (low, middle - 1)
    return low


class Slots:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._clock = engine, itertools.count(1)
        self._slots = [Slot(index) for index in range(engine.slots)]
        self.shortest_run = 2 if engine.repeatable else 1  # Of a prompt's tokens.
        self._truncates = True  # Until the engine has had to drop more than it was asked to.

    def take(self, prompt: list[int], reusable: int) -> Slot:
        """A free slot that holds as much as any does of the prompt's first `reusable` tokens, and nothing else."""
        lengths = self._shared(prompt, reusable)
        free = [slot for slot in self._slots if not slot.busy]
        # A slot that is mostly this prompt, else the stalest: a shared preamble must not evict a whole chat.
        mostly = [slot for slot in free if 2 * lengths[slot] > len(slot.prompt)]
        slot = max(mostly, key=lengths.__getitem__) if mostly else min(free, key=lambda slot: slot.last_used)
        source = max(lengths, key=lengths.__getitem__)
        copies = lengths[source] >= lengths[slot] + _WORTH_COPYING or lengths[source] == len(prompt) > lengths[slot]
        source = source if copies else slot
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

    def _shared(self, prompt: list[int], reusable: int) -> dict[Slot, int]:
        def shared(slot: Slot) -> int:
            length = min(common_length(slot.prompt, prompt), reusable)
            return length - (0 < len(prompt) - length < self.shortest_run and length > 0)

        return {slot: shared(slot) for slot in self._slots}

    def _fill(self, slot: Slot, source: Slot, tokens: list[int]) -> None:
        """Leave in `slot` just these first tokens of `source`, or as many of them as the engine can keep."""
        slot.prompt, slot.reply, slot.length = [], [], 0  # True whatever fails below.
        if source is not slot:
            self._engine.copy(source.index, slot.index)
        slot.length = self._engine.truncate(slot.index, len(tokens))
        slot.prompt = tokens[: slot.length]
        self._truncates &= slot.length == len(tokens)

    def release(self, slot: Slot, reply: list[int]) -> None:
        slot.busy, slot.reply, slot.last_used = False, reply, next(self._clock)

    def rewind(self, slot: Slot, length: int) -> None:
        if slot.length > length:
            slot.length = self._engine.truncate(slot.index, length)
            if slot.length != length:
                raise GenerationError("this model cannot take tokens back, which banned_phrases needs")

    def refresh(self) -> bool:
        """Evaluate a little of some reply again, as a prompt. Returns whether there was any."""
        slot = max((slot for slot in self._slots if len(slot.reply) > 1), key=lambda slot: slot.last_used, default=None)
        if slot is None:
            return False
        size = min(_REFRESH_CHUNK, self._engine.chunk)
        tokens, reply = slot.reply[:size], slot.reply[size:]
        prompt, slot.prompt, slot.reply = slot.prompt, [], []  # True whatever fails below.
        slot.length = self._engine.truncate(slot.index, len(prompt))
        if prompt and slot.length == len(prompt):
            self._engine.evaluate([Run(slot.index, slot.length, tokens)])
            slot.prompt, slot.reply, slot.length = prompt + tokens, reply, slot.length + len(tokens)
        return True
