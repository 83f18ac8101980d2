"""The real model, beside llama.cpp's own programs and Ollama. `-s` shows the figures."""

import json
import re
import subprocess
from collections import Counter
from functools import cache
from pathlib import Path

import httpx
import numpy as np
import pytest

import trimtab
from tests.audit.prompts import prompts
from tests.batch.stand_in import stand_in
from tests.conftest import SMOL
from tests.gateway.peers import KEY, MODEL, _installed, llama_server, ollama
from tests.serving import serve
from trimtab import Knobs
from trimtab.local.engines.llamacpp.sources import gguf_for

SMALL = {"threads": 1, "context": 512}


def gguf(quantization):
    return gguf_for(f"{SMOL}:{quantization}", "auto", trusted=False)[0]


def checked(url, run, **options):
    knobs = Knobs(max_tokens=1, seed=run)
    found = trimtab.audit(url, reference=gguf("Q8_0"), prompts=prompts(run), knobs=knobs, **SMALL, **options)
    return found.to_dict()


@pytest.mark.peers
def test_ollama_with_the_same_file_is_cleared_once_the_prompts_agree(tmp_path):
    with ollama(gguf("Q8_0"), tmp_path) as peer:
        assert checked(peer.url, 0, model=MODEL, system="You are helpful.")["verdict"] == "same"


@pytest.mark.sweep
def test_the_divergence_is_llama_perplexitys(smol, tmp_path):
    """It scores the second half of each chunk of a text. A constraint makes that half the reference's reply."""
    size, chunks = 128, 16
    licence = " ".join((Path(__file__).parents[2] / "LICENSE").read_text(encoding="utf-8").split()[:2000])
    (tmp_path / "text").write_text(licence, encoding="utf-8")
    common = [_installed("llama.cpp", "llama-perplexity"), "--file", tmp_path / "text", "--threads", "1"]
    common += ["--ctx-size", str(size), "--chunks", str(chunks), "--kl-divergence-base", tmp_path / "logits"]
    subprocess.run([*common, "--model", gguf("F16")], check=True, capture_output=True)
    said = subprocess.run([*common, "--model", gguf("Q4_0"), "--kl-divergence"], check=True, capture_output=True)
    theirs = float(re.search(rb"Mean +KLD: +([\d.]+)", said.stdout + said.stderr)[1])

    tokens = np.fromfile(tmp_path / "logits", np.int32, size * chunks, offset=20).reshape(chunks, size).tolist()
    half = size // 2 + 1
    lines = [{"prompt": chunk[:half], "choice": [smol.tokenizer.decode(chunk[half:]) + " etc"]} for chunk in tokens]
    found = trimtab.audit(
        gguf("Q4_0"), reference=gguf("F16"), prompts=lines, knobs=Knobs(max_tokens=size - half), **SMALL
    ).to_dict()
    print(f"llama-perplexity: {theirs}; audit: {found['kl']:.6f} over {found['tokens']} tokens")
    assert found["tokens"] == pytest.approx(chunks * (size - half), rel=0.01)
    assert found["kl"] == pytest.approx(theirs, rel=0.05)


def twenty_runs(url):
    """How many got each verdict within 300 tokens."""
    runs = [checked(url, run) for run in range(20)]
    verdicts = Counter(run["verdict"] if run["tokens"] <= 300 else "late" for run in runs)
    print(verdicts, "drifts:", np.round(sorted(run["drift"] for run in runs), 2))
    return verdicts


@pytest.mark.sweep
@pytest.mark.parametrize(("quantization", "verdict", "least"), [("Q8_0", "same", 20), ("Q4_K_M", "differs", 19)])
def test_twenty_runs_on_trimtab(quantization, verdict, least):
    with trimtab.load(gguf(quantization), slots=6, **SMALL) as model, serve(model) as url:
        assert twenty_runs(url)[verdict] >= least


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("quantization", "right", "wrong"), [("Q8_0", "same", "differs"), ("Q4_K_M", "differs", "same")]
)
def test_twenty_runs_on_llama_server_and_again_on_its_texts_alone(quantization, right, wrong, tmp_path):
    with (
        llama_server(gguf(quantization), tmp_path, "--parallel", "6", "--ctx-size", "1536") as peer,
        httpx.Client(headers={"authorization": f"Bearer {KEY}"}, timeout=600) as client,
        stand_in() as proxy,
    ):
        reply_to = cache(lambda path, body: client.post(peer.url + path, json=json.loads(body)).json())

        def without_logprobs(path, body):
            reply = reply_to(path, json.dumps(body))
            return 200, reply | {"choices": [choice | {"logprobs": None} for choice in reply["choices"]]}

        proxy.answer = lambda path, body: (200, reply_to(path, json.dumps(body)))
        verdicts = twenty_runs(proxy.url)
        assert (verdicts[right] >= 19, verdicts[wrong]) == (True, 0)
        proxy.answer = without_logprobs
        assert twenty_runs(proxy.url)[wrong] == 0
