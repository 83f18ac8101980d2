"""Flags that people bring from llama-server and vLLM. Each works, or says what to write in its place."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from trimtab.cli.flags import flag, option
from trimtab.errors import RequestError
from trimtab.local.engines.protocol import EngineOptions

_SYNONYMS = {
    "context": ("--ctx-size", "-c", "--max-model-len", "--num-ctx"),
    "slots": ("--parallel", "-np", "--max-num-seqs"),
    "threads": ("-t",),
}
_HINTS_WITH_VALUE = {
    "--hf-repo": "name the model by itself, as in owner/name-GGUF:Q4_K_M",
    "--tensor-parallel-size": "only whole layers are spread over GPUs; for more, put the gateway before vLLM or SGLang",
    "--tensor-split": "layers are spread over the cards by their free memory, so leave it out",
    "--gpu-memory-utilization": "the cache's size follows from the free memory, --slots and --context",
    "--quantization": "name a quantised model, as in owner/name-GGUF:Q4_K_M",
    "--tool-call-parser": "the form of calls is detected from the chat template, so leave it out",
    "--reasoning-parser": "reasoning is detected from the chat template; --reasoning-markers names other markers",
    "--lora-modules": "write --lora NAME=PATH for each adapter",
    "--chat-template-file": "write --chat-template FILE",
}
_HINTS_ALONE = {
    "--jinja": "the model's Jinja template is always used, so leave it out",
    "--enable-auto-tool-choice": "tool calls are always read, so leave it out",
    "--enable-lora": "write --lora NAME=PATH for each adapter",
    "--embeddings": "an embedding model is recognised by its files, so leave it out",
}
_SHORT_FORMS = {"--hf-repo": ("-hf",), "--tensor-parallel-size": ("-tp",), "--embeddings": ("--embedding",)}


def _parameter_name(spelling: str) -> str:
    return "foreign_" + spelling.strip("-").replace("-", "_")


def _hidden(kind: Any, default: Any, *spellings: str) -> inspect.Parameter:
    return flag(_parameter_name(spellings[0]), kind, default, *spellings, hidden=True, allow_from_autoenv=False)


FOREIGN_FLAGS = [
    *(_hidden(int | None, None, *spellings) for spellings in _SYNONYMS.values()),
    *(_hidden(str | None, None, spelling, *_SHORT_FORMS.get(spelling, ())) for spelling in _HINTS_WITH_VALUE),
    *(_hidden(bool, False, spelling, *_SHORT_FORMS.get(spelling, ())) for spelling in _HINTS_ALONE),
]


def _refuse_alias(name: str | None) -> None:
    if name is not None:
        raise RequestError("--alias names a model that is served, so it is for trimtab serve")


NO_ALIAS = option("--alias", "--served-model-name", hidden=True, callback=_refuse_alias)


def without_foreign(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Trimtab's own flags, with the values that foreign ones give them."""
    own = dict(flags)
    for spelling, hint in (_HINTS_WITH_VALUE | _HINTS_ALONE).items():
        if own.pop(_parameter_name(spelling)):
            raise RequestError(f"{spelling} is not a flag of Trimtab's: {hint}")
    for name, spellings in _SYNONYMS.items():
        # To llama-server, 0 or less means the default.
        if (value := own.pop(_parameter_name(spellings[0])) or 0) > 0:
            _set(own, name, value, spellings[0])
    return own


def _set(own: dict[str, Any], name: str, value: object, spelling: str) -> None:
    if own[name] not in (value, getattr(EngineOptions(), name)):
        raise RequestError(f"{spelling} and --{name} set the same thing; give one of them")
    own[name] = value
