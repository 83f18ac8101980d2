"""Codex, Claude Code and opencode, set up as the docs say. The model is scripted, and has a token for each byte."""

import base64
import json
import logging
import re
import time
from contextlib import ExitStack, contextmanager

import pytest

from tests.clients.coding_agents import ClaudeCode, Codex, Opencode
from tests.scripted import scripted_model
from tests.serving import serve
from tests.text.families import FAMILIES
from trimtab import GenerationError
from trimtab.local.slots import common_length
from trimtab.server import stream_writer
from trimtab.server.limits import Limits
from trimtab.server.local import LocalBackend
from trimtab.server.opening import pool_of
from trimtab.server.specs import ModelSpec

pytestmark = pytest.mark.peers
RED_PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"


class Script:
    """The model makes its `calls` in turn, and then says "Done". `plans` are those of the requests with tools."""

    def __init__(self, model):
        self.calls, self.plans, self.warnings = [], [], []
        self.engine, self.planner = model.engine, model.planner
        self._plan = model.planner.plan
        model.planner.plan = self._recording
        model.engine.reply = self._reply

    def text(self, index):
        return self.engine.tokenizer.decode(self.plans[index].prompt)

    def assert_each_turn_extends_the_last(self):
        for before, after in zip(self.plans, self.plans[1:], strict=False):
            assert common_length(before.prompt, after.prompt) > 0.97 * len(before.prompt)

    def _recording(self, request):
        plan = self._plan(request)
        self.warnings += plan.warnings
        if plan.tools:
            self.plans.append(plan)
        return plan

    def _reply(self, text):
        if not self.plans or not text.startswith(self.text(-1)):  # Such as a request for a title.
            return "Done"
        answered = sum(message["role"] == "tool" for message in self.plans[-1].request.prompt.messages)
        if answered >= len(self.calls):
            return "Done"
        name, arguments = self.calls[answered]
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(params=[Codex, ClaudeCode, Opencode])
def kind(request):
    return request.param


def roomy_model(name="local"):
    return scripted_model(
        name=name, context=200_000, chunk=8192, draft="off", chat_template=FAMILIES["hermes"].template
    )


@pytest.fixture
def started(kind, tmp_path):
    def start(name="local"):
        model = stack.enter_context(roomy_model(name))
        return kind(tmp_path, stack.enter_context(serve(model))), Script(model)

    with ExitStack() as stack:
        yield start


def assert_done(done):
    assert (done.returncode, "Done" in done.stdout) == (0, True), done.stdout + done.stderr


def test_a_tool_loop_and_a_second_turn_with_pings_and_no_warning(started, monkeypatch):
    monkeypatch.setattr(stream_writer, "PING_SECONDS", 0.005)
    agent, script = started()
    (agent.work / "notes.txt").write_text("The key is under the fern.")
    script.calls = [agent.run("cat notes.txt")]
    assert_done(agent.ask("Read my notes."))
    assert_done(agent.ask("And where is the spade?", again=True))
    for text in ("Read my notes.", "under the fern", "where is the spade"):
        assert text in script.text(-1)[-20_000:]
    script.assert_each_turn_extends_the_last()
    assert script.warnings == []


def test_a_tool_from_an_mcp_server_keeps_the_prefix(started):
    agent, script = started()
    script.calls = agent.add_weather()
    assert_done(agent.ask("Will it rain?"))
    assert "Sleet until noon." in script.text(-1)
    script.assert_each_turn_extends_the_last()
    assert script.warnings == []


@pytest.mark.parametrize("kind", [Codex])
def test_so_does_one_that_codex_searches_for(started):
    agent, script = started(Codex.SEARCHING_MODEL)
    agent.settings.write_text(agent.settings.read_text().replace('"local"', f'"{Codex.SEARCHING_MODEL}"'))
    script.calls = [("tool_search", {"query": "weather"}), *agent.add_weather()]
    assert_done(agent.ask("Will it rain?"))
    assert ("mcp__sky__weather" in script.text(0), "mcp__sky__weather" in script.text(1)) == (False, True)
    assert "Sleet until noon." in script.text(-1)
    script.assert_each_turn_extends_the_last()
    assert not any("search" in warning for warning in script.warnings)  # Under this name it asks for extras too.


def test_pings_outlast_its_timers_while_the_model_loads_and_reads_the_prompt(kind, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(stream_writer, "PING_SECONDS", 0.2)
    wait = 1.3 * kind.SHORTEST_TIMER

    @contextmanager
    def slowly_opened(spec, engine_thread):
        with roomy_model() as model:
            waits = [wait]
            model.engine.fault = lambda call: time.sleep(waits.pop()) if waits else None
            Script(model)
            time.sleep(wait)
            yield LocalBackend(model, Limits())

    with pool_of([ModelSpec("local", "")], slowly_opened, 1, 300, Limits()) as pool, serve(pool) as url:
        agent = kind(tmp_path, url)
        agent.hang_up_after(kind.SHORTEST_TIMER)
        assert_done(agent.ask("Hi"))
    assert " 499 " not in caplog.text


def test_a_picture_in_a_result_does_not_end_the_conversation(started):
    agent, script = started()
    picture = agent.work / "red.png"
    picture.write_bytes(base64.b64decode(RED_PIXEL))
    script.calls = [agent.show(picture)]
    assert_done(agent.ask("Look at it."))
    assert_done(agent.ask("Go on.", again=True))
    assert "Go on." in script.text(-1)
    # opencode sends no picture to a model that its settings do not say can see.
    assert bool(script.warnings) != ("does not support image input" in script.text(-1))


def test_a_failure_in_mid_stream_is_never_taken_for_a_reply(started):
    agent, script = started()
    faults = [GenerationError("the kettle boiled over")]
    script.engine.fault = lambda call: call.tokens == (ord("o"),) and script.plans and faults and faults.pop()
    done = agent.ask("Hi")
    assert not faults
    assert "Done" in done.stdout or "the kettle boiled over" in done.stdout + done.stderr, done.stdout + done.stderr


def test_a_full_context_is_compacted_or_named(started, caplog):
    caplog.set_level(logging.INFO)
    agent, script = started()
    assert_done(agent.ask("Remember this. " * 400))
    script.planner.context = len(script.plans[-1].prompt)
    done = agent.ask("Go on.", again=True)
    assert "context_length_exceeded" in caplog.text
    said = done.stdout + done.stderr
    assert "Done" in done.stdout or re.search("context window|Prompt is too long", said), said
