"""Ollama's names, off values and defaults, which are mostly llama.cpp's."""

from __future__ import annotations

from typing import Any

from trimtab.apis.dialect import Dialect, Field, Unsupported
from trimtab.apis.llamacpp.fields import LENGTH, LLAMACPP, SHARED, settle
from trimtab.apis.schemas import OBJECT, any_of
from trimtab.apis.values import ANY_OBJECT, ONE_CHOICE, ONLY_TEXT, switched_logprobs


def _format(form: Any) -> Any:
    if not isinstance(form, dict) and form not in ("", "json"):
        raise ValueError('must be "json" or a JSON Schema object')
    return form if isinstance(form, dict) else ANY_OBJECT if form else None


OLLAMA = Dialect(
    "ollama",
    fields={
        **SHARED,
        "num_predict": LENGTH,
        "format": Field("json_schema", _format, schema=any_of(OBJECT, {"enum": ["", "json"]})),
        "logprobs": switched_logprobs("logprobs", "top_logprobs"),
    },
    defaults=LLAMACPP.defaults.replace(top_p=0.9, min_p=None),
    harmless=(
        *("keep_alive", "truncate", "shift", "num_keep"),  # What does not fit the context is refused, or ends the text.
        *("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "low_vram", "use_mmap", "use_mlock"),
        *("f16_kv", "logits_all", "vocab_only", "embedding_only", "draft_num_predict"),
    ),
    unsupported={
        "images": ONLY_TEXT,
        "context": Unsupported("send the conversation to /api/chat", ([],)),
        "n": ONE_CHOICE,
    },
    knobs_in="options",
    outer=("format", "logprobs", "top_logprobs"),
    zero_evaluates=("num_predict",),
    settle=settle,
)
