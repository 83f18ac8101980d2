"""The rules that keep a stock llama.cpp repeatable, where a lone token takes other kernels than a run of them.

Its logits on a CPU are the same to the bit, whatever the batch, as long as:

- prompt tokens are evaluated two or more at a time;
- what was cached for generated tokens never serves as part of a later prompt;
- how generated tokens are grouped into runs depends on those tokens alone, so there are no drafts.
"""

from __future__ import annotations

from collections.abc import Sequence

from trimtab.backends.local.slots import Slot, Slots
from trimtab.engines.protocol import Engine, Run, runtime_of

_SHORTEST_RUN = 2
_AHEAD_CHUNK = 8  # A request that arrives meanwhile waits for it, about as long as for three tokens.


def slots_for(engine: Engine) -> Slots:
    return StockSlots(engine) if runtime_of(engine).repeatability == "scheduled" else Slots(engine)


class StockSlots(Slots):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._replies: dict[Slot, list[int]] = {}  # To be evaluated again as prompt, for a chat's next turn.

    def most_reusable(self, prompt: list[int]) -> int:
        return max(len(prompt) - _SHORTEST_RUN, 0)

    def prefill_size(self, left: int, budget: int) -> int:
        if left <= budget:
            return left
        size = min(budget, left - _SHORTEST_RUN)
        return size if size >= _SHORTEST_RUN else 0

    def record(self, slot: Slot, tokens: Sequence[int], *, prefill: bool) -> None:
        slot.length += len(tokens)
        if prefill and len(tokens) >= _SHORTEST_RUN:
            slot.reusable += tokens
        else:
            slot.unshared += tokens

    def release(self, slot: Slot, repeated: list[int]) -> None:
        super().release(slot, repeated)
        self._replies[slot] = repeated

    def work_ahead(self) -> bool:
        waiting = [slot for slot, reply in self._replies.items() if len(reply) >= _SHORTEST_RUN]
        if not waiting:
            return False
        slot = max(waiting, key=lambda slot: slot.last_used)
        reply = self._replies.pop(slot)
        prompt = slot.reusable
        slot.discard()  # True whatever fails below.
        slot.length = self._engine.truncate(slot.index, len(prompt))
        if prompt and slot.length == len(prompt):
            tokens = reply[: min(_AHEAD_CHUNK, self._engine.chunk)]
            self._engine.evaluate([Run(slot.index, slot.length, tokens)])
            slot.reusable = prompt
            self.record(slot, tokens, prefill=True)
            self._replies[slot] = reply[len(tokens) :]
        return True

    def _shared(self, prompt: list[int], reusable: int) -> dict[Slot, int]:
        lengths = super()._shared(prompt, reusable)
        for slot, length in lengths.items():
            if length > 0 and length == len(prompt) - 1:  # It would leave a lone token.
                lengths[slot] = length - 1
        return lengths

    def _fill(self, slot: Slot, source: Slot, tokens: list[int]) -> None:
        self._replies.pop(slot, None)
        super()._fill(slot, source, tokens)
