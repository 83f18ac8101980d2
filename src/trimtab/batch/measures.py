"""What a sweep measures in its replies. Each figure is a mean over the lines, with its standard error."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from trimtab.batch.output import Entry
from trimtab.batch.tasks import Setting, Task

_COMPARED_REPLIES = 16
# A number with its sign and separators, a character of a script without spaces, or a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"(?:(?<!\w)-)?\d+(?:[.,]\d+)*(?![^\W{_UNSPACED}])|[{_UNSPACED}]|[^\W{_UNSPACED}]+")


class Measure(NamedTuple):
    title: str
    meaning: str
    digits: int


LENGTH = Measure("length", "Tokens in a reply.", 1)
REPETITION = Measure("repetition", "The share of a reply's word triples that it has already used.", 3)
DIVERSITY = Measure(
    "diversity", f"The share of a reply's word pairs that none of the {_COMPARED_REPLIES} replies before it has.", 3
)
LOGPROB = Measure("mean logprob", "A reply's mean log probability for each token, before any knob.", 3)
ACCURACY = Measure("accuracy", "The share of replies that hold their line's expected answer.", 3)
MEASURES = (LENGTH, REPETITION, DIVERSITY, LOGPROB, ACCURACY)


@dataclass
class Mean:
    """Welford's running mean and variance."""

    count: int = 0
    value: float = 0.0
    squares: float = 0.0

    def add(self, sample: float) -> None:
        self.count += 1
        step = sample - self.value
        self.value += step / self.count
        self.squares += step * (sample - self.value)

    @property
    def error(self) -> float | None:
        return math.sqrt(self.squares / (self.count - 1) / self.count) if self.count > 1 else None


class Sample(NamedTuple):
    """One choice of a reply."""

    text: str
    logprobs: list[float]


@dataclass
class Summary:
    """One setting's figures. A line counts once, however many choices it has."""

    setting: Setting
    exact: bool  # Whether a right reply is the expected answer alone.
    failed: int = 0
    means: dict[Measure, Mean] = field(default_factory=lambda: {measure: Mean() for measure in MEASURES})
    _earlier_pairs: deque[set[tuple[str, ...]]] = field(default_factory=lambda: deque(maxlen=_COMPARED_REPLIES))

    @property
    def label(self) -> str:
        return " ".join(f"{knob}={value}" for knob, value in self.setting.items())

    @property
    def replies(self) -> int:
        return self.means[LENGTH].count

    def add(self, task: Task, entry: Entry) -> None:
        samples = samples_in(entry)
        if not samples:
            self.failed += 1
            return
        usage = entry["response"]["body"].get("usage") or {}
        self.means[LENGTH].add(usage.get("completion_tokens", 0) / len(samples))
        measured = [self._measure(sample, task.line.expected) for sample in samples]
        for measure in MEASURES:
            if values := [each[measure] for each in measured if measure in each]:
                self.means[measure].add(fmean(values))

    def cell(self, measure: Measure) -> str:
        mean = self.means[measure]
        if not mean.count:
            return "–"
        value = f"{mean.value:.{measure.digits}f}"
        return value if mean.error is None else f"{value} ± {mean.error:.{measure.digits}f}"

    def _measure(self, sample: Sample, expected: Sequence[str]) -> dict[Measure, float]:
        """Leaves out what a reply is too short to show."""
        words = _words(sample.text)
        values: dict[Measure, float] = {}
        if triples := _runs(words, 3):
            values[REPETITION] = 1 - len(set(triples)) / len(triples)
        if pairs := set(_runs(words, 2)):
            if self._earlier_pairs:
                values[DIVERSITY] = len(pairs.difference(*self._earlier_pairs)) / len(pairs)
            self._earlier_pairs.append(pairs)
        if sample.logprobs:
            values[LOGPROB] = fmean(sample.logprobs)
        if expected:
            values[ACCURACY] = float(is_right(sample.text, expected, exact=self.exact))
        return values


def summarize(settings: Sequence[Setting], results: Iterable[tuple[Task, Entry]], *, exact: bool) -> list[Summary]:
    summaries = [Summary(setting, exact) for setting in settings]
    for place, (task, entry) in enumerate(results):
        summaries[place % len(summaries)].add(task, entry)
    return summaries


def measures_in(summaries: Sequence[Summary]) -> list[Measure]:
    """Those that some setting has a figure for."""
    return [measure for measure in MEASURES if any(summary.means[measure].count for summary in summaries)]


def samples_in(entry: Entry) -> list[Sample]:
    if entry["error"]:
        return []
    return [_sample(choice) for choice in entry["response"]["body"].get("choices", ())]


def is_right(text: str, expected: Sequence[str], *, exact: bool) -> bool:
    """Whole words are compared, without case or punctuation. An answer without words, like "+", is sought as is."""
    words = tuple(_words(text))
    for answer in expected:
        wanted = tuple(_words(answer))
        if not wanted:
            found = answer == text.strip() if exact else answer in text
        else:
            found = wanted == words if exact else wanted in _runs(words, len(wanted))
        if found:
            return True
    return False


def _sample(choice: dict[str, Any]) -> Sample:
    logprobs = choice.get("logprobs") or {}
    if "message" in choice:
        text = choice["message"].get("content")
        values = [token["logprob"] for token in logprobs.get("content") or ()]
    else:
        text = choice.get("text")
        values = logprobs.get("token_logprobs") or []
    return Sample(text or "", [value for value in values if value is not None])


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def _runs(words: Sequence[str], length: int) -> list[tuple[str, ...]]:
    return [tuple(words[start : start + length]) for start in range(len(words) - length + 1)]
