"""Whole runs: on llama-server and Ollama, and on Trimtab, with and without a proxy."""

import re
from collections import Counter

import pytest

import trimtab
from tests.conftest import SMOL
from tests.gateway import peers
from tests.probe.conftest import verdicts
from tests.probe.proxy import proxy_for
from tests.probe.storyteller import storyteller
from tests.probe.test_verdicts import OTHER_MEANINGS, drop
from tests.scripted import scripted_model
from tests.serving import serve
from trimtab.cli.endpoints import KEY_VARIABLE
from trimtab.cli.probe.experiments import KNOB_EXPERIMENTS
from trimtab.local.engines.llamacpp.sources import gguf_for

# Both run llama.cpp's chain, which has the temperature last, and both feed it the prompt's tokens.
CHAIN = dict.fromkeys(("top_p", "min_p", "frequency_penalty", "presence_penalty"), "other_meaning")
LOAD = {"seed_under_load": None}  # This depends on the processor's kernels, so it is left open.


def exceptions(result):
    print(*(f"{name}: {found.verdict}: {found.evidence}" for name, found in result.findings.items()), sep="\n")
    print(result.requests, "requests,", result.tokens, "tokens")
    return {name: verdict for name, verdict in verdicts(result).items() if verdict not in ("honoured", "passed")}


def faults_in_twenty_runs(url, **options):
    results = [trimtab.probe(url, seed=seed, **options) for seed in range(20)]
    findings = [(name, finding) for result in results for name, finding in result.findings.items()]
    shares = [share for _, finding in findings for share in re.findall(r"in (\d+) of (\d+) trials", finding.evidence)]
    print("Requests and tokens:", [(result.requests, result.tokens) for result in results])
    print("Trials against, of all:", sum(int(b) - int(a) for a, b in shares), sum(int(b) for _, b in shares))
    print("Unknown:", Counter(name for name, finding in findings if finding.verdict == "unknown"))
    return [fault for result in results for fault in result.faults]


@pytest.mark.peers
def test_llama_server(tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, peers.KEY)
    with peers.llama_server(gguf_for(SMOL)[0], tmp_path, "--parallel", "4", "--ctx-size", "2048") as peer:
        result = trimtab.probe(peer.url, seed=1)
    assert result.dialect == "llamacpp"
    assert exceptions(result) | LOAD == CHAIN | LOAD


@pytest.mark.peers
def test_ollama(tmp_path):
    lacking = ["top_k", "min_p", "logit_bias", "n"]  # Its imitation of OpenAI passes none of these on.
    with peers.ollama(gguf_for(SMOL)[0], tmp_path) as peer:
        own = trimtab.probe(peer.url, seed=1)
        imitated = trimtab.probe(f"{peer.url}/v1", only=lacking, seed=1)
    assert (own.dialect, imitated.dialect) == ("ollama", "openai")
    assert exceptions(own) | LOAD == CHAIN | LOAD | {"long_prompt": "failed"}
    assert exceptions(imitated) == dict.fromkeys(lacking, "ignored")


@pytest.mark.sweep
def test_twenty_runs_accuse_an_honest_server_of_nothing(smol_url):
    assert faults_in_twenty_runs(smol_url) == []


@pytest.mark.sweep
def test_twenty_runs_do_not_take_rounding_for_a_fault():
    """All but the check under load, which such a server rightly fails."""
    with storyteller(rounding=0.05) as model, serve(model) as url, proxy_for(url) as proxy:
        assert faults_in_twenty_runs(proxy.url, only=[*KNOB_EXPERIMENTS, "stream"]) == []


@pytest.mark.sweep
@pytest.mark.parametrize("knob", KNOB_EXPERIMENTS)
def test_each_dropped_knob_is_found(smol_url, knob):
    with proxy_for(smol_url) as proxy:
        drop(proxy, knob)
        assert exceptions(trimtab.probe(proxy.url, only=[knob], seed=1)) == {knob: "ignored"}


@pytest.mark.sweep
@pytest.mark.parametrize(("fields", "knobs"), OTHER_MEANINGS)
def test_each_other_meaning_is_found(smol_url, fields, knobs):
    with proxy_for(smol_url) as proxy:
        proxy.add(**fields)
        assert exceptions(trimtab.probe(proxy.url, only=knobs, seed=1)) == dict.fromkeys(knobs, "other_meaning")


@pytest.mark.sweep
@pytest.mark.parametrize("raw", [False, True])
def test_a_model_that_writes_noise_is_accused_of_nothing(raw):
    with scripted_model(None) as model, serve(model) as url, proxy_for(url) as proxy:
        assert trimtab.probe(proxy.url, raw=raw, seed=1).faults == []
