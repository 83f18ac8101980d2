"""The life of a model and of its streams."""

import gc
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

import trimtab
from tests.generation.conftest import HI, eventually
from tests.scripted import scripted_model
from trimtab import GenerationError, KnobError, Knobs, RequestError, TrimtabWarning
from trimtab.errors import UnavailableError

ROOT = Path(__file__).parents[2]
ALIASES = Knobs(max_tokens=9, max_new_tokens=1)


def test_a_closed_model_fails_what_is_unfinished_and_refuses_more(scripted):
    model = scripted(None, slots=1)
    model.engine.delay = 0.01
    streams = [model.stream_complete(">") for _ in range(2)]
    model.close()
    for call in (streams[0].result, lambda: list(streams[1]), lambda: model.chat(HI)):
        with pytest.raises(UnavailableError):
            call()
    assert model.engine.closed


def test_closing_a_stream_ends_its_loop_and_its_work(scripted):
    model = scripted(None)
    model.engine.delay = 0.01
    stream = model.stream_complete(">")
    assert len([stream.close() for _ in stream]) == 1
    with pytest.raises(GenerationError, match="closed"):
        stream.result()
    eventually(lambda: not len(model.worker.scheduler.running))
    assert model.engine.evaluated("decode") < 1000


def test_a_finished_stream_keeps_its_result(scripted):
    with scripted().stream_complete(">") as stream:
        assert [delta.text for delta in stream] == ["Hello", " there"]
    assert (stream.result().text, stream.result().seed) == ("Hello there", stream.seed)


def test_dropping_a_stream_cancels_it(scripted):
    model = scripted(None, slots=1)
    with model.engine.held():
        model.stream_complete("dropped")
    model.complete("kept", Knobs(max_tokens=1))
    assert model.engine.evaluated("decode") == 0


def test_a_dropped_model_is_freed_but_not_before_its_streams():
    model = scripted_model()
    engine = weakref.ref(model.engine)
    with model.engine.held():
        stream = model.stream_complete(">")
        del model
    assert stream.result().text == "Hello there"
    del stream
    eventually(lambda: gc.collect() >= 0 and engine() is None)


@pytest.mark.usefixtures("smol")  # So that the files are at hand.
def test_a_program_may_exit_while_its_model_is_generating(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    program = (
        "import trimtab; from tests.conftest import SMOL\n"
        "stream = trimtab.load(SMOL, threads=1, context=512).stream_complete('a', trimtab.Knobs(ignore_eos=True))\n"
        "next(stream)"
    )
    ended = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_requests_and_events_import_no_numerics():
    program = "import sys, trimtab.core.request, trimtab.core.events\nprint({'numpy', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize("method", ["complete", "stream_complete"])
def test_warnings_point_at_the_caller(scripted, method):
    with pytest.warns(TrimtabWarning, match="max_tokens=9") as caught:
        reply = getattr(scripted(), method)(">", ALIASES)
    assert [(str(warning.message), warning.filename) for warning in caught] == [(reply.warnings[0], __file__)]


def test_a_strict_model_refuses_what_would_warn(scripted):
    with pytest.raises(RequestError, match=r"max_tokens=9.*strict"):
        scripted(strict=True).complete(">", ALIASES)


def test_a_template_variable_that_does_nothing_is_named(scripted):
    with pytest.warns(TrimtabWarning, match="'role'"):
        scripted().chat(HI, variables={"role": 1})


def test_bad_arguments_reach_no_engine(scripted):
    model = scripted(infill=True)
    with pytest.raises(TypeError, match="Knobs"):
        model.complete(">", {"temperature": 0})
    with pytest.raises(KnobError, match="logit_bias"):
        model.complete(">", Knobs(logit_bias={9999: 1}))
    with pytest.raises(RequestError, match="variables"):
        model.chat(HI, variables=["a"])
    with pytest.raises(RequestError, match="files"):
        model.infill("a", "b", files=["a.py"])
    with pytest.raises(RequestError, match="no chat template"):
        scripted(chat_template=None).chat(HI)
    assert model.engine.calls == []


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"slots": 0}, "slots"),
        ({"preset": "nothing"}, "nothing"),
        ({"infill_template": "nothing"}, "star_coder"),
        ({"chat_template": "chat.jinja"}, "text of a Jinja template"),
        ({"chat_template": "{% for m in messages %}"}, "chat template failed"),
        ({"reasoning_markers": "<>"}, "two strings"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_looked_for(tmp_path, option, message):
    with pytest.raises(RequestError, match=message):
        trimtab.load(tmp_path / "missing.gguf", **option)
