"""A GGUF file that llama.cpp has loaded: its metadata and its tokenizer."""

from __future__ import annotations

import ctypes
import json
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trimtab.core.models import ModelInfo, Runtime
from trimtab.errors import EmbeddingModelError, ModelError, UnavailableError, WeightsChangedError
from trimtab.local.engines.llamacpp.cards import Placement
from trimtab.local.engines.llamacpp.library import build, check_memory, forget_errors, last_error, llama, start
from trimtab.local.engines.llamacpp.mapping import ModelFiles
from trimtab.text.tokenizer import Tokenizer

GENERATION_CONFIG_KEY = "trimtab.generation_config"  # An import's generation_config.json.
_CLASSIFIER_TENSORS = (b"cls.weight", b"cls.output.weight")
_LONGEST_HEADER = 2**25  # Bytes. Most of one is the vocabulary.
_RENAMED = {"temp": "temperature", "penalty_last_n": "repeat_last_n", "penalty_repeat": "repeat_penalty"}
_SAMPLING_NUMBERS = (
    *_RENAMED,
    *("top_k", "top_p", "min_p", "xtc_probability", "xtc_threshold", "mirostat", "mirostat_tau", "mirostat_eta"),
)


class _Owner:
    """Frees a model when the last reference to it goes."""

    def __init__(self, handle: object) -> None:
        free = weakref.finalize(self, llama.llama_model_free, handle)
        free.atexit = False  # A context may still be running on another thread.


class Weights:
    """Freed by `close`, after which the tokenizer can no longer encode.

    If `described_only`, no tensor is read, and its contexts take no memory and must not be run.
    """

    def __init__(
        self,
        files: Sequence[Path],
        placement: Placement | None = None,
        *,
        vocab_only: bool = False,
        described_only: bool = False,
    ):
        start()
        self.placement = placement or {}
        self.on_gpu = bool(placement)
        self._name = files[0].name
        self._files = tuple(files)
        params = llama.llama_model_default_params()
        params.vocab_only = vocab_only
        params.no_alloc = described_only
        params.use_extra_bufts = False  # They hold weights for other kernels than ours, such as AMX's.
        # llama.cpp keeps these two pointers. Without the first it would start every card, even for no layers.
        self._devices = (ctypes.c_void_p * (len(self.placement) + 1))(*(card.handle for card in self.placement))
        self._split = (ctypes.c_float * llama.llama_max_devices())(*self.placement.values())
        params.devices = ctypes.addressof(self._devices)
        params.tensor_split = self._split
        params.n_gpu_layers = sum(self.placement.values())
        paths = (ctypes.c_char_p * len(files))(*map(os.fsencode, files))
        try:
            watched = ModelFiles(() if described_only else files)
            if described_only or not watched.mapped:
                params.load_mode = llama.LLAMA_LOAD_MODE_NONE
            with watched.unchanged():
                forget_errors()
                self.handle = llama.llama_model_load_from_splits(paths, len(files), params)
                self._owner = _Owner(self.handle) if self.handle else None
        except OSError as error:
            raise ModelError(f"cannot read {error.filename or files[0]}: {error.strerror}") from None
        except WeightsChangedError as error:
            raise ModelError(str(error)) from None
        if not self.handle:
            remedy = "fewer --gpu-layers" if self.on_gpu else "closing other programs"
            check_memory(f"the weights of {self._name}", f"Try {remedy}, or a smaller quantisation.")
            cause = last_error()
            advice = "It needs a newer llama.cpp" if "unknown" in cause else "If it is damaged, delete it and try again"
            raise ModelError(f"llama.cpp cannot load {files[0].resolve()}: {cause}. {advice}.")
        self._mapped_files = watched if watched.mapped else None
        self._vocab = llama.llama_model_get_vocab(self.handle)

    def close(self) -> None:
        self._owner = None
        self._mapped_files = None

    def unchanged(self) -> AbstractContextManager[None]:
        """Every forward pass belongs inside it."""
        return self._mapped_files.unchanged() if self._mapped_files else nullcontext()

    def check_causal(self) -> None:
        """llama.cpp also loads embedding, translation and diffusion models, and would abort on decoding them."""
        if self.pools:
            raise EmbeddingModelError(self._name)
        if not self.is_causal:
            raise ModelError(f"{self._name} is not a causal language model")

    @property
    def is_causal(self) -> bool:
        if llama.llama_model_has_encoder(self.handle) or llama.llama_model_is_diffusion(self.handle):
            return False
        return self._setting("attention.causal") != "false"

    @property
    def pools(self) -> bool:
        """Whether the file says how its tokens' vectors become one, or a score."""
        kinds = (llama.LLAMA_POOLING_TYPE_MEAN, llama.LLAMA_POOLING_TYPE_CLS, llama.LLAMA_POOLING_TYPE_LAST)
        return self._setting("pooling_type") in set(map(str, kinds)) or self.ranks

    @cached_property
    def ranks(self) -> bool:
        """llama.cpp's converter gives most rerankers no type of pooling, so that only their last layer tells."""
        if pooling := self._setting("pooling_type"):
            return pooling == str(llama.LLAMA_POOLING_TYPE_RANK)
        if self.is_causal:
            return False
        with self._files[0].open("rb") as file:
            header = file.read(_LONGEST_HEADER)
        return any(len(name).to_bytes(8, "little") + name in header for name in _CLASSIFIER_TENSORS)

    @property
    def trained_context(self) -> int | None:
        return int(llama.llama_model_n_ctx_train(self.handle)) or None

    @property
    def layers(self) -> int:
        """As llama.cpp counts them for a GPU: with the output, and those of a draft head."""
        return int(llama.llama_model_n_layer(self.handle) + llama.llama_model_n_layer_nextn(self.handle)) + 1

    @property
    def window(self) -> int:
        """Of its sliding-window layers, or 0."""
        return int(llama.llama_model_n_swa(self.handle))

    @property
    def vocab_size(self) -> int:
        return int(llama.llama_vocab_n_tokens(self._vocab))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        vocab = self._vocab
        count = self.vocab_size
        control = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
        special = [token for token in range(count) if llama.llama_vocab_get_attr(vocab, token) & control]
        # llama.cpp guesses further end tokens from their names. An import knows the real ones.
        named = self.info.generation_config.get("eos_token_id")
        if named is None:
            named = [token for token in range(count) if llama.llama_vocab_is_eog(vocab, token)]
        ends = [llama.llama_vocab_eos(vocab), *([named] if isinstance(named, int) else named)]
        bos = llama.llama_vocab_bos(vocab)
        return Tokenizer(
            self._pieces(count),
            self.encode,
            end_tokens=[token for token in dict.fromkeys(ends) if 0 <= token < count],
            special=special,
            bos=bos if bos >= 0 and llama.llama_vocab_get_add_bos(vocab) else None,
        )

    @cached_property
    def info(self) -> ModelInfo:
        ids = {"bos_token": llama.llama_vocab_bos(self._vocab), "eos_token": llama.llama_vocab_eos(self._vocab)}
        description = read_text(lambda *into: llama.llama_model_desc(self.handle, *into)) or ""
        return ModelInfo(
            architecture=self.metadata("general.architecture") or "",
            title=self.metadata("general.name") or "",
            quantization=description.split(" ", 2)[-1],
            parameters=llama.llama_model_n_params(self.handle),
            chat_template=self.metadata("tokenizer.chat_template"),
            tool_template=self.metadata("tokenizer.chat_template.tool_use"),
            template_tokens={
                name: llama.llama_vocab_get_text(self._vocab, token).decode(errors="replace")
                for name, token in ids.items()
                if token >= 0
            },
            generation_config=json.loads(self.metadata(GENERATION_CONFIG_KEY) or "{}"),
            sampling=self._sampling_fields(),
            files=self._files,
        )

    def runtime(self, device: str) -> Runtime:
        """`device` is the option."""
        runtime = Runtime("llamacpp", build(), "cpu", self.info.quantization)
        if not self.on_gpu:
            return runtime
        cards = tuple(card.name for card in self.placement)
        on_cards = sum(self.placement.values())
        runtime = replace(runtime, device=device.replace("auto", "gpu"), cards=cards)
        return replace(runtime, cpu_layers=self.layers - on_cards, gpu_layers=on_cards)

    def metadata(self, key: str) -> str | None:
        return read_text(lambda *into: llama.llama_model_meta_val_str(self.handle, key.encode(), *into))

    def _setting(self, name: str) -> str | None:
        return self.metadata(f"{self.metadata('general.architecture')}.{name}")

    def _sampling_fields(self) -> dict[str, Any]:
        """The settings that the file recommends, under the names that llama-server gives them in a request."""
        fields: dict[str, Any] = {}
        if suppressed := self._suppressed_tokens():
            fields["logit_bias"] = [[token, False] for token in suppressed]
        if self.metadata(GENERATION_CONFIG_KEY):  # The rest would be the converter's copy of that.
            return fields
        for key in _SAMPLING_NUMBERS:
            if text := self.metadata(f"general.sampling.{key}"):
                fields[_RENAMED.get(key, key)] = text  # Whoever reads the fields says what is wrong with it.
                with suppress(ValueError):
                    fields[_RENAMED.get(key, key)] = json.loads(text)
        if sequence := self.metadata("general.sampling.sequence"):
            fields["samplers"] = [name.strip() for name in sequence.split(";") if name.strip()]
        return fields

    def _suppressed_tokens(self) -> list[int]:
        count = ctypes.c_int32()
        tokens = llama.llama_vocab_get_suppress_tokens(self._vocab, ctypes.byref(count))
        return list(tokens[: count.value]) if count.value else []

    def _pieces(self, count: int) -> list[bytes]:
        pieces = []
        buffer = ctypes.create_string_buffer(128)
        for token in range(count):
            while (size := llama.llama_token_to_piece(self._vocab, token, buffer, len(buffer), 0, True)) < 0:
                buffer = ctypes.create_string_buffer(-size)
            pieces.append(buffer.raw[:size])
        return pieces

    def encode(self, text: str, parse_special: bool, *, add_special: bool = False) -> list[int]:
        owner = self._owner  # Held until this returns, should another thread close the model meanwhile.
        if owner is None:
            raise UnavailableError("the model is closed")
        data = text.encode()
        size = len(data) + 8
        while True:
            tokens = (ctypes.c_int32 * size)()
            count = llama.llama_tokenize(self._vocab, data, len(data), tokens, size, add_special, parse_special)
            if count >= 0:
                return tokens[:count]
            size = -count


def read_text(read: Callable[[Any, int], int]) -> str | None:
    """Call a function that works like snprintf."""
    size = read(ctypes.create_string_buffer(1), 1)
    if size < 0:
        return None
    buffer = ctypes.create_string_buffer(size + 1)
    read(buffer, len(buffer))
    return buffer.value.decode(errors="replace")
