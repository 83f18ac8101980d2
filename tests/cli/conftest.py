import io
import sys
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from trimtab.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def trimtab_command(capsys, monkeypatch):
    def command(*arguments, stdin=b""):
        """`stdin` is piped, or None for a terminal."""
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(stdin), isatty=lambda: stdin is None))
        with pytest.raises(SystemExit) as leaving:
            main(list(map(str, arguments)))
        return Outcome(leaving.value.code, *capsys.readouterr())

    return command
