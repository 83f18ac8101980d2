"""Ollama's names, off values and defaults, which are mostly llama.cpp's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from trimtab.apis.body import Json
from trimtab.apis.dialect import Dialect
from trimtab.apis.llamacpp import knobs as llamacpp
from trimtab.apis.llamacpp.samplers import follow_chain
from trimtab.apis.rows import Field, Several, alias, approximate, implied, impossible, same
from trimtab.apis.values import ANY_OBJECT, ONE_CHOICE, ONLY_THINKING, read_length, switched_logprobs, whole

_ITS_KEYS = {"reasoning_content": "thinking", "name": "tool_name"}  # For a message's fields.
_NEAREST_EFFORT = {"minimal": "low", "xhigh": "high"}
_DEFAULTS = llamacpp.COMPLETION.defaults.replace(top_p=0.9, min_p=None)


def _format(form: Any) -> Any:
    if isinstance(form, dict):
        return form
    if form not in ("", "json"):
        raise ValueError('must be "json" or a JSON Schema object')
    return ANY_OBJECT if form else None


def _messages(messages: Sequence[Json]) -> list[Json]:
    return [{_ITS_KEYS.get(key, key): value for key, value in _with_images(each).items()} for each in messages]


def _with_images(message: Json) -> Json:
    """It has a message's pictures apart, and shows them before the text."""
    if isinstance(parts := message["content"], str):
        return message
    images = [part.portable[1] for part in parts if not isinstance(part, str)]
    return message | {"content": "\n".join(part for part in parts if isinstance(part, str)), "images": images}


def _think(variables: Mapping[str, Any]) -> Any:
    effort = variables.get("reasoning_effort")
    if effort == "none" or variables.get("enable_thinking") is False:
        return False
    return _NEAREST_EFFORT.get(str(effort), effort) or variables.get("enable_thinking")


_ENVELOPE = (Field("model"), Field("stream", always=True))  # It streams unless told not to.
GENERATE = Dialect(
    "ollama",
    "Ollama",
    "/api/generate",
    rows=(
        *llamacpp.SHARED_ROWS,
        llamacpp.TOP_K,
        llamacpp.REPEAT_PENALTY,
        *same("top_p", "min_p", "frequency_penalty", "presence_penalty", always=True),
        Field("typical_p"),
        alias("mirostat", read=whole()),
        Field("num_predict", "max_output_tokens", read=read_length),
        switched_logprobs(),
        Field("format", "json_schema", read=_format, type=Json | Literal["", "json"]),
    ),
    defaults=_DEFAULTS,
    harmless=(
        *("keep_alive", "truncate", "shift", "num_keep"),  # What does not fit the context is refused, or ends the text.
        *("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "low_vram", "use_mmap", "use_mlock"),
        *("f16_kv", "logits_all", "vocab_only", "embedding_only", "draft_num_predict"),
    ),
    unsupported={
        "n": ONE_CHOICE,
    },
    knobs_in="options",
    outer=("format", "logprobs", "top_logprobs"),
    zero_evaluates=("num_predict",),
    adjust=follow_chain,
    prompt_rows=(
        *_ENVELOPE,
        Field("prompt", write=lambda text: Several(prompt=text, raw=True)),
        Field(
            "suffix",
            write=lambda infill: Several(prompt=infill.prefix, suffix=infill.suffix or "\n"),
            caveats=[approximate("takes an empty one for none, so a newline is sent", lambda gap: not gap.suffix)],
        ),
    ),
    order=_DEFAULTS.order,
    fixed={"count_prompt": True},
)
CHAT = replace(
    GENERATE,
    path="/api/chat",
    prompt_rows=(
        *_ENVELOPE,
        Field("messages", write=_messages),
        Field("tools"),
        implied("continue_final_message"),  # It always continues a last message of the assistant's.
        Field("think", "chat_template_kwargs", write=_think, caveats=[ONLY_THINKING]),
    ),
)
_NOT_IN_ITS_OWN = impossible("runs this model on a sampler that lacks it, before version 0.30")
# Its routes by path, for the models that it does not leave to llama.cpp.
WITH_OWN_SAMPLER = {
    dialect.path: dialect.with_rows(
        *(
            replace(dialect.knobs[knob], caveats=[_NOT_IN_ITS_OWN])
            for knob in ("repetition_penalty", "frequency_penalty", "presence_penalty", "typical_p")
        ),
        order=("top_k", "temperature", "top_p", "min_p"),
    )
    for dialect in (GENERATE, CHAT)
}
