"""What Trimtab adds to every API's replies, in one form."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from trimtab.apis.body import Body
from trimtab.apis.dialect import MOST_NAMED, ignored
from trimtab.apis.route import Json
from trimtab.core.events import Choice, Start, Token

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for a log probability of -inf, which JSON cannot hold.


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, _IMPOSSIBLE)


def token_logprob(token: Token) -> Json:
    """A token and its alternatives, in the form that OpenAI, llama.cpp and Ollama share."""

    def entry(token: Token) -> Json:
        return {"id": token.id, "token": token.text, "logprob": finite(token.logprob), "bytes": list(token.bytes)}

    return entry(token) | {"top_logprobs": list(map(entry, token.top))}


def all_tokens(choice: Choice) -> tuple[Token, ...]:
    """A choice's tokens, with the end token or stop id that its text leaves out."""
    ending = choice.finish.last_token
    return (*choice.tokens, ending) if ending and not (choice.tokens and choice.tokens[-1] is ending) else choice.tokens


def leftovers(body: Body) -> Json:
    """The `warnings` field of a route that takes no knobs."""
    warnings = [*body.warnings, *map(ignored, islice(body.unread(), MOST_NAMED))]
    return {"warnings": warnings} if warnings else {}


def notes(starts: Iterable[Start]) -> Json:
    """The seed that was used, and any warnings."""
    first, *others = starts
    warnings = dict.fromkeys(warning for start in (first, *others) for warning in start.warnings)
    return {"seed": first.seed, **({"warnings": list(warnings)} if warnings else {})}


def trace_entry(token: Token) -> Json:
    """What each step did to the best candidates, for a token that has a trace."""

    def entry(token: Token) -> Json:
        return {"id": token.id, "token": token.text, "bytes": list(token.bytes)}

    assert token.trace is not None
    return {
        **entry(token),
        "candidates": list(map(entry, token.candidates)),
        "steps": [vars(step) for step in token.trace.steps],
        **({"moment": token.trace.moment} if token.trace.moment else {}),
    }


def traces(tokens: Iterable[Token]) -> Json:
    """The `trace` field, with an entry for each token, if the request asked for it."""
    entries = [trace_entry(token) for token in tokens if token.trace]
    return {"trace": entries} if entries else {}
