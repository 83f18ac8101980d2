"""Having llama.cpp's own converter import a checkpoint. It needs PyTorch, so it gets a process of its own."""

from __future__ import annotations

import json
import logging
import os
import shutil
import signal
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import trimtab_engine

from trimtab.core.fingerprint import digest
from trimtab.errors import ModelError
from trimtab.local.engines.checkpoint import read_json
from trimtab.local.engines.llamacpp.architecture import unsupported

# The process's exit statuses, as in sysexits.h.
REFUSED = 65  # For good: trying again would take as long, and end alike.
UNCOMPARED = 69  # The file is written, but transformers cannot run the checkpoint.
CANNOT_WRITE = 74
SCRATCH_SUFFIX = ".scratch"  # Of a folder beside the target.
PROJECTOR = "mmproj-"  # Before a kind, it asks for the vision tower alone.
_GENERATIVE = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_log = logging.getLogger(__name__)


def check_convertible(folder: Path) -> None:
    """What can be known from the settings, without importing the converter."""
    config = read_json(folder / "config.json")
    classes = config.get("architectures") or []
    if config.get("is_encoder_decoder") or not any(name.endswith(_GENERATIVE) for name in classes):
        raise unsupported(f"it is {', '.join(classes) or 'of no stated architecture'}, not a causal language model")
    if not all(map(find_spec, ("accelerate", "torch", "transformers"))):
        raise unsupported("converting it needs the transformers extra (pip install '.[transformers]')")


def convert(folder: Path, target: Path, kind: str, title: str, *, trusted: bool) -> None:
    check_convertible(folder)
    setup = digest([trimtab_engine.NAME, version("transformers"), trusted])
    refusal = target.with_suffix(f".{setup}.refused")
    if refusal.is_file():
        raise unsupported(refusal.read_text("utf-8"))
    _log.info("Converting %s%s for llama.cpp, once.", title, "'s vision tower" if kind.startswith(PROJECTOR) else "")
    job = {"folder": os.fspath(folder), "target": os.fspath(target), "kind": kind, "title": title, "trusted": trusted}
    command = [sys.executable, "-P", "-m", f"{__package__}.converter_process", json.dumps(job)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout is not None
        said = process.stdout.read().decode(errors="replace").strip().rpartition("\n")[2]
        status = process.wait()  # Before its stdin is closed, which would end it.
    shutil.rmtree(target.with_suffix(SCRATCH_SUFFIX), ignore_errors=True)
    if status == UNCOMPARED:
        _log.warning("%s was converted, but not compared with transformers, which cannot run it (%s).", title, said)
        return
    if status == CANNOT_WRITE:
        raise OSError(said)
    if status == -signal.SIGKILL:
        raise ModelError(f"converting {title} was killed, perhaps for lack of memory")
    if status == REFUSED:
        refusal.write_text(said, "utf-8")
    if status:
        raise unsupported(said or f"its converter ended with {status}")
