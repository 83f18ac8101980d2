"""What is measured in the replies under each setting. Each figure is a mean over the lines, with its standard error."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from cachetools import LRUCache

from trimtab.apis.openai import API
from trimtab.apis.reply import IMPOSSIBLE
from trimtab.cli.batch.answers import WORD
from trimtab.cli.batch.output import Held
from trimtab.cli.batch.samples import Sample, samples_in
from trimtab.cli.batch.tasks import BatchTask, Setting
from trimtab.cli.reports.figures import Figure, Measure
from trimtab.constraints.final_check import reply_fault
from trimtab.core.request import Chat, Request
from trimtab.errors import RequestError

_REMEMBERED_PROMPTS = 1000
_WORD = re.compile(WORD)

LENGTH = Measure("length", "length", "Tokens in a reply. Neither way is better.", 1)
REPETITION = Measure(
    "repetition", "repetition", "The share of a reply's word triples that it has already used.", 3, "lower"
)
DIVERSITY = Measure(
    "diversity",
    "diversity",
    "The share of a reply's word pairs that the previous reply to the same prompt lacks.",
    3,
    "higher",
)
LOGPROB = Measure(
    "logprob", "mean logprob", "For each token, before any knob. Higher is more predictable, and not better.", 3
)
CHANGED = Measure("changed", "changed", "The share of replies that differ from the first row's. Lower is closer.", 3)
VALID = Measure("valid", "valid", "The share of replies that fit their schema, or their tools'.", 3, "higher")
ACCURACY = Measure("accuracy", "accuracy", "The share of replies that give their line's expected answer.", 3, "higher")
MEASURES = (LENGTH, REPETITION, DIVERSITY, LOGPROB, CHANGED, VALID, ACCURACY)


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
    def figure(self) -> Figure:
        return Figure(self.value, math.sqrt(self.squares / (self.count - 1) / self.count) if self.count > 1 else None)


class Summary:
    """One setting's figures. A line counts once, however many choices it has."""

    def __init__(self, setting: Setting, *, exact: bool) -> None:
        self.setting = setting
        self.exact = exact  # Whether a right reply is the expected answer alone.
        self.replies = 0
        self.failed = 0
        self.cut_off = 0  # Replies in which a choice reached its length limit.
        self.models: set[str] = set()  # As the replies name them.
        self.means = defaultdict[Measure, Mean](Mean)
        self._last_texts = LRUCache[int, str](_REMEMBERED_PROMPTS)

    @property
    def figures(self) -> dict[Measure, Figure]:
        return {measure: mean.figure for measure, mean in self.means.items()}

    def add(self, held: Held, baseline: Sequence[Sample] = ()) -> list[Sample]:
        """`baseline` is the same line's reply under the first setting. Returns this one's choices."""
        task, entry = held
        samples = samples_in(task, entry)
        if not samples:
            self.failed += 1
            return samples
        self.replies += 1
        self.cut_off += any(sample.is_cut_off for sample in samples)
        body = entry["response"]["body"]
        if model := body.get("model"):
            self.models.add(str(model))
        if (tokens := (body.get("usage") or {}).get("completion_tokens")) is not None:
            self.means[LENGTH].add(tokens / len(samples))
        if baseline:
            self.means[CHANGED].add(
                fmean(one.whole != other.whole for one, other in zip(samples, baseline, strict=False))
            )
        measured = [self._measure(task, sample) for sample in samples]
        for measure in MEASURES:
            if values := [each[measure] for each in measured if measure in each]:
                self.means[measure].add(fmean(values))
        return samples

    def _measure(self, task: BatchTask, sample: Sample) -> dict[Measure, float]:
        """Leaves out what a reply cannot show."""
        values: dict[Measure, float] = {}
        if triples := _runs(sample.text, 3):
            values[REPETITION] = 1 - len(set(triples)) / len(triples)
        if not task.line.has_several_prompts:
            key = hash(json.dumps(task.line.prompt))
            if key in self._last_texts and (pairs := set(_runs(sample.text, 2))):
                values[DIVERSITY] = len(pairs.difference(_runs(self._last_texts[key], 2))) / len(pairs)
            self._last_texts[key] = sample.text
        logprobs = [IMPOSSIBLE if token.logprob is None else token.logprob for token in sample.tokens]
        # A mean over the rest would leave out the least likely tokens.
        if logprobs and min(logprobs) > IMPOSSIBLE and task.request.body.get("logprobs_mode", "raw") == "raw":
            values[LOGPROB] = fmean(logprobs)
        if (valid := _is_valid(task, sample)) is not None:
            values[VALID] = float(valid)
        if task.line.expected:
            values[ACCURACY] = float(sample.is_right(task.line.expected, exact=self.exact))
        return values


def summarize(settings: Sequence[Setting], lines: Iterable[Sequence[Held]], *, exact: bool) -> list[Summary]:
    """Each of `lines` has an entry for each setting."""
    first, *others = summaries = [Summary(setting, exact=exact) for setting in settings]
    for first_held, *other_held in lines:
        baseline = first.add(first_held)
        for summary, held in zip(others, other_held, strict=True):
            summary.add(held, baseline)
    return summaries


def measures_in(summaries: Sequence[Summary]) -> list[Measure]:
    """Those that some setting has a figure for."""
    return [measure for measure in MEASURES if any(measure in summary.means for summary in summaries)]


def remarks(summaries: Sequence[Summary], measures: Sequence[Measure]) -> Iterator[str]:
    """What a reader must know of the figures, over all settings."""
    replies = sum(summary.replies for summary in summaries)
    if cut_off := sum(summary.cut_off for summary in summaries):
        yield f"{cut_off} of {replies} replies reached their length limit, and are measured as far as they go."
    for measure in measures:
        count = sum(summary.means[measure].count for summary in summaries if measure in summary.means)
        if 0 < count < replies and measure not in (DIVERSITY, CHANGED):  # These two need a reply to compare with.
            yield f"Only {count} of {replies} replies have a figure for {measure.title}."


def _is_valid(task: BatchTask, sample: Sample) -> bool | None:
    """None if the request has no schema and no tools."""
    try:
        request: Request = API.read(task.request.body).request
    except RequestError:  # Another server may take what Trimtab would not.
        return None
    tools = request.prompt.tools if isinstance(request.prompt, Chat) else None
    if tools is None and request.knobs.json_schema is None:
        return None
    return reply_fault(sample.text, sample.calls, request.knobs.json_schema, tools) is None


def _runs(text: str, length: int) -> list[tuple[str, ...]]:
    words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
    return [tuple(words[start : start + length]) for start in range(len(words) - length + 1)]
