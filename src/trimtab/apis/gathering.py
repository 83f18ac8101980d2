"""A base for the streams whose last message sums up all that came before."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field

from trimtab.apis.route import Reply
from trimtab.core.events import Choice, Delta, Event, Finish, Result, Start


@dataclass
class Progress:
    """One choice so far. Choices are numbered through all prompts: the first prompt's n, then the second's."""

    number: int
    start: Start
    deltas: list[Delta] = field(default_factory=list)
    tokens: int = 0


class GatheringReply(Reply):
    one_choice = False  # The API has room for no more, whatever the server's preset says.

    def __init__(self) -> None:
        self._starts: dict[int, Start] = {}
        self._progress: dict[int, Progress] = {}

    def opening(self, start: Start) -> Iterable[str]:
        return ()

    @abstractmethod
    def more(self, progress: Progress, delta: Delta) -> Iterable[str]:
        """`progress` includes `delta`."""

    @abstractmethod
    def closing(self, number: int, start: Start, choice: Choice) -> Iterable[str]: ...

    def chunks(self, index: int, event: Event) -> Iterable[str]:
        if isinstance(event, Start):
            self._starts[index] = event
            return self.opening(event)
        if event.choice and self.one_choice:
            return ()
        start = self._starts[index]
        number = index * start.knobs.n + event.choice
        progress = self._progress.setdefault(number, Progress(number, start))
        if isinstance(event, Finish):
            result = Result.of([start, *self._progress.pop(number).deltas, event])
            return self.closing(number, result.start, result.choices[0])
        progress.deltas.append(event)
        progress.tokens += len(event.tokens)
        return self.more(progress, event)


def numbered(results: Iterable[Result]) -> list[tuple[int, Start, Choice]]:
    """Every choice of a whole reply, numbered as in a stream."""
    pairs = [(result.start, choice) for result in results for choice in result.choices]
    return [(number, *pair) for number, pair in enumerate(pairs)]
