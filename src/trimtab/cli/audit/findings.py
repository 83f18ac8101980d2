"""What an audit finds."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from trimtab.cli.batch.measures import ACCURACY, CHANGED, LENGTH, VALID
from trimtab.cli.reports.figures import Figure, Measure

Verdict = Literal["same", "unknown", "differs"]
_RISING: tuple[Verdict, ...] = ("same", "unknown", "differs")

SIZE = Measure("megabytes", "size, MB", "Of the weights' files.", 0, "lower")
SPEED = Measure("tokens_per_second", "tokens/s", "The replies' tokens, over the time of the whole run.", 1, "higher")
KL = Measure("kl", "KL", "The mean divergence from the reference at each token of its replies, in nats.", 4, "lower")
KL_TAIL = Measure("kl_p99", "KL, 99%", "The divergence that one token in a hundred exceeds.", 4, "lower")
TOP1 = Measure("top1", "top token", "The share of those tokens at which both favour the same one.", 3, "higher")
PERPLEXITY = Measure("perplexity", "perplexity", "Of the reference's replies, before any knob.", 3, "lower")
RATIO = Measure("perplexity_ratio", "perplexity ratio", "Over the reference's, on the same tokens.", 3, "lower")
DRIFT = Measure("drift", "drift", "An endpoint's mean error in the gap between two tokens' logits.", 2, "lower")
AUDITED = (SIZE, SPEED, KL, KL_TAIL, TOP1, PERPLEXITY, RATIO, DRIFT, CHANGED, VALID, ACCURACY, LENGTH)


@dataclass
class AuditRow:
    """One model or endpoint. `tokens` is how many the verdict rests on."""

    name: str
    verdict: Verdict = "same"
    reason: str = ""
    tokens: int = 0
    figures: dict[Measure, Figure] = field(default_factory=dict)
    quantization: str = ""

    def to_dict(self) -> dict[str, Any]:
        data = {name: value for name, value in vars(self).items() if name != "figures"}
        for measure in AUDITED:
            if figure := self.figures.get(measure):
                data[measure.key] = figure.value
                if figure.error is not None:
                    data[f"{measure.key}_error"] = figure.error
        return data


@dataclass
class Audit:
    reference: AuditRow
    candidates: list[AuditRow]
    remarks: list[str]

    @property
    def rows(self) -> list[AuditRow]:
        return [self.reference, *self.candidates]

    @property
    def measures(self) -> list[Measure]:
        return [measure for measure in AUDITED if any(measure in row.figures for row in self.rows)]

    @property
    def verdict(self) -> Verdict:
        return self._furthest.verdict

    def to_dict(self) -> dict[str, Any]:
        """It opens with the fields of the candidate that is furthest from the reference."""
        candidates = [row.to_dict() for row in self.candidates]
        rest = {"reference": self.reference.to_dict(), "candidates": candidates, "remarks": self.remarks}
        return self._furthest.to_dict() | rest

    @property
    def _furthest(self) -> AuditRow:
        return max(self.candidates, key=lambda row: (_RISING.index(row.verdict), row.figures.get(KL, Figure(0)).value))
