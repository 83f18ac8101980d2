"""Running a call on its backend, and sending what comes of it: as a stream, or whole."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, closing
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
from trimtab.server.stream_writer import StreamWriter
from trimtab.server.transcript import RecordedRequest

Observer = LogEntry | RecordedRequest  # It sees all that the backend makes, whether or not that reaches the client.
_Observing = Callable[[Batch], Batch]
_INLINE_TOKENS = 2**11  # Encoding more than this leaves the event loop for a thread.


async def embed(
    exchange: Exchange, backend: Backend, call: EmbeddingCall, observers: list[Observer], notes: Json
) -> None:
    embeddings = await backend.embed(call.request)
    for observer in observers:
        observer.see_embeddings(embeddings)
    notes = notes | {"system_fingerprint": backend.served.fingerprint}

    def noted() -> Json | list[Json]:
        reply = call.reply(embeddings)
        return reply | notes if isinstance(reply, dict) else reply  # A list has no place for them.

    await send_json(exchange, noted, large=embeddings.vectors.size > _INLINE_TOKENS)


async def generate(
    exchange: Exchange,
    backend: Backend,
    call: Call,
    observers: list[Observer],
    *,
    fingerprint: str,
    reports_knobs: bool,
) -> None:
    def observed(batch: Batch) -> Batch:
        for place, (index, event) in enumerate(batch):
            if not isinstance(event, Delta):
                batch[place] = index, stamped(event, fingerprint, reports_knobs=reports_knobs)
            for observer in observers:
                observer.see(index, event)
        return batch

    call = replace(call, on_unread=observed)
    if call.stream:
        await _stream(exchange, backend, call, observed)
    else:
        async with aclosing(backend.generate(call)) as batches:
            await _gather(exchange, call, batches, observed)


async def _gather(exchange: Exchange, call: Call, batches: AsyncIterator[Batch], observed: _Observing) -> None:
    events: list[list[Event]] = [[] for _ in call.requests]
    held = 0
    async for batch in batches:
        for index, event in observed(batch):
            events[index].append(event)
            held += weight(event)
        exchange.service.limits.enforce("reply_tokens", held, "the reply has grown to {} tokens, so stream it")
    await send_json(exchange, lambda: call.reply.whole(list(map(Result.of, events))), large=held > _INLINE_TOKENS)


async def _stream(exchange: Exchange, backend: Backend, call: Call, observed: _Observing) -> None:
    unfinished = len(call.requests)  # Prompts that have not started, and choices of those that have.
    with closing(StreamWriter(exchange, call.reply)) as writer:
        async with aclosing(backend.generate(replace(call, on_accepted=writer.accept))) as batches:
            while unfinished:
                batch = observed(await anext(batches))
                for _, event in batch:
                    if isinstance(event, Start):
                        unfinished += event.knobs.n - 1
                    elif isinstance(event, Finish):
                        unfinished -= 1
                large = sum(weight(event) for _, event in batch) > _INLINE_TOKENS
                last = not unfinished
                await writer.write(partial(_chunks, call.reply, batch, last=last), large=large, last=last)


def _chunks(reply: Reply, batch: Batch, *, last: bool) -> bytes:
    """The last events share a write with the stream's end."""
    data = b"".join(encoded(chunk) for index, event in batch for chunk in reply.chunks(index, event))
    return data + encoded("".join(reply.end())) if last else data


async def send_json(exchange: Exchange, make: Callable[[], object], *, large: bool) -> None:
    data = await in_background(lambda: encode_in_pieces(make())) if large else encoded(compact(make()))
    await exchange.responder.respond_json(200, data)
