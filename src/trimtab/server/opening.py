"""From a model's name and options to a backend: now, or whenever a pool asks for it."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias, TypeVar

from trimtab.apis.route import ServedModel
from trimtab.core.durations import FOREVER
from trimtab.errors import EmbeddingModelError, ModelError
from trimtab.local import loading
from trimtab.server.backend import Backend
from trimtab.server.limits import Limits
from trimtab.server.pool import Loadable, ModelPool
from trimtab.server.specs import ModelSpec

_KEEP_ALIVE = 300  # Seconds, as in Ollama.
T = TypeVar("T")
Opening: TypeAlias = Callable[[ModelSpec, Executor | None], AbstractContextManager[Backend]]


def local_models(
    specs: Sequence[ModelSpec], most_loaded: int, keep_alive: float | None, limits: Limits
) -> AbstractContextManager[Backend | ModelPool]:
    """A server's only model is loaded on entering, and stays, unless it is told how long to."""
    if len(specs) == 1 and keep_alive is None and specs[0].keep_alive is None:
        return local_backend(specs[0], None, limits=limits)
    for spec in specs:
        spec.check()
    keep_alive = _KEEP_ALIVE if keep_alive is None else keep_alive
    return pool_of(specs, partial(local_backend, limits=limits), most_loaded, keep_alive, limits)


def gateway_models(
    specs: Sequence[ModelSpec], url: str, dialect: str, limits: Limits, **options: Any
) -> AbstractContextManager[Backend | ModelPool]:
    """An upstream's models take no memory here, so all of them are always open."""
    opening: Opening = partial(_gateway_backend, url=url, dialect=dialect, limits=limits, **options)
    if len(specs) == 1:
        return opening(specs[0], None)
    return pool_of(specs, opening, len(specs), FOREVER, limits, at_start=True)


@contextmanager
def local_backend(spec: ModelSpec, engine_thread: Executor | None, *, limits: Limits) -> Iterator[Backend]:
    """A language model or an embedding model, whichever its files say that it is."""
    with ExitStack() as stack:
        backend = None
        if not _is_embedding_checkpoint(spec.source):
            with suppress(EmbeddingModelError):
                backend = _generating(spec, limits, engine_thread, stack)
        yield backend or _embedding(spec, limits, engine_thread, stack)


@contextmanager
def _gateway_backend(
    spec: ModelSpec, engine_thread: Executor | None, *, url: str, dialect: str, limits: Limits, **options: Any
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
    at_start: bool = False,
) -> Iterator[ModelPool]:
    """`keep_alive` is for the models that have none of their own."""
    with new_engine_thread() as engine_thread:
        models = [
            Loadable(
                ServedModel(spec.name, loaded=False, created=int(time.time()), strict=spec.strict),
                partial(_started, partial(opening, spec, engine_thread)),
                keep_alive if spec.keep_alive is None else spec.keep_alive,
                at_start,
            )
            for spec in specs
        ]
        yield ModelPool(models, most_loaded, limits)


def _is_embedding_checkpoint(source: str) -> bool:
    from trimtab.local.engines.embedding.sources import has_recipe  # A gateway does without the Hub's client.

    try:
        return has_recipe(source)
    except (ModelError, OSError, RuntimeError):
        return False  # Loading it will say what is wrong.


def _generating(spec: ModelSpec, limits: Limits, engine_thread: Executor | None, stack: ExitStack) -> Backend:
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


def _embedding(spec: ModelSpec, limits: Limits, engine_thread: Executor | None, stack: ExitStack) -> Backend:
    from trimtab.local.embedder import Embedder
    from trimtab.local.engines.embedding import open_embedding_engine
    from trimtab.server.embedding import EmbeddingBackend

    options = spec.engine_options()
    if spec.shares_context:
        options = replace(options, context=None)  # It was meant for the language models beside it.
    engine = open_embedding_engine(spec.source, options)
    embedder = stack.enter_context(Embedder(engine, spec.name, truncate=bool(spec.truncate)))
    engine_thread = engine_thread or stack.enter_context(new_engine_thread())
    return EmbeddingBackend(embedder, engine_thread, limits, strict=spec.strict)


def new_engine_thread() -> Executor:
    return ThreadPoolExecutor(1, "trimtab-engine")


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
