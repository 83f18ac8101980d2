"""Counting a batch's entries, for what the command says at its end."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from trimtab.cli.batch.entries import Entry


@dataclass
class Occurrences:
    count: int = 0
    first: str | None = None

    def add(self, words: str) -> None:
        self.count += 1
        self.first = self.first or words


@dataclass
class Tally:
    written: int = 0
    failed: Occurrences = field(default_factory=Occurrences)  # By a fault of their own.
    unfinished: Occurrences = field(default_factory=Occurrences)
    warned: Occurrences = field(default_factory=Occurrences)
    changed_at: int | None = None  # The first line of the output whose model has another fingerprint than before.
    _fingerprints: dict[str, object] = field(default_factory=dict)

    @property
    def finished(self) -> int:
        return self.written - self.unfinished.count

    @property
    def errors(self) -> int:
        return self.failed.count + self.unfinished.count

    def add(self, entry: Entry, *, is_finished: bool) -> None:
        self.written += 1
        error = entry["error"]
        if not is_finished:
            self.unfinished.add(error["message"] if error else f"for {entry['custom_id']}")
        elif error:
            self.failed.add(error["message"])
        else:
            body = entry["response"]["body"]
            if (warnings := body.get("warnings")) and isinstance(warnings, list):
                self.warned.add(f"for {entry['custom_id']}: {warnings[0]}")
            fingerprint = body.get("system_fingerprint")
            if self._fingerprints.setdefault(str(body.get("model")), fingerprint) != fingerprint:
                self.changed_at = self.changed_at or self.written

    def remarks(self) -> Iterator[str]:
        if self.changed_at:
            yield (
                f"warning: the system_fingerprint changes at line {self.changed_at} of the output, "
                "so the replies do not all come from the same weights, build and defaults"
            )
        if self.warned.count:
            yield f"{self.warned.count} have warnings. The first is {self.warned.first}"
        if self.failed.count:
            yield f"{self.failed.count} failed. The first is {self.failed.first}"
        if self.unfinished.count:
            yield f"{self.unfinished.count} are unfinished: run it again. The first is {self.unfinished.first}"
