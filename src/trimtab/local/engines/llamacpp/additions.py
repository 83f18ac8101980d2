"""What a model loads beside its weights."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from trimtab.local.engines.llamacpp.adapters import adapter_source, size_of
from trimtab.local.engines.llamacpp.projectors import projector_for
from trimtab.local.engines.protocol import EngineOptions
from trimtab.local.engines.vision import KEPT_BYTES

_ENCODING_BYTES = 256 * 2**20  # An estimate, for a picture's pixels and the encoder's buffers.


class Additions(NamedTuple):
    projector: Path | None
    adapters: Mapping[str, Path]

    @classmethod
    def of(cls, model: str, options: EngineOptions) -> Additions:
        adapters = {name: adapter_source(name, source) for name, source in (options.lora or {}).items()}
        return cls(projector_for(model, options), adapters)

    @property
    def size(self) -> int:
        """The bytes of memory that they may take."""
        seeing = self.projector.stat().st_size + _ENCODING_BYTES + KEPT_BYTES if self.projector else 0
        return seeing + sum(map(size_of, self.adapters.values()))
