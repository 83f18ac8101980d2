"""`python -m bench [NAME ...]` runs the named benchmarks, or all of them, each in a process of its own."""

import subprocess
import sys
from pathlib import Path

from bench.report import hardware, watching_the_host

NAMES = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py") if "\ndef main(" in path.read_text())
RUN = "import sys, bench.report, bench.{0}; bench.{0}.main(); sys.exit(1 if bench.report.missed else 0)"

if __name__ == "__main__":
    chosen = sys.argv[1:] or NAMES
    if unknown := sorted(set(chosen) - set(NAMES)):
        sys.exit(f"no benchmark is named {', '.join(unknown)}; there are {', '.join(NAMES)}")
    print(hardware(), flush=True)
    failed = []
    for name in chosen:
        with watching_the_host():
            if subprocess.run([sys.executable, "-c", RUN.format(name)], check=False).returncode:
                failed.append(name)
    if failed:
        sys.exit(f"\nFailed, or missed a target: {', '.join(failed)}")
