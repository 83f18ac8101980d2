import sys

import pytest

from trimtab import ModelError, load, load_embedder


@pytest.mark.parametrize("opening", [load, load_embedder])
def test_without_either_extra_the_error_names_both(opening, tmp_path, monkeypatch):
    for module in ("llamacpp.engine", "transformers.engine", "embedding.llamacpp", "embedding.transformers"):
        monkeypatch.setitem(sys.modules, f"trimtab.local.engines.{module}", None)
    with pytest.raises(ModelError, match=r"no engine can run .*\nllama\.cpp: .*\ntransformers: "):
        opening(tmp_path)
