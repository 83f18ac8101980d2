"""How often one seed gives the same text from both engines in float32."""

from concurrent.futures import ThreadPoolExecutor

import trimtab
from bench import report
from tests.conftest import SMOL

PROMPTS = ["Rain falls on", "def merge(left, right):", "The causes of the war were", "Dear Ann,\n\nThank you for"]
SETTINGS = {"temperature 1": {}, "temperature 0.8, top-p 0.95": {"temperature": 0.8, "top_p": 0.95}}
GENERATIONS, TOKENS, SLOTS = 32, 32, 8


def texts(model, knobs):
    def write(seed):
        return model.complete(PROMPTS[seed % len(PROMPTS)], knobs.replace(seed=seed)).text

    with ThreadPoolExecutor(SLOTS) as pool:
        return list(pool.map(write, range(GENERATIONS)))


def main():
    written = {name: [] for name in SETTINGS}
    for engine in ("llamacpp", "transformers"):
        with trimtab.load(SMOL, engine=engine, dtype="float32", slots=SLOTS, context=64) as model:
            for name, knobs in SETTINGS.items():
                written[name].append(texts(model, trimtab.Knobs(max_tokens=TOKENS, min_tokens=TOKENS, **knobs)))
    same = {name: sum(map(str.__eq__, *pair)) for name, pair in written.items()}
    rows = [[name, GENERATIONS, count] for name, count in same.items()]
    report.table(f"Both engines in float32, {TOKENS} tokens from one seed", ["knobs", "generations", "the same"], rows)
    report.target("% the same", 100 * sum(same.values()) / (GENERATIONS * len(SETTINGS)), at_least=90)
