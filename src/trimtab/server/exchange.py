"""One request and its reply: checked, read, generated and sent, or ended as soon as the client leaves."""

from __future__ import annotations

import asyncio
import hashlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from trimtab.apis.body import Body, Json
from trimtab.apis.openai.replies import error_shape
from trimtab.apis.reply import Reply, compact, encoded
from trimtab.apis.route import Call, EmbeddingCall, Outcome, Route, ServedModel, Unloading, Work
from trimtab.core.events import Event, Result, stamped
from trimtab.core.precedence import refuse_warnings
from trimtab.errors import ContextLengthError, RequestError, TrimtabError, UnavailableError, brief
from trimtab.server.backend import Backend, Batch, weight
from trimtab.server.background import in_background
from trimtab.server.bodies import Parsed, parse
from trimtab.server.encoding import encode_in_pieces
from trimtab.server.metrics import CLIENT_GONE, Record
from trimtab.server.recording import REPLAY_HEADER, RecordedRequest, as_replay
from trimtab.server.service import Service

T = TypeVar("T")
# More work than this leaves the event loop for a thread. Each object of a body may be a set of knobs.
_INLINE_BYTES = 2**15
_INLINE_OBJECTS = 2**5
_INLINE_TOKENS = 2**11
_PIECE_BYTES = 2**18  # uvicorn buffers a whole write, however long its reader stalls, and waits only before the next.
_PROMPT_FIELDS = ("messages", "input", "input_prefix", "prompt", "text")
_log = logging.getLogger(__name__)


class Exchange:
    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send, name: str) -> None:
        self._service = service
        self._request = Request(scope, receive)
        self._send = send
        self._record = Record(service.metrics, scope["method"], name, self._request.headers.get("x-request-id", ""))
        self._route: Route | None = None
        self._streaming: Reply | None = None  # Once a stream's headers are out.
        self._answered = False
        self._added: Json = {}  # Fields for a reply that is not generated.
        self._reports_knobs = False
        self._transcript: RecordedRequest | None = None  # Of a request that is recorded or replayed.

    async def run_routes(self, routes: Sequence[Route], path_parameters: Json) -> None:
        self._route = routes[0]
        await self._guarded(lambda: self._answer(routes, path_parameters), needs_key=True)

    async def refuse(self, error: TrimtabError, *, like: Route) -> None:
        """Answer with an error in the shape of that route's."""

        async def answer() -> None:
            raise error

        self._route = like
        await self._guarded(answer, needs_key=False)

    async def run_page(
        self, make: Callable[[], Awaitable[tuple[bytes, Mapping[str, str]]]], *, needs_key: bool
    ) -> None:
        """Answer with what `make` returns: a body and its headers."""

        async def answer() -> None:
            await self._respond(200, *await make())

        await self._guarded(answer, needs_key=needs_key)

    async def _guarded(self, answer: Callable[[], Awaitable[None]], *, needs_key: bool) -> None:
        access = self._service.access
        headers = self._request.headers
        try:
            access.check_source(headers)
            if needs_key:
                access.check_key(headers)
            await answer()
        except ClientDisconnect:
            self._record.status = CLIENT_GONE
        except TrimtabError as error:
            await self._fail(error)
        except Exception as error:
            _log.exception("Request %s failed", self._record.id)
            await self._fail(TrimtabError(f"{type(error).__name__} in request {self._record.id}; the log has more"))
        finally:
            self._record.end(routine=self._route is None or self._route.path.startswith("/playground/"))

    async def _answer(self, routes: Sequence[Route], path_parameters: Json) -> None:
        service = self._service
        async with service.uploads.receiving(self._request) as data:
            if service.log_prompts and data:
                self._record.log_body(data)
            large = len(data) > _INLINE_BYTES or data.count(b"{") > _INLINE_OBJECTS
            parsed = Parsed(path_parameters, [])
            if self._request.method == "POST":
                parsed = await _maybe_in_thread(partial(parse, data, service.limits), large)
            self._route = route = next((route for route in routes if route.claims(parsed.fields)), routes[-1])
            name = route.model_in(parsed.fields or self._request.query_params)
            served = service.models.named(name)
            if route.needs_model:
                self._record.model = served.name
            if not route.needs_model or (route.only_describes and served.engine):
                await self._reply_with(self._handle(route, parsed, served), served)
                return
            async with service.models.using(name, parsed.fields.get("keep_alive")) as backend:
                outcome = await _maybe_in_thread(partial(self._handle, route, parsed, backend.served), large)
                if isinstance(outcome, Call | EmbeddingCall):
                    await self._run(backend, outcome, route.path, parsed.fields)
                else:
                    await self._reply_with(outcome, backend.served, large=large)

    def _handle(self, route: Route, parsed: Parsed, served: ServedModel) -> Outcome:
        body = Body(parsed.fields, served.stages)
        asked = route.model_in(parsed.fields)
        if asked and route.needs_model and not served.answers_to(asked):
            body.warnings.append(f"the model {brief(asked)} is not served; {served.name} answered")
        outcome = route.handle(body, replace(served, host=self._service.host))
        parsed.check_finite()
        if isinstance(outcome, Call | Work):
            self._service.limits.check(outcome.requests)
        if isinstance(outcome, Call):
            caller = self._caller(parsed.fields)
            outcome = replace(outcome, requests=[replace(request, caller=caller) for request in outcome.requests])
        # A call's requests carry its warnings, to which the backend may add.
        if not isinstance(outcome, Call) and (warnings := body.all_warnings()):
            if served.strict:
                refuse_warnings(warnings)
            self._added["warnings"] = warnings
        return outcome

    def _caller(self, fields: Json) -> str:
        """The client's address, and the end user whom its body names in any API's way."""
        client = self._request.client
        metadata = fields.get("metadata")
        in_metadata = metadata.get("user_id") if isinstance(metadata, dict) else None
        names = (fields.get("user"), fields.get("safety_identifier"), in_metadata)
        return hashlib.sha256(ascii((client and client.host, *names)).encode()).hexdigest()

    async def _reply_with(self, outcome: Outcome, served: ServedModel, *, large: bool = False) -> None:
        assert not isinstance(outcome, Call | EmbeddingCall)
        if isinstance(outcome, Work):
            outcome = await in_background(outcome.run)
            large = True
        elif isinstance(outcome, Unloading):
            await self._service.models.unload(served.name)
            outcome = outcome.reply
        reply = outcome | self._added if self._added else outcome
        await self._respond_json(200, await _json_of(lambda: reply, large=large))

    async def _run(self, backend: Backend, call: Call | EmbeddingCall, path: str, fields: Json) -> None:
        """A replay is answered with what would have been recorded."""
        recorder = self._service.recorder
        seeds = self._request.headers.get(REPLAY_HEADER)
        self._reports_knobs = fields.get("return_knobs") is True
        if recorder or seeds is not None:
            self._transcript = transcript = RecordedRequest.of(self._record.id, path, fields, call, backend.served)
            if seeds is not None:
                call = as_replay(call, seeds, transcript, backend.served)
        work = partial(self._generate, backend, call) if isinstance(call, Call) else partial(self._embed, backend, call)
        try:
            await self._while_client_waits(work)
        finally:
            if recorder and seeds is None:
                recorder.add(transcript, backend.served)

    async def _while_client_waits(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        async def until_gone() -> None:
            while (await self._request.receive())["type"] != "http.disconnect":
                pass
            if not self._answered:
                self._record.status = CLIENT_GONE
                generating.cancel()

        generating = asyncio.create_task(work())
        watching = asyncio.create_task(until_gone())
        self._service.generating.add(generating)
        try:
            await generating
        except asyncio.CancelledError:
            if self._record.status != CLIENT_GONE:
                raise UnavailableError("the server shut down before the reply was finished") from None
        finally:
            watching.cancel()
            self._service.generating.discard(generating)

    async def _embed(self, backend: Backend, call: EmbeddingCall) -> None:
        embeddings = await backend.embed(call.request)
        self._record.embedded_tokens = embeddings.prompt_tokens
        if self._transcript:
            self._transcript.see_embeddings(embeddings)
        self._added["system_fingerprint"] = backend.served.fingerprint
        large = embeddings.vectors.size > _INLINE_TOKENS
        await self._respond_json(200, await _json_of(lambda: call.reply(embeddings) | self._added, large=large))

    async def _generate(self, backend: Backend, call: Call) -> None:
        async with aclosing(backend.generate(call)) as batches:
            send = self._stream if call.stream else self._gather
            await send(call, batches, partial(self._seen, backend))

    def _seen(self, backend: Backend, batch: Batch) -> Batch:
        fingerprint = backend.served.fingerprint
        batch = [(index, stamped(event, fingerprint, reports_knobs=self._reports_knobs)) for index, event in batch]
        for index, event in batch:
            self._record.see(index, event)
            if self._transcript:
                self._transcript.see(index, event)
        return batch

    async def _gather(self, call: Call, batches: AsyncIterator[Batch], seen: Callable[[Batch], Batch]) -> None:
        events: list[list[Event]] = [[] for _ in call.requests]
        held = 0
        async for batch in batches:
            for index, event in seen(batch):
                events[index].append(event)
                held += weight(event)
            self._service.limits.enforce("reply_tokens", held, "the reply has grown to {} tokens, so stream it")

        def whole() -> object:
            return call.reply.whole([Result.of(each) for each in events])

        await self._respond_json(200, await _json_of(whole, large=held > _INLINE_TOKENS))

    async def _stream(self, call: Call, batches: AsyncIterator[Batch], seen: Callable[[Batch], Batch]) -> None:
        reply = call.reply

        def encode(batch: Batch) -> bytes:
            return b"".join(encoded(chunk) for index, event in batch for chunk in reply.chunks(index, event))

        async for batch in batches:
            batch = seen(batch)
            large = sum(weight(event) for _, event in batch) > _INLINE_TOKENS
            data = await _maybe_in_thread(partial(encode, batch), large)
            if self._streaming is None:
                self._streaming = reply
                headers = {"content-type": reply.stream_type, "cache-control": "no-cache", "x-accel-buffering": "no"}
                await self._begin(200, headers)
            if data:
                await self._write(data, last=False)
        await self._write(encoded("".join(reply.end())), last=True)

    async def _fail(self, error: TrimtabError) -> None:
        self._record.fail(error, self._route.dialect if self._route else None)
        if isinstance(error, ContextLengthError) and self._route:  # The backend knows only that it had a prompt.
            error.param = next((name for name in _PROMPT_FIELDS if name in self._route.properties), error.param)
        shaped = (self._route.error if self._route else error_shape)(error)
        if self._answered:
            return
        with suppress(RequestError):  # The reader has stalled.
            if self._streaming:
                await self._write(encoded(self._streaming.failed(shaped)), last=True)
            else:
                await self._respond_json(error.status, encoded(compact(shaped)), **_advice(error))

    async def _respond_json(self, status: int, data: bytes, **headers: str) -> None:
        await self._respond(status, data, {"content-type": "application/json", **headers})

    async def _respond(self, status: int, data: bytes, headers: Mapping[str, str]) -> None:
        await self._begin(status, {**headers, "content-length": str(len(data))})
        await self._write(data, last=True)

    async def _begin(self, status: int, headers: Mapping[str, str]) -> None:
        every = {**headers, "x-request-id": self._record.id, "x-content-type-options": "nosniff"}
        pairs = [(name.encode(), value.encode()) for name, value in every.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def _write(self, data: bytes, *, last: bool) -> None:
        self._answered = last
        try:
            for start in range(0, len(data) or 1, _PIECE_BYTES):
                piece = data[start : start + _PIECE_BYTES]
                more = start + _PIECE_BYTES < len(data) or not last
                async with asyncio.timeout(self._service.limits.stall_seconds):
                    await self._send({"type": "http.response.body", "body": piece, "more_body": more})
        except TimeoutError:
            self._answered = True
            raise RequestError("the client stopped reading", code="stalled", status=408) from None


def _advice(error: TrimtabError) -> dict[str, str]:
    if error.retry_after is not None:
        return {"retry-after": str(error.retry_after)}
    return {"www-authenticate": "Bearer"} if error.status == 401 else {}


async def _json_of(make: Callable[[], object], *, large: bool) -> bytes:
    if large:
        return await in_background(lambda: encode_in_pieces(make()))
    return encoded(compact(make()))


async def _maybe_in_thread(work: Callable[[], T], large: bool) -> T:
    return await in_background(work) if large else work()
