"""The playground's redraw: a draw that was traced, made again under other knobs and without the engine."""

from __future__ import annotations

from trimtab.core.events import Finish, Token
from trimtab.errors import RequestError, brief
from trimtab.local.phases import Answer, Phase, Reasoning, Undecided, first_phase
from trimtab.local.plan import Plan
from trimtab.local.transcript import Transcript
from trimtab.local.writer import Writer, describe
from trimtab.sampling.sampler import Draw, DrawSnapshot


def redraw(plan: Plan, snapshot: DrawSnapshot) -> Token:
    """This plan's draw, from a snapshot of another that had the same prompt."""
    transcript = Transcript(plan, snapshot.choice)
    for token in snapshot.inherited.tolist():
        transcript.append(Draw(token))
    if plan.reasoning and snapshot.stage == plan.reasoning.knobs.stage:
        phase = first_phase(transcript)
    else:
        phase = Answer(transcript, plan.grammar)
        phase = phase.successor() or phase
    for token in snapshot.output.tolist():
        transcript.append(Draw(token))
        if isinstance(phase, Undecided):  # Any other change of phase could replace the sampler.
            phase = phase.successor() or phase
    _check_reached(phase, transcript.writer)
    return describe(plan.tokenizer, transcript.sampler.redraw(snapshot))


def _check_reached(phase: Phase, writer: Writer) -> None:
    if writer.finished:
        stop = next(event.stop for event in writer.events if isinstance(event, Finish))
        raise _ends_earlier("text", f"the stop {brief(stop)}" if stop else "a token that ends it")
    if phase.room() <= 0:
        raise _ends_earlier("text", "the length limit")
    if isinstance(phase, Reasoning) and phase.budget_is_spent:
        raise _ends_earlier("reasoning", "its budget")


def _ends_earlier(part: str, place: str) -> RequestError:
    return RequestError(f"the {part} would end before this token, at {place}", code="not_reached")
