"""The playground's routes. Each that is posted to takes a body of OpenAI's as `request`."""

from __future__ import annotations

from dataclasses import replace
from typing import Required

from trimtab.apis import api_named
from trimtab.apis.body import Body, Json, ModelBody
from trimtab.apis.openai.replies import error_shape
from trimtab.apis.reply import trace_entry
from trimtab.apis.route import Route, ServedModel, Work
from trimtab.apis.settings.advice import advise
from trimtab.apis.translate import translate
from trimtab.core.request import Request
from trimtab.errors import KnobError, RequestError, TrimtabError, bad_field
from trimtab.knobs import Knobs
from trimtab.knobs.effect import TUNES
from trimtab.knobs.presets import PRESETS
from trimtab.knobs.steps import DEFAULT_ORDER
from trimtab.server.playground.declaration import declaration, listing
from trimtab.server.playground.snippets import ANOTHER_ENGINE, Destination, snippets

_DIALECT = "openai"


class CheckBody(ModelBody):
    request: Required[Json]


class RedrawBody(CheckBody):
    moment: Required[str]


class CodeBody(CheckBody, total=False):
    dialect: Required[str]
    url: str
    keyed: bool


def _request_in(fields: CheckBody, served: ServedModel) -> Request:
    request = api_named(_DIALECT).read(fields["request"], served.stages).request
    return replace(request, caller=served.host.caller)


def _check(body: Body, served: ServedModel) -> Work:
    """Refuse what generating would refuse; and else give the steps of each stage, and advice."""
    request = _request_in(body.read(CheckBody), served)

    def run() -> Json:
        if served.local:
            served.local.count_tokens(request)
        knobs = request.knobs.over(served.defaults).over(request.defaults)
        return {
            "steps": {"": _steps(knobs)} | {stage: _steps(knobs.for_stage(stage)) for stage in served.stages},
            "seed": None if knobs.seed is None else str(knobs.seed),
            "advice": advise(knobs, {key: request.knobs.spelling(key) for key in _chosen(request.knobs)}),
        }

    return Work([request], run)


def _chosen(knobs: Knobs) -> list[str]:
    """The keys that deserve advice. A preset tunes steps that it leaves off, ready for when they are turned on."""
    ready = [(key, value) for preset in PRESETS.values() for key, value in preset.items() if key in TUNES]
    return [key for key, value in knobs.to_dict().items() if (key, value) not in ready]


def _steps(knobs: Knobs) -> Json:
    order = [*dict.fromkeys((*knobs.order, *DEFAULT_ORDER))]
    return {"order": order, "on": knobs.steps, "greedy": knobs.temperature == 0}


def _redraw(body: Body, served: ServedModel) -> Work:
    """The trace that the request's knobs give at a position that an earlier trace named. The engine does nothing."""
    asked = body.read(RedrawBody)
    request = _request_in(asked, served)
    model = served.local
    if model is None:
        raise RequestError("a gateway leaves sampling to its upstream, and so has nothing to redraw")
    if not request.knobs.trace:
        raise bad_field("trace", request.knobs.trace, "must be at least 1")
    return Work([request], lambda: trace_entry(model.redraw(request, asked["moment"])))


def _code(body: Body, served: ServedModel) -> Work:
    """The request as code: for `url`, or without one for another engine's own server."""
    asked = body.read(CodeBody)
    request = _request_in(asked, served)
    dialect = asked["dialect"]
    url = asked.get("url")
    key_variable = "TRIMTAB_API_KEY" if asked.get("keyed") else None
    destination = Destination(url.rstrip("/"), key_variable) if url else ANOTHER_ENGINE

    def run() -> Json:
        fields = {"model": served.name} | asked["request"] | _defaults_in_effect(request.knobs, served.defaults)
        if dialect == "trimtab":  # As the page sent it. A translation leaves out a knob that turns a default off.
            route = api_named(_DIALECT).target_for(request.prompt).path
            return {"snippets": snippets(route, fields, destination), "losses": []}
        translation = translate(fields, _DIALECT, dialect)
        losses = [loss._asdict() for loss in translation.losses]
        return {"snippets": snippets(translation.route, translation.body, destination), "losses": losses}

    return Work([request], run)


def _defaults_in_effect(knobs: Knobs, defaults: Knobs) -> Json:
    """The server's defaults shape the text too, and another server knows nothing of them."""
    given = knobs.to_dict()
    return {key: value for key, value in knobs.over(defaults).to_dict().items() if key not in given}


def _error(error: TrimtabError) -> Json:
    """OpenAI's shape, with each fault under its key."""
    shaped = error_shape(error)
    if isinstance(error, KnobError):
        shaped["error"]["faults"] = [{"key": fault.key, "message": fault.rule} for fault in error.faults]
    return shaped


ROUTES = (
    Route(
        "GET",
        "/playground/models",
        lambda _, served: listing(served),
        _error,
        "The playground's menu of models",
        needs_model=False,
    ),
    Route("GET", "/playground/declaration", lambda _, served: declaration(served), _error, "The playground's controls"),
    Route("POST", "/playground/check", _check, _error, "Check a request without running it", body=CheckBody),
    Route(
        "POST",
        "/playground/redraw",
        _redraw,
        _error,
        "Trace one position again, under other knobs",
        body=RedrawBody,
    ),
    Route(
        "POST",
        "/playground/code",
        _code,
        _error,
        "Write a request as code, in any dialect",
        body=CodeBody,
    ),
)
