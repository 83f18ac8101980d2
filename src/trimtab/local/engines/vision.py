"""What Trimtab needs from an engine that can see. In a prompt, a picture is placeholders among some real tokens."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from trimtab.core.callers import Caller
    from trimtab.core.fingerprint import Setup
    from trimtab.core.pictures import Picture

KEPT_BYTES = 128 * 2**20  # Of pictures that have been encoded.
PLACEHOLDER = -1  # The same for every picture. A prompt's `CacheIdentity` tells them apart.


class Tile(NamedTuple):
    """A run of placeholders. A picture has one, or one for each piece that it is cut into."""

    rows: range  # Of the picture's embeddings.
    advance: int  # The positions that it takes up. Under M-RoPE they are fewer than its cells.
    whole: bool  # Its cells all attend to each other, and so must come in one pass.
    layout: Any = None  # The engine's own.


@dataclass(eq=False)
class PreparedPicture:
    """A picture as one model takes it. Equal `names` give equal tokens and embeddings."""

    name: str
    tokens: Sequence[int]
    tiles: Sequence[Tile]
    source: Any = None  # What the engine needs to encode it.
    embeddings: Future[NDArray[np.float32]] = field(default_factory=Future)


class PlacedTile(NamedTuple):
    start: int  # In a prompt.
    tile: Tile
    picture: PreparedPicture

    @property
    def end(self) -> int:
        return self.start + len(self.tile.rows)


class Vision(Protocol):
    setup: Setup  # Its part of a fingerprint.

    def prepare(self, picture: Picture, caller: Caller) -> PreparedPicture:
        """For any thread. It refuses a damaged file. One that the caller has sent before may come encoded."""

    def encode(self, pictures: Sequence[PreparedPicture], seconds: float) -> None:
        """Work on one of these for about so long. Work on any other is given up."""


def placed_tiles(prompt: list[int], pictures: Sequence[PreparedPicture]) -> list[PlacedTile]:
    """`pictures` are in the prompt's order."""
    placed: list[PlacedTile] = []
    for picture in pictures:
        for tile in picture.tiles:
            placed.append(PlacedTile(prompt.index(PLACEHOLDER, placed[-1].end if placed else 0), tile, picture))
    return placed
