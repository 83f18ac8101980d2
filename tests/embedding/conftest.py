import pytest

import trimtab
from tests.embedding.reference import MINILM


@pytest.fixture(scope="session")
def minilm():
    with trimtab.load_embedder(MINILM, threads=1) as embedder:
        yield embedder
