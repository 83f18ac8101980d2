"""Seconds from a new process to being of use, with the model and the compiled kernels already cached."""

import compileall
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import trimtab
from bench import report, servers
from tests.conftest import SMOL

RUNS = 5


def until_done(*arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def until_serving(command):
    began = time.perf_counter()
    with servers.running(command):
        return time.perf_counter() - began


def main():
    compileall.compile_dir(Path(trimtab.__file__).parent, quiet=1)  # As installing a wheel does.
    trials = {
        "Python alone": (lambda: until_done("-c", ""), None),
        "import trimtab": (lambda: until_done("-c", "import trimtab"), 0.5),
        "trimtab explain": (lambda: until_done("-m", "trimtab", "explain", '{"top_p": 0.9}'), 0.5),
        "trimtab serve": (lambda: until_serving([sys.executable, "-m", "trimtab", "serve", SMOL]), 3),
    }
    for name, command in servers.commands(servers.TRIMTAB, servers.LLAMA).items():
        trials[f"{name}, {servers.SLOTS} slots of {servers.CONTEXT:,}"] = (
            lambda command=command: until_serving(command),
            None,
        )
    seconds = {name: median(trial() for _ in range(RUNS)) for name, (trial, _) in trials.items()}
    report.table("Starting", ["what", "seconds"], list(seconds.items()))
    for name, (_, most) in trials.items():
        if most:
            report.target(f"seconds for {name}", seconds[name], at_most=most)
