"""What Trimtab adds to every API's replies, in one form."""

from __future__ import annotations

from collections.abc import Iterable

from trimtab.dialects.route import Json
from trimtab.generation.events import Start, Token

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for a log probability of -inf, which JSON cannot hold.


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _IMPOSSIBLE)


def notes(starts: Iterable[Start]) -> Json:
    """The seed that was used, and any warnings."""
    first, *others = starts
    warnings = dict.fromkeys(warning for start in (first, *others) for warning in start.warnings)
    return {"seed": first.seed, **({"warnings": list(warnings)} if warnings else {})}


def traces(tokens: Iterable[Token]) -> Json:
    """The `trace` field, with an entry for each token, if the request asked for it."""
    entries = [
        {
            "id": token.id,
            "token": token.text,
            "candidates": [{"id": other.id, "token": other.text} for other in token.candidates],
            "steps": [vars(step) for step in token.trace.steps],
        }
        for token in tokens
        if token.trace
    ]
    return {"trace": entries} if entries else {}
