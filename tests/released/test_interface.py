"""A program written against a release keeps working. A release adds to interface.toml, and nothing leaves it."""

import inspect
import pkgutil
import tomllib
from pathlib import Path

import httpx
import pytest
import typer

import trimtab
from tests.scripted import scripted_model
from tests.serving import serve
from trimtab.cli.commands import application

RELEASED = tomllib.loads(Path(__file__).with_name("interface.toml").read_text(encoding="utf-8"))


def test_the_public_names_are_still_public():
    assert set(RELEASED["all"]) <= set(trimtab.__all__)


@pytest.mark.parametrize(("name", "parameters"), RELEASED["calls"].items())
def test_a_released_call_still_fits(name, parameters):
    then = inspect.signature(eval(f"lambda {parameters}: None")).parameters.values()
    now = inspect.signature(pkgutil.resolve_name(name))
    positional = [each.name for each in then if each.kind <= each.POSITIONAL_OR_KEYWORD]
    keywords = {each.name: None for each in then if each.kind is each.KEYWORD_ONLY}
    required = [each.name for each in then if each.default is each.empty and each.name in positional]

    assert list(now.parameters)[: len(positional)] == positional
    now.bind(*positional, **keywords)
    now.bind(*required, **{each.name: None for each in then if each.name in keywords and each.default is each.empty})


def test_objects_still_have_their_attributes():
    with scripted_model() as model, model.stream_complete("Say:", trimtab.Knobs(logprobs=1)) as stream:
        delta = next(stream)
        result = stream.result()
        objects = {
            "model": model,
            "tokenizer": model.tokenizer,
            "stream": stream,
            "delta": delta,
            "result": result,
            "start": result.start,
            "choice": result.choices[0],
            "token": result.tokens[0],
            "sampler": trimtab.Sampler(trimtab.Knobs(), 5),
            "knobs": trimtab.Knobs(),
            "translation": trimtab.translate({"prompt": "Rain"}, "openai", "ollama"),
        }
        for kind, names in RELEASED["attributes"].items():
            assert [name for name in names if not hasattr(objects[kind], name)] == [], kind


@pytest.mark.parametrize(("command", "flags"), RELEASED["flags"].items())
def test_a_command_still_has_its_flags(command, flags):
    parameters = typer.main.get_command(application()).commands[command].params
    assert set(flags) <= {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}


def test_every_knob_is_still_read_under_each_of_its_names():
    for knob, (value, *spellings) in RELEASED["knobs"].items():
        for spelling in (knob, *spellings):
            assert knob in trimtab.Knobs(**{spelling: value}).to_dict(), spelling


def test_every_route_still_answers():
    with scripted_model() as model, serve(model) as url, httpx.Client(base_url=url, trust_env=False) as client:
        for route in RELEASED["routes"]:
            method, path = route.split()
            response = client.request(method, path, json={} if method == "POST" else None)
            assert response.status_code in (200, 400), route
