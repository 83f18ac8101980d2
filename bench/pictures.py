"""The time to a picture's first token beside llama-server, and how long a stream pauses meanwhile."""

import json
import threading
import time
import urllib.request
from contextlib import ExitStack
from itertools import pairwise
from statistics import median

from bench.client import in_turn, timed
from bench.report import table, target
from bench.servers import LLAMA, TRIMTAB, commands, running
from tests.pictures.files import noise, user
from tests.pictures.test_real_model import SMOL_VLM
from trimtab.local.engines.llamacpp.projectors import projector_for
from trimtab.local.engines.llamacpp.sources import gguf_for
from trimtab.local.engines.protocol import EngineOptions

SIZE = (1280, 720)  # It is cut into 13 tiles.
ROUNDS = 3


def first_token(url, *parts):
    return timed(url, [{"messages": [user(*parts)], "max_tokens": 4, "temperature": 0}]).first_seconds


def longest_pause(url, picture):
    """Of a stream that is under way when another request brings the picture."""
    body = {"prompt": "Once upon a time", "max_tokens": 1900, "ignore_eos": True, "stream": True}
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    asking = threading.Thread(target=first_token, args=(url, picture, "What is this?"))
    with urllib.request.urlopen(request) as stream:
        stream.readline()
        moments = [time.perf_counter()]
        asking.start()
        while asking.is_alive() and stream.readline():
            moments.append(time.perf_counter())
    asking.join()
    return max(later - earlier for earlier, later in pairwise(moments))


def main(size=SIZE, rounds=ROUNDS):
    projector = projector_for(SMOL_VLM, EngineOptions())
    flags = {TRIMTAB: ["--projector", projector], LLAMA: ["--mmproj", projector]}
    servers = commands(TRIMTAB, LLAMA, model=gguf_for(SMOL_VLM)[0], slots=2)
    seconds = {name: [] for name in servers}
    with ExitStack() as stack:
        urls = {name: stack.enter_context(running([*command, *flags[name]])) for name, command in servers.items()}
        for number in range(rounds):
            for name in in_turn(urls, number):
                seconds[name].append(first_token(urls[name], noise(*size, seed=number), "What is this?"))
        pauses = {name: longest_pause(url, noise(*size, seed=rounds)) for name, url in urls.items()}
    rows = [[name, median(seconds[name]), pauses[name]] for name in servers]
    table(
        f"A picture of {size[0]}×{size[1]}, SmolVLM-256M",
        ["Server", "First token, s", "A stream's longest pause, s"],
        rows,
    )
    if LLAMA in servers:
        target(
            "a picture's first token, over llama-server's", median(seconds[TRIMTAB]) / median(seconds[LLAMA]), at_most=1
        )
