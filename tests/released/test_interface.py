"""A program that follows a release's docs keeps working. Each release adds what its docs show to interface.toml."""

import inspect
import json
import pkgutil
import tomllib
from pathlib import Path

import httpx
import numpy as np
import pytest
import typer

import trimtab
import trimtab.infill
from tests.scripted import scripted_model
from tests.serving import serve
from trimtab.cli.commands import application

RELEASED = tomllib.loads(Path(__file__).with_name("interface.toml").read_text(encoding="utf-8"))
KNOBS = RELEASED["knobs"]
KNOB_VALUES = KNOBS["defaults"] | KNOBS["unset"]
SPELLINGS = {spelling: knob for knob in KNOB_VALUES for spelling in (knob, *KNOBS["aliases"].get(knob, ()))}


def test_the_public_names_are_still_public():
    assert set(RELEASED["all"]) <= set(trimtab.__all__)


@pytest.mark.parametrize(("name", "parameters"), RELEASED["calls"].items())
def test_a_released_call_still_fits(name, parameters):
    then = inspect.signature(eval(f"lambda {parameters}: None")).parameters.values()
    now = inspect.signature(pkgutil.resolve_name(name))

    def bind(given):
        positional = [each for each in given if each.kind is not each.KEYWORD_ONLY]
        now.bind(*positional, **{each.name: None for each in given if each.kind is each.KEYWORD_ONLY})

    bind(then)
    bind([each for each in then if each.default is each.empty])
    for place, each in enumerate(then):
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            assert list(now.parameters)[place] == each.name
        # A method that passes `**options` on has the defaults of its `stream_` twin.
        if each.default not in (..., each.empty) and each.name in now.parameters:
            assert now.parameters[each.name].default == each.default, each.name


def test_objects_still_have_their_attributes():
    sampler = trimtab.Sampler(trimtab.Knobs(), 5)
    trace = sampler.trace(np.zeros(5))
    _, _, losses, _ = trimtab.translate({"prompt": "Rain", "logit_bias": {"1": 5}}, "openai", "ollama")
    with (
        scripted_model() as model,
        model.stream_complete("Say:", trimtab.Knobs(logprobs=1)) as stream,
        trimtab.load_embedder("sentence-transformers/all-MiniLM-L6-v2", threads=1) as embedder,
    ):
        delta = next(stream)
        result = stream.result()
        objects = {
            "model": model,
            "runtime": model.runtime,
            "embedder": embedder,
            "delta": delta,
            "result": result,
            "start": result.start,
            "choice": result.choices[0],
            "finish": result.choices[0].finish,
            "token": result.tokens[0],
            "sampler": sampler,
            "trace": trace,
            "trace_step": trace.steps[0],
            "knobs": trimtab.Knobs(),
            "loss": losses[0],
            "infill": trimtab.infill,
        }
        for kind, names in RELEASED["attributes"].items():
            assert [name for name in names if not hasattr(objects[kind], name)] == [], kind


@pytest.mark.parametrize(("command", "flags"), RELEASED["flags"].items())
def test_a_command_still_has_its_flags_and_their_defaults(command, flags):
    if command in ("serve", "run", "batch", "replay"):
        flags = [*flags, *RELEASED["model_flags"]]
    if command not in ("translate", "build-engine"):
        flags = [*flags, *(f"--{spelling.replace('_', '-')}" for spelling in SPELLINGS)]
    parameters = typer.main.get_command(application()).commands[command].params
    defaults = {flag: each.default for each in parameters for flag in (*each.opts, *each.secondary_opts)}
    for flag in flags:
        name, _, default = flag.partition("=")
        assert name in defaults
        if default:
            assert str(defaults[name]) == default, name


def test_every_knob_is_still_read_under_each_of_its_names():
    for spelling, knob in SPELLINGS.items():
        assert knob in trimtab.Knobs(**{spelling: KNOB_VALUES[knob]}).to_dict(), spelling


def test_every_knob_still_has_its_default():
    knobs = trimtab.Knobs()
    defaults = {knob: getattr(knobs, knob) for knob in KNOBS["defaults"]}
    assert json.loads(json.dumps(defaults)) == KNOBS["defaults"]  # JSON makes lists of tuples.
    assert [knob for knob in KNOBS["unset"] if getattr(knobs, knob) not in (None, (), {})] == []


def test_every_route_still_answers():
    with scripted_model() as model, serve(model) as url, httpx.Client(base_url=url, trust_env=False) as client:
        for route in RELEASED["routes"]:
            stored = client.post("/v1/responses", json={"input": "Say:"}).json()
            method, path = route.format(model=model.name, id=stored["id"]).split()
            response = client.request(method, path, json={} if method == "POST" else None)
            assert response.status_code in (200, 400), route
