import threading
from contextlib import ExitStack

import pytest

from tests.scripted import scripted_model
from tests.text.families import FAMILIES

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def scripted():
    """`scripted_model`, closed after the test, which also checks that its engine was driven lawfully."""
    with ExitStack() as stack:
        yield lambda *reply, **options: stack.enter_context(scripted_model(*reply, **options))


@pytest.fixture
def family(scripted):
    def load(name, markers="control", more="", **options):
        source = FAMILIES[name].template + more
        return scripted(
            None, chat_template=source, tokenizer=FAMILIES[name].tokenizer(markers), context=4096, **options
        )

    return load


def together(model, *starts):
    """Streams that the scheduler admits in one step, since they arrive while it is held up."""
    with model.engine.held():
        blocker = model.stream_complete("wait")
        assert model.engine.waiting.wait(30)
        blocker.close()
        streams = [start() for start in starts]
        model.engine.calls.clear()
    return streams


def eventually(condition):
    pause = threading.Event()
    assert any(condition() or pause.wait(0.005) for _ in range(6000))
