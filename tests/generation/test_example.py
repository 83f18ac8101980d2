import re
import runpy
import sys
from pathlib import Path


def test_two_models_take_one_set_of_knobs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["two_models.py"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/two_models.py"), run_name="__main__")
    assert re.fullmatch(r"The (oak|pine|willow) is a tree that [^.]+\.?\n", capsys.readouterr().out)
