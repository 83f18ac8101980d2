import subprocess
import sys

import pytest

# Ctrl-C comes just as a module is first imported.
PROGRAM = """
import signal, sys

module, *arguments = sys.argv[1:]

def interrupt(event, details):
    if event == "import" and details[0] == module:
        signal.raise_signal(signal.SIGINT)

sys.addaudithook(interrupt)
from trimtab.cli import main
main(arguments)
"""


@pytest.mark.parametrize(
    ("module", "arguments"),
    [
        ("typer", ["--version"]),
        ("trimtab.cli.flags", ["--help"]),
        ("numpy", ["run", "absent.gguf", "Hi"]),
        ("uvicorn", ["serve", "--port", "0", "absent.gguf"]),
    ],
)
def test_ctrl_c_during_the_imports_exits_quietly(module, arguments):
    ran = subprocess.run([sys.executable, "-c", PROGRAM, module, *arguments], capture_output=True, text=True)
    assert (ran.returncode, ran.stderr.strip()) == (130, "")
