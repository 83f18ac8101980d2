"""What is known of a model: what its files say, and how it is run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

ModelKind: TypeAlias = Literal["language", "embedding", "reranker"]


@dataclass(frozen=True)
class ModelInfo:
    """What a model's files say of it, besides weights and vocabulary."""

    architecture: str = ""
    title: str = ""  # The name that the model gives itself.
    quantization: str = ""
    parameters: int = 0
    chat_template: str | None = None
    tool_template: str | None = None  # For chats with tools, where the model has one apart.
    template_tokens: Mapping[str, str] = field(default_factory=dict)  # Such as "bos_token", for the template.
    generation_config: Mapping[str, Any] = field(default_factory=dict)  # Under transformers' names.
    sampling: Mapping[str, Any] = field(default_factory=dict)  # A GGUF file's own, under llama-server's names.
    files: tuple[Path, ...] = field(default=(), compare=False)  # Those of the weights.
    sees: bool | None = None  # Whether it takes pictures. None where that is not known.

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files)


@dataclass(frozen=True)
class Runtime:
    """How a model is run. `repeatability` says when its logits are the same to the bit:

    - "portable": on any x86-64 or Arm64 processor, in any batch;
    - "batch-invariant": on this kind of processor and card, in any batch, however the tokens were grouped or cached;
    - "isolated": for a sequence that has passes of its own, with its tokens grouped alike each time;
    - "none": only if the same requests come in the same order.
    """

    engine: str
    build: str = ""  # The engine's version, and whatever else of it decides the last bits.
    device: str = "cpu"
    quantization: str = ""
    repeatability: Literal["portable", "batch-invariant", "isolated", "none"] = "none"
    rewinds: bool = False  # Whether the last tokens of a pass can be forgotten at no cost.
    checkpoints: bool = False  # Whether the engine is a `CheckpointingEngine`, and needs to be for this model.
    why_unrepeatable: str = ""  # If repeatability was asked for, and cannot be had.
    cards: tuple[str, ...] = ()  # The name of each GPU that has a part of the model.
    cpu_layers: int = 0  # Those that the cards leave to the CPU,
    gpu_layers: int = 0  # and those that they have, where the engine counts them.

    @property
    def gpu_share(self) -> float:
        """Of the layers."""
        if self.cpu_layers:
            return self.gpu_layers / (self.gpu_layers + self.cpu_layers)
        return float(self.device != "cpu")

    def __str__(self) -> str:
        seeds = {
            "portable": "portable, so a seed gives one text under any load and on any CPU",
            "batch-invariant": "batch-invariant, so seeds repeat at full speed",
            "isolated": "a request that names its seed gets passes of its own, and repeats",
            "none": "a seed's text may depend on other requests",
        }
        on_cpu = f"{self.cpu_layers} of its layers on the CPU" if self.cpu_layers else ""
        details = ", ".join(filter(None, (self.device, " + ".join(self.cards), on_cpu, self.quantization)))
        return f"{self.engine} ({details}): {seeds[self.repeatability]}."
