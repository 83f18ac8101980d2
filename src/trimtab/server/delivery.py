"""Running a call on its backend, and sending what comes of it: as a stream, or whole."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from trimtab.apis.body import Json
from trimtab.apis.reply import Reply, compact, encoded
from trimtab.apis.route import Call, EmbeddingCall
from trimtab.core.events import Event, Finish, Result, Start, stamped
from trimtab.server.backend import Backend, Batch, weight
from trimtab.server.background import in_background, in_background_if
from trimtab.server.encoding import encode_in_pieces
from trimtab.server.exchange import Exchange
from trimtab.server.transcript import RecordedRequest

_INLINE_TOKENS = 2**11  # Encoding more than this leaves the event loop for a thread.
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class Delivery:
    """The log and any transcript see all that the backend makes, whether or not it reaches the client."""

    def __init__(
        self, exchange: Exchange, backend: Backend, transcript: RecordedRequest | None, *, reports_knobs: bool
    ) -> None:
        self._exchange = exchange
        self._backend = backend
        self._transcript = transcript
        self._reports_knobs = reports_knobs

    async def embed(self, call: EmbeddingCall, notes: Json) -> None:
        embeddings = await self._backend.embed(call.request)
        self._exchange.log_entry.embedded_tokens = embeddings.prompt_tokens
        if self._transcript:
            self._transcript.see_embeddings(embeddings)
        notes = notes | {"system_fingerprint": self._backend.served.fingerprint}
        large = embeddings.vectors.size > _INLINE_TOKENS
        await send_json(self._exchange, lambda: call.reply(embeddings) | notes, large=large)

    async def generate(self, call: Call) -> None:
        async with aclosing(self._backend.generate(replace(call, on_unread=self._seen))) as batches:
            await (self._stream if call.stream else self._gather)(call, batches)

    def _seen(self, batch: Batch) -> Batch:
        fingerprint = self._backend.served.fingerprint
        batch = [(index, stamped(event, fingerprint, reports_knobs=self._reports_knobs)) for index, event in batch]
        for index, event in batch:
            self._exchange.log_entry.see(index, event)
            if self._transcript:
                self._transcript.see(index, event)
        return batch

    async def _gather(self, call: Call, batches: AsyncIterator[Batch]) -> None:
        events: list[list[Event]] = [[] for _ in call.requests]
        limits = self._exchange.service.limits
        held = 0
        async for batch in batches:
            for index, event in self._seen(batch):
                events[index].append(event)
                held += weight(event)
            limits.enforce("reply_tokens", held, "the reply has grown to {} tokens, so stream it")
        large = held > _INLINE_TOKENS
        await send_json(self._exchange, lambda: call.reply.whole(list(map(Result.of, events))), large=large)

    async def _stream(self, call: Call, batches: AsyncIterator[Batch]) -> None:
        exchange = self._exchange
        unfinished = len(call.requests)  # Prompts that have not started, and choices of those that have.
        while unfinished:
            batch = self._seen(await anext(batches))
            for _, event in batch:
                if isinstance(event, Start):
                    unfinished += event.knobs.n - 1
                elif isinstance(event, Finish):
                    unfinished -= 1
            large = sum(weight(event) for _, event in batch) > _INLINE_TOKENS
            data = await in_background_if(large, partial(_chunks, call.reply, batch))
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
