import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import partial

import httpx
import ollama
import openai
import pytest

from tests.gateway import peers
from tests.scripted import scripted_model
from tests.serving import serve, wait_until
from trimtab import ModelError
from trimtab.core.durations import FOREVER, seconds_in
from trimtab.local.engines.account import Need
from trimtab.server.limits import Limits
from trimtab.server.local import LocalBackend
from trimtab.server.opening import pool_of
from trimtab.server.specs import ModelSpec

HI = [{"role": "user", "content": "Hi"}]


class Fleet:
    """A server of scripted models, each of which replies with its own name."""

    def __init__(self, stack, names, most_loaded, keep_alive):
        self.loads = []
        self.engines = {}  # Those that are loaded.
        self.planners = {}
        self.most_at_once = 0
        self.broken = set()
        self._downloads = {name: threading.Lock() for name in names}
        specs = [ModelSpec(name, name) for name in names]
        opening = pool_of(specs, self._open, most_loaded, keep_alive, Limits(), need_of=self._fetch)
        self.pool = stack.enter_context(opening)
        self.url = stack.enter_context(serve(self.pool))
        self.http = stack.enter_context(httpx.Client(base_url=self.url, trust_env=False, timeout=60))
        self.ollama = stack.enter_context(ollama.Client(self.url, trust_env=False))

    def _fetch(self, spec):
        with self._downloads[spec.name]:
            return Need(0)

    @contextmanager
    def _open(self, spec, engine_thread):
        name = spec.name
        if name in self.broken:
            raise ModelError("cannot read /secret/path")
        with scripted_model(
            f"I am {name}", name=name, infill=True, engine_thread=engine_thread, keeps_snapshots=True
        ) as model:
            self.loads.append(name)
            self.engines[name] = model.engine
            self.planners[name] = model.planner
            self.most_at_once = max(self.most_at_once, len(self.engines))
            yield LocalBackend(model, Limits())
        del self.engines[name]

    def post(self, name, **body):
        return self.http.post("/v1/completions", json={"model": name, "prompt": "x", **body})

    def ask(self, name, **body):
        return self.post(name, **body).json()["choices"][0]["text"]

    def fetching(self, name):
        """The model's download lasts as long as the block."""
        return self._downloads[name]

    @contextmanager
    def in_use(self, name):
        """By a request that lasts as long as the block, and leaves the engines' thread free."""
        self.ask(name)
        began, may_end = threading.Event(), threading.Event()
        planner = self.planners[name]

        def plan(request):
            del planner.plan
            began.set()
            assert may_end.wait(30)
            return planner.plan(request)

        planner.plan = plan
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(self.ask, name)
            assert began.wait(30)
            try:
                yield
            finally:
                may_end.set()
            assert reply.result() == f"I am {name}"

    def wait_for(self, name, requests=1):
        """Until so many wait for it to load."""
        wait_until(lambda: f'waiting{{model="{name}"}} {requests}.0' in self.http.get("/metrics").text)

    def running(self):
        return [model.model for model in self.ollama.ps().models]


@pytest.fixture
def fleet():
    with ExitStack() as stack:
        yield lambda names="abc", most_loaded=3, keep_alive=300: Fleet(stack, names, most_loaded, keep_alive)


def test_the_case_of_a_name_matters_only_where_it_tells_two_apart():
    with ExitStack() as stack:
        fleet = Fleet(stack, ["Owner/Chat", "code", "Code"], 3, FOREVER)
        for name, found in {"owner/CHAT:Latest": "Owner/Chat", "Code:latest": "Code", "code": "code"}.items():
            reply = fleet.http.post("/api/chat", json={"model": name, "messages": HI, "stream": False}).json()
            assert (reply["message"]["content"], reply.get("warnings")) == (f"I am {found}", None)
        assert fleet.post("CODE").status_code == 404


def test_models_are_listed_without_loading_and_chosen_on_every_api(fleet):
    server = fleet()
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        assert (
            [model.id for model in client.models.list()] == [m.model for m in server.ollama.list().models] == [*"abc"]
        )
        assert (server.loads, server.running(), server.http.get("/ready").status_code) == ([], [], 200)
        reply = client.chat.completions.create(model="b", messages=HI)
        assert (reply.model, reply.choices[0].message.content) == ("b", "I am b")
        assert client.responses.create(model="c", input="Hi").output_text == "I am c"
    assert server.ollama.chat("c:latest", HI).message.content == "I am c"
    assert server.http.post("/completion", json={"model": "b", "prompt": "x"}).json()["content"] == "I am b"
    assert server.http.get("/props?model=c").json()["model_alias"] == "c"
    assert (server.ask(None), server.loads) == ("I am a", [*"bca"])


def test_an_unknown_model_is_a_404_that_lists_the_others(fleet):
    server = fleet()
    reply = server.post("gpt-4")
    assert (reply.status_code, reply.json()["error"]["code"]) == (404, "model_not_found")
    with pytest.raises(ollama.ResponseError, match="'z' was not found; this server has a, b, c") as caught:
        server.ollama.generate("z", keep_alive=0)
    assert (caught.value.status_code, server.loads) == (404, [])


def test_the_model_that_was_used_longest_ago_makes_room(fleet):
    server = fleet(most_loaded=2)
    assert [server.ask(name) for name in "abac"] == [f"I am {name}" for name in "abac"]
    assert (server.running(), server.most_at_once) == (["a", "c"], 2)


def test_a_reply_is_never_cut_to_make_room_and_steady_traffic_keeps_no_model_out(fleet):
    server = fleet(most_loaded=1)
    server.ask("a")
    with ThreadPoolExecutor() as pool, ExitStack() as first:
        first.enter_context(server.in_use("a"))
        newcomer = pool.submit(server.ask, "b")
        server.wait_for("b")
        with server.in_use("a"):
            assert server.ask("a") == "I am a"
            first.close()
            wait_until(lambda: not server.pool.is_ready("a"))
            latecomer = pool.submit(server.ask, "a")
            server.wait_for("a", requests=2)  # With the one that is being planned.
            assert list(server.engines) == ["a"]
        assert [newcomer.result(), latecomer.result()] == ["I am b", "I am a"]
    assert (server.loads, server.most_at_once) == ([*"aba"], 1)


def test_waiting_for_room_blocks_no_model_and_ends_with_the_first_that_is_idle(fleet):
    server = fleet(most_loaded=2)
    with ThreadPoolExecutor() as pool, server.in_use("a"):
        with server.in_use("b"):
            newcomer = pool.submit(server.ask, "c")
            server.wait_for("c")
            assert [server.ask(name) for name in "ab"] == ["I am a", "I am b"]
        assert (newcomer.result(), server.ask("a"), server.loads) == ("I am c", "I am a", [*"abc"])


def test_a_slow_download_blocks_no_other_load(fleet):
    server = fleet()
    with ThreadPoolExecutor() as pool:
        with server.fetching("b"):
            slow = pool.submit(server.ask, "b")
            server.wait_for("b")
            assert server.ask("a") == "I am a"
        assert slow.result() == "I am b"


def test_nothing_is_unloaded_for_a_client_that_has_left(fleet):
    server = fleet(most_loaded=1)
    with server.in_use("a"):
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/completions", json={"model": "b", "prompt": "x"}, timeout=0.2)
        server.wait_for("b", requests=0)
    assert (server.ask("a"), server.loads) == ("I am a", ["a"])


def test_a_crowd_is_answered_within_the_bound(fleet):
    server = fleet(most_loaded=2)
    names = "abcacbbca" * 5
    with ThreadPoolExecutor(12) as pool:
        asked = [pool.submit(server.ask, name, keep_alive=index % 4) for index, name in enumerate(names)]
    assert [reply.result() for reply in asked] == [f"I am {name}" for name in names]
    assert server.most_at_once <= 2


def test_an_idle_model_is_unloaded_and_comes_back(fleet):
    server = fleet(keep_alive=0.05)
    server.ask("a")
    engine = server.engines["a"]
    wait_until(lambda: not server.running())
    assert engine.closed
    assert (server.ollama.show("a").capabilities, server.loads) == (["completion", "tools", "insert"], ["a"])
    assert (server.ask("a"), server.loads) == ("I am a", ["a", "a"])


def test_ollamas_keep_alive_ps_and_stop(fleet):
    server = fleet()
    assert server.ollama.generate("a", keep_alive="1h").done_reason == "load"
    server.ollama.chat("b", HI, keep_alive=-1)
    server.ollama.chat("c", HI, keep_alive=0)
    wait_until(lambda: server.running() == ["a", "b"])
    hour, ever = ((model.expires_at - datetime.now(UTC)).total_seconds() for model in server.ollama.ps().models)
    assert (3500 < hour <= 3600, ever > 50 * 365 * 86400) == (True, True)
    assert server.ollama.generate("a", keep_alive=0).done_reason == "unload"
    assert server.ollama.chat("c", keep_alive="0s").done_reason == "unload"
    assert (server.running(), server.loads) == (["b"], [*"abc"])
    assert "keep_alive='soon'" in server.post("a", keep_alive="soon").text


@pytest.mark.peers
def test_ollamas_own_commands(fleet, tmp_path):
    server = fleet()
    command = partial(peers.ollama_command, server.url, tmp_path)
    assert [line.split()[0] for line in command("list").splitlines()] == ["NAME", "a", "b", "c"]
    assert command("run", "b", "Hi", "--keepalive", "10m").strip() == "I am b"
    [_, running] = command("ps").splitlines()
    assert (running.split()[0], "9 minutes from now" in running) == ("b", True)
    command("stop", "b")
    assert (command("ps").splitlines()[1:], server.engines) == ([], {})


def test_a_servers_only_model_says_that_it_stays():
    with scripted_model() as model, serve(model) as url, httpx.Client(base_url=url, trust_env=False) as client:
        reply = client.post("/api/generate", json={"model": "scripted", "keep_alive": 0}).json()
        assert (reply["done_reason"], "stays loaded" in reply["warnings"][0]) == ("load", True)
        assert [entry["name"] for entry in client.get("/api/ps").json()["models"]] == ["scripted"]


def test_a_model_that_fails_to_load_touches_no_other_and_is_tried_again(fleet, caplog):
    server = fleet()
    server.broken.add("b")
    reply = server.post("b")
    assert (reply.status_code, "/secret" in reply.text, "/secret/path" in caplog.text) == (500, False, True)
    server.broken.clear()
    assert [server.ask(name) for name in "ab"] == ["I am a", "I am b"]


def test_models_take_turns_on_one_thread(fleet):
    server = fleet()
    calls = []
    for name in "ab":
        server.ask(name)
        server.engines[name].reply = None
        server.engines[name].fault = lambda call, name=name: (
            calls.append((name, threading.get_ident())) or time.sleep(0.002)
        )
    with ThreadPoolExecutor() as pool:
        together = list(pool.map(partial(server.ask, seed=1, max_tokens=200), "ab"))
    assert len({thread for _, thread in calls}) == 1
    assert "ba" in (order := "".join(name for name, _ in calls)) and "ab" in order
    assert together == [server.ask("a", seed=1, max_tokens=200)] * 2


def test_metrics_and_the_log_carry_the_model(fleet, caplog):
    caplog.set_level("INFO", "trimtab.requests")
    server = fleet()
    tokens = server.post("b", seed=77).json()["usage"]["completion_tokens"]
    server.post("made up")
    wait_until(lambda: " 404 " in caplog.text)
    metrics = server.http.get("/metrics").text
    assert f'trimtab_output_tokens_total{{model="b"}} {tokens}.0' in metrics
    assert 'trimtab_loaded{model="a"} 0.0\ntrimtab_loaded{model="b"} 1.0' in metrics
    assert ("made up" in metrics, "model=b" in caplog.text, "seed=77" in caplog.text) == (False, True, True)


@pytest.mark.parametrize(
    ("written", "seconds"),
    [
        (0, 0),
        ("0", 0),
        (1.5, 1.5),
        ("300", 300),
        ("1h30m", 5400),
        ("250ms", 0.25),
        ("-1m", FOREVER),
        (10**400, FOREVER),
    ],
)
def test_a_duration_is_read_as_ollama_reads_it(written, seconds):
    assert seconds_in(written, "keep_alive") == seconds
