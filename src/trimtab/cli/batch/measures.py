"""What a sweep measures in its replies. Each figure is a mean over the lines, with its standard error."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

from trimtab.cli.batch.answers import WORD, is_right
from trimtab.cli.batch.entries import Entry, is_whole
from trimtab.cli.batch.tasks import BatchTask, Setting

_COMPARED_REPLIES = 16
_IMPOSSIBLE = -9999  # OpenAI's stand-in for a log probability that it does not give.
_WORD = re.compile(WORD)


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
ACCURACY = Measure("accuracy", "The share of replies that give their line's expected answer.", 3)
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
    logprobs: list[float]  # The model's own, for all of its tokens or for none.
    is_cut_off: bool = False

    def is_right(self, expected: Sequence[str], *, exact: bool) -> bool:
        return is_right(self.text, expected, exact=exact, is_cut_off=self.is_cut_off)


@dataclass
class Summary:
    """One setting's figures. A line counts once, however many choices it has."""

    setting: Setting
    exact: bool  # Whether a right reply is the expected answer alone.
    replies: int = 0
    failed: int = 0
    cut_off: int = 0  # Replies in which a choice reached its length limit.
    models: set[str] = field(default_factory=set)
    means: dict[Measure, Mean] = field(default_factory=lambda: {measure: Mean() for measure in MEASURES})
    _earlier_pairs: deque[set[tuple[str, ...]]] = field(default_factory=lambda: deque(maxlen=_COMPARED_REPLIES))

    @property
    def label(self) -> str:
        return " ".join(f"{knob}={value}" for knob, value in self.setting.items())

    def add(self, task: BatchTask, entry: Entry) -> None:
        samples = samples_in(task, entry)
        if not samples:
            self.failed += 1
            return
        self.replies += 1
        self.cut_off += any(sample.is_cut_off for sample in samples)
        body = entry["response"]["body"]
        if model := body.get("model"):
            self.models.add(str(model))
        usage = body.get("usage") or {}
        if (tokens := usage.get("completion_tokens")) is not None:
            self.means[LENGTH].add(tokens / len(samples))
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
        pairs = set(_runs(words, 2))
        if pairs and self._earlier_pairs:
            values[DIVERSITY] = len(pairs.difference(*self._earlier_pairs)) / len(pairs)
        self._earlier_pairs.append(pairs)
        if sample.logprobs:
            values[LOGPROB] = fmean(sample.logprobs)
        if expected:
            values[ACCURACY] = float(sample.is_right(expected, exact=self.exact))
        return values


def summarize(settings: Sequence[Setting], results: Iterable[tuple[BatchTask, Entry]], *, exact: bool) -> list[Summary]:
    summaries = [Summary(setting, exact) for setting in settings]
    for place, (task, entry) in enumerate(results):
        summaries[place % len(summaries)].add(task, entry)
    return summaries


def measures_in(summaries: Sequence[Summary]) -> list[Measure]:
    """Those that some setting has a figure for."""
    return [measure for measure in MEASURES if any(summary.means[measure].count for summary in summaries)]


def remarks(summaries: Sequence[Summary]) -> Iterator[str]:
    """What a reader must know of the figures, over all settings."""
    replies = sum(summary.replies for summary in summaries)
    if cut_off := sum(summary.cut_off for summary in summaries):
        yield f"{cut_off} of {replies} replies reached their length limit, and are measured as far as they go."
    for measure in measures_in(summaries):
        count = sum(summary.means[measure].count for summary in summaries)
        uncompared = len(summaries) if measure is DIVERSITY else 0  # Each setting's first reply.
        if count < replies - uncompared:
            yield f"Only {count} of {replies} replies have a figure for {measure.title}."


def samples_in(task: BatchTask, entry: Entry) -> list[Sample]:
    if entry["error"] or not is_whole(task.line.path, body := entry["response"]["body"]):
        return []
    are_raw = task.request.body.get("logprobs_mode", "raw") == "raw"
    return [_sample(choice, with_logprobs=are_raw) for choice in body.get("choices", ())]


def _sample(choice: dict[str, Any], *, with_logprobs: bool) -> Sample:
    logprobs = (with_logprobs and choice.get("logprobs")) or {}
    values = logprobs.get("token_logprobs") or [token.get("logprob") for token in logprobs.get("content") or ()]
    if not all(value is not None and value > _IMPOSSIBLE for value in values):
        values = []  # A mean over the rest would leave out the least likely tokens.
    text = (choice.get("message") or {}).get("content") or choice.get("text") or ""
    if isinstance(text, list):
        text = "".join(part["text"] for part in text if part.get("type") == "text")
    return Sample(text, values, choice.get("finish_reason") == "length")


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def _runs(words: Sequence[str], length: int) -> list[tuple[str, ...]]:
    return [tuple(words[start : start + length]) for start in range(len(words) - length + 1)]
