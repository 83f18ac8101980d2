"""What feeding forced tokens in one step saves, on a record with fixed keys."""

import time
from contextlib import nullcontext
from unittest.mock import patch

import trimtab
from bench import report
from tests.conftest import SMOL

FIELDS = {
    "first_name": {"type": "string", "maxLength": 12},
    "last_name": {"type": "string", "maxLength": 12},
    "year_of_birth": {"type": "integer", "minimum": 1900, "maximum": 2020},
    "country_of_residence": {"enum": ["Norway", "Peru", "Japan"]},
    "is_subscribed_to_newsletter": {"type": "boolean"},
    "number_of_orders": {"type": "integer", "minimum": 0, "maximum": 99},
}
RECORD = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
ASK = [{"role": "user", "content": "Invent a customer, as JSON."}]
SEEDS = range(8)


def write_record(model, seed, forcing):
    with nullcontext() if forcing else patch.object(trimtab.Sampler, "forced_tokens", return_value=[]):
        began = time.perf_counter()
        result = model.chat(ASK, trimtab.Knobs(json_schema=RECORD, seed=seed))
        seconds = time.perf_counter() - began
    assert result.finish_reason == "stop"
    return seconds, result.output_tokens


def main():
    with trimtab.load(SMOL, context=512, draft="off") as model:
        write_record(model, 0, True)  # Compiles the schema, and caches the prompt.
        runs = [{forcing: write_record(model, seed, forcing) for forcing in (False, True)} for seed in SEEDS]
    seconds, tokens = ({mode: sum(run[mode][part] for run in runs) for mode in (False, True)} for part in (0, 1))
    rows = [
        [name, 1000 * seconds[mode] / len(runs), tokens[mode] / len(runs), tokens[mode] / seconds[mode]]
        for name, mode in (("one at a time", False), ("in one step", True))
    ]
    report.table("A record with six fixed keys", ["forced tokens", "ms a record", "tokens", "tokens/s"], rows)
    report.target("speed with forced tokens, over that without", seconds[False] / seconds[True], at_least=1.5)
