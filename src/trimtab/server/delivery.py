"""Running a call on its backend, and sending what comes of it: as a stream, or whole."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from trimtab.apis.body import Json
from trimtab.apis.reply import Reply, compact, encoded
from trimtab.apis.route import Call, EmbeddingCall
from trimtab.core.events import Delta, Event, Finish, Result, Start, stamped
from trimtab.server.backend import Backend, Batch, weight
from trimtab.server.background import in_background
from trimtab.server.encoding import encode_in_pieces
from trimtab.server.exchange import Exchange
from trimtab.server.log_entry import LogEntry
from trimtab.server.transcript import RecordedRequest

Observer = LogEntry | RecordedRequest  # It sees all that the backend makes, whether or not that reaches the client.
_Observing = Callable[[Batch], Batch]
_INLINE_TOKENS = 2**11  # Encoding more than this leaves the event loop for a thread.
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


async def embed(
    exchange: Exchange, backend: Backend, call: EmbeddingCall, observers: list[Observer], notes: Json
) -> None:
    embeddings = await backend.embed(call.request)
    for observer in observers:
        observer.see_embeddings(embeddings)
    notes = notes | {"system_fingerprint": backend.served.fingerprint}
    await send_json(exchange, lambda: call.reply(embeddings) | notes, large=embeddings.vectors.size > _INLINE_TOKENS)


async def generate(
    exchange: Exchange, backend: Backend, call: Call, observers: list[Observer], *, reports_knobs: bool
) -> None:
    def observed(batch: Batch) -> Batch:
        for place, (index, event) in enumerate(batch):
            if not isinstance(event, Delta):
                batch[place] = index, stamped(event, backend.served.fingerprint, reports_knobs=reports_knobs)
            for observer in observers:
                observer.see(index, event)
        return batch

    async with aclosing(backend.generate(replace(call, on_unread=observed))) as batches:
        await (_stream if call.stream else _gather)(exchange, call, batches, observed)


async def _gather(exchange: Exchange, call: Call, batches: AsyncIterator[Batch], observed: _Observing) -> None:
    events: list[list[Event]] = [[] for _ in call.requests]
    held = 0
    async for batch in batches:
        for index, event in observed(batch):
            events[index].append(event)
            held += weight(event)
        exchange.service.limits.enforce("reply_tokens", held, "the reply has grown to {} tokens, so stream it")
    await send_json(exchange, lambda: call.reply.whole(list(map(Result.of, events))), large=held > _INLINE_TOKENS)


async def _stream(exchange: Exchange, call: Call, batches: AsyncIterator[Batch], observed: _Observing) -> None:
    unfinished = len(call.requests)  # Prompts that have not started, and choices of those that have.
    while unfinished:
        batch = observed(await anext(batches))
        for _, event in batch:
            if isinstance(event, Start):
                unfinished += event.knobs.n - 1
            elif isinstance(event, Finish):
                unfinished -= 1
        large = sum(weight(event) for _, event in batch) > _INLINE_TOKENS
        data = await in_background(partial(_chunks, call.reply, batch)) if large else _chunks(call.reply, batch)
        if exchange.streaming is None:
            exchange.streaming = call.reply
            await exchange.responder.begin(200, {"content-type": call.reply.stream_type, **_STREAM_HEADERS})
        if not unfinished:  # The last events share a write with the stream's end.
            await exchange.responder.write(data + encoded("".join(call.reply.end())), last=True)
        elif data:
            await exchange.responder.write(data, last=False)


def _chunks(reply: Reply, batch: Batch) -> bytes:
    return b"".join(encoded(chunk) for index, event in batch for chunk in reply.chunks(index, event))


async def send_json(exchange: Exchange, make: Callable[[], object], *, large: bool) -> None:
    data = await in_background(lambda: encode_in_pieces(make())) if large else encoded(compact(make()))
    await exchange.responder.respond_json(200, data)
