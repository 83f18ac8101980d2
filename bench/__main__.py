"""`python -m bench [NAME ...]` runs the named benchmarks, or all of them, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

from bench.report import hardware

NAMES = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py") if "\ndef main(" in path.read_text())

if __name__ == "__main__":
    chosen = sys.argv[1:] or NAMES
    if unknown := sorted(set(chosen) - set(NAMES)):
        sys.exit(f"no benchmark is named {', '.join(unknown)}; there are {', '.join(NAMES)}")
    print(hardware(), flush=True)
    commands = [[sys.executable, "-c", f"from bench.{name} import main; main()"] for name in chosen]
    sys.exit(any([subprocess.run(command, check=False).returncode for command in commands]))  # noqa: C419
