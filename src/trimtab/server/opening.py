"""From a model's name and options to a backend: now, or whenever a pool asks for it."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias, TypeVar

from trimtab.apis.route import ServedModel
from trimtab.core.durations import FOREVER
from trimtab.errors import ModelError
from trimtab.local import loading
from trimtab.local.engines.account import ACCOUNT, SHARE_ALONE, SHARE_AMONG_SEVERAL, Need
from trimtab.local.engines.needs import by_its_files, encoder_need, is_met, language_need
from trimtab.local.engines.turns import EngineThread
from trimtab.server.backend import Backend
from trimtab.server.limits import Limits
from trimtab.server.pool import Loadable, ModelPool, Prepared
from trimtab.server.specs import ModelSpec, check_adapters_names

_KEEP_ALIVE = 300  # Seconds, as in Ollama.
T = TypeVar("T")
Opening: TypeAlias = Callable[[ModelSpec, EngineThread | None], AbstractContextManager[Backend]]


def local_models(
    specs: Sequence[ModelSpec], most_loaded: int, keep_alive: float | None, limits: Limits
) -> AbstractContextManager[Backend | ModelPool]:
    """A server's only model is loaded on entering, and stays, unless it is told how long to."""
    check_adapters_names(specs)
    if len(specs) == 1 and keep_alive is None and specs[0].keep_alive is None:
        return local_backend(specs[0], None, limits=limits)
    for spec in specs:
        spec.check()
    specs = list(map(_with_its_kind, specs))
    keep_alive = _KEEP_ALIVE if keep_alive is None else keep_alive
    need_of = partial(_need_of, share=SHARE_AMONG_SEVERAL if min(len(specs), most_loaded) > 1 else SHARE_ALONE)
    return pool_of(specs, partial(local_backend, limits=limits), most_loaded, keep_alive, limits, need_of=need_of)


def gateway_models(
    specs: Sequence[ModelSpec], url: str, dialect: str, limits: Limits, **options: Any
) -> AbstractContextManager[Backend | ModelPool]:
    """An upstream's models take no memory here, so all of them are always open."""
    opening: Opening = partial(_gateway_backend, url=url, dialect=dialect, limits=limits, **options)
    if len(specs) == 1:
        return opening(specs[0], None)
    return pool_of(specs, opening, len(specs), FOREVER, limits, at_start=True)


@contextmanager
def local_backend(spec: ModelSpec, engine_thread: EngineThread | None, *, limits: Limits) -> Iterator[Backend]:
    with ExitStack() as stack:
        arguments = spec, limits, engine_thread, stack
        yield by_its_files(spec.source, lambda: _generating(*arguments), lambda: _encoding(*arguments))


@contextmanager
def _gateway_backend(
    spec: ModelSpec, engine_thread: EngineThread | None, *, url: str, dialect: str, limits: Limits, **options: Any
) -> Iterator[Backend]:
    """`options` are the `Gateway`'s others."""
    from trimtab.server.gateway import Gateway

    text_options = spec.text_options()
    yield Gateway(
        url,
        dialect,
        model=spec.source or None,
        name=spec.name or None,
        preset=spec.knobs,
        infill_template=text_options["infill_template"],
        chat_format=text_options["chat_format"],
        strict=spec.strict,
        truncate=bool(spec.truncate),
        most_running=limits.queue,
        grammar_seconds=limits.grammar_seconds,
        **options,
    )


@contextmanager
def pool_of(
    specs: Sequence[ModelSpec],
    opening: Opening,
    most_loaded: int,
    keep_alive: float,
    limits: Limits,
    *,
    need_of: Callable[[ModelSpec], Need] = lambda spec: Need(0),
    at_start: bool = False,
) -> Iterator[ModelPool]:
    """`keep_alive` is for the models that have none of their own."""

    async def prepare(spec: ModelSpec) -> Prepared:
        need = await _on_a_daemon_thread(partial(need_of, spec))
        if need.context:  # So that it does not depend on which other models happen to be loaded.
            spec = replace(spec, options={**spec.options, "context": need.context})
        return Prepared(
            fits=partial(is_met, need, spec.engine_options()),
            opened=partial(_started, partial(opening, spec, engine_thread)),
        )

    with EngineThread() as engine_thread, ACCOUNT.shared_among(min(len(specs), most_loaded)):
        models = [
            Loadable(
                ServedModel(
                    spec.name,
                    kind=spec.kind,
                    loaded=False,
                    created=int(time.time()),
                    strict=spec.strict,
                    adapters=dict.fromkeys(spec.adapters, ""),
                ),
                partial(prepare, spec),
                keep_alive if spec.keep_alive is None else spec.keep_alive,
                at_start,
            )
            for spec in specs
        ]
        yield ModelPool(models, most_loaded, limits)


def _with_its_kind(spec: ModelSpec) -> ModelSpec:
    from trimtab.local.engines.kinds import kind_of

    options = spec.engine_options()
    try:
        if draft := loading.draft_model_in(spec.options.get("draft")):
            kind_of(draft, replace(options, dtype="auto"))
        return replace(spec, kind=kind_of(spec.source, options))
    except ModelError as error:
        raise ModelError(f"the model {spec.name} cannot be served: {error}") from None


def _need_of(spec: ModelSpec, share: float) -> Need:
    """Raises for a model that cannot load, or would not fit even alone."""
    options = spec.engine_options()

    def of_a_language_model() -> Need:
        need = language_need(spec.source, options, share)
        for_draft = loading.room_for_draft(loading.draft_model_in(spec.options.get("draft")), options)
        return need._replace(size=need.size + for_draft)

    need = by_its_files(spec.source, of_a_language_model, lambda: encoder_need(spec.source, spec.encoder_options()))
    ACCOUNT.check_capacity(need.size, options.memory)
    return need


def _generating(spec: ModelSpec, limits: Limits, engine_thread: EngineThread | None, stack: ExitStack) -> Backend:
    model = loading.open_model(
        spec.source,
        spec.engine_options(),
        spec.options.get("draft"),
        preset=spec.knobs,
        strict=spec.strict,
        grammar_seconds=limits.grammar_seconds,
        keeps_snapshots=True,
        engine_thread=engine_thread,
        **spec.text_options(),
    )
    stack.enter_context(model)
    from trimtab.server.local import LocalBackend  # Only now: its parts were imported while the engine was busy.

    return LocalBackend(model, limits, spec.name)


def _encoding(spec: ModelSpec, limits: Limits, engine_thread: EngineThread | None, stack: ExitStack) -> Backend:
    from trimtab.local.embedder import Embedder
    from trimtab.local.engines.embedding import open_embedding_engine
    from trimtab.local.reranker import Reranker
    from trimtab.server.embedding import EmbeddingBackend

    engine = stack.enter_context(closing(open_embedding_engine(spec.source, spec.encoder_options())))
    encoder = (Reranker if engine.pair_form else Embedder)(engine, spec.name, truncate=bool(spec.truncate))
    stack.enter_context(encoder)
    engine_thread = engine_thread or stack.enter_context(EngineThread())
    return EmbeddingBackend(encoder, engine_thread, limits, strict=spec.strict)


@asynccontextmanager
async def _started(opening: Callable[[], AbstractContextManager[Backend]]) -> AsyncIterator[Backend]:
    stack = ExitStack()
    backend = await _on_a_daemon_thread(lambda: stack.enter_context(opening()))
    try:
        await backend.start()
        yield backend
    finally:
        await backend.close()
        await asyncio.to_thread(stack.close)


async def _on_a_daemon_thread(work: Callable[[], T]) -> T:
    """A download cannot be cancelled, and the process must not wait for it to exit."""
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="trimtab-loader", daemon=True).start()
    return await asyncio.wrap_future(future)
