"""What all APIs' replies share: their base classes, their encoding, and the fields that Trimtab adds."""

from __future__ import annotations

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any, Self, TypeAlias

from typing_extensions import TypedDict

from trimtab.apis.body import Json, Requirement
from trimtab.core.events import UNKNOWN_ID, Choice, Delta, Event, Finish, Result, Start, Token, ToolCall
from trimtab.errors import ContextLengthError, TrimtabError

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for a log probability of -inf, which JSON cannot hold.
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def compact(value: object) -> str:
    """JSON without spaces, which llama.vim depends on. Some clients end a line at these three characters too."""
    text = _ENCODER.encode(value)
    if text.isascii():
        return text
    return text.replace("\x85", r"\u0085").replace("\u2028", r"\u2028").replace("\u2029", r"\u2029")


def encoded(text: str) -> bytes:
    """Half a surrogate pair, quoted from a request, goes out as the JSON escape that it came as."""
    return text.encode(errors="backslashreplace")


def server_event(data: object, name: str | None = None) -> str:
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {compact(data)}\n\n"


def timestamp(seconds: float | None = None) -> str:
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat().replace("+00:00", "Z")


def too_long(error: TrimtabError, with_counts: str, without: str) -> str:
    """An error's message. For a prompt past the context, it opens with the words by which an API's clients know that.

    `with_counts` has places for `tokens` and `context`. An upstream's error, or a huge prompt's, comes without them.
    """
    if isinstance(error, ContextLengthError) and error.prompt_tokens:
        return f"{with_counts.format(tokens=error.prompt_tokens, context=error.context)}: {error}"
    return f"{without}: {error}" if error.code == "context_length_exceeded" else str(error)


@dataclass
class Progress:
    """One choice of a stream. Choices are numbered through all prompts: the first prompt's n, then the second's."""

    number: int
    start: Start
    deltas: list[Delta] = field(default_factory=list)  # Only for a reply that `sums_up`.
    tokens: int = 0


class Reply(ABC):
    """One reply in an API's shape: `whole`, or else `chunks` for every event and then `end`.

    An API writes a stream's parts in `opening`, `more` and `closing`. A stream that breaks ends with `failed`.
    """

    stream_type = "text/event-stream"
    id: str | None = None  # In an API whose replies have one.
    one_choice = False  # The API has room for no more, whatever the server's preset says.
    sums_up = True  # A choice's last message repeats what came before, so that must be kept.

    def __init__(self) -> None:
        self._starts: dict[int, Start] = {}  # By the place of the request in the call.
        self._progress: dict[int, Progress] = {}

    @abstractmethod
    def whole(self, results: Sequence[Result]) -> Mapping[str, Any] | list[Any]: ...

    def opening(self, numbers: range, start: Start) -> Iterable[str]:
        """`numbers` are those of the prompt's choices."""
        return ()

    def more(self, progress: Progress, delta: Delta) -> Iterable[str]:
        """`progress` includes `delta`."""
        raise NotImplementedError("this reply is never streamed")

    def closing(self, number: int, start: Start, choice: Choice) -> Iterable[str]:
        raise NotImplementedError("this reply is never streamed")

    def end(self) -> Iterable[str]:
        return ()

    def ping(self) -> str:
        """What its clients pass over, at any point of a stream."""
        return ": ping\n\n"

    def follow(self, earlier: Self) -> None:
        """Go on with a stream that `earlier`, a reply to the same body, has opened with pings."""
        self.id = earlier.id

    def failed(self, error: Json) -> str:
        """`error` is in the route's error shape."""
        return server_event(error)

    def chunks(self, index: int, event: Event) -> Iterable[str]:
        """`index` is the place of the event's request in the call."""
        if isinstance(event, Start):
            self._starts[index] = event
            return self.opening(range(index * event.knobs.n, (index + 1) * event.knobs.n), event)
        if event.choice and self.one_choice:
            return ()
        start = self._starts[index]
        number = index * start.knobs.n + event.choice
        if number not in self._progress:
            self._progress[number] = Progress(number, start)
        progress = self._progress[number]
        if isinstance(event, Finish):
            self._starts[index] = event.start or start
            return self.closing(number, self._starts[index], Choice.of(self._progress.pop(number).deltas, event))
        if self.sums_up:
            progress.deltas.append(event)
        progress.tokens += len(event.tokens)
        return self.more(progress, event)


def numbered(results: Iterable[Result]) -> list[tuple[int, Start, Choice]]:
    """Every choice of a whole reply, numbered as in a stream."""
    pairs = [(result.start, choice) for result in results for choice in result.choices]
    return [(number, *pair) for number, pair in enumerate(pairs)]


def all_tokens(choice: Choice) -> tuple[Token, ...]:
    """A choice's tokens, with the end token or stop id that its text leaves out."""
    ending = choice.finish.last_token
    if ending is None or (choice.tokens and choice.tokens[-1] is ending):
        return choice.tokens
    return (*choice.tokens, ending)


def arguments_of(call: ToolCall) -> Json | None:
    """For an API in which they are an object. None if they were cut short."""
    try:
        arguments: Json = json.loads(call.arguments)
        compact(arguments)  # 1e999 reads as infinity, which cannot be written back.
    except (ValueError, RecursionError):
        return None
    return arguments


_BELOW_INFINITY = Requirement("must be a number below infinity", lambda value: value <= 1e300, {"maximum": 1e300})
_BYTE = Requirement("must be a byte", lambda value: 0 <= value <= 255, {"minimum": 0, "maximum": 255})
Logprob: TypeAlias = Annotated[float, _BELOW_INFINITY] | None  # JSON has no -inf, so upstreams send null.


class ScoredToken(TypedDict, total=False):
    """A token and its alternatives, in the form that OpenAI, llama.cpp and Ollama share."""

    id: int
    token: str
    logprob: Logprob
    bytes: list[Annotated[int, _BYTE]] | None
    top_logprobs: list[ScoredToken] | None
    prob: Logprob  # llama.cpp has these two instead, for what its steps leave.
    top_probs: list[ScoredToken] | None


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, IMPOSSIBLE)


def scored_token(token: Token) -> ScoredToken:
    def entry(token: Token) -> ScoredToken:
        return {"id": token.id, "token": token.text, "logprob": finite(token.logprob), "bytes": list(token.bytes)}

    return {**entry(token), "top_logprobs": list(map(entry, token.top))}


def token_of(scored: ScoredToken) -> Token:
    """The inverse of `scored_token`."""
    logprob = scored.get("logprob")
    if logprob is None:
        probability = scored.get("prob") or 0
        logprob = math.log(probability) if probability > 0 else -math.inf
    listed = scored.get("bytes")
    data = scored.get("token", "").encode() if listed is None else bytes(listed)
    top = scored.get("top_logprobs") or scored.get("top_probs") or ()
    return Token(scored.get("id", UNKNOWN_ID), data, logprob=logprob, top=tuple(map(token_of, top)))


class Notes(TypedDict, total=False):
    """What it takes to get the reply again, and any warnings."""

    seed: int
    template_date: str
    system_fingerprint: str
    knobs: Json
    warnings: list[str]


class Traced(TypedDict, total=False):
    """With the `trace` knob, an entry for each token."""

    trace: list[Json]


def notes(*starts: Start) -> Notes:
    noted: Notes = {}
    if starts[0].seed is not None:
        noted["seed"] = starts[0].seed
    if starts[0].knobs.template_date:
        noted["template_date"] = starts[0].knobs.template_date
    if starts[0].fingerprint:
        noted["system_fingerprint"] = starts[0].fingerprint
    if starts[0].reports_knobs:
        noted["knobs"] = starts[0].knobs.to_dict()
    if warnings := dict.fromkeys(warning for start in starts for warning in start.warnings):
        noted["warnings"] = list(warnings)
    return noted


def late_warnings(start: Start) -> list[str]:
    """For the end of a stream, by when a gateway knows what its upstream has not counted."""
    return list(start.warnings) if start.uncounted else []


def traces(tokens: Iterable[Token]) -> Traced:
    entries = [trace_entry(token) for token in tokens if token.trace]
    return {"trace": entries} if entries else {}


def trace_entry(token: Token) -> Json:
    """What each step did to the best candidates, for a token that has a trace."""

    def named(token: Token) -> Json:
        return {"id": token.id, "token": token.text, "bytes": list(token.bytes)}

    assert token.trace is not None
    entry = named(token)
    entry["candidates"] = list(map(named, token.candidates))
    entry["steps"] = [vars(step) for step in token.trace.steps]
    if token.trace.moment:
        entry["moment"] = token.trace.moment
    return entry
