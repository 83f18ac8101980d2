"""LoRA adapters on llama.cpp: finding their files, and loading them for the right base model."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from trimtab.core.fingerprint import digest
from trimtab.errors import ModelError
from trimtab.local.engines import hub
from trimtab.local.engines.contents import hash_of
from trimtab.local.engines.llamacpp.library import forget_errors, last_error, llama
from trimtab.local.engines.llamacpp.peft import BASE_KEY, PEFT_FILES, import_adapter
from trimtab.local.engines.llamacpp.weights import Weights, read_text

_SIZE = re.compile(r"(?<![a-z0-9.])e?[0-9.x]+[mb](?![a-z0-9])")  # Such as 135m or 1.5b.
_PACKAGING = re.compile(r"(?<![a-z0-9])(unsloth|bnb|[48]bit|hf|gguf|awq|gptq|qat|int[48]|b?fp?(8|16|32))(?![a-z0-9])")


class LoadedAdapters:
    """The weights free them. `sources` are by name, as are the `handles` and `digests`."""

    def __init__(self, sources: Mapping[str, Path], weights: Weights) -> None:
        self.handles: dict[str, object] = {}
        self.digests: dict[str, str] = {}
        for name, source in sources.items():
            try:
                path = import_adapter(source, weights) if source.is_dir() else source
                self.handles[name] = _load(path, weights)
            except ModelError as error:
                raise ModelError(f"the adapter {name} cannot be used: {error}") from None
            self.digests[name] = digest(hash_of(path))


def adapter_source(name: str, source: str | os.PathLike[str]) -> Path:
    """A GGUF file or a PEFT folder, which may be on the Hub."""
    path = Path(source).expanduser()
    if path.exists():
        return path.parent if path.name in PEFT_FILES else path
    source = os.fspath(source)
    if source.startswith((".", "/", "~")) or source.endswith(".gguf"):
        raise ModelError(f"the adapter {name} cannot be used: there is no file or folder {source}")
    cached = hub.cached_snapshot(source, lambda folder: all((folder / file).is_file() for file in PEFT_FILES))
    return cached or hub.download(source, PEFT_FILES)


def size_of(source: Path) -> int:
    """A PEFT folder's tensors are widened to 32 bits."""
    if source.is_dir():
        return 2 * sum((source / file).stat().st_size for file in PEFT_FILES if (source / file).is_file())
    return source.stat().st_size


def is_other_model(base: str, title: str) -> bool:
    """By their names, where both are such as models are published under. Shapes tell no model from its fine-tunes."""
    names = [_PACKAGING.sub("", name.rstrip("/").rpartition("/")[2].lower()) for name in (base, title)]
    if not all(map(_SIZE.search, names)):
        return False
    shorter, longer = sorted((re.sub(r"[\W_]", "", name) for name in names), key=len)
    return not longer.endswith(shorter)  # One may have its maker's name in front.


def _load(path: Path, weights: Weights) -> object:
    forget_errors()
    handle = llama.llama_adapter_lora_init(weights.handle, os.fsencode(path))
    if not handle:
        raise ModelError(f"it is damaged, or for another base model than {weights.info.title}: {last_error()}")
    base = read_text(lambda *into: llama.llama_adapter_meta_val_str(handle, BASE_KEY.encode(), *into)) or ""
    if is_other_model(base, weights.info.title):
        advice = "To use it all the same, remove base_model_name_or_path from its adapter_config.json"
        raise ModelError(f"it is for another base model: {base}, and not {weights.info.title}. {advice}.")
    if llama.llama_adapter_get_alora_n_invocation_tokens(handle):
        raise ModelError("it is an activated LoRA, which applies to only part of a prompt")
    return handle
