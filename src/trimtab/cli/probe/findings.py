"""What a probe finds, and what it may spend."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeAlias

# The last two are for a check, which is about no one knob.
Verdict: TypeAlias = Literal["honoured", "ignored", "refused", "other_meaning", "unknown", "passed", "failed"]
ACCUSATIONS = ("ignored", "other_meaning", "failed")
ACQUITTALS = ("honoured", "passed")
MAX_REQUESTS = 600
MAX_TOKENS = 60_000  # Of prompts and replies together.


@dataclass(frozen=True)
class ProbeExchange:
    prompt: str
    knobs: dict[str, Any]
    reply: str


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    evidence: str
    example: tuple[ProbeExchange, ...] = ()  # The trial that settled it, with its controls.
    field: str | None = None  # The knob's name in the body.


@dataclass(frozen=True)
class ProbeResult:
    url: str
    model: str | None
    dialect: str
    route: str
    knobs: dict[str, Finding]
    checks: dict[str, Finding]
    requests: int
    tokens: int
    complete: bool  # False if the budget or the server gave out.

    @property
    def findings(self) -> dict[str, Finding]:
        return self.knobs | self.checks

    @property
    def faults(self) -> list[str]:
        """The knobs that are ignored or have another meaning, and the checks that failed."""
        return [name for name, finding in self.findings.items() if finding.verdict in ACCUSATIONS]

    def to_dict(self) -> dict[str, Any]:
        return {"version": 1, **asdict(self)}
