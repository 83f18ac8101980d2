"""The memory that the kernels work in. Every address and token id that reaches them passes through here."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trimtab.errors import BadLogitsError, SamplingError, brief
from trimtab.knobs import Knobs
from trimtab.sampling.kernels import entries, layout
from trimtab.sampling.kernels.intrinsics import LANES

if TYPE_CHECKING:
    from trimtab.sampling.tables import TokenTables

Logits = NDArray[np.float32]
_FLOAT32 = np.dtype(np.float32)
UNLIMITED = 2**40  # As a count in a kernel: more than any history, and safe to add to.


def failure(code: int) -> SamplingError:
    if code == layout.EMPTY:
        return SamplingError("every token is masked, so none can be drawn")
    return BadLogitsError(f"the logits hold {'NaN' if code == layout.NOT_A_NUMBER else '+infinity'}")


def as_float32(logits: Any) -> Logits:
    """A contiguous float32 array, which shares the caller's memory when it can."""
    if type(logits) is not np.ndarray:
        if hasattr(logits, "detach"):
            if not logits.is_floating_point():
                raise TypeError(f"logits must be floats, not {logits.dtype}")
            logits = logits.detach().cpu()
            logits = (logits.float() if logits.element_size() < 4 else logits).numpy()
        logits = np.asarray(logits)
    if logits.dtype is not _FLOAT32:
        if logits.dtype.kind not in "fV":  # bfloat16 is a kind V.
            raise TypeError(f"logits must be floats, not {logits.dtype}")
        if logits.dtype.itemsize > 4:
            largest = np.finfo(np.float32).max
            logits = np.where(np.isinf(logits), logits, logits.clip(-largest, largest))
        logits = logits.astype(np.float32)
    flags = logits.flags
    result: Logits = logits if flags.c_contiguous and flags.aligned else logits.copy()
    return result


def as_row(logits: Any, vocab_size: int) -> Logits:
    row = as_float32(logits)
    if row.shape != (vocab_size,):
        if row.shape != (1, vocab_size):
            raise ValueError(f"expected one row of {vocab_size} logits, not shape {row.shape}")
        return row.reshape(vocab_size)
    return row


def as_ids(tokens: Any, vocab_size: int, name: str) -> NDArray[np.int32]:
    listed = tokens.tolist() if hasattr(tokens, "detach") else tokens
    ids = np.asarray(listed if isinstance(listed, Sequence | np.ndarray) else list(listed))
    if ids.size == 0:
        return np.empty(0, np.int32)
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ValueError(f"{name} must be a flat sequence of token ids, not {brief(tokens)}")
    if ids.min() < 0 or ids.max() >= vocab_size:
        bad = ids[(ids < 0) | (ids >= vocab_size)][0]
        raise ValueError(f"{name} holds token {bad}, but ids go from 0 to {vocab_size - 1}")
    return ids.astype(np.int32)


def bits_for(tokens: Iterable[int], vocab_size: int) -> NDArray[np.uint8]:
    """A mask in the kernels' form: a bit for each token, in whole words."""
    flags = np.zeros(math.ceil(vocab_size / LANES) * LANES, bool)
    flags[list(tokens)] = True
    return np.packbits(flags, bitorder="little")


def _aligned_zeros(count: int) -> NDArray[np.float32]:
    """On a cache line, so that no vector straddles two."""
    padded = np.zeros(count + 16, np.float32)
    bytes_to_next_line = -padded.ctypes.data % 64
    return padded[bytes_to_next_line // padded.itemsize :][:count]


class _Struct:
    """A C struct, and the arrays whose addresses it holds, which live as long as it does."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._storage = np.zeros(1, dtype)
        self.arrays: dict[str, NDArray[Any]] = {}
        self._link()

    def _link(self) -> None:
        self.fields = self._storage[0]
        self.address = self._storage.ctypes.data
        for name, array in self.arrays.items():
            self.fields[name] = array.ctypes.data

    def attach(self, name: str, array: NDArray[Any]) -> None:
        self.arrays[name] = array
        self.fields[name] = array.ctypes.data

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._link()  # A copy must not point into the original.


class Workspace(_Struct):
    """One thread's row of candidates."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__(layout.ROW)
        self.vocab_size = vocab_size
        for name in layout.ROW_ARRAYS:
            self.attach(name, _aligned_zeros(max(vocab_size, 2 * layout.BINS)))

    def survivors(self, given: Logits) -> tuple[NDArray[np.int64], NDArray[np.float64], float]:
        """The candidates' ids, their true logits less the best, and that best. `given` is what was loaded."""
        count = self.fields["count"]
        top = float(self.fields["top"])
        scale = float(self.fields["scale"])
        own = self.arrays["own"]
        logits = (own if self.fields["logits"] == own.ctypes.data else given)[:count]
        ids = self.arrays["ids"].view(np.int32)[:count].astype(np.int64) if self.fields["listed"] else np.arange(count)
        alive = logits > -np.inf
        with np.errstate(over="ignore"):
            return ids[alive], (logits[alive].astype(np.float64) - top) * scale, top * scale


class _PerThread(threading.local):
    workspace: Workspace | None = None


_PER_THREAD = _PerThread()


def workspace(vocab_size: int) -> Workspace:
    current = _PER_THREAD.workspace
    if current is None or current.vocab_size < vocab_size:
        current = _PER_THREAD.workspace = Workspace(vocab_size)
    return current


class SamplerState(_Struct):
    """One sampler's knobs, tables and history."""

    def __init__(self, knobs: Knobs, vocab_size: int, key: int, prompt: NDArray[np.int32]) -> None:
        super().__init__(layout.STATE)
        fields = self.fields
        steps = knobs.steps
        for name, kind in layout.NUMERIC_KNOBS.items():
            value = getattr(knobs, name)
            fields[name] = min(value, UNLIMITED) if kind is int else value
        fields["since_breaker"] = UNLIMITED
        fields["vocab_size"] = vocab_size
        fields["key"] = key
        fields["prompt_length"] = len(prompt)
        if "repetition" in steps or "frequency" in steps:
            self.attach("tally_place", np.zeros(vocab_size, np.int32))
        if "dry" in steps or knobs.no_repeat_ngram_size:
            self.attach("latest", np.zeros(vocab_size, np.int32))
        if "mirostat" in steps or "adaptive_p" in steps:
            self.attach("feedback_probabilities", np.zeros((2, vocab_size), np.float32))
        self.arrays |= {name: np.empty(0, np.int32) for name in ("history", "earlier", "matches")}
        self.arrays |= {
            "tally": np.empty((0, 3), np.int32),
            "feedback": np.array([[2 * knobs.mirostat_tau, knobs.adaptive_target]]),
        }
        self.vocab_size = vocab_size
        self.prompt_length = len(prompt)
        self.extend(prompt)

    def _link(self) -> None:
        super()._link()
        self._length = self._storage["length"]  # A view, which is quicker to read than the field.

    @property
    def length(self) -> int:
        length: int = self._length.item()
        return length

    def _attach_ids(self, name: str, count_name: str, ids: NDArray[np.int32]) -> None:
        self.attach(name, ids)
        self.fields[count_name] = len(ids)

    def set_program(self, ops: Sequence[int], deferred: int) -> None:
        self._attach_ids("ops", "op_count", np.array(ops, np.int32))
        self.fields["deferred_op"] = deferred

    def set_tables(self, tables: TokenTables, end_tokens: Sequence[int]) -> None:
        """`end_tokens` are those that the minimum length holds back, beside the stop ids."""
        if tables.vocab_size != self.vocab_size:
            raise ValueError(f"the tables were made for {tables.vocab_size} tokens, not {self.vocab_size}")
        ends = np.concatenate([as_ids(end_tokens, self.vocab_size, "end_tokens"), tables.stop_ids])
        self._attach_ids("ends", "end_count", ends)
        self._attach_ids("banned", "banned_count", tables.banned)
        self._attach_ids("bias_tokens", "bias_count", tables.bias_tokens)
        self.attach("bias_values", tables.bias_values)
        self.attach("exempt", tables.exempt)
        self.attach("allowed_bits", tables.allowed_bits)

    def reserve(self, extra: int) -> None:
        """Make room for more tokens, doubling so that each costs O(1)."""
        if self.length + extra < self.fields["capacity"]:
            return
        capacity = 2 * (self.length + extra) + 64
        for name in ("history", "earlier", "matches", "tally", "feedback"):
            old = self.arrays[name]
            grown = np.empty((capacity + 1, *old.shape[1:]), old.dtype)
            grown[: len(old)] = old
            self.attach(name, grown)
        self.fields["capacity"] = capacity

    def extend(self, tokens: NDArray[np.int32]) -> None:
        """Append ids that `as_ids` has checked."""
        self.reserve(len(tokens))
        entries.extend(self.address, tokens)

    def retract(self, count: int) -> None:
        """Remove tokens, no more than were appended."""
        entries.retract(self.address, count)

    def history(self) -> NDArray[np.int32]:
        view = self.arrays["history"][: self.length]
        view.flags.writeable = False
        return view
