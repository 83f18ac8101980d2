"""What Trimtab needs from an engine: tokens in, logits out."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from trimtab.core.models import ModelInfo, Runtime
from trimtab.errors import RequestError, bad_field
from trimtab.local.engines.cores import usable_cores
from trimtab.local.engines.memory import bytes_in

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from trimtab.core.adapters import Adapter
    from trimtab.local.engines.costs import EngineCosts
    from trimtab.local.engines.vision import PlacedTile, Vision
    from trimtab.text.tokenizer import Tokenizer

ENGINES = ("auto", "llamacpp", "transformers")
LOOKUP_DRAFTS = "lookup"
NO_DRAFTS = NO_PROJECTOR = "off"
DEFAULT_CONTEXT = 8192  # Or the model's own if that is less, on an engine that does not fit it to the memory.
ALL_LAYERS = 2**31 - 1  # As `gpu_layers`. So is any number past the model's own.
_RANGES = {
    "slots": (1, 256),
    "context": (8, 2**24),
    "threads": (1, 512),
    "picture_tokens": (1, 2**24),
    "gpu_layers": (0, ALL_LAYERS),
}
_ADAPTER_NAME = re.compile(r"\w[\w.:@+/-]*")


@dataclass(frozen=True)
class EngineOptions:
    """`context` is for each request. `repeatable` asks for logits that do not depend on batching or caching."""

    engine: str = "auto"
    slots: int = 4
    context: int | None = None
    threads: int | None = None
    repeatable: bool = True
    device: str = "auto"  # "auto" takes a GPU if the engine has one; "cpu" never does; "cuda:1" insists on that one.
    dtype: str = "auto"  # The weights' type: "auto", "float32", "float16" or "bfloat16".
    trust_remote_code: bool = False
    memory: int | str | None = None  # For all of this process's models. By default, what is free.
    projector: str | os.PathLike[str] | None = None  # A GGUF file, or "off". By default the model's own.
    picture_tokens: int | None = None  # A picture is shrunk to take no more, where the model allows.
    lora: Mapping[str, str | os.PathLike[str]] | None = None  # Adapters, by name.
    gpu_layers: int | None = None  # By default, as many as fit.

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if (value is not None or name == "slots") and (type(value) is not int or not least <= value <= most):
                raise RequestError(f"{name}={value!r}: must be an integer from {least} to {most}", param=name)
        for name, words in (("engine", ENGINES), ("dtype", ("auto", "float32", "float16", "bfloat16"))):
            if getattr(self, name) not in words:
                raise RequestError(f"{name}={getattr(self, name)!r}: must be one of {', '.join(words)}", param=name)
        if not isinstance(self.device, str) or not re.fullmatch(r"auto|cpu|(cuda|mps|xpu)(:[0-9]{1,3})?", self.device):
            rule = "must be auto, cpu, cuda, mps or xpu, or one of those GPUs by number, such as cuda:1"
            raise RequestError(f"device={self.device!r}: {rule}", param="device")
        if self.gpu_layers == 0 and self.device not in ("auto", "cpu"):
            raise bad_field("gpu_layers", 0, f"keeps the model off device={self.device!r}; give one of them")
        for name in ("repeatable", "trust_remote_code"):  # The string "false" must not turn one on.
            if type(getattr(self, name)) is not bool:
                raise RequestError(f"{name}={getattr(self, name)!r}: must be True or False", param=name)
        if self.memory is not None:
            bytes_in(self.memory)
        if self.projector is not None and not _is_path(self.projector):
            raise bad_field("projector", self.projector, f'must be a GGUF file, or "{NO_PROJECTOR}"')
        if self.lora is not None and not (isinstance(self.lora, Mapping) and all(map(_is_adapter, self.lora.items()))):
            raise bad_field("lora", self.lora, "must map each adapter's name, which has no spaces, to its path")

    @property
    def wants_cpu(self) -> bool:
        return self.device == "cpu" or self.gpu_layers == 0

    def context_for(self, trained: int | None) -> int:
        if trained is None:
            return self.context or DEFAULT_CONTEXT
        if self.context is not None and self.context > trained:
            raise RequestError(f"context={self.context}: the model was trained on {trained} tokens", param="context")
        return self.context or min(trained, DEFAULT_CONTEXT)

    def thread_count(self) -> int:
        return self.threads or usable_cores()


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and bool(os.fspath(value).strip())


def _is_adapter(entry: tuple[object, object]) -> bool:
    name, source = entry
    return isinstance(name, str) and bool(_ADAPTER_NAME.fullmatch(name)) and _is_path(source)


class Run(NamedTuple):
    """Tokens to append to a slot that holds `start`. The logits after the last `outputs` of them are wanted.

    With a `tile`, they are some of its placeholders, and its picture has been encoded.
    """

    slot: int
    start: int
    tokens: Sequence[int]
    outputs: int = 1
    tile: PlacedTile | None = None
    adapter: Adapter | None = None

    @property
    def kind(self) -> object:
        """Only runs of one kind can share a pass."""
        return self.slot if self.tile else self.adapter


class Engine(Protocol):
    """A KV cache for each of `sequences` slots, in a pool of `cells`. It is used from one thread at a time.

    Logits are float32 with one column for each of the tokenizer's tokens, and valid until the next call.
    After a call that fails, the caller truncates the slots that it named. Only a `GenerationError` is fit for a reply.
    """

    name: str
    tokenizer: Tokenizer
    info: ModelInfo
    slots: int  # The most runs in one pass.
    sequences: int
    context: int  # The most tokens in one slot,
    cells: int  # and in all of them. It is no less.
    chunk: int  # The most tokens in one run, unless they are a tile that must stay whole.
    runtime: Runtime
    costs: EngineCosts
    vision: Vision | None
    adapters: Mapping[str, str]  # The digest of each, by its name.

    def passes(self, runs: Sequence[Run]) -> list[list[Run]]:
        """Group runs of different slots into calls of `evaluate`. Of each kind, those of several tokens come first."""

    def evaluate(self, runs: Sequence[Run]) -> Sequence[NDArray[np.float32]]:
        """Take one run, or any part of one of the `passes`. Returns `outputs` rows of logits for each run.

        On an asynchronous engine, it is the first look at them that waits for the pass.
        """

    def truncate(self, slot: int, length: int) -> int:
        """Forget all after `length` tokens. Returns how many remain, which are fewer if it cannot cut just there."""

    def copy(self, source: int, target: int) -> None:
        """Make one slot hold what another does."""

    def cells_held(self, slots: Sequence[int]) -> int:
        """By these slots together. A cell that several share counts once."""

    def close(self) -> None: ...


class CheckpointingEngine(Engine, Protocol):
    def checkpoint(self, slot: int) -> None:
        """Save what `truncate` would need to come back to the slot's present length. Older ones may give way."""

    def checkpoint_within(self, slot: int, length: int) -> int:
        """The length at the slot's last checkpoint that is not past this one, or 0."""
