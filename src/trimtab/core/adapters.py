"""LoRA adapters, of which a model may have several, and a request takes one or none."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from trimtab.core.fingerprint import Setup
from trimtab.errors import bad_field


class Adapter(NamedTuple):
    name: str
    scale: float = 1.0


def adapted(setup: Setup, adapter: Adapter | None, digests: Mapping[str, str]) -> Setup:
    """`digests` are those of the model's adapters, by name."""
    return {**setup, "adapter": f"{digests[adapter.name]} × {adapter.scale}"} if adapter else setup


def adapter_named(name: object, names: Sequence[str], where: str) -> Adapter:
    if not isinstance(name, str) or name not in names:
        loaded = f"those that are loaded are {', '.join(names)}" if names else "none is loaded (--lora)"
        raise bad_field(where, name, f"is not one of the model's adapters; {loaded}")
    return Adapter(name)


def adapters_of_arguments(arguments: Sequence[str] | None) -> dict[str, str] | None:
    """Each is NAME=PATH, or a path that lends its last part as the name."""
    sources: dict[str, str] = {}
    for argument in arguments or ():
        name, equals, source = argument.partition("=")
        if not equals or argument.startswith((".", "/", "~")):
            name = Path(argument).absolute().name.removesuffix(".gguf")
            source = argument
        if name in sources:
            raise bad_field("--lora", argument, f"is a second adapter named {name}; tell them apart with NAME=PATH")
        sources[name] = source
    return sources or None
