import subprocess
import sys
from pathlib import Path

import pytest

from tests.scripted import scripted_model
from tests.serving import serve
from trimtab.server.limits import Limits


@pytest.mark.sweep
def test_no_body_from_the_openapi_document_gives_a_5xx_or_a_hang(tmp_path):
    with scripted_model(infill=True, context=256) as model, serve(model, Limits(n=8)) as url:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json"]
        options = "--checks not_a_server_error --phases coverage,fuzzing --max-examples 150 --seed 1"
        limits = "--request-timeout 30 --suppress-health-check all --generation-database none"
        run = subprocess.run([*command, *options.split(), *limits.split()], cwd=tmp_path, check=False)
        assert run.returncode == 0
        assert model.engine.evaluated("decode") > 0
        assert model.worker.alive
