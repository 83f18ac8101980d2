"""Whether token healing and `stop_at_suffix` help an editor, on lines cut out of Python's own library."""

import random
import sysconfig
from pathlib import Path

import trimtab
from bench.models import GRANITE, trained_model
from bench.report import table

MODULES = ("argparse", "calendar", "configparser", "difflib", "ftplib", "gzip", "pprint", "shutil", "tarfile", "uuid")
CURSORS = 120
LINES_BEFORE = 14
LINES_AFTER = 6
SETTINGS = {
    "neither": {},
    "`token_healing`": {"token_healing": True},
    "`stop_at_suffix`": {"stop_at_suffix": True},
    "both": {"token_healing": True, "stop_at_suffix": True},
}


def gaps(count):
    """Prefix, middle and suffix. The middle runs from a random character of a line of code to that line's end."""
    chance = random.Random(0)
    folder = Path(sysconfig.get_path("stdlib"))
    sources = [(folder / f"{name}.py").read_text(encoding="utf-8").splitlines(keepends=True) for name in MODULES]
    while count:
        lines = chance.choice(sources)
        place = chance.randrange(LINES_BEFORE, len(lines) - LINES_AFTER)
        line = lines[place].rstrip()
        code = line.lstrip()
        if len(code) >= 12 and not code.startswith("#") and ("(" in code or " = " in code):
            cursor = chance.randrange(len(line) - len(code), len(line) - 1)
            before = "".join(lines[place - LINES_BEFORE : place])
            yield before + line[:cursor], line[cursor:], "\n" + "".join(lines[place + 1 : place + 1 + LINES_AFTER])
            count -= 1


def replies_to(cases):
    """For each case, the reply under each of the settings."""
    knobs = trimtab.Knobs(temperature=0, max_tokens=32)
    with trimtab.load(trained_model(GRANITE, "Q8_0"), context=1024, threads=1, draft="off") as model:
        for prefix, _, suffix in cases:
            streams = {name: model.stream_infill(prefix, suffix, knobs, **more) for name, more in SETTINGS.items()}
            yield {name: stream.result() for name, stream in streams.items()}


def report(cases, results):
    def share(hits):
        return f"{100 * sum(hits) / len(hits):.0f}%"

    in_word = [prefix[-1].isalnum() and middle[0].isalnum() for prefix, middle, _ in cases]
    rows = []
    for name in SETTINGS:
        replies = [result[name] for result in results]
        pairs = [(reply.text, middle) for reply, (_, middle, _) in zip(replies, cases, strict=True)]
        first_line = [text.partition("\n")[0].rstrip() == middle for text, middle in pairs]
        rows.append(
            [
                name,
                share([text.rstrip() == middle for text, middle in pairs]),
                share(first_line),
                share([hit for hit, inside in zip(first_line, in_word, strict=True) if inside]),
                sum(reply.output_tokens for reply in replies) / len(cases),
            ]
        )
    header = ["Knobs", "All of it right", "First line right", f"The same, inside a word ({sum(in_word)})", "Tokens"]
    table(f"Infill at {len(cases)} random cursors, Granite 4.0 350M", header, rows)


def main():
    cases = list(gaps(CURSORS))
    report(cases, list(replies_to(cases)))
