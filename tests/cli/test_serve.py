import signal
from contextlib import contextmanager

import httpx
import pytest

from tests.conftest import SMOL
from tests.serving import serve_process
from trimtab.server.run import listen

CAT = 2644


@contextmanager
def serving(**settings):
    with (
        serve_process(model=SMOL, threads=1, context=2048, slots=1, **settings) as (process, url),
        httpx.Client(base_url=url, timeout=120, trust_env=False) as client,
    ):
        yield process, client


def terminated_during(process, client, **body):
    """The lines of a stream, of which the first came before SIGTERM."""
    with client.stream("POST", "/v1/completions", json={"prompt": "A", "stream": True, **body}) as reply:
        lines = filter(None, reply.iter_lines())
        first = next(lines)
        process.send_signal(signal.SIGTERM)
        return [first, *lines]


def test_variables_configure_the_server_and_sigterm_lets_a_reply_finish():
    with serving(api_key="sesame", max_tokens=30, logit_bias=f'{{"{CAT}": 100}}', limit_n=1) as (process, client):
        assert client.get("/v1/models").status_code == 401
        client.headers["authorization"] = "Bearer sesame"
        assert "--limit-n" in client.post("/v1/completions", json={"prompt": "A", "n": 2}).text
        lines = terminated_during(process, client)
        assert ("".join(lines).count('" cat"'), lines[-1]) == (30, "data: [DONE]")
        assert process.wait() == 0
        assert "sesame" not in process.log()


def test_a_reply_that_outlasts_the_drain_ends_with_an_error():
    with serving(drain_seconds=0) as (process, client):
        assert "shut down" in terminated_during(process, client, max_tokens=2000, ignore_eos=True)[-1]
        assert process.wait() == 0


def test_a_taken_port_is_reported_before_the_model_is_sought(trimtab_command):
    with listen("127.0.0.1", 0) as taken:
        status, _, err = trimtab_command("serve", "absent.gguf", "--port", taken.getsockname()[1])
    assert (status, "it is taken; choose another with --port" in err) == (1, True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--upstream-dialect", "vllm"], "needs both"),
        (["--upstream", "unused", "--upstream-dialect", "vllm", "--slots", 2], "--slots is for a local model"),
        (["--limit-n", 0], "--limit-n=0"),
        (["--slots", 0], "slots=0"),
        (["--preset", "absent"], "absent"),
    ],
)
def test_settings_that_cannot_work_exit_with_2(trimtab_command, flags, cause):
    status, _, err = trimtab_command("serve", "--port", 0, *flags)
    assert (status, cause in err) == (2, True)


def test_a_misspelt_variable_is_named_and_an_empty_key_refused(trimtab_command, monkeypatch, caplog):
    monkeypatch.setenv("TRIMTAB_TEMPRATURE", "0")
    monkeypatch.setenv("TRIMTAB_API_KEY", "")
    status, _, err = trimtab_command("serve", "--port", 0)
    assert (status, "TRIMTAB_API_KEY is empty" in err) == (2, True)
    assert "did you mean TRIMTAB_TEMPERATURE?" in caplog.text
