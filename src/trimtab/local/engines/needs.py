"""The memory that a model would claim. It is fetched and imported for that, and checked, but not loaded."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing, suppress
from typing import TypeVar

from trimtab.errors import EmbeddingModelError, ModelError
from trimtab.local.engines import on_chosen_engine
from trimtab.local.engines.account import ACCOUNT, SHARE_ALONE, Need
from trimtab.local.engines.protocol import EngineOptions

T = TypeVar("T")


def by_its_files(model: str, as_language_model: Callable[[], T], as_encoder: Callable[[], T]) -> T:
    """An encoder embeds or ranks."""
    from trimtab.local.engines.embedding.sources import has_recipe  # A gateway does without the Hub's client.

    is_encoder = False
    with suppress(ModelError, OSError, RuntimeError):  # Opening it will say what is wrong.
        is_encoder = has_recipe(model)
    if not is_encoder:
        with suppress(EmbeddingModelError):
            return as_language_model()
    return as_encoder()


def is_met(need: Need, options: EngineOptions) -> bool:
    """Whether the model could be loaded now, and have no more layers on the CPU than if it were alone."""
    if need.size and need.size > ACCOUNT.room(options.memory):
        return False
    if not need.on_cards:
        return True
    from trimtab.local.engines.llamacpp import offload

    return need.on_cards <= sum(max(room, 0) for room in offload.free_rooms(options).values())


def language_need(model: str, options: EngineOptions, share: float = SHARE_ALONE) -> Need:
    """With the context that it would have if no other model were loaded."""

    def on_llamacpp() -> Need:
        from trimtab.local.engines.llamacpp import offload, sizing
        from trimtab.local.engines.llamacpp.additions import Additions
        from trimtab.local.engines.llamacpp.cards import cards_for
        from trimtab.local.engines.llamacpp.context import cache_costs
        from trimtab.local.engines.llamacpp.sources import gguf_for
        from trimtab.local.engines.llamacpp.weights import Weights

        cards_for(options)  # A GPU that is not there is refused before a download.
        files = gguf_for(model, options.dtype, trusted=options.trust_remote_code)
        if not (need := offload.least_need(files, options)):
            with closing(Weights(files, described_only=True)) as weights:
                weights.check_causal()
                need = sizing.least_need(weights, options, share, cache_costs)
        additions = Additions.of(model, options).size
        return need._replace(size=need.size + additions, on_cards=need.on_cards and need.on_cards + additions)

    def on_transformers() -> Need:
        from trimtab.local.engines.transformers import loading, sizing

        folder = loading.folder_for(model, options)
        return sizing.language_need(folder, options, ACCOUNT.capacity(options.memory), share)

    return on_chosen_engine(model, options.engine, on_llamacpp, on_transformers)


def encoder_need(model: str, options: EngineOptions) -> Need:
    def on_llamacpp() -> int:
        from trimtab.local.engines.embedding import llamacpp

        return llamacpp.bytes_needed(model, options)

    def on_transformers() -> int:
        from trimtab.local.engines.embedding import transformers

        return transformers.bytes_needed(model, options)

    return Need(on_chosen_engine(model, options.engine, on_llamacpp, on_transformers))
