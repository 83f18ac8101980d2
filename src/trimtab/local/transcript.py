"""One choice's tokens, from the sampler that gives each, past any guard, to the writer."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from trimtab.constraints.grammar import Grammar
from trimtab.knobs import Knobs
from trimtab.local.guard import Guard
from trimtab.local.plan import Plan
from trimtab.local.writer import Writer
from trimtab.sampling.edits import Edit
from trimtab.sampling.native import Logits
from trimtab.sampling.sampler import Draw, Sampler
from trimtab.sampling.tables import TokenTables


class Transcript:
    """The writer has had all the `tokens` but the `held` ones. The phase supplies the sampler and the guard."""

    def __init__(self, plan: Plan, choice: int) -> None:
        self.plan = plan
        self.writer = Writer(plan, choice)
        self.tokens: list[int] = []  # Generated, and not taken back.
        self.forced: list[int] = []  # The tokens that come next, whatever the logits say.
        self.guard: Guard[Any] | None = None
        self.watched_from = 0  # No check reads what is before it: a dropped call, or reasoning under a constraint.
        self._choice = choice

    @property
    def held(self) -> int:
        return self.guard.held if self.guard else 0

    def text_of(self, tokens: Sequence[int]) -> bytes:
        return b"".join(self.writer.visible(tokens))

    def begin_sampler(self, knobs: Knobs, tables: TokenTables, grammar: Grammar | None = None) -> None:
        plan = self.plan
        self.guard = None
        self._stop_tokens = tables.stop_tokens
        self.sampler = Sampler(
            knobs,
            prompt=plan.prompt_text,
            tokenizer=plan.tokenizer,
            end_tokens=plan.end_tokens,
            choice=self._choice,
            output=self.tokens,
            grammar=grammar,
            tables=tables,
            remember=partial(plan.snapshots.keep, plan.request.caller) if plan.snapshots else None,
        )

    def draw(self, logits: Logits, edits: Sequence[Edit] = ()) -> None:
        """A guard may put its token in the place of several, or only take some back."""
        if self.guard is None:
            self.append(self.sampler.draw(logits, edits=edits))
        elif self.guard.draw(logits, edits):
            token = self.tokens[-1]
            self.release(everything=self.writer.is_end(token) or token in self._stop_tokens)

    def accept(self, token: int, logits: Logits | None, *, silent: bool = False) -> None:
        """Add a token that is not drawn. Given the logits before it, it is reported as if it were."""
        if logits is None:
            self.sampler.accept(token)
        self.append(Draw(token) if logits is None else self.sampler.force(token, logits), silent=silent)

    def force(self, tokens: list[int], logits: Logits) -> None:
        """Add the first now, and line up the others."""
        self.accept(tokens[0], logits)
        self.forced = tokens[1:]

    def append(self, draw: Draw, *, silent: bool = False) -> None:
        """Add a token that the sampler holds already."""
        self.tokens.append(draw.token)
        self.writer.write(draw, silent=silent)

    def release(self, *, everything: bool = True) -> None:
        for draw in self.guard.release(everything=everything) if self.guard else ():
            self.writer.write(draw)
