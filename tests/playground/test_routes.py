import base64
import io
import json
import os
import re
import subprocess
import sys
from importlib.resources import files

import httpx
import pytest
from PIL import Image

from tests.scripted import scripted_model
from tests.serving import serve
from trimtab import Knobs
from trimtab.apis.registry import DIALECTS
from trimtab.knobs import KNOBS
from trimtab.knobs.presets import PRESETS
from trimtab.server.access import Access

KEY = "sesame"
CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module")
def client():
    with (
        scripted_model(None, preset=Knobs(top_k=30)) as model,
        serve(model, access=Access([KEY])) as url,
        httpx.Client(base_url=url, headers={"authorization": f"Bearer {KEY}"}) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def declared(client):
    return client.get("/playground/declaration").json()


def check(client, **request):
    return client.post("/playground/check", json={"request": {"prompt": "Hi"} | request})


def code(client, request, dialect="openai"):
    body = {"request": request, "dialect": dialect, "url": str(client.base_url), "keyed": True}
    return client.post("/playground/code", json=body).raise_for_status().json()


def run(language, snippet, **variables):
    """Python gets no package but its own."""
    program = [sys.executable, "-S"] if language == "Python" else ["sh"]
    return subprocess.run(
        program, input=snippet, env=os.environ | variables, capture_output=True, text=True, check=False
    )


def test_the_files_need_no_key_and_the_routes_do(client):
    anonymous = {"authorization": ""}
    assert client.get("/", headers=anonymous).status_code == 200
    assert client.get("/playground/main.js", headers=anonymous).status_code == 200
    for name in ("models", "declaration"):
        assert client.get(f"/playground/{name}", headers=anonymous).status_code == 401
    for name in ("check", "redraw", "code"):
        assert client.post(f"/playground/{name}", json={}, headers=anonymous).status_code == 401


def test_no_file_parses_markup_or_names_another_host():
    for asset in (files("trimtab.server.playground") / "static").iterdir():
        text = asset.read_text(encoding="utf-8").replace('xmlns="http://www.w3.org/2000/svg"', "")
        assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write|https?://", text), asset.name


def test_every_knob_is_declared_with_its_default(declared):
    assert [knob["name"] for knob in declared["knobs"]] == list(KNOBS)
    assert set(declared["common"]) < set(KNOBS)
    for knob in declared["knobs"]:
        assert Knobs(**{knob["name"]: json.loads(knob["default"] or "null")}).is_off(knob["name"])


def test_both_ends_of_every_slider_are_allowed(declared):
    sliders = {knob["name"]: knob["slider"] for knob in declared["knobs"] if knob["slider"]}
    assert sliders["top_p"] == {"min": 0.01, "max": 1, "step": 0.01}
    for name, slider in sliders.items():
        for value in (slider["min"], slider["min"] + slider["step"], slider["max"]):
            assert getattr(Knobs(**{name: value}), name) == value


def test_defaults_are_the_servers_over_the_routes(declared):
    assert declared["modes"]["chat"]["defaults"] == {"top_k": "30"}
    assert declared["modes"]["completion"]["defaults"] == {"top_k": "30", "max_output_tokens": "16"}


def test_presets_mean_what_the_library_means(declared):
    assert declared["presets"]
    for name, texts in declared["presets"].items():
        assert Knobs(**{key: json.loads(text) for key, text in texts.items()}) == Knobs.preset(name)
        assert set(texts) <= set(declared["preset_knobs"])  # Or the next preset would leave some behind.


def test_a_check_gives_each_fault_under_its_key(client):
    faults = check(client, temperature=-1, top_k="many", min_p=0.1).json()["error"]["faults"]
    assert faults == [
        {"key": "temperature", "message": "must be a number ≥ 0"},
        {"key": "top_k", "message": "must be an integer ≥ 0"},
    ]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("regex", "(unclosed"),
        ("json_schema", "{not json"),
        ("json_schema", {"type": "nonsense"}),
        ("banned_tokens", [10**6]),
        ("reasoning_top_p", 1),
        ("n", 10**4),
        ("suffix", "no template"),
        ("prompt", "x" * 2000),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_check_refuses_what_generating_would(client, key, value):
    checked = check(client, **{key: value}).json()["error"]
    generated = client.post("/v1/completions", json={"prompt": "Hi", key: value}).json()["error"]
    assert checked["param"] == key
    assert checked["message"] == generated["message"]


def test_a_check_gives_the_steps_the_seed_and_advice(client):
    verdict = check(client, order=["top_p"], top_p=0.5, dry_base=2, seed=2**63 - 1).json()
    assert verdict["steps"][""]["on"] == ["top_p", "top_k"]
    assert verdict["steps"][""]["order"][:2] == ["top_p", "bias"]
    assert verdict["seed"] == str(2**63 - 1)
    assert [advice.split()[0] for advice in verdict["advice"]] == ["dry_base"]
    assert check(client, seed=-1).json()["seed"] is None


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_draws_no_advice(client, name):
    assert check(client, **PRESETS[name]).json()["advice"] == []


@pytest.mark.parametrize("language", ["Python", pytest.param("curl", marks=pytest.mark.peers)])
def test_copied_code_runs_and_gives_the_same_text(client, language):
    request = {"prompt": 'it\'s "$HOME" `id` \\ é\n' * 6, "seed": 2**63 - 1, "max_tokens": 8, "include_stop": True}
    snippet = code(client, request)["snippets"][language]
    assert KEY not in snippet
    ran = run(language, snippet, TRIMTAB_API_KEY=KEY)
    text = client.post("/v1/completions", json=request).json()["choices"][0]["text"]
    assert (repr(text) if language == "Python" else json.dumps(text)) in ran.stdout


@pytest.mark.parametrize("language", ["Python", pytest.param("curl", marks=pytest.mark.peers)])
def test_code_for_another_engine_takes_its_address_and_key_from_the_environment(client, language):
    body = {"request": CHAT | {"max_tokens": 2}, "dialect": "ollama"}
    snippet = client.post("/playground/code", json=body).json()["snippets"][language]
    assert "TRIMTAB_API_KEY" not in snippet
    assert "done_reason" in run(language, snippet, ENGINE_URL=str(client.base_url), ENGINE_API_KEY=KEY).stdout


@pytest.mark.parametrize("language", ["Python", pytest.param("curl", marks=pytest.mark.peers)])
def test_code_too_long_for_one_argument_is_sent_whole_and_shows_its_refusal(client, language):
    snippet = code(client, {"prompt": "$x `y`\nEND\n" * 20_000})["snippets"][language]
    ran = run(language, snippet, TRIMTAB_API_KEY=KEY)
    assert "context_length_exceeded" in ran.stdout + ran.stderr


def test_code_for_this_server_keeps_a_knob_that_turns_its_default_off(client):
    assert '"top_k": 0' in code(client, CHAT | {"top_k": 0}, "trimtab")["snippets"]["curl"]


def test_every_dialect_gets_code(client, declared):
    for dialect in declared["dialects"]:
        compile(code(client, CHAT, dialect)["snippets"]["Python"], dialect, "exec")


def test_code_carries_the_servers_defaults_and_names_what_is_lost(client):
    written = code(client, CHAT | {"top_a": 0.2}, "llamacpp")
    assert '"top_k": 30' in written["snippets"]["curl"]
    assert ("top_a", "impossible") in [(loss["knob"], loss["kind"]) for loss in written["losses"]]


def test_code_in_every_dialect_carries_a_picture():
    file = io.BytesIO()
    Image.new("RGB", (4, 4)).save(file, "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
    request = {"messages": [{"role": "user", "content": [part]}]}
    with scripted_model(sees=True) as model, serve(model) as url, httpx.Client(base_url=url) as client:
        for dialect in DIALECTS.keys() - {"transformers"}:  # Its code has only settings, and no prompt.
            assert data in code(client, request, dialect)["snippets"]["Python"], dialect
