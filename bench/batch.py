"""`trimtab batch` against the server's own throughput, after kills, and on ten times the prompts."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import aiohttp

from bench import report, servers

PROMPTS = 200
TOKENS = 16
ROUNDS = 9
CLIENTS = (servers.SLOTS, 2 * servers.SLOTS, PROMPTS)  # The server's own throughput is with the best of these.
MODEL_FLAGS = ["--slots", servers.SLOTS, "--context", servers.CONTEXT, "--threads", servers.THREADS]
HEAD_START = 2 * servers.SLOTS  # Replies before a batch's clock starts, which leaves out the program's start.


def bodies(count, tokens):
    return [
        {"prompt": f"Story {seed}: once upon a time", "seed": seed, "max_tokens": tokens, "ignore_eos": True}
        for seed in range(count)
    ]


def write_input(path, lines):
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return path


def start(source, output, url=None):
    where = ["--server", url] if url else ["--model", servers.model_file(), *MODEL_FLAGS]
    command = [sys.executable, "-m", "trimtab", "batch", source, "--output", output, *where]
    output.touch()
    return subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL)


def wait_for(lines, output, process):
    """Returns how many lines there are, and the time."""
    while (done := output.read_bytes().count(b"\n")) < lines:
        if process.poll() is not None and output.read_bytes().count(b"\n") < lines:
            raise RuntimeError(f"{process.args} ended with {process.returncode}")
        time.sleep(0.05)
    return done, output.stat().st_mtime


def batch_rate(source, output, url=None):
    output.unlink(missing_ok=True)
    with start(source, output, url) as process:
        done, began = wait_for(HEAD_START, output, process)
    return (PROMPTS - done) * TOKENS / (output.stat().st_mtime - began)


async def server_rate(url, lines, clients):
    """With bare clients that each send their next request at once.

    The clock starts at the first request. With many clients the server reads and plans them all early on, so a head
    start would leave that work out, which for a batch is spread over the whole run.
    """
    left = iter(lines)

    async def client(session, bodies):
        for body in bodies:
            async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as reply:
                await reply.read()

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await client(session, lines[-1:])  # So that the server is warm.
        began = time.perf_counter()
        await asyncio.gather(*(client(session, left) for _ in range(clients)))
        return PROMPTS * TOKENS / (time.perf_counter() - began)


def killed_twice(source, output):
    """The second kill is made to fall in mid-line."""
    for lines in (PROMPTS // 3, 2 * PROMPTS // 3):
        with start(source, output) as process:
            wait_for(lines, output, process)
            process.kill()
    os.truncate(output, output.stat().st_size - 100)
    start(source, output).wait()
    return choices_in(output)


def choices_in(output):
    return [json.loads(line)["response"]["body"]["choices"] for line in output.read_bytes().splitlines()]


def peak_megabytes(folder, count):
    source = write_input(folder / f"{count}.jsonl", [body | {"prompt": "A"} for body in bodies(count, 1)])
    process = start(source, folder / f"{count}-out.jsonl")
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise RuntimeError(f"{process.args} ended with {process.returncode}")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def throughput(folder, rounds=ROUNDS):
    lines = bodies(PROMPTS, TOKENS)
    source = write_input(folder / "in.jsonl", lines)
    served = {clients: [] for clients in CLIENTS}
    remote = []
    local = []
    with servers.running(servers.commands(servers.TRIMTAB)[servers.TRIMTAB]) as url:
        for _ in range(rounds):
            for clients, measured in served.items():
                measured.append(asyncio.run(server_rate(url, lines, clients)))
            remote.append(batch_rate(source, folder / "remote.jsonl", url))
            local.append(batch_rate(source, folder / "local.jsonl"))
    own = max(served.values(), key=median)
    rates = {f"the server, {clients} clients": measured for clients, measured in served.items()}
    rates |= {"batch --server": remote, "batch, local": local}
    report.table(f"{PROMPTS} prompts of {TOKENS} tokens", ["", "tokens/s"], [(n, median(r)) for n, r in rates.items()])
    for name, measured in (("batch --server", remote), ("a local batch", local)):
        ratios = [rate / whole for rate, whole in zip(measured, own, strict=True)]
        print(f"- {name}, by round: {report.with_error(ratios)}")
        report.target(f"{name}, as a share of the server's throughput", median(ratios), at_least=0.95)


def resumption(folder):
    """After `throughput`, whose outputs are the unbroken runs."""
    runs = killed_twice(folder / "in.jsonl", folder / "killed.jsonl"), choices_in(folder / "remote.jsonl")
    equal = sum(a == b == c for a, b, c in zip(choices_in(folder / "local.jsonl"), *runs, strict=True))
    report.target("replies that are the same unbroken, served and killed twice", equal, at_least=PROMPTS)


def memory(folder):
    few, many = (peak_megabytes(folder, count) for count in (PROMPTS, 10 * PROMPTS))
    report.table("Peak memory", ["prompts", "MB"], [(PROMPTS, few), (10 * PROMPTS, many)])
    report.target("peak memory for ten times the prompts, as a ratio", many / few, at_most=1.01)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        for measure in (throughput, resumption, memory):
            measure(Path(scratch))
