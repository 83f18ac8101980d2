"""What a request produces: one `Start`, then for each choice any number of `Delta`s and one `Finish`.

A plain reply is these events joined, so it cannot differ from the stream.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from trimtab.core.fingerprint import fingerprint_of
from trimtab.text.tools import CallDelta

if TYPE_CHECKING:
    from trimtab.knobs import Knobs
    from trimtab.sampling.trace import Trace

Reason: TypeAlias = Literal["stop", "length", "tool_calls"]
Cause: TypeAlias = Literal["end_token", "stop_string", "stop_token", "constraint", "length", "indent", "time"]
Count: TypeAlias = Literal["prompt", "cached", "output", "reasoning", "prediction"]
UNKNOWN_ID = -1  # Of a token from an upstream that reports no ids.


@dataclass(frozen=True)
class Token:
    """`bytes` are the token's own, and may be part of a character. `top` are the best alternatives."""

    id: int
    bytes: bytes
    special: bool = False
    logprob: float | None = None
    top: tuple[Token, ...] = ()
    trace: Trace | None = None
    candidates: tuple[Token, ...] = ()  # The tokens that `trace` speaks of, in its order.

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")

    def to_dict(self) -> dict[str, Any]:
        """JSON has no infinity, so a token that cannot be drawn has no `logprob`."""
        data: dict[str, Any] = {"id": self.id, "text": self.text, "bytes": list(self.bytes)}
        if self.logprob is not None and math.isfinite(self.logprob):
            data["logprob"] = self.logprob
        if self.top:
            data["top"] = [token.to_dict() for token in self.top]
        if self.trace:
            data["trace"] = asdict(self.trace)
        return data


@dataclass(frozen=True)
class Start:
    """The prompt has been evaluated. `knobs` are the effective ones, with every default filled in."""

    seed: int | None  # None only from a gateway whose upstream was sent none.
    knobs: Knobs
    prompt_tokens: int
    cached_tokens: int = 0
    seconds: float = 0.0
    warnings: tuple[str, ...] = ()
    truncated: bool = False
    prompt: tuple[Token, ...] = ()  # Only with `echo`,
    prompt_text: str = ""  # as is this.
    fingerprint: str = ""
    reports_knobs: bool = False  # Whether the reply is to show `knobs`.
    # What a gateway's upstream did not count. Output and reasoning are then counted in chunks, and the rest are 0.
    uncounted: frozenset[Count] = frozenset()
    upstream_fingerprint: str = ""  # For this reply.


@dataclass(frozen=True)
class Delta:
    """More of one choice. `tokens` are those whose text is now out, reasoning included."""

    choice: int
    text: str = ""
    reasoning: str = ""
    calls: tuple[CallDelta, ...] = ()
    tokens: tuple[Token, ...] = ()


@dataclass(frozen=True)
class Drafts:
    """Counts of one choice's tokens. Only the first two depend on the clock."""

    drafted: int = 0
    accepted: int = 0
    prediction_accepted: int = 0  # Tokens of the request's prediction that appear in the choice, in their order,
    prediction_rejected: int = 0  # and the rest of them.


@dataclass(frozen=True)
class Finish:
    """`tokens` counts all that the choice generated, with the end token or the stop that its text leaves out."""

    choice: int
    reason: Reason
    cause: Cause
    tokens: int = 0
    reasoning_tokens: int = 0
    seconds: float = 0.0
    stop: str | None = None  # The stop string that matched.
    last_token: Token | None = None  # The end token or stop id that was drawn.
    start: Start | None = None  # Replaces the first, for an upstream that counts the prompt only at the end.
    drafts: Drafts = Drafts()


Event: TypeAlias = Start | Delta | Finish
SomeEvent = TypeVar("SomeEvent", bound=Event)


def stamped(event: SomeEvent, fingerprint: str, *, reports_knobs: bool = False) -> SomeEvent:
    """Adds what only the front end knows to each `Start`."""
    if isinstance(event, Start):
        if event.upstream_fingerprint:
            fingerprint = fingerprint_of({"gateway": fingerprint, "upstream": event.upstream_fingerprint})
        return replace(event, fingerprint=fingerprint, reports_knobs=reports_knobs)
    if isinstance(event, Finish) and event.start:
        return replace(event, start=stamped(event.start, fingerprint, reports_knobs=reports_knobs))
    return event


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text, which is incomplete if the choice ended with "length".


@dataclass(frozen=True)
class Choice:
    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    tokens: tuple[Token, ...] = field(repr=False)
    finish: Finish

    @classmethod
    def of(cls, deltas: Sequence[Delta], finish: Finish) -> Choice:
        calls: dict[int, list[CallDelta]] = {}
        for piece in (piece for delta in deltas for piece in delta.calls):
            calls.setdefault(piece.index, []).append(piece)
        return cls(
            "".join(delta.text for delta in deltas),
            "".join(delta.reasoning for delta in deltas),
            tuple(
                ToolCall(pieces[0].id or "", pieces[0].name or "", "".join(piece.arguments for piece in pieces))
                for pieces in calls.values()
            ),
            tuple(token for delta in deltas for token in delta.tokens),
            finish,
        )

    @property
    def finish_reason(self) -> Reason:
        return self.finish.reason

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, in OpenAI's form."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message

    def to_dict(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "reasoning": self.reasoning,
            "tool_calls": list(map(asdict, self.tool_calls)),
            "finish_reason": self.finish_reason,
            "tokens": [token.to_dict() for token in self.tokens],
        }


@dataclass(frozen=True)
class Result:
    """A whole reply. What a choice has, such as `text` or `message`, is here the first choice's."""

    start: Start
    choices: tuple[Choice, ...]

    @classmethod
    def of(cls, events: Iterable[Event]) -> Result:
        start, *rest = events
        assert isinstance(start, Start)
        deltas: dict[int, list[Delta]] = {}
        choices: dict[int, Choice] = {}
        for event in rest:
            if isinstance(event, Delta):
                deltas.setdefault(event.choice, []).append(event)
            elif isinstance(event, Finish):
                choices[event.choice] = Choice.of(deltas.get(event.choice, []), event)
                start = event.start or start
        return cls(start, tuple(choices[index] for index in sorted(choices)))

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.choices[0].tool_calls

    @property
    def tokens(self) -> tuple[Token, ...]:
        return self.choices[0].tokens

    @property
    def finish_reason(self) -> Reason:
        return self.choices[0].finish_reason

    @property
    def message(self) -> dict[str, Any]:
        return self.choices[0].message

    @property
    def seed(self) -> int | None:
        return self.start.seed

    @property
    def system_fingerprint(self) -> str:
        return self.start.fingerprint

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.start.warnings

    @property
    def prompt_tokens(self) -> int:
        return self.start.prompt_tokens

    @property
    def output_tokens(self) -> int:
        return sum(choice.finish.tokens for choice in self.choices)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, for `json.dumps`."""
        data = {
            "choices": [choice.to_dict() for choice in self.choices],
            "seed": self.seed,
            "system_fingerprint": self.system_fingerprint,
            "knobs": self.start.knobs.to_dict(),
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.start.cached_tokens,
            "output_tokens": self.output_tokens,
            "warnings": list(self.warnings),
        }
        if self.start.prompt:
            data["prompt"] = [token.to_dict() for token in self.start.prompt]
        return data
