"""A request's way through the server, in order: its body, its caller, its route, its model, and its reply."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from trimtab.apis.adapters import take_adapter
from trimtab.apis.body import Body, Json
from trimtab.apis.callers import take_caller
from trimtab.apis.reply import Reply
from trimtab.apis.route import Call, EmbeddingCall, Host, Outcome, Route, ServedModel, Unloading, Work
from trimtab.core.precedence import refuse_warnings
from trimtab.errors import TrimtabError, brief
from trimtab.server.backend import Backend
from trimtab.server.background import in_background, in_background_if
from trimtab.server.bodies import ParsedBody, is_large, parse
from trimtab.server.delivery import Observer, embed, generate, send_json
from trimtab.server.exchange import Exchange
from trimtab.server.limits import Limits
from trimtab.server.replaying import REPLAY_HEADER, as_replay
from trimtab.server.stream_writer import pinging_meanwhile
from trimtab.server.transcript import RecordedRequest


class _Incoming(NamedTuple):
    """What a request says, as far as that can be read without its model."""

    route: Route
    parsed: ParsedBody
    host: Host
    model: str | None
    is_large: bool  # Work on it then leaves the event loop for a thread.


async def answer(exchange: Exchange, routes: Sequence[Route], path_parameters: Json) -> None:
    service = exchange.service
    key = service.access.check_key(exchange.headers)
    async with service.uploads.receiving(exchange.headers, exchange.request.stream()) as data:
        incoming = await _read(exchange, routes, path_parameters, key, data)
        served = service.models.named(incoming.model, incoming.route.kind)
        if incoming.route.needs_model:
            exchange.log_entry.model = served.name
        has_description = incoming.route.only_describes and served.engine  # From an earlier load.
        if incoming.route.needs_model and not has_description:
            async with _backend_of(exchange, incoming, served) as backend:
                await _reply(exchange, incoming, backend.served, backend)
        else:
            await _reply(exchange, incoming, served, None)


@asynccontextmanager
async def _backend_of(exchange: Exchange, incoming: _Incoming, served: ServedModel) -> AsyncIterator[Backend]:
    models = exchange.service.models
    with ExitStack() as waiting:
        if not models.is_ready(served.name):
            waiting.enter_context(exchange.while_client_waits())
            if incoming.route.dialect and REPLAY_HEADER not in exchange.headers:
                find_stream = partial(in_background, partial(_stream_asked_for, incoming, served))
                waiting.enter_context(pinging_meanwhile(exchange, find_stream))
        async with models.using(served.name, incoming.parsed.fields.get("keep_alive")) as backend:
            waiting.close()
            yield backend


def _stream_asked_for(incoming: _Incoming, served: ServedModel) -> Reply | None:
    """As far as the body can be read without its model. One that may be refused gets no ping, to keep its status."""
    try:
        outcome = incoming.route.handle(Body(incoming.parsed.fields), replace(served, host=incoming.host))
    except TrimtabError:
        return None
    return outcome.reply if isinstance(outcome, Call) and outcome.stream else None


async def _read(
    exchange: Exchange, routes: Sequence[Route], path_parameters: Json, key: str, data: bytearray
) -> _Incoming:
    """Of the `routes` that share a path, the first that claims the body takes it."""
    service = exchange.service
    request = exchange.request
    has_body = request.method == "POST"
    large = is_large(data)
    if has_body:
        parsed = await in_background_if(large, partial(parse, data, service.limits))
    else:
        parsed = ParsedBody(path_parameters, [])
    fields = parsed.fields
    address = request.client.host if request.client else ""
    caller = take_caller(fields if has_body else dict(request.query_params), key, address)
    exchange.route = route = next((route for route in routes if route.claims(fields)), routes[-1])
    if has_body and service.log_prompts:
        await in_background_if(large, partial(exchange.log_entry.log_body, fields, route))
    model = route.model_in(fields or request.query_params)
    return _Incoming(route, parsed, service.host_for(caller, has_body=has_body), model, large)


async def _reply(exchange: Exchange, incoming: _Incoming, served: ServedModel, backend: Backend | None) -> None:
    service = exchange.service
    outcome, notes, served = await in_background_if(
        incoming.is_large, partial(_handle, incoming, service.limits, served)
    )
    if isinstance(outcome, Call | EmbeddingCall):
        assert backend is not None
        await _run(exchange, backend, served, incoming, outcome, notes)
        return
    large = incoming.is_large or isinstance(outcome, Work)
    if isinstance(outcome, Work):
        outcome = await in_background(outcome.run)
    elif isinstance(outcome, Unloading):
        await service.models.unload(incoming.model)
        outcome = outcome.reply
    await send_json(exchange, lambda: outcome | notes if notes else outcome, large=large)


def _handle(incoming: _Incoming, limits: Limits, served: ServedModel) -> tuple[Outcome, Json, ServedModel]:
    """What the route makes of the body, the fields to add to its reply, and the model with the body's adapter."""
    route, parsed, host, _, _ = incoming
    body = Body(parsed.fields, served.stages)
    named = route.model_in(parsed.fields)
    adapter = None
    if route.needs_model and served.adapters:
        fields, adapter = take_adapter(parsed.fields, named, served)
        body = Body(fields, served.stages)
        served = served.with_adapter(adapter) if adapter else served
    elif named and route.needs_model and not served.answers_to(named):
        body.warnings.append(f"the model {brief(named)} is not served; {served.name} answered")
    outcome = route.handle(body, replace(served, host=host))
    parsed.check_finite()
    if isinstance(outcome, Call | Work):
        limits.check(outcome.requests)
    if isinstance(outcome, Call) and not served.local:  # A gateway would convert them on the event loop.
        for picture in (picture for request in outcome.requests for picture in request.pictures):
            _ = picture.portable
    if isinstance(outcome, Call):  # Its requests carry its warnings, to which the backend may add.
        requests = [replace(request, caller=host.caller, adapter=adapter) for request in outcome.requests]
        return replace(outcome, requests=requests), {}, served
    warnings = body.all_warnings()
    if served.strict:
        refuse_warnings(warnings)
    return outcome, {"warnings": warnings} if warnings else {}, served


async def _run(
    exchange: Exchange,
    backend: Backend,
    served: ServedModel,
    incoming: _Incoming,
    call: Call | EmbeddingCall,
    notes: Json,
) -> None:
    """A replay is recorded like any other request, and is answered with its transcript."""
    route = incoming.route
    fields = incoming.parsed.fields
    recorder = exchange.service.recorder
    is_replay = REPLAY_HEADER in exchange.headers
    transcript = None
    if recorder or is_replay:
        transcript = RecordedRequest.of(exchange.log_entry.id, route.path, fields, call, served)
        transcript.is_private = isinstance(call, Call) and exchange.service.keeps_apart(call.requests[0].caller)
        if is_replay:
            call = as_replay(call, exchange.headers, transcript, served)
    observers: list[Observer] = [exchange.log_entry, transcript] if transcript else [exchange.log_entry]
    try:
        with exchange.while_client_waits():
            if isinstance(call, Call):
                reports = fields.get("return_knobs") is True
                await generate(
                    exchange, backend, call, observers, fingerprint=served.fingerprint, reports_knobs=reports
                )
            else:
                await embed(exchange, backend, call, observers, notes)
    except TrimtabError as error:
        if transcript:
            transcript.error_status = error.status
        raise
    finally:
        if recorder and transcript:
            recorder.add(transcript, route, served, exchange.service.metrics.unrecorded.inc)
