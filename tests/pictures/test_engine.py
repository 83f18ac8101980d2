"""Pictures on llama.cpp, with tiny random models of each kind of cache and of picture."""

import logging
import threading

import pytest

import trimtab
from tests.engines import tiny
from tests.pictures.files import noise, part, user
from tests.pictures.tiny import write_projector, write_seeing
from tests.serving import wait_until
from trimtab import GenerationError, ModelError
from trimtab.core.callers import Caller
from trimtab.core.pictures import Picture
from trimtab.local.engines.llamacpp.mtmd import Projector
from trimtab.local.engines.llamacpp.projectors import choose_projector

FAMILIES = {
    "M-RoPE": ("qwen2vl", "qwen2vl_merger"),
    "non-causal, with a window": ("gemma2", "gemma3"),
    "non-causal, with a state": ("lfm2", "gemma3"),
}
WIDE, TALL, OTHER = noise(560, 224), noise(112, 168, seed=1), noise(560, 224, seed=2)  # 160, 24 and 160 cells.
KNOBS = {"seed": 5, "max_tokens": 12, "ignore_eos": True, "logprobs": 0, "repetition_penalty": 1.3}


@pytest.fixture(scope="module")
def qwen_file(tmp_path_factory):
    return write_seeing(tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def qwen(qwen_file):
    with trimtab.load(qwen_file, threads=1) as model:
        yield model


@pytest.fixture
def encoded(monkeypatch):
    """The size of each tile that has been encoded."""
    sizes, encode = [], Projector.encode
    monkeypatch.setattr(Projector, "encode", lambda self, chunk: sizes.append(chunk.cells) or encode(self, chunk))
    return sizes


def scores(result):
    return [(token.id, token.logprob) for token in result.choices[0].tokens]


def cells(model, picture, **options):
    return sum(len(tile.rows) for tile in model.engine.vision.prepare(Picture(picture, "", **options), Caller()).tiles)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_seeded_answer_is_the_same_alone_cached_and_under_load(tmp_path, family):
    path = write_seeing(tmp_path, *FAMILIES[family])
    chats = [
        [user("the rain", WIDE, "and", TALL, "falls")],
        [user("the rain", WIDE, "and", TALL, "falls on the plain " * 8)],
        [user("the rain", WIDE, "on the hills")],
        [user("the rain", OTHER, "and", TALL, "falls")],
        [user("the rain in the north " * 30)],
    ]
    alone = []
    for chat in chats:
        with trimtab.load(path, threads=1, slots=1, draft="off") as model:
            alone.append(scores(model.chat(chat, **KNOBS)))
    assert alone[0] != alone[3]
    with trimtab.load(path, threads=1, slots=3) as model:
        assert [scores(model.chat(chat, **KNOBS)) for chat in chats * 2] == alone * 2
    with trimtab.load(path, threads=2, slots=3) as model:
        assert list(map(scores, model.chat(chats * 2, **KNOBS))) == alone * 2
        model.engine.cells = model.engine.context  # So that requests are paused, and lose their pictures.
        assert list(map(scores, model.chat(chats * 2, **KNOBS, n=2))) == alone * 2


def test_a_second_question_about_a_picture_encodes_nothing(qwen, encoded):
    first = qwen.chat([user(WIDE, "the rain")], max_tokens=1)
    same_start = qwen.chat([user(WIDE, "other hills")], max_tokens=1)
    other_start = qwen.chat([user("other hills", WIDE)], max_tokens=1)
    assert (encoded, first.start.cached_tokens, other_start.start.cached_tokens) == ([160], 0, 0)
    assert same_start.start.cached_tokens > 160
    assert qwen.chat([user(OTHER, "the rain")], max_tokens=1).start.cached_tokens < 160
    assert encoded == [160, 160]


def test_callers_share_no_picture(qwen):
    callers = [Caller(), Caller(), Caller(tenant="a"), Caller(user="b")]
    prepared = [qwen.engine.vision.prepare(Picture(TALL, ""), caller) for caller in callers]
    assert [each is prepared[0] for each in prepared] == [True, True, False, False]


def test_other_requests_go_on_while_a_picture_is_encoded_and_a_cancelled_one_is_given_up(qwen, monkeypatch):
    vision, stop = qwen.engine.vision, threading.Event()

    def endless(projector, chunk):
        while not stop.wait(0.001) and vision._on_node(True) and vision._on_node(False):
            pass

    with monkeypatch.context() as patched:
        patched.setattr(Projector, "encode", endless)
        with qwen.stream_chat([user(WIDE)], max_tokens=1):
            wait_until(lambda: vision._work)
            work = vision._work
            assert len(qwen.complete("the rain", max_tokens=20, ignore_eos=True).choices[0].tokens) == 20
            assert not work.finished
        wait_until(lambda: work.finished)
    assert qwen.chat([user(WIDE)], max_tokens=1).prompt_tokens > 160


def test_a_picture_that_fails_to_encode_fails_only_its_request(qwen, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(Projector, "encode", lambda *_: 1 / 0)
        failing = qwen.stream_chat([user(TALL)], max_tokens=1)
        assert qwen.chat("the rain", max_tokens=3, ignore_eos=True).finish_reason == "length"
        with pytest.raises(GenerationError, match="ZeroDivisionError"):
            failing.result()
    assert qwen.chat([user(TALL)], max_tokens=1).prompt_tokens > 24


def test_low_detail_and_the_cap_shrink_a_picture(qwen_file, qwen):
    large = noise(1120, 560)
    assert (cells(qwen, large), cells(qwen, large, low_detail=True)) == (800, 18 * 9)
    with trimtab.load(qwen_file, threads=1, picture_tokens=50) as capped:
        assert 35 < cells(capped, large) <= 50
        assert cells(capped, TALL) == 24
        assert capped.system_fingerprint != qwen.system_fingerprint


@pytest.mark.parametrize("size", [(1, 1), (3000, 1), (2, 3000)])
def test_a_picture_may_have_any_shape(qwen, size):
    assert qwen.chat([user(part(noise(*size), detail="low"))], max_tokens=1).prompt_tokens > 8


def test_a_picture_counts_against_the_context(qwen):
    with pytest.raises(trimtab.RequestError, match=r"the prompt is 16\d\d tokens, which leaves no room"):
        qwen.chat([user(noise(1120, 1120))])


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("mmproj-model-f16.gguf m-4b-Q8_0.gguf", "mmproj-model-f16.gguf"),
        ("mmproj-F32.gguf mmproj-BF16.gguf mmproj-F16.gguf m-4b-UD-Q4_K_XL.gguf", "mmproj-F16.gguf"),
        ("m-4b.mmproj-Q8_0.gguf mmproj-n-4b-f16.gguf n-4b-Q8_0.gguf", "m-4b.mmproj-Q8_0.gguf"),
        ("mmproj-F16.gguf n-4b-Q8_0.gguf", None),
        ("mmproj-m-vl-4b-f16.gguf", None),
    ],
)
def test_only_a_models_own_projector_is_taken_from_its_folder(names, chosen):
    model = "m-4b-Q4_K_M.gguf"
    assert choose_projector([model, *names.split()], model, is_repository=False) == chosen


def test_a_projector_can_be_named_or_turned_off(tmp_path, qwen_file):
    elsewhere = write_projector(tmp_path / "eyes.gguf", "gemma3")
    with trimtab.load(qwen_file, threads=1, projector=elsewhere) as model:
        assert cells(model, TALL) == 196
    with trimtab.load(qwen_file, threads=1, projector="off") as model:
        assert not model.sees


def test_a_projector_that_does_not_fit_is_an_error_only_if_it_was_named(tmp_path, caplog):
    wider = tiny.write_gguf(tmp_path, "llama")
    projector = write_projector(tmp_path / "mmproj-F32.gguf", "gemma3")
    with caplog.at_level(logging.WARNING), trimtab.load(wider, threads=1) as model:
        assert not model.sees
    assert "text only: llama.cpp cannot load the projector" in caplog.text
    with pytest.raises(ModelError, match="mismatch between text model"):
        trimtab.load(wider, threads=1, projector=projector)
