"""One account of this process's memory. Each model claims the most that it can come to hold, before it takes any.

A cache takes its pages only as tokens fill it, so what the system calls free would be promised twice.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self
from weakref import WeakSet

from trimtab.errors import NoRoomError
from trimtab.local.engines.memory import bytes_in, free_memory, held_memory
from trimtab.local.engines.protocol import EngineOptions

OWN_BYTES = 256 * 2**20  # For Trimtab's code, and the requests in progress.
# Upper bounds, which `bench pool` holds against the memory that a server is measured to take.
VOCABULARY_TOKEN_BYTES = 1024  # The tokenizers, and the constraints' index.
HIDDEN_VALUE_BYTES = 32 * 4  # The floats that are alive at once in a layer, for each value of a token's hidden state.
# Shares of what a model's weights leave, for its default context. The rest is for other models and programs.
SHARE_ALONE = 0.8
SHARE_AMONG_SEVERAL = 0.5
_CONTEXT_STEP = 2048  # So that a context that is cut, and with it the fingerprint, seldom moves between starts.


class Need(NamedTuple):
    """What a model would claim at the least, with this context."""

    size: int
    context: int | None = None
    on_cards: int = 0  # What it would take of the GPUs besides, if it had them to itself.


class Account:
    """A `limit` is the option `memory`. Without one the system is asked each time, as other programs come and go."""

    def __init__(self) -> None:
        self._claims = WeakSet[Claim]()  # A model that is dropped gives its claim back too.
        self._held_without_models = 0
        self.models = 1  # That are meant to be loaded at once.
        self._lock = threading.RLock()

    @property
    def claimed(self) -> int:
        with self._lock:
            return sum(claim.size for claim in self._claims)

    def capacity(self, limit: int | str | None) -> float:
        """Bytes for all models together. Infinite where that cannot be known."""
        with self._lock:
            if not self.claimed:
                self._held_without_models = held_memory()
            if limit is not None:
                return bytes_in(limit) - OWN_BYTES
            free = free_memory()
            if free is None:
                return math.inf
            held_by_models = min(max(held_memory() - self._held_without_models, 0), self.claimed)
            return free + held_by_models - OWN_BYTES

    def room(self, limit: int | str | None) -> float:
        with self._lock:
            return self.capacity(limit) - self.claimed

    def fair_share(self, limit: int | str | None) -> float:
        """A model claims more only for what it cannot do without, or it would be unloaded for its spare cells."""
        return self.capacity(limit) / self.models

    @contextmanager
    def shared_among(self, models: int) -> Iterator[None]:
        self.models = models
        try:
            yield
        finally:
            self.models = 1

    def check_capacity(self, size: int, limit: int | str | None) -> None:
        """Raises if so many bytes would not fit even with no other model loaded."""
        capacity = self.capacity(limit)
        if size > max(capacity, 0):
            message = f"the model needs {_in_mib(size)} of memory, and there is {_in_mib(capacity)} for models"
            raise NoRoomError(f"{message}; try a smaller --context or quantisation, or set --memory", fits_alone=False)

    def claim(self, size: int, limit: int | str | None = None) -> Claim:
        claim = Claim(self, limit)
        self.resize(claim, size)
        return claim

    def resize(self, claim: Claim, size: int) -> None:
        with self._lock:
            if size > claim.size and size > (room := claim.room):
                self.check_capacity(size, claim.limit)
                message = f"the model needs {_in_mib(size)} of memory, and the other models leave {_in_mib(room)}"
                raise NoRoomError(f"{message}; close one, or give them a smaller --context", fits_alone=True)
            claim.size = size
            self._claims.add(claim)


class Claim:
    def __init__(self, account: Account, limit: int | str | None) -> None:
        self._account = account
        self.limit = limit
        self.size = 0

    @property
    def room(self) -> float:
        """The size to which it could grow."""
        return self.size + self._account.room(self.limit)

    def resize(self, size: int) -> None:
        self._account.resize(self, size)

    def close(self) -> None:
        self.size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


ACCOUNT = Account()


def context_within(tokens: float, options: EngineOptions, trained: int | None) -> int:
    """The context that was asked for, or else the model's own, cut to about so many tokens."""
    if options.context or trained is None or not math.isfinite(tokens):
        return options.context_for(trained)
    if trained <= tokens:
        return trained
    return min(trained, max(int(tokens // _CONTEXT_STEP), 1) * _CONTEXT_STEP)


def _in_mib(size: float) -> str:
    return f"{max(size, 0) / 2**20:,.0f} MiB"
