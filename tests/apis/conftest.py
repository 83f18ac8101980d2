from contextlib import contextmanager

import pytest

from tests.apis.wire import Wire
from tests.scripted import THINKING_CHATML, scripted_model
from tests.serving import serve


@contextmanager
def wired(**options):
    with scripted_model(**options) as model, serve(model) as url, Wire(url) as wire:
        wire.engine, wire.tokenizer = model.engine, model.tokenizer
        yield wire


@pytest.fixture(scope="package")
def _shared_wire():
    with wired(infill=True, context=512) as wire:
        yield wire


@pytest.fixture
def wire(_shared_wire):
    """A server of a scripted model that can fill in, and says "Hello there" until told otherwise."""
    _shared_wire.engine.reply, _shared_wire.engine.fault = "Hello there", None
    return _shared_wire


@pytest.fixture(scope="package")
def thinker():
    with wired(reply=["<think>", "Hm", "</think>", "Yes"], chat_template=THINKING_CHATML) as wire:
        yield wire


@pytest.fixture(scope="package")
def real(smol_url):
    with Wire(smol_url) as wire:
        yield wire
