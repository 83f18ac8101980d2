"""Seeing on llama.cpp: the size at which a picture is shown, its encoding, and the embeddings that are kept."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from cachetools import LRUCache

from trimtab.core.callers import Caller
from trimtab.core.fingerprint import Setup, digest
from trimtab.core.pictures import Picture
from trimtab.errors import UnavailableError
from trimtab.local.engines.contents import hash_of
from trimtab.local.engines.llamacpp.cards import Card
from trimtab.local.engines.llamacpp.mtmd import Chunk, Projector
from trimtab.local.engines.llamacpp.weights import Weights
from trimtab.local.engines.protocol import EngineOptions
from trimtab.local.engines.slices import SlicedWork
from trimtab.local.engines.vision import KEPT_BYTES, PLACEHOLDER, PreparedPicture, Tile

_LOW_DETAIL_SIDE = 512  # Pixels, as in OpenAI's API.
_LARGE = (4096, 4096)  # No model takes more pixels, and libmtmd would copy them several times.
_MOST_ASPECT = 50  # A thinner picture is widened, or some models would shrink it to no pixels.
_SCALES = [0.9**step for step in range(50)]


class _Showing(NamedTuple):
    """How a picture is shown to the model."""

    picture: Picture
    size: tuple[int, int]
    only_overview: bool


class LlamaCppVision:
    def __init__(self, path: Path, weights: Weights, card: Card | None, options: EngineOptions) -> None:
        self.setup: Setup = {"projector": digest(hash_of(path)), "picture_tokens": options.picture_tokens}
        self._projector = Projector(path, weights, card, options.thread_count(), self._on_node)
        self._closed = False
        self._lock = threading.Lock()
        # Idefics 3 cuts any picture into as many tiles, however small it is. After them, this token opens the whole.
        self._overview = weights.tokenizer.find("<global-img>")
        self._most_cells = options.picture_tokens or math.inf
        self.least_batch = 0  # Tokens that a pass must be able to take.
        if not self._projector.is_causal:
            self._most_cells = self.least_batch = self._cells(self._shrunk(_LARGE))
        # A caller's pictures are its own, since a quick answer would tell that another had sent the same.
        self._in_use = WeakValueDictionary[tuple[str, str, str], PreparedPicture]()
        self._kept = LRUCache[PreparedPicture, int](KEPT_BYTES, getsizeof=lambda size: size)  # These stay in use.
        self._encoding: PreparedPicture | None = None
        self._work: SlicedWork | None = None

    def prepare(self, picture: Picture, caller: Caller) -> PreparedPicture:
        name = f"{picture.digest} {'low' if picture.low_detail else 'high'}"
        key = caller.tenant, caller.user, name
        with self._lock:
            if known := self._in_use.get(key):
                self._kept.get(known)  # It becomes the most recent.
                return known
        size = picture.pixels().size  # Not kept: a queue of requests would hold gigabytes.
        with self._lock:
            if self._closed:
                raise UnavailableError("the model is closed")
            return self._in_use.setdefault(key, self._laid_out(name, self._source(picture, size)))

    def encode(self, pictures: Sequence[PreparedPicture], seconds: float) -> None:
        if self._work and self._work.finished:
            self._work = self._encoding = None
        elif self._work and self._encoding not in pictures:
            self._work.cancel()
        waiting = [picture for picture in pictures if not picture.embeddings.done()]
        if waiting and not self._work:
            self._encoding = waiting[0]
            self._work = SlicedWork(partial(self._encode, waiting[0]))
        if waiting and self._work:
            self._work.advance(seconds)

    def close(self) -> None:
        if self._work:
            self._work.cancel()
            self._work.join()
        with self._lock:
            self._closed = True
            self._kept.clear()
            self._projector.close()

    def _source(self, picture: Picture, size: tuple[int, int]) -> _Showing:
        width, height = size
        size = max(width, math.ceil(height / _MOST_ASPECT)), max(height, math.ceil(width / _MOST_ASPECT))
        size = _scaled(size, min(math.sqrt(math.prod(_LARGE) / math.prod(size)), 1))
        if self._overview in self._projector.cut(size):
            return _Showing(picture, size, only_overview=picture.low_detail or self._cells(size) > self._most_cells)
        if picture.low_detail:
            size = _scaled(size, min(_LOW_DETAIL_SIDE / max(size), 1))
        return _Showing(picture, self._shrunk(size), only_overview=False)

    def _shrunk(self, size: tuple[int, int]) -> tuple[int, int]:
        """Until it takes few enough cells, or as few as any size would."""
        sizes = [_scaled(size, scale) for scale in _SCALES]
        most = max(self._most_cells, self._cells(sizes[-1]))
        return next(each for each in sizes if self._cells(each) <= most)

    def _cells(self, size: tuple[int, int]) -> int:
        return sum(piece.cells for piece in self._projector.cut(size) if isinstance(piece, Chunk))

    def _pieces(self, source: _Showing, rgb: bytes | None = None) -> list[int | Chunk]:
        pieces = self._projector.cut(source.size, rgb)
        if self._overview not in pieces:
            return pieces
        opening = pieces.index(self._overview) - 1
        return pieces[opening:] if source.only_overview else pieces

    def _laid_out(self, name: str, source: _Showing) -> PreparedPicture:
        tokens: list[int] = []
        tiles: list[Tile] = []
        for piece in self._pieces(source):
            if isinstance(piece, Chunk):
                first = tiles[-1].rows.stop if tiles else 0
                tiles.append(
                    Tile(range(first, first + piece.cells), piece.advance, not self._projector.is_causal, piece)
                )
                tokens += [PLACEHOLDER] * piece.cells
            else:
                tokens.append(piece)
        return PreparedPicture(name, tokens, tiles, source)

    def _encode(self, prepared: PreparedPicture, work: SlicedWork) -> None:
        """On the work's own thread."""
        self._stepping = work
        source: _Showing = prepared.source
        try:
            pieces = self._pieces(source, source.picture.pixels().resize(source.size).tobytes())
            tiles = [self._projector.encode(each) for each in pieces if isinstance(each, Chunk) and not work.cancelled]
        except Exception as error:
            self._forget(prepared)
            prepared.embeddings.set_exception(error)
            return
        if not work.cancelled:
            rows = np.concatenate(tiles)
            with self._lock, suppress(ValueError):  # It is too large to keep.
                self._kept[prepared] = rows.nbytes + 3 * len(source.picture.file)  # As a file, and in base64.
            prepared.embeddings.set_result(rows)

    def _forget(self, prepared: PreparedPicture) -> None:
        """So that the next request tries again."""
        with self._lock:
            for key in [key for key, each in self._in_use.items() if each is prepared]:
                del self._in_use[key]

    def _on_node(self, before: bool) -> bool:
        """Every node is a step, since a graph that was cut by the clock would fuse other nodes, and round otherwise."""
        if before:
            self._stepping.begin()
        else:
            self._stepping.end()
        return before or not self._stepping.cancelled


def _scaled(size: tuple[int, int], scale: float) -> tuple[int, int]:
    return math.ceil(size[0] * scale), math.ceil(size[1] * scale)
