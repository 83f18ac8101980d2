"""A request's way through the server, in order: its body, its caller, its route, its model, and its reply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from trimtab.apis.body import Body, Json
from trimtab.apis.callers import take_caller
from trimtab.apis.route import Call, EmbeddingCall, Host, Outcome, Route, ServedModel, Unloading, Work
from trimtab.core.precedence import refuse_warnings
from trimtab.errors import TrimtabError, brief
from trimtab.server.backend import Backend
from trimtab.server.background import in_background, in_background_if
from trimtab.server.bodies import ParsedBody, is_large, parse
from trimtab.server.delivery import Delivery, send_json
from trimtab.server.exchange import Exchange
from trimtab.server.limits import Limits
from trimtab.server.replaying import REPLAY_HEADER, as_replay
from trimtab.server.transcript import RecordedRequest


async def answer(exchange: Exchange, routes: Sequence[Route], path_parameters: Json) -> None:
    service = exchange.service
    request = exchange.request
    key = service.access.check_key(exchange.headers)
    async with service.uploads.receiving(exchange.headers, request.stream()) as data:
        has_body = request.method == "POST"
        large = is_large(data)
        parsed = ParsedBody(path_parameters, [])
        if has_body:
            parsed = await in_background_if(large, partial(parse, data, service.limits))
        fields = parsed.fields

        address = request.client.host if request.client else ""
        caller = take_caller(fields if has_body else dict(request.query_params), key, address)
        exchange.route = route = next((route for route in routes if route.claims(fields)), routes[-1])
        if has_body and service.log_prompts:
            await in_background_if(large, partial(exchange.log_entry.log_body, fields, route))
        handle = partial(_handle, route, parsed, service.host_for(caller, has_body=has_body), service.limits)

        name = route.model_in(fields or request.query_params)
        served = service.models.named(name)
        if route.needs_model:
            exchange.log_entry.model = served.name
        if not route.needs_model or (route.only_describes and served.engine):
            await _reply(exchange, name, *handle(served), large=False)
            return
        async with service.models.using(name, fields.get("keep_alive")) as backend:
            outcome, notes = await in_background_if(large, partial(handle, backend.served))
            if isinstance(outcome, Call | EmbeddingCall):
                await _run(exchange, backend, route, fields, outcome, notes)
            else:
                await _reply(exchange, name, outcome, notes, large=large)


def _handle(route: Route, parsed: ParsedBody, host: Host, limits: Limits, served: ServedModel) -> tuple[Outcome, Json]:
    """What the route makes of the body, and the fields to add to its reply."""
    body = Body(parsed.fields, served.stages)
    asked = route.model_in(parsed.fields)
    if asked and route.needs_model and not served.answers_to(asked):
        body.warnings.append(f"the model {brief(asked)} is not served; {served.name} answered")
    outcome = route.handle(body, replace(served, host=host))
    parsed.check_finite()
    if isinstance(outcome, Call | Work):
        limits.check(outcome.requests)
    if isinstance(outcome, Call):  # Its requests carry its warnings, to which the backend may add.
        return replace(outcome, requests=[replace(request, caller=host.caller) for request in outcome.requests]), {}
    warnings = body.all_warnings()
    if served.strict:
        refuse_warnings(warnings)
    return outcome, {"warnings": warnings} if warnings else {}


async def _run(
    exchange: Exchange, backend: Backend, route: Route, fields: Json, call: Call | EmbeddingCall, notes: Json
) -> None:
    """A replay is recorded like any other request, and is answered with its transcript."""
    recorder = exchange.service.recorder
    is_replay = REPLAY_HEADER in exchange.headers
    transcript = None
    if recorder or is_replay:
        transcript = RecordedRequest.of(exchange.log_entry.id, route.path, fields, call, backend.served)
        if is_replay:
            call = as_replay(call, exchange.headers, transcript, backend.served)
    delivery = Delivery(exchange, backend, transcript, reports_knobs=fields.get("return_knobs") is True)
    try:
        with exchange.while_client_waits():
            await (delivery.generate(call) if isinstance(call, Call) else delivery.embed(call, notes))
    except TrimtabError as error:
        if transcript:
            transcript.error_status = error.status
        raise
    finally:
        if recorder and transcript:
            recorder.add(transcript, route, backend.served, exchange.service.metrics.unrecorded.inc)


async def _reply(exchange: Exchange, model: str | None, outcome: Outcome, notes: Json, *, large: bool) -> None:
    assert not isinstance(outcome, Call | EmbeddingCall)
    if isinstance(outcome, Work):
        outcome = await in_background(outcome.run)
        large = True
    elif isinstance(outcome, Unloading):
        await exchange.service.models.unload(model)
        outcome = outcome.reply
    await send_json(exchange, lambda: outcome | notes if notes else outcome, large=large)
