"""lm-eval scores a multiple-choice task through the server as it does through transformers."""

import importlib.util
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import trimtab
from tests.conftest import SMOL
from tests.serving import serve

pytestmark = [
    pytest.mark.sweep,
    pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="needs lm-eval[api] and accelerate"),
]
QUESTIONS = {
    "The capital of Italy is": ["Rome", "Oslo", "a kettle"],
    "Water freezes into": ["ice", "sand", "warm soup"],
    "A week has seven": ["days", "months", "left shoes"],
    "Bees make": ["honey", "concrete", "telephones"],
    "The opposite of tall is": ["short", "blue", "Thursday"],
    "Two plus two equals": ["four", "nine", "thirty-one"],
    "At night the sky is": ["dark", "edible", "made of wool"],
    "Fish live in": ["water", "trees", "filing cabinets"],
    "Der Hund trinkt": ["Wasser", "Größe", "語"],
    "A triangle has three": ["sides", "wheels", "opinions"],
}


def scores(folder, backend, arguments):
    """The log likelihood of each choice, and the accuracy."""
    output = folder / f"{backend}-{len(list(folder.iterdir()))}"
    command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", arguments, "--device", "cpu"]
    command += ["--tasks", "facts", "--include_path", folder, "--log_samples", "--output_path", output]
    variables = os.environ | {"HF_DATASETS_CACHE": str(folder / "cache"), "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr[-3000:]
    samples = [json.loads(line) for line in next(output.rglob("samples_*")).read_text().splitlines()]
    samples.sort(key=lambda sample: sample["doc_id"])
    likelihoods = [[float(choice[0]) for choice in sample["filtered_resps"]] for sample in samples]
    return np.array(likelihoods), np.mean([sample["acc"] for sample in samples])


def test_local_completions_agrees_with_transformers(smol_url, tmp_path):
    data = tmp_path / "facts.jsonl"
    data.write_text("\n".join(json.dumps({"q": q, "choices": choices, "gold": 0}) for q, choices in QUESTIONS.items()))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "facts.yaml").write_text(json.dumps(task))
    expected, accuracy = scores(tmp_path, "hf", f"pretrained={SMOL},dtype=float32")
    with trimtab.load(SMOL, engine="transformers", dtype="float32", threads=1) as model, serve(model) as exact_url:
        # With 8-bit weights the error grows with the number of tokens in a choice. With the same weights there is none.
        for url, tokenizer, atol, rtol in ((smol_url, "huggingface", 0.25, 0.02), (exact_url, "remote", 0.001, 0)):
            arguments = f"model={SMOL},base_url={url}/v1/completions,tokenizer_backend={tokenizer}"
            served, served_accuracy = scores(tmp_path, "local-completions", arguments)
            gap = np.abs(served - expected)
            print(f"{tokenizer}: accuracy {served_accuracy} and {accuracy}; gap {gap.mean():.5f} to {gap.max():.5f}")
            np.testing.assert_allclose(served, expected, atol=atol, rtol=rtol)
            assert served_accuracy == accuracy
