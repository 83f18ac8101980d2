"""Which knobs a request runs with, and what becomes of its warnings, on any backend."""

from __future__ import annotations

from collections.abc import Sequence

from trimtab.core.request import Request
from trimtab.core.stages import stage_faults
from trimtab.errors import KnobError, RequestError
from trimtab.knobs import Knobs


def effective_knobs(request: Request, server_defaults: Knobs) -> Knobs:
    """The request's knobs over the server's, over those of its API. A seed is drawn if none of them has one."""
    return request.knobs.over(server_defaults).over(request.defaults).seeded()


def check_fit(knobs: Knobs, stages: Sequence[str], vocab_size: int | None) -> None:
    """Raise KnobError for every knob that names a stage or a token which the model lacks."""
    faults = stage_faults(knobs, stages)
    try:
        if vocab_size:
            knobs.check_ids(vocab_size)
    except KnobError as error:
        faults += error.faults
    if faults:
        raise KnobError(faults)


def refuse_warnings(warnings: Sequence[str]) -> None:
    """What a strict server does with them."""
    if warnings:
        raise RequestError(f"{'; '.join(warnings)} (an error, because strict is on)", code="strict")
