"""The fields that change an embedding, under each provider's names. Every route that embeds reads them all."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from typing_extensions import TypedDict

from trimtab.apis.body import Body, ModelBody, declared_fields
from trimtab.apis.route import ServedModel
from trimtab.core.embeddings import EmbeddingRequest
from trimtab.errors import bad_field

_NO_IDS = (
    "must be text, since token ids are likely those of OpenAI's vocabulary and not this model's; "
    "in LangChain, set check_embedding_ctx_length=False"
)


class CutOptions(TypedDict, total=False):
    truncate: bool | Literal["NONE", "START", "END"]  # The words are Cohere's and NVIDIA's.
    truncation: bool  # Voyage.
    truncate_prompt_tokens: int  # vLLM.
    truncation_side: Literal["left", "right"]  # vLLM.
    truncation_direction: Literal["left", "right", "Left", "Right"]  # TEI.


class EmbeddingOptions(ModelBody, CutOptions, total=False):
    dimensions: int
    output_dimension: int  # Mistral, Voyage.
    normalize: bool  # TEI.
    normalized: bool  # Jina.
    use_activation: bool  # vLLM.
    embd_normalize: int  # llama.cpp.
    prompt_name: str  # TEI.
    input_type: str  # Cohere, NVIDIA, Voyage.
    task: str  # Jina.
    user: str


_PLAIN_SPELLINGS = {
    "dimensions": "dimensions",
    "output_dimension": "dimensions",
    "truncation": "truncate",
    "normalize": "normalize",
    "normalized": "normalize",
    "use_activation": "normalize",
    "prompt_name": "prompt_name",
    "input_type": "prompt_name",
    "task": "prompt_name",
}
_CUT_SIDES = {"START": "left", "END": "right"}
_NORMS = {-1: False, 2: True}
# Fields that would change the reply and are not honoured, each with the values at which it changes nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "add_special_tokens": (True,),
    "padding": ("do_not_pad", False),
    "late_chunking": (False,),
    "return_multivector": (False,),
    "output_value": ("sentence_embedding",),
    "encoding_format": ("float",),
    "embedding_type": ("float",),
    "embedding_types": (["float"],),
    "embed_dtype": ("float32",),
    "output_dtype": ("float",),
    "precision": ("float32",),
    "endianness": ("native", "little"),
    **dict.fromkeys(("lora", "lora_path", "pooling", "chat_template"), ("", [])),
}
_TEXT_FIELDS = ("input", "inputs", "prompt", "text", "texts", "content", "messages", "instruction", "image", "images")
OPTION_NAMES = {*declared_fields(EmbeddingOptions), *_UNSUPPORTED} - {"model", "user"}


def texts_in(given: str | list[Any], served: ServedModel, field: str = "input") -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if not texts:
        raise bad_field(field, given, "must hold one or more texts")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise bad_field(f"{field}[{index}]", text, _NO_IDS if isinstance(text, int | list) else "must be a string")
    served.host.check_limit("texts", len(texts), f"{field} has {{}} texts", param=field)
    return texts


def refuse_other_texts(body: Body, field: str) -> None:
    for name in _TEXT_FIELDS:
        if value := body.unread.pop(name, None):
            raise bad_field(name, value, f"is not embedded on this route, which takes its text in {field}")


def refuse_unsupported(body: Body, harmless_values: Mapping[str, tuple[object, ...]], result: str) -> None:
    for name, harmless in harmless_values.items():
        if name in body.unread and (value := body.unread.pop(name)) not in harmless:
            raise bad_field(name, value, f"would change {result}, and is not supported")


def read_request(body: Body, fields: Mapping[str, Any], texts: Sequence[str], field: str) -> EmbeddingRequest:
    """`fields` are what the route has read of the body, and `field` is the one that held the texts."""
    refuse_other_texts(body, field)
    refuse_unsupported(body, _UNSUPPORTED, "the embedding")
    return EmbeddingRequest(texts, field, **options_in(fields))


def options_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Those of an `EmbeddingRequest`, with their `spellings`."""
    options: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for name, given in fields.items():
        for option, value in _meaning_of(name, given):
            if options.setdefault(option, value) != value:
                raise bad_field(name, given, f"disagrees with {spellings[option]}")
            spellings.setdefault(option, name)
    return options | {"spellings": spellings}


def _meaning_of(name: str, value: Any) -> Iterator[tuple[str, object]]:
    """The options of an `EmbeddingRequest` that a field sets."""
    match name:
        case "truncate":
            yield "truncate", value not in (False, "NONE")
            if value in _CUT_SIDES:
                yield "cut_side", _CUT_SIDES[value]
        case "truncate_prompt_tokens":
            yield "truncate", True
            if value != -1:  # That stands for the context.
                yield "max_tokens", value
        case "truncation_side" | "truncation_direction":
            yield "cut_side", value.lower()
        case "raw_scores":
            yield "normalize", not value
        case "embd_normalize":
            if value not in _NORMS:
                raise bad_field(name, value, "must be 2, for a length of 1, or -1, for no scaling")
            yield "normalize", _NORMS[value]
        case _ if name in _PLAIN_SPELLINGS:
            yield _PLAIN_SPELLINGS[name], value
