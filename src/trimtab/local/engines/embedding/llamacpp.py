"""An embedding model or a cross-encoder on llama.cpp: a GGUF file, or a BERT checkpoint that is imported as one."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trimtab.errors import ModelError
from trimtab.local.engines import hub
from trimtab.local.engines.account import ACCOUNT
from trimtab.local.engines.embedding.pairs import SEGMENT_OFFSET_KEY, PairForm, form_of_template, form_of_tokenizer
from trimtab.local.engines.embedding.recipe import Recipe, module_files, read_recipe
from trimtab.local.engines.embedding.sources import checkpoint_folder, has_recipe
from trimtab.local.engines.llamacpp import offload, sizing
from trimtab.local.engines.llamacpp.cards import Placement
from trimtab.local.engines.llamacpp.context import BaseContext, cache_costs
from trimtab.local.engines.llamacpp.importer import GGUF_TYPES, cached_import
from trimtab.local.engines.llamacpp.library import llama
from trimtab.local.engines.llamacpp.sources import gguf_for
from trimtab.local.engines.llamacpp.weights import Weights
from trimtab.local.engines.protocol import EngineOptions, Run

_BATCH_SIZE = 32
_YES_OR_NO = ("qwen3", "qwen3vl")


class _Source(NamedTuple):
    files: list[Path]
    recipe: Recipe = Recipe()
    tokenizer: Any = None  # A checkpoint's own. llama.cpp's WordPiece differs from it on some scripts.
    pair_form: PairForm | None = None

    def context(self, weights: Weights, options: EngineOptions) -> int:
        return options.context_for(self.recipe.context or weights.trained_context)

    def open(self, weights: Weights, options: EngineOptions) -> BaseContext:
        context = self.context(weights, options)
        params = llama.llama_context_default_params()
        params.embeddings = True
        if self.pair_form or weights.ranks:
            params.pooling_type = llama.LLAMA_POOLING_TYPE_RANK
        params.n_seq_max = _batch_size(weights, options)
        # Every token attends to every other of its text, so a text cannot be split between passes.
        params.n_ctx = params.n_batch = max(context, params.n_seq_max)
        return BaseContext(weights, params, options.threads, f"{context} tokens", "Try a smaller context.")

    def place(self, options: EngineOptions, rooms: offload.Rooms) -> Placement:
        return offload.place(self.files, options, rooms, lambda weights: self.open(weights, options))

    def host_bytes(self, options: EngineOptions, placement: Placement) -> int:
        with closing(Weights(self.files, placement, described_only=True)) as weights:
            context = self.context(weights, options)
            if not placement:
                return sizing.encoder_bytes(weights, context, cache_costs)
            with closing(self.open(weights, options)) as trial:
                return trial.bytes_on(None) + sizing.working_bytes(weights, context)


def bytes_needed(model: str, options: EngineOptions) -> int:
    source = _source_of(model, options)
    return source.host_bytes(options, source.place(options, offload.whole_rooms(options)))


def _batch_size(weights: Weights, options: EngineOptions) -> int:
    """The texts beside it in a pass move a vector's last bits."""
    return 1 if options.repeatable and not weights.on_gpu else _BATCH_SIZE


class LlamaCppEmbedding:
    name = "llamacpp"

    def __init__(self, model: str, options: EngineOptions) -> None:
        source = _source_of(model, options)
        self._tokenizer = source.tokenizer
        self.recipe = source.recipe
        rooms = offload.free_rooms(options)
        placement = source.place(options, rooms)
        if not placement:
            offload.warn_of_the_cpu(options, rooms)
        with ExitStack() as stack:
            size = source.host_bytes(options, placement) if placement else sizing.size_of(source.files)
            claim = stack.enter_context(ACCOUNT.claim(size, options.memory))
            self._weights = weights = stack.enter_context(closing(Weights(source.files, placement)))
            self.context = source.context(weights, options)
            self.info = weights.info
            self._own_pooling = None if weights.pools else self.recipe.pooling  # Where llama.cpp does not pool.
            if not (weights.pools or self._own_pooling):
                raise ModelError(f"{model} is not an embedding model: it does not say how to pool its tokens")
            if not placement:
                claim.resize(sizing.encoder_bytes(weights, self.context, cache_costs))
            self.runtime = weights.runtime(options.device)
            self.pair_form = source.pair_form or (_pair_form_of(weights) if weights.ranks else None)
            self._width: int = _scores_of(weights) if weights.ranks else llama.llama_model_n_embd_out(weights.handle)
            self.dimensions = self._width * (len(self._own_pooling.modes) if self._own_pooling else 1)
            self.batch_size = _batch_size(weights, options)
            self._native = stack.enter_context(closing(source.open(weights, options)))
            self._resources = stack.pop_all()

    def tokenize(self, text: str) -> list[int]:
        if self._tokenizer:
            return list(self._tokenizer.encode(text).ids)
        return self._weights.encode(text, parse_special=True, add_special=True)

    def embed(self, texts: Sequence[Sequence[int]], prompt_length: int) -> NDArray[np.float32]:
        passes: list[list[Sequence[int]]] = [[]]
        for text in texts:
            if sum(map(len, passes[-1])) + len(text) > self.context:
                passes.append([])
            passes[-1].append(text)
        rows = np.concatenate([self._evaluate(together, prompt_length) for together in passes])
        if self.pair_form and self._width == 2:  # The probabilities of yes and of no.
            logs = np.log(rows.clip(min=np.finfo(np.float32).tiny))
            rows = logs[:, :1] - logs[:, 1:]
        return rows

    def close(self) -> None:
        self._resources.close()

    def _evaluate(self, texts: Sequence[Sequence[int]], prompt_length: int) -> NDArray[np.float32]:
        handle = self._native.handle
        if memory := llama.llama_get_memory(handle):  # Only a causal model has a cache.
            llama.llama_memory_clear(memory, False)
        self._native.decode([Run(sequence, 0, text, outputs=len(text)) for sequence, text in enumerate(texts)])
        if self._own_pooling:
            *starts, total = accumulate(map(len, texts))
            states = np.ctypeslib.as_array(llama.llama_get_embeddings(handle), (total, self._width))
            return np.array([self._own_pooling.pool(rows, prompt_length) for rows in np.split(states, starts)])
        rows = [llama.llama_get_embeddings_seq(handle, sequence) for sequence in range(len(texts))]
        return np.array([np.ctypeslib.as_array(row, (self.dimensions,)) for row in rows], np.float32)


def _source_of(model: str, options: EngineOptions) -> _Source:
    if not has_recipe(model):
        return _Source(gguf_for(model, options.dtype))
    from trimtab.local.engines.embedding import bert

    folder = checkpoint_folder(model)
    recipe = read_recipe(folder)
    bert.check_importable(folder)
    tokenizer = _read_tokenizer(folder / "tokenizer.json")
    bert.check_tokenizer(folder, tokenizer)
    recipe = recipe.prepare(tokenizer)
    pair_form = form_of_tokenizer(tokenizer, bert.segment_offset(folder)) if recipe.ranks else None
    kind = GGUF_TYPES.get(options.dtype, "F16")
    file = cached_import(folder, kind, hub.title_of(model), bert.write_gguf, module_files(folder))
    return _Source([file], recipe, tokenizer, pair_form)


def _pair_form_of(weights: Weights) -> PairForm:
    """As llama-server joins them."""
    if template := weights.metadata("tokenizer.chat_template.rerank"):
        return form_of_template(template, weights.encode)
    vocab = llama.llama_model_get_vocab(weights.handle)
    if llama.llama_vocab_type(vocab) == llama.LLAMA_VOCAB_TYPE_NONE:
        raise ModelError("this reranker's file has no tokenizer; load the checkpoint that it was imported from")
    offset = int(weights.metadata(SEGMENT_OFFSET_KEY) or 0)
    has_segments = weights.metadata("tokenizer.ggml.token_type_count") == "2"
    if weights.info.architecture == "bert" and has_segments and not offset:
        raise ModelError(
            "this BERT reranker's scores would be wrong, since llama.cpp cannot tell its query from its document. "
            "Give the checkpoint in place of the GGUF file."
        )
    separator, end = llama.llama_vocab_sep(vocab), llama.llama_vocab_eos(vocab)
    opening = [llama.llama_vocab_bos(vocab)] if llama.llama_vocab_get_add_bos(vocab) else []
    ending = [separator if end < 0 else end] if llama.llama_vocab_get_add_eos(vocab) else []
    between = [*ending, separator] if llama.llama_vocab_get_add_sep(vocab) else ending
    after = ending or between  # WordPiece ends a text with its separator, which llama-server leaves out.
    encode = partial(weights.encode, parse_special=False)
    return PairForm(encode, opening, between, [token + offset for token in after], offset)


def _scores_of(weights: Weights) -> int:
    """One logit, or for Qwen3 two probabilities."""
    count: int = llama.llama_model_n_cls_out(weights.handle)
    if count != (2 if weights.info.architecture in _YES_OR_NO else 1):
        raise ModelError(f"this is a classifier with {count} labels, and a reranker gives one score")
    return count


def _read_tokenizer(path: Path) -> Any:
    import tokenizers

    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"cannot read {path}: {error}") from None
