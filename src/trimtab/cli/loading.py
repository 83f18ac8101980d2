"""What the commands that run a model share: the flags that load a model, and where messages go."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Any

from trimtab.cli.flags import flag, flag_group
from trimtab.cli.foreign import FOREIGN_FLAGS, without_foreign
from trimtab.core.adapters import adapters_of_arguments
from trimtab.errors import RequestError, bad_field
from trimtab.knobs import Knobs
from trimtab.local.engines.protocol import ALL_LAYERS, ENGINES, EngineOptions
from trimtab.text.files import read_text

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_HELP = "A Hub id, repo:quant, a GGUF file or a folder."
PRESET_HELP = "Default knobs: llamacpp, llamasharp, or a settings file."
SERVER_HELP = "Send the requests to this server. Its key is TRIMTAB_API_KEY."
_DEFAULTS = EngineOptions()
_LAYER_WORDS = {"auto": None, "-1": None, "all": ALL_LAYERS, "-2": ALL_LAYERS}
_COMMON = ("engine", "slots", "context", "memory", "threads", "device", "lora")


def _model_flag(name: str, kind: Any, words: str, *spellings: str, **option: Any) -> Any:
    panel = "Model" if name in _COMMON else "Model: more"
    return flag(name, kind, getattr(_DEFAULTS, name, None), *spellings, help=words, rich_help_panel=panel, **option)


def _load_options(flags: dict[str, Any]) -> dict[str, Any]:
    path = flags["chat_template"]
    template = None if path is None else read_text(path)
    return without_foreign(flags) | {
        "chat_template": template,
        "lora": adapters_of_arguments(flags["lora"]),
        "gpu_layers": _gpu_layers(flags["gpu_layers"] or "auto"),
    }


def _gpu_layers(text: str) -> int | None:
    """As llama-server reads it."""
    if text in _LAYER_WORDS:
        return _LAYER_WORDS[text]
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise bad_field("--gpu-layers", text, "must be a number of layers, auto or all")
    return int(text)


with_model_flags = flag_group(
    "loading",
    [
        _model_flag("engine", str, f"One of {', '.join(ENGINES)}. Auto takes llama.cpp wherever it can run the model."),
        _model_flag("slots", int, "How many sequences are generated at once."),
        _model_flag("context", int | None, "Tokens for each request. By default the model's, if memory allows."),
        _model_flag("memory", str | None, "For the whole process, such as 12G. By default all free.", metavar="SIZE"),
        _model_flag("threads", int | None, "The engine's threads. By default one for each core that is free."),
        _model_flag("repeatable", bool, "Keep a seed's text the same in any batch."),
        _model_flag(
            "draft",
            str | None,
            "lookup, off, or a small model. By default lookup, where that cannot change a seed's text.",
            metavar="SOURCE",
        ),
        _model_flag("device", str, "auto, cpu, or a GPU such as cuda:0. Auto takes a GPU if the engine has one."),
        _model_flag(
            "gpu_layers",
            str | None,
            "How many layers go to the GPU, or all. By default as many as fit.",
            *("--gpu-layers", "--n-gpu-layers", "-ngl"),
            metavar="N",
        ),
        _model_flag("dtype", str, "The weights' type: auto, float32, float16 or bfloat16."),
        _model_flag(
            "trust_remote_code", bool, "Let transformers run code that comes with the model.", "--trust-remote-code"
        ),
        _model_flag("chat_template", Path | None, "A Jinja file, in place of the model's template.", metavar="FILE"),
        _model_flag(
            "chat_format", str | None, "How the model marks reasoning and calls. By default derived.", metavar="FILE"
        ),
        _model_flag(
            "infill_template", str | None, "By default it is detected from the vocabulary.", metavar="NAME|FILE"
        ),
        _model_flag("reasoning_markers", tuple[str, str] | None, "The texts around reasoning.", metavar="OPEN CLOSE"),
        _model_flag(
            "projector",
            str | None,
            "A GGUF file with which the model sees, or off. By default its own.",
            "--projector",
            "--mmproj",
            metavar="FILE",
        ),
        _model_flag("picture_tokens", int | None, "A picture is shrunk to take no more, where the model allows."),
        _model_flag("lora", list[str] | None, "An adapter: a PEFT folder, Hub id or GGUF file.", metavar="NAME=PATH"),
        *FOREIGN_FLAGS,
    ],
    _load_options,
)


def changed_options(loading: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in loading.items() if value != getattr(_DEFAULTS, name, None)}


def refuse_model_flags(loading: dict[str, Any], reason: str) -> None:
    for name in changed_options(loading):
        raise RequestError(f"--{name.replace('_', '-')} is for a local model, and {reason}")


def over_preset(knobs: Knobs, preset: str | None, *, strict: bool) -> Knobs:
    from trimtab.apis.settings import load_preset

    return knobs if preset is None else knobs.over(load_preset(preset, strict=strict))


def log_to_stderr(form: str, level: int = logging.INFO) -> None:
    """Other libraries say only what is wrong."""
    logging.basicConfig(format=form, datefmt="%Y-%m-%d %H:%M:%S", level=logging.WARNING)
    logging.getLogger("trimtab").setLevel(level)
