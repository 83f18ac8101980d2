import sys

import pytest
import trimtab_engine

from trimtab import ModelError, load, load_embedder


@pytest.mark.parametrize("opening", [load, load_embedder])
def test_without_either_engine_the_error_names_both(opening, tmp_path, monkeypatch):
    monkeypatch.setattr(trimtab_engine, "NAME", "")
    for module in ("llamacpp.engine", "llamacpp.library", "llamacpp.offload", "llamacpp.cards", "embedding.llamacpp"):
        monkeypatch.delitem(sys.modules, f"trimtab.local.engines.{module}", raising=False)
    monkeypatch.delattr("trimtab.local.engines.llamacpp.offload", raising=False)
    for module in ("transformers.engine", "embedding.transformers"):
        monkeypatch.setitem(sys.modules, f"trimtab.local.engines.{module}", None)
    with pytest.raises(ModelError, match=r"no engine can run .*\nllama\.cpp: .*\ntransformers: "):
        opening(tmp_path)
