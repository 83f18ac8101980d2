import logging

import pytest

from tests.server.test_operations import logged


@pytest.mark.parametrize(
    ("path", "begins"),
    [
        ("/v2/chat?key=secret", "GET /v2/chat 404 "),
        ("/v1/completions", "GET /v1/completions 405 "),
        ("/v1/responses/resp_1", "GET /v1/responses/resp_1 404 "),
        ("/a%0AINFO%20b%1B", "GET /a%0AINFO%20b%1B 404 "),
        pytest.param("/" + "x" * 5000, f"GET /{'x' * 199} 404 ", id="long"),
    ],
)
def test_a_refusal_is_logged_with_its_path_which_makes_no_label(rig, caplog, path, begins):
    caplog.set_level(logging.INFO, "trimtab")
    client = rig().client
    client.get(path)
    [line] = logged(caplog, 1)
    assert line.startswith(begins)
    assert "secret" not in line
    assert f'route="{begins.split()[1]}"' not in client.get("/metrics").text


def test_a_missing_model_is_logged_by_name(rig, caplog):
    caplog.set_level(logging.INFO, "trimtab")
    rig().client.get("/v1/models/gpt-9")
    assert "the model 'gpt-9' is not served" in logged(caplog, 1)[0]
