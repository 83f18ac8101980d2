"""Loading a checkpoint with transformers, with its failures put in words that help."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from trimtab.core.models import ModelInfo, Runtime
from trimtab.errors import EmbeddingModelError, ModelError, NoRoomError, RequestError, TrimtabError, bad_field
from trimtab.local.engines import checkpoint
from trimtab.local.engines.llamacpp import cuda
from trimtab.local.engines.protocol import EngineOptions
from trimtab.text.tokenizer import Tokenizer

BUILD = f"transformers {transformers.__version__}, torch {torch.__version__}"
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "seq_length")
_MASKED = ("ForMaskedLM", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")


def folder_for(model: str, options: EngineOptions) -> Path:
    check = partial(_check_config, trusted=options.trust_remote_code)
    folder = checkpoint.folder_of(model, lambda settings, names: check(settings))
    check(folder)  # One that was already on disk has not been checked.
    return folder


def device_for(options: EngineOptions) -> torch.device:
    name = "cpu" if options.wants_cpu else options.device
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if name == "auto":
        return found or torch.device("cpu")
    kind, _, index = name.partition(":")
    if name != "cpu" and (found is None or kind != found.type or int(index or 0) >= torch.accelerator.device_count()):
        has = f"{torch.accelerator.device_count()} of type {found.type}" if found else "no GPU"
        raise RequestError(f"device={name!r}: PyTorch finds {has} here", param="device")
    return torch.device(name)


def runtime_on(device: torch.device, info: ModelInfo) -> Runtime:
    """PyTorch has no name for Apple's GPU, which the processor's kind tells."""
    cards = (torch.get_device_module(device).get_device_name(device),) if device.type in ("cuda", "xpu") else ()
    return Runtime("transformers", BUILD, str(device), info.quantization, cards=cards)


def load_network(folder: Path, auto: Any, device: torch.device, options: EngineOptions) -> Any:
    """On a CPU the default is float32: half precision is slow on many, and its logits move with the batch."""
    if device.type == "cpu" and not options.wants_cpu:
        cuda.warn_if_unused(_how_to_use_a_gpu)
    elif options.gpu_layers and device.type != "cpu":
        _check_all_layers(options.gpu_layers, config_in(folder, options))
    dtype = "float32" if options.dtype == "auto" and device.type == "cpu" else options.dtype
    with explained(folder):
        network, report = auto.from_pretrained(
            folder, dtype=dtype, trust_remote_code=options.trust_remote_code, output_loading_info=True
        )
        # transformers would fill them with random numbers. BERT's pooler is never used.
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith("pooler.")):
            if auto is transformers.AutoModelForCausalLM and (folder / "modules.json").is_file():
                raise EmbeddingModelError(folder)
            raise ModelError(f"{folder} lacks {len(missing)} of its model's tensors, such as {missing[0]}")
        return _detach_from_files(network.to(device).eval())


def _how_to_use_a_gpu() -> str:
    return f"PyTorch {torch.__version__} finds none; install a build of it for the driver's version of CUDA."


def _check_all_layers(gpu_layers: int, config: Any) -> None:
    if gpu_layers < getattr(config.get_text_config(), "num_hidden_layers", 0):
        raise bad_field("gpu_layers", gpu_layers, "transformers puts all layers on the GPU or none; use a GGUF file")


def _detach_from_files(network: Any) -> Any:
    """A tensor that needed no conversion is a view of its mapped file, and would change if that were overwritten."""
    for tensor in (*network.parameters(), *network.buffers()):
        if not tensor.untyped_storage().resizable():  # PyTorch does not own the memory.
            tensor.data = tensor.data.clone()
    return network


def load_text_side(folder: Path, network: Any, options: EngineOptions) -> tuple[Tokenizer, ModelInfo]:
    with explained(folder):
        source: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
        # Without its files, transformers makes a tokenizer of the special tokens alone.
        if not hasattr(source, "backend_tokenizer") or len(source) <= len(source.all_special_ids) + 1:
            raise ModelError(f"{folder} has no tokenizer.json, nor files from which transformers can make one")
        tokenizer = tokenizer_of(network, source)
    template = source.chat_template
    return tokenizer, replace(
        info_of(network, folder),
        chat_template=template.get("default") if isinstance(template, dict) else template,
        tool_template=template.get("tool_use") if isinstance(template, dict) else None,
        template_tokens={name: text for name, text in source.special_tokens_map.items() if isinstance(text, str)},
        generation_config=checkpoint.read_json(folder / "generation_config.json", optional=True),
    )


def info_of(network: Any, folder: Path) -> ModelInfo:
    return ModelInfo(
        architecture=network.config.model_type,
        quantization=str(network.dtype).removeprefix("torch."),
        parameters=network.num_parameters(),
        files=checkpoint.weight_paths(folder),
    )


def tokenizer_of(network: Any, source: Any) -> Tokenizer:
    """A tokenizer of transformers, as wide as the network's logits and with the end tokens that either names."""
    named = network.generation_config.eos_token_id
    width = network.config.get_text_config(decoder=True).vocab_size
    ends = dict.fromkeys([source.eos_token_id, *(named if isinstance(named, list) else [named])])
    real = [token for token in ends if token is not None and 0 <= token < width]
    return Tokenizer.from_huggingface(source, vocab_size=width, end_tokens=real)


def config_in(folder: Path, options: EngineOptions) -> Any:
    with explained(folder):
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)


def trained_context(whole_config: Any) -> int | None:
    """None for a model without positions, such as a recurrent one."""
    config = whole_config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # Past this, the frequencies change under what is already cached.
        return int(rope["original_max_position_embeddings"])
    return next((length for key in _CONTEXT_KEYS if (length := getattr(config, key, None) or 0) > 0), None)


def _check_config(folder: Path, *, trusted: bool) -> None:
    config = checkpoint.read_json(folder / "config.json")
    kind = config.get("model_type")
    classes = config.get("architectures") or []
    known = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if not known and "AutoModelForCausalLM" in config.get("auto_map", {}):
        if not trusted:
            raise ModelError(
                f"this {kind} model runs Python code of its own. Read that code, in {folder}, and if you trust it, "
                "pass --trust-remote-code (trust_remote_code=True)."
            )
    elif not known or config.get("is_encoder_decoder") or any(name.endswith(_MASKED) for name in classes):
        raise ModelError(
            f"transformers {transformers.__version__} has no causal language model for {', '.join(classes) or kind}"
        )


@contextmanager
def explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except TrimtabError:
        raise
    except torch.OutOfMemoryError as error:
        raise NoRoomError(
            "the GPU has too little memory for the model. Try --dtype bfloat16, or a GGUF build."
        ) from error
    except Exception as error:  # Each format and architecture has its own.
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"transformers cannot load {folder}: {type(error).__name__}: {reason}") from error
