"""What drafts gain on SmolLM2-1.7B in Q4_K_M, beside llama-server with and without its n-gram drafts.

A rate counts the tokens after the first, and for four clients all of them from the start.
"""

import tomllib
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean

from bench import report, servers
from bench.client import in_turn, timed
from bench.end_to_end import DEFAULTS
from bench.models import SMOL_1_7B, trained_model
from bench.servers import LLAMA, NO_DRAFTS, TRIMTAB

WORK = tomllib.loads(Path(__file__).with_name("draft_work.toml").read_text("utf-8"))
FIELDS = ("full_name", "job_title", "organisation", "city", "email_address", "subject")
CONTACT = {"type": "object", "properties": {field: {"type": "string"} for field in FIELDS}}
CONTACT |= {"required": FIELDS, "additionalProperties": False}
WITH_MODEL = "Trimtab --draft 135M"
# Its own recommendation, and shorter matches and drafts, which suit a CPU.
NGRAMS = {
    "ngram-mod": ["--spec-default"],
    "ngram-simple 3, 7": [
        "--spec-type",
        "ngram-simple",
        "--spec-ngram-simple-size-n",
        3,
        "--spec-ngram-simple-size-m",
        7,
    ],
    "ngram-simple 4, 15": [
        "--spec-type",
        "ngram-simple",
        "--spec-ngram-simple-size-n",
        4,
        "--spec-ngram-simple-size-m",
        15,
    ],
}
REWRITING, PREDICTION, EXTRACTION = "rewriting code", "a prediction", "extraction under a schema"
PROSE, BUSY = "prose", "prose, four clients"


def chat(text, max_tokens, **more):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens, "seed": 1, **DEFAULTS, **more}


def edit(ask, text, **more):
    """At a low temperature, as editors ask."""
    request = f"```\n{text}```\n{ask} Change nothing else, and add no comments. Reply with the whole code."
    return chat(request, 96, temperature=0.2, **more)


def rounds_of_work():
    """For each kind of work, its rounds of bodies that are sent together."""
    contact = {"type": "json_schema", "json_schema": {"name": "contact", "schema": CONTACT}}
    prose = WORK["prose"]
    return {
        REWRITING: [[edit(**each)] for each in WORK["rewrites"]],
        PREDICTION: [
            [edit(**each, prediction={"type": "content", "content": each["text"]})] for each in WORK["predictions"]
        ],
        EXTRACTION: [
            [chat(f"{note}\n\nExtract the contact as JSON.", 96, response_format=contact)] for note in WORK["notes"]
        ],
        PROSE: [[chat(text, 48)] for text in prose],
        # Its target leaves 3%, and single rounds differ by more than 10%.
        BUSY: [[chat(text, 48, seed=first + 2) for text in (prose * 4)[first : first + 4]] for first in range(20)],
    }


def all_commands():
    commands = servers.commands(TRIMTAB, NO_DRAFTS, LLAMA, model=trained_model(SMOL_1_7B), slots=4, context=256)
    commands[WITH_MODEL] = [*commands[TRIMTAB], "--draft", servers.model_file()]
    if LLAMA in commands:
        commands |= {name: [*commands[LLAMA], *flags] for name, flags in NGRAMS.items()}
    return commands


def measure():
    """The geometric mean of the rates, by kind of work and server, and how many texts drafts changed."""
    rates, changed = defaultdict(list), 0
    with ExitStack() as stack:
        urls = {name: stack.enter_context(servers.running(command)) for name, command in all_commands().items()}
        for url in urls.values():
            timed(url, [chat("Hello.", 8)])
        for kind, rounds in rounds_of_work().items():
            names = [name for name in urls if name not in NGRAMS or kind not in (PROSE, BUSY)]
            for number, bodies in enumerate(rounds):
                results = {name: timed(urls[name], bodies) for name in in_turn(names, number)}
                for name, result in results.items():
                    rates[kind, name].append(result.rate if kind == BUSY else result.decode_rate)
                changed += sum(results[name].texts != results[NO_DRAFTS].texts for name in (TRIMTAB, WITH_MODEL))
    return {key: geometric_mean(values) for key, values in rates.items()}, changed


def main():
    rates, changed = measure()
    names = [NO_DRAFTS, TRIMTAB, WITH_MODEL, LLAMA, *NGRAMS]
    rows = [[kind, *(rates.get((kind, name)) for name in names)] for kind in rounds_of_work()]
    report.table("Tokens a second", ["work", *names], rows)
    report.target("rounds in which drafts changed a text", changed, at_most=0)
    for kind, least in ((REWRITING, 2), (PREDICTION, 2), (PROSE, 0.97), (BUSY, 0.97)):
        report.target(f"{kind}, over drafts off", rates[kind, TRIMTAB] / rates[kind, NO_DRAFTS], at_least=least)
    if (PROSE, LLAMA) in rates:
        for kind in (REWRITING, PREDICTION):
            best = max(rates[kind, name] for name in (LLAMA, *NGRAMS))
            report.target(f"{kind}, over {LLAMA}'s best", rates[kind, TRIMTAB] / best, at_least=1)
        report.target(
            f"{EXTRACTION}, over {LLAMA}", rates[EXTRACTION, TRIMTAB] / rates[EXTRACTION, LLAMA], at_least=1.5
        )
