"""One request and its reply: checked, read, generated and sent, or ended as soon as the client leaves."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from trimtab.apis.body import Body, Json
from trimtab.apis.callers import take_caller
from trimtab.apis.openai.replies import error_shape
from trimtab.apis.reply import Reply, compact, encoded
from trimtab.apis.route import Call, EmbeddingCall, Host, Outcome, Route, ServedModel, Unloading, Work
from trimtab.core.events import Event, Finish, Result, Start, stamped
from trimtab.core.precedence import refuse_warnings
from trimtab.errors import ContextLengthError, RequestError, TrimtabError, UnavailableError, brief
from trimtab.server.backend import Backend, Batch, weight
from trimtab.server.background import in_background
from trimtab.server.bodies import ParsedBody, parse
from trimtab.server.encoding import encode_in_pieces
from trimtab.server.metrics import CLIENT_GONE, LogEntry
from trimtab.server.recording import REPLAY_HEADER, RecordedRequest, as_replay
from trimtab.server.responder import Responder
from trimtab.server.service import Service

T = TypeVar("T")
# More work than this leaves the event loop for a thread. Each object of a body may be a set of knobs.
_INLINE_BYTES = 2**15
_INLINE_OBJECTS = 2**5
_INLINE_TOKENS = 2**11
_PROMPT_FIELDS = ("messages", "input", "input_prefix", "prompt", "text")
_log = logging.getLogger(__name__)


class Exchange:
    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send, name: str) -> None:
        self._service = service
        self._request = Request(scope, receive)
        # Of a header that is repeated, the first counts.
        self._headers = {key.decode("latin-1"): value.decode("latin-1") for key, value in reversed(scope["headers"])}
        self._log_entry = LogEntry(service.metrics, scope["method"], name, self._headers.get("x-request-id", ""))
        self._responder = Responder(scope, send, self._log_entry.id, service.limits.stall_seconds)
        self._key = ""  # Once it has been checked.
        self._route: Route | None = None
        self._streaming: Reply | None = None  # Once a stream's headers are out.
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
            await self._responder.respond(200, *await make())

        await self._guarded(answer, needs_key=needs_key)

    async def _guarded(self, answer: Callable[[], Awaitable[None]], *, needs_key: bool) -> None:
        access = self._service.access
        try:
            access.check_source(self._headers)
            if needs_key:
                self._key = access.check_key(self._headers)
            await answer()
        except ClientDisconnect:
            self._log_entry.status = CLIENT_GONE
        except TrimtabError as error:
            await self._fail(error)
        except Exception as error:
            _log.exception("Request %s failed", self._log_entry.id)
            await self._fail(TrimtabError(f"{type(error).__name__} in request {self._log_entry.id}; the log has more"))
        finally:
            self._log_entry.end(routine=self._route is None or self._route.path.startswith("/playground/"))

    async def _answer(self, routes: Sequence[Route], path_parameters: Json) -> None:
        service = self._service
        async with service.uploads.receiving(self._headers, self._request.stream()) as data:
            if service.log_prompts and data:
                self._log_entry.log_body(data)
            large = len(data) > _INLINE_BYTES or data.count(b"{") > _INLINE_OBJECTS
            parsed = ParsedBody(path_parameters, [])
            if self._request.method == "POST":
                parsed = await _maybe_in_thread(partial(parse, data, service.limits), large)
            host = self._host_for(parsed.fields)
            self._route = route = next((route for route in routes if route.claims(parsed.fields)), routes[-1])
            name = route.model_in(parsed.fields or self._request.query_params)
            served = service.models.named(name)
            if route.needs_model:
                self._log_entry.model = served.name
            if not route.needs_model or (route.only_describes and served.engine):
                await self._reply_with(self._handle(route, parsed, served, host), served)
                return
            async with service.models.using(name, parsed.fields.get("keep_alive")) as backend:
                outcome = await _maybe_in_thread(partial(self._handle, route, parsed, backend.served, host), large)
                if isinstance(outcome, Call | EmbeddingCall):
                    await self._run(backend, outcome, route.path, parsed.fields)
                else:
                    await self._reply_with(outcome, backend.served, large=large)

    def _handle(self, route: Route, parsed: ParsedBody, served: ServedModel, host: Host) -> Outcome:
        body = Body(parsed.fields, served.stages)
        asked = route.model_in(parsed.fields)
        if asked and route.needs_model and not served.answers_to(asked):
            body.warnings.append(f"the model {brief(asked)} is not served; {served.name} answered")
        outcome = route.handle(body, replace(served, host=host))
        parsed.check_finite()
        if isinstance(outcome, Call | Work):
            self._service.limits.check(outcome.requests)
        if isinstance(outcome, Call):
            requests = [replace(request, caller=host.caller) for request in outcome.requests]
            outcome = replace(outcome, requests=requests)
        # A call's requests carry its warnings, to which the backend may add.
        if not isinstance(outcome, Call) and (warnings := body.all_warnings()):
            if served.strict:
                refuse_warnings(warnings)
            self._added["warnings"] = warnings
        return outcome

    def _host_for(self, fields: Json) -> Host:
        request = self._request
        has_body = request.method == "POST"
        address = request.client.host if request.client else ""
        caller = take_caller(fields if has_body else dict(request.query_params), self._key, address)
        return self._service.host_for(caller, has_body=has_body)

    async def _reply_with(self, outcome: Outcome, served: ServedModel, *, large: bool = False) -> None:
        assert not isinstance(outcome, Call | EmbeddingCall)
        if isinstance(outcome, Work):
            outcome = await in_background(outcome.run)
            large = True
        elif isinstance(outcome, Unloading):
            await self._service.models.unload(served.name)
            outcome = outcome.reply
        reply = outcome | self._added if self._added else outcome
        await self._responder.respond_json(200, await _json_of(lambda: reply, large=large))

    async def _run(self, backend: Backend, call: Call | EmbeddingCall, path: str, fields: Json) -> None:
        """A replay is answered with what would have been recorded."""
        recorder = self._service.recorder
        seeds = self._headers.get(REPLAY_HEADER)
        self._reports_knobs = fields.get("return_knobs") is True
        if recorder or seeds is not None:
            self._transcript = transcript = RecordedRequest.of(self._log_entry.id, path, fields, call, backend.served)
            if seeds is not None:
                call = as_replay(call, seeds, transcript, backend.served)
        work = partial(self._generate, backend, call) if isinstance(call, Call) else partial(self._embed, backend, call)
        try:
            await self._while_client_waits(work)
        finally:
            if recorder and seeds is None:
                recorder.add(transcript, backend.served)

    async def _while_client_waits(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        generating = asyncio.current_task()
        assert generating is not None

        async def until_gone() -> None:
            while (await self._request.receive())["type"] != "http.disconnect":
                pass
            if not self._responder.ended:
                self._log_entry.status = CLIENT_GONE
                generating.cancel()

        watching = asyncio.create_task(until_gone())
        self._service.generating.add(generating)
        try:
            await work()
        except asyncio.CancelledError:
            generating.uncancel()
            if self._log_entry.status != CLIENT_GONE:
                raise UnavailableError("the server shut down before the reply was finished") from None
        finally:
            watching.cancel()
            self._service.generating.discard(generating)

    async def _embed(self, backend: Backend, call: EmbeddingCall) -> None:
        embeddings = await backend.embed(call.request)
        self._log_entry.embedded_tokens = embeddings.prompt_tokens
        if self._transcript:
            self._transcript.see_embeddings(embeddings)
        self._added["system_fingerprint"] = backend.served.fingerprint
        large = embeddings.vectors.size > _INLINE_TOKENS
        data = await _json_of(lambda: call.reply(embeddings) | self._added, large=large)
        await self._responder.respond_json(200, data)

    async def _generate(self, backend: Backend, call: Call) -> None:
        async with aclosing(backend.generate(call)) as batches:
            send = self._stream if call.stream else self._gather
            await send(call, batches, partial(self._seen, backend))

    def _seen(self, backend: Backend, batch: Batch) -> Batch:
        fingerprint = backend.served.fingerprint
        batch = [(index, stamped(event, fingerprint, reports_knobs=self._reports_knobs)) for index, event in batch]
        for index, event in batch:
            self._log_entry.see(index, event)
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

        await self._responder.respond_json(200, await _json_of(whole, large=held > _INLINE_TOKENS))

    async def _stream(self, call: Call, batches: AsyncIterator[Batch], seen: Callable[[Batch], Batch]) -> None:
        reply = call.reply

        def encode(batch: Batch) -> bytes:
            return b"".join(encoded(chunk) for index, event in batch for chunk in reply.chunks(index, event))

        unstarted_prompts = len(call.requests)
        unfinished_choices = 0
        while unstarted_prompts or unfinished_choices:
            batch = seen(await anext(batches))
            for _, event in batch:
                if isinstance(event, Start):
                    unstarted_prompts -= 1
                    unfinished_choices += event.knobs.n
                elif isinstance(event, Finish):
                    unfinished_choices -= 1
            large = sum(weight(event) for _, event in batch) > _INLINE_TOKENS
            data = await _maybe_in_thread(partial(encode, batch), large)
            if self._streaming is None:
                self._streaming = reply
                headers = {"content-type": reply.stream_type, "cache-control": "no-cache", "x-accel-buffering": "no"}
                await self._responder.begin(200, headers)
            if not (unstarted_prompts or unfinished_choices):  # The last events share a write with the stream's end.
                await self._responder.write(data + encoded("".join(reply.end())), last=True)
            elif data:
                await self._responder.write(data, last=False)

    async def _fail(self, error: TrimtabError) -> None:
        self._log_entry.fail(error, self._route.dialect if self._route else None)
        if isinstance(error, ContextLengthError) and self._route:  # The backend knows only that it had a prompt.
            error.param = next((name for name in _PROMPT_FIELDS if name in self._route.properties), error.param)
        shaped = (self._route.error if self._route else error_shape)(error)
        if self._responder.ended:
            return
        with suppress(RequestError):  # The reader has stalled.
            if self._streaming:
                await self._responder.write(encoded(self._streaming.failed(shaped)), last=True)
            else:
                await self._responder.respond_json(error.status, encoded(compact(shaped)), **_advice(error))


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
