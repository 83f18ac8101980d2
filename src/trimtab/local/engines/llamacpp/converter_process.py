"""The process that runs llama.cpp's converter, and accepts the result only if it agrees with transformers.

The converter passes over settings that it does not know, so that a file can load and yet be another model.
"""

from __future__ import annotations

import errno
import json
import logging
import os
import re
import sys
import threading
from contextlib import closing
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
import trimtab_engine
from transformers import dynamic_module_utils

from trimtab.local.engines import checkpoint
from trimtab.local.engines.hub import DISK_FAULTS
from trimtab.local.engines.llamacpp import logit_check
from trimtab.local.engines.llamacpp.converter import CANNOT_WRITE, PROJECTOR, REFUSED, SCRATCH_SUFFIX, UNCOMPARED
from trimtab.local.engines.llamacpp.file_types import file_type_name
from trimtab.local.engines.llamacpp.weights import GENERATION_CONFIG_KEY, Weights

# transformers 5 saves these without the "vision_model" that is in the names of their published tensors.
_FLATTENED_TOWERS = ("siglip_vision_model", "siglip2_vision_model", "clip_vision_model")


def convert(folder: Path, target: Path, kind: str, title: str, trusted: bool) -> None:
    _decide_on_own_code(trusted)
    sys.path.insert(0, os.fspath(Path(trimtab_engine.__file__).with_name("converter")))  # It has a gguf of its own.
    if kind.startswith(PROJECTOR):
        _converter(folder, target, kind.removeprefix(PROJECTOR), title, projector=True).write()
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    _new_converter(folder, target, kind, title, tokenizer).write_vocab()  # First, since it takes only seconds.
    _check_tokenizer(target, folder, tokenizer)
    _new_converter(folder, target, kind, title, tokenizer).write()
    with closing(Weights([target])) as weights:
        weights.check_causal()
        _check_logits(weights, folder, tokenizer.encode(logit_check.PROSE), target.with_suffix(SCRATCH_SUFFIX))


def _decide_on_own_code(trusted: bool) -> None:
    """The converter trusts some families' checkpoints by itself. transformers asks this function in every case."""
    decide: Any = dynamic_module_utils.resolve_trust_remote_code

    def by_the_user(asked: object, *arguments: Any, **options: Any) -> Any:
        return decide(trusted and asked is not False, *arguments, **options)

    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("resolve_trust_remote_code") is decide:
            vars(module)["resolve_trust_remote_code"] = by_the_user


def _converter(folder: Path, target: Path, kind: str, title: str, *, projector: bool = False) -> Any:
    conversion = import_module("conversion")
    gguf = import_module("gguf")
    settings = conversion.ModelBase.load_hparams(folder, False, guess=False)
    part = conversion.ModelType.MMPROJ if projector else conversion.ModelType.TEXT
    family = conversion.get_model_class(conversion.get_model_architecture(settings, part), mmproj=projector)
    if projector and settings.get("vision_config", {}).get("model_type") in _FLATTENED_TOWERS:
        _read_tower_as_published(family)
    file_type = gguf.LlamaFileType[file_type_name(kind)]
    return family(folder, file_type, target, model_name=title)


def _read_tower_as_published(family: Any) -> None:
    """The converter knows its tensors only by the longer names."""
    keep = family.filter_tensors

    def renamed(tensor: tuple[str, object]) -> object:
        name, values = tensor
        return keep((re.sub(r"\bvision_tower\.(?!vision_model\.)", "vision_tower.vision_model.", name), values))

    family.filter_tensors = staticmethod(renamed)


def _new_converter(folder: Path, target: Path, kind: str, title: str, tokenizer: Any) -> Any:
    converter = _converter(folder, target, kind, title)
    describe = converter.prepare_metadata

    def describe_as_the_checkpoint_does(vocab_only: bool) -> None:
        describe(vocab_only=vocab_only)
        writer = converter.gguf_writer
        writer.add_string(GENERATION_CONFIG_KEY, json.dumps(checkpoint.generation_config(folder)))
        framed = tokenizer.encode("a")
        writer.add_add_bos_token(framed[0] != tokenizer.encode("a", add_special_tokens=False)[0])
        if templates := checkpoint.chat_templates(folder):
            writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])

    converter.prepare_metadata = describe_as_the_checkpoint_does
    return converter


def _check_tokenizer(path: Path, folder: Path, tokenizer: Any) -> None:
    """Either of its tokenizers will do. transformers rebuilds some families' own, and may leave a step out."""
    from trimtab.local.engines.llamacpp.vocabulary import tokenizes_alike  # Only now, since it imports gguf.

    sources = [tokenizer]
    if (own := folder / "tokenizer.json").is_file():
        plain: Any = transformers.PreTrainedTokenizerFast
        sources.append(plain(tokenizer_file=os.fspath(own)))
    if not any(tokenizes_alike(path, partial(source.encode, add_special_tokens=False)) for source in sources):
        _end("it does not tokenize as the checkpoint does")


def _check_logits(weights: Weights, folder: Path, tokens: list[int], scratch: Path) -> None:
    logits = logit_check.logits_of_file(weights, tokens)
    try:
        expected = logit_check.logits_of_checkpoint(folder, tokens, scratch)
    except Exception as error:  # Each family and kind of quantisation has its own.
        if isinstance(error, MemoryError) or _is_disk_fault(error):
            raise
        if fault := logit_check.fault_alone(logits, tokens):
            _end(fault)
        _end(f"{type(error).__name__}: {_first_sentence(error)}", UNCOMPARED)
    if fault := logit_check.fault_against(expected, logits):
        _end(fault)


def _is_disk_fault(error: Exception) -> bool:
    """NumPy and safetensors tell of a full disk with no number."""
    is_worded = any(words in str(error) for words in ("requested and", *map(os.strerror, DISK_FAULTS)))
    return is_worded or getattr(error, "errno", None) in DISK_FAULTS


def _end(reason: str, status: int = REFUSED) -> NoReturn:
    print(f"\n{reason}")
    sys.exit(status)


def _first_sentence(error: Exception) -> str:
    return re.split(r"[.!]?\n|[.!] |[.!]$", str(error).strip())[0]


def _end_with_the_parent() -> None:
    """Or it would go on writing a file whose lock is free."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(job: dict[str, Any]) -> None:
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        with torch.inference_mode():
            convert(Path(job["folder"]), Path(job["target"]), job["kind"], job["title"], job["trusted"])
    except (NotImplementedError, ValueError, KeyError, AssertionError) as error:
        _end(f"its converter says {type(error).__name__}: {_first_sentence(error)}")
    except Exception as error:
        if _is_disk_fault(error):
            _end(getattr(error, "strerror", None) or os.strerror(errno.ENOSPC), CANNOT_WRITE)
        _end(f"converting it failed with {type(error).__name__}: {_first_sentence(error)}", status=1)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
