"""One seed gives one text on every processor. The stored values are the baseline's, and hold wherever this runs.

They change only with the engine's arithmetic, which needs a line in the changelog. test_processors.py tries others.
"""

import hashlib
import subprocess
from pathlib import Path

import numpy as np
import pytest
import trimtab_engine

from tests.cli.conftest import trimtab_command  # noqa: F401 - a fixture.
from tests.conftest import SMOL
from tests.engines import tiny
from tests.engines.families import write_family
from tests.engines.groupings import prefilled
from trimtab.local.engines.llamacpp import portability

TEXT = [1 + index * index % 290 for index in range(70)]
DIGESTS = {
    ("llama", "F32"): "98aab4752ca9",
    ("llama", "Q3_K_M"): "331fb8cd1c8d",
    ("llama", "IQ4_XS"): "51c3765b2397",
    ("llama+experts", "Q8_0"): "db0639c233d4",
    ("qwen2", "Q4_0"): "387a33e8e01f",
    ("qwen3", "BF16"): "112aabdb7459",
    ("qwen3moe", "Q4_K_M"): "3519525272f4",
    ("gemma2", "F16"): "00dae4d8d435",
    ("gemma3", "Q5_K_M"): "540ac3bc8b07",
    ("granite", "Q6_K"): "5015a27e3f9d",
    ("granitemoe", "Q5_0"): "4d248fd49d76",
}
SMOL_DIGEST = "72f41c5cbf5c"


def digest(logits):
    assert np.isfinite(logits).all()
    return hashlib.sha256(logits.tobytes()).hexdigest()[:12]


@pytest.mark.parametrize(("family", "kind"), DIGESTS)
def test_each_family_gives_its_stored_logits(tmp_path, opened, family, kind):
    engine = opened(write_family(tmp_path, family, kind), context=128)
    assert digest(prefilled(engine, TEXT)) == DIGESTS[family, kind]
    assert engine.runtime.repeatability == "portable"


def test_the_default_model_gives_its_stored_logits(opened):
    assert digest(prefilled(opened(SMOL), TEXT[:12])) == SMOL_DIGEST


def test_the_default_model_gives_its_stored_recording(trimtab_command):  # noqa: F811
    status, out, _ = trimtab_command("replay", Path(__file__).with_name("portable.jsonl"))
    assert status == 0
    assert out.splitlines()[-1].startswith("4 of 4 requests are identical")  # It may add that the build has changed.


def test_a_portable_fingerprint_leaves_the_processor_out(smol):
    assert "processor" not in smol.setup
    assert smol.setup["engine"] == f"llamacpp {trimtab_engine.NAME}"


def test_a_type_or_an_operation_that_ggml_computes_is_not_claimed(tmp_path, opened):
    for path in (write_family(tmp_path, "llama", "IQ3_S"), tiny.write_gguf(tmp_path, "mamba")):
        assert opened(path).runtime.repeatability == "batch-invariant"


def test_a_build_that_fails_its_self_test_claims_less_and_says_so(checkpoint, opened, monkeypatch, caplog):
    assert portability.self_test() == portability.SELF_TEST_DIGEST
    monkeypatch.setattr(portability, "self_test", lambda: 1)
    assert opened(checkpoint).runtime.repeatability == "batch-invariant"
    assert "self-test" in caplog.text


def test_no_library_takes_from_libm_what_elementary_c_defines():
    libraries = [
        path for path in Path(trimtab_engine.__file__).with_name("lib").glob("*.so") if "mtmd" not in path.name
    ]
    if not libraries:
        pytest.skip("it reads ELF files")
    listing = subprocess.run(["nm", "-Du", *libraries], capture_output=True, text=True, check=True).stdout
    imported = {word.partition("@")[0] for word in listing.split()}
    assert "memcpy" in imported
    assert not imported & {"exp", "expf", "log", "logf", "powf", "tanhf", "sinf", "cosf", "sincosf"}
