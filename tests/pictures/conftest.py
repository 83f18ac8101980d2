import numpy as np
import pytest

from trimtab import Knobs, Sampler


@pytest.fixture
def import_cache(tmp_path, monkeypatch):
    """Keeps tiny models out of the user's own cache, from which the sampler's kernels are loaded first."""
    Sampler(Knobs(logprobs=1), 8).draw(np.zeros(8, np.float32))
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path / "imports"))
