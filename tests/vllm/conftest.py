import json

import pytest

import trimtab
from tests.conftest import SMOL
from tests.vllm.real import CONTEXT, vllm_server
from trimtab.local.engines.protocol import EngineOptions

# Prompts are cut into chunks, tokens are drafted, and the cache holds so little that requests are preempted.
CROWDED = ["--max-num-batched-tokens", "16", "--block-size", "32", "--num-gpu-blocks-override", "6"]
CROWDED += [
    "--speculative-config",
    json.dumps({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}),
]


@pytest.fixture(scope="session")
def smol_folder():
    from trimtab.local.engines.transformers.loading import folder_for

    return folder_for(SMOL, EngineOptions())


@pytest.fixture(scope="session")
def local(smol_folder):
    """The same weights on Trimtab's transformers engine, in float32."""
    with trimtab.load(smol_folder, engine="transformers", device="cpu", context=CONTEXT, threads=1) as model:
        yield model


@pytest.fixture(scope="session")
def with_plugin(smol_folder, tmp_path_factory):
    with vllm_server(smol_folder, tmp_path_factory.mktemp("vllm"), *CROWDED) as peer:
        yield peer.url


@pytest.fixture(scope="session")
def without_plugin(smol_folder, tmp_path_factory):
    with vllm_server(smol_folder, tmp_path_factory.mktemp("vllm"), plugin=False) as peer:
        yield peer.url
