"""The playground's redraw: a draw that was traced, made again under other knobs and without the engine."""

from __future__ import annotations

from trimtab.core.events import Token
from trimtab.local.plan import Plan
from trimtab.local.sequence import Sequence
from trimtab.local.writer import describe
from trimtab.sampling.sampler import DrawSnapshot


def redraw(plan: Plan, snapshot: DrawSnapshot) -> Token:
    return describe(plan.tokenizer, Sequence(plan, snapshot.choice, 1).redraw(snapshot))
