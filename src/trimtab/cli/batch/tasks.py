"""What is sent for each line: its body, with the command's knobs, a seed, and each setting of a sweep."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from trimtab.cli.batch import first_version
from trimtab.cli.batch.bodies import with_knobs
from trimtab.cli.batch.lines import CHAT, COMPLETIONS, EMBEDDINGS, InputFile, Line
from trimtab.knobs import Knobs

Setting = Mapping[str, Any]  # One value for each knob that is swept.
MODEL = "model"  # It is swept like a knob.
ID_PREFIX = "batch_req_"  # The output's version follows, which says how ids and seeds are derived.
VERSION = 2
_SEEDS = 2**31  # Every server takes so many.
# The step from one line's seed to the next. Its inverse divides _SEEDS in the golden ratio, so two runs whose --seed
# differs by up to 1,000 share no seed within 800,000 lines.
_SEED_STEP = pow(0x4F1BBCDD, -1, _SEEDS)


def knobs_in(setting: Setting) -> Knobs:
    return Knobs(**{name: value for name, value in setting.items() if name != MODEL})


class Outgoing(NamedTuple):
    body: dict[str, Any]
    added: set[str]  # The knobs in it that are the command's, and not the line's.


@dataclass(frozen=True)
class BatchTask:
    """One line of the output."""

    batch: Batch
    line: Line
    place: int  # In the output, from 0.
    setting: Setting

    @property
    def model(self) -> str | None:
        """That which replaces the line's own."""
        name: str | None = self.setting.get(MODEL, self.batch.model)
        return name

    @cached_property
    def id(self) -> str:
        """A hash of all that decides the reply, so that a later run knows its own work."""
        batch, line = self.batch, self.line
        if batch.version == 1:
            parts = first_version.hashed_parts(line, self._defaults, self.setting, batch.model)
        else:
            defaults = sorted(self._defaults.items())
            parts = [line.custom_id, line.path, self._own_body, line.expected, self.setting, defaults]
        return f"{ID_PREFIX}{batch.version}_{hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]}"

    @cached_property
    def request(self) -> Outgoing:
        if self.line.path == EMBEDDINGS:
            return Outgoing(self._own_body, set())
        below = self.batch.defaults.replace(seed=self.batch.seed_of(self.line))
        return Outgoing(*with_knobs(self._own_body, self.line.path, below=below, above=knobs_in(self.setting)))

    @property
    def was_sent_otherwise(self) -> bool:
        """Whether version 1 made another body of this line, so that a refusal of that one does not count."""
        sent = first_version.hashed_body(self.line, self._defaults, self.setting, self.batch.model)
        return json.dumps(sent, sort_keys=True) != json.dumps(self.request.body, sort_keys=True)  # 3.0 is not 3.

    @cached_property
    def _own_body(self) -> dict[str, Any]:
        body = {key: value for key, value in self.line.body.items() if key not in ("stream", "stream_options")}
        return body | {"model": self.model} if self.model else body

    @property
    def _defaults(self) -> dict[str, Any]:
        """In the order in which version 1 hashed them."""
        return self.batch.knobs.to_dict() | {"seed": self.batch.seed_of(self.line)} | self.batch.unasked


@dataclass(frozen=True)
class Batch:
    """`knobs` rank below a line's own, and `sweep` above. `model`, if given, replaces the one that a line names.

    A sweep of the model has that first.
    """

    lines: InputFile
    knobs: Knobs = field(default_factory=Knobs)
    sweep: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    model: str | None = None
    version: int = VERSION

    @cached_property
    def settings(self) -> list[Setting]:
        """Every combination. Without a sweep there is one, which is empty."""
        return [dict(zip(self.sweep, values, strict=True)) for values in itertools.product(*self.sweep.values())]

    @property
    def models(self) -> Sequence[str | None]:
        return self.sweep.get(MODEL, [self.model])

    @cached_property
    def unasked(self) -> dict[str, Any]:
        """What a sweep adds for its mean logprob."""
        return {"logprobs": 0} if self.sweep and self.knobs.logprobs is None else {}

    @cached_property
    def defaults(self) -> Knobs:
        return self.knobs.replace(**self.unasked)

    def tasks(self) -> Iterator[BatchTask]:
        """A model's tasks follow each other, so that it is loaded once. So do a line's, which share its prompt."""
        places = itertools.count()
        for _, settings in itertools.groupby(self.settings, lambda setting: setting.get(MODEL)):
            yield from self._tasks_under(list(settings), places)

    def _tasks_under(self, settings: Sequence[Setting], places: Iterator[int]) -> Iterator[BatchTask]:
        for line in self.lines:
            if self.sweep and line.path not in (CHAT, COMPLETIONS):
                line.fault = f"a sweep takes only {CHAT} and {COMPLETIONS}"
            elif self.sweep and line.body.get("echo"):
                line.fault = "a sweep takes no echo, since it would measure the prompt"
            for setting in settings:
                yield BatchTask(self, line, next(places), setting)

    def seed_of(self, line: Line) -> int:
        """Each line has its own, so that a prompt that is repeated is sampled anew."""
        seed = self.knobs.seed or 0
        if self.version == 1:
            return (seed + line.index + 2**63) % 2**64 - 2**63
        high, low = divmod(seed % 2**63, _SEEDS)
        return high * _SEEDS + (low + line.index * _SEED_STEP) % _SEEDS
