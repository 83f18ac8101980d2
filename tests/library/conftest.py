import pytest

from tests.scripted import scripted_model


@pytest.fixture
def model():
    with scripted_model(infill=True) as opened:
        yield opened
