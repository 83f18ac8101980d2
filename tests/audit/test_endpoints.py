import json
from contextlib import contextmanager

import httpx
import numpy as np
import pytest

from tests.audit.conftest import VOCABULARY, logits, straying
from tests.batch.stand_in import error, stand_in
from tests.serving import serve
from trimtab import Knobs
from trimtab.cli.audit.drift import ROUNDING, SUSPECT, DriftEvidence

ROUNDED, QUANTISED = 0.1, 0.6  # Errors in each logit. A gap's mean error is 2 / √π times as much.


@contextmanager
def endpoint(model, *, own_noise=False, logprobs=True, change=lambda reply: None):
    """Trimtab, behind a proxy that can make another engine of it."""
    with model, serve(model) as url, stand_in() as proxy, httpx.Client() as client:

        def answer(path, body):
            if "logprobs" in body and not logprobs:
                return error(400, "logprobs is not supported")
            reply = client.post(url + path, json=body | {"seed": body["seed"] + own_noise}).json()
            change(reply)
            return 200, reply

        proxy.answer = answer
        yield proxy


@pytest.mark.parametrize("logprobs", [True, False])
@pytest.mark.parametrize("own_noise", [True, False])
@pytest.mark.parametrize(("stray", "status"), [(ROUNDED, 0), (QUANTISED, 3)])
def test_rounding_is_told_from_other_weights(audit, stray, status, own_noise, logprobs):
    preset = Knobs() if own_noise else Knobs.preset("llamacpp")
    with endpoint(straying(stray, preset=preset), own_noise=own_noise, logprobs=logprobs) as proxy:
        lines = [{"prompt": f"{number}"} for number in range(60)] if own_noise and not logprobs else ["Hi"]
        outcome = audit(proxy.url, "--json", lines=lines)
    found = json.loads(outcome.out)
    assert (outcome.status, "changed" in found, proxy.bodies[-1]["temperature"]) == (
        status,
        not own_noise,
        not own_noise,
    )
    assert found["drift"] == pytest.approx(stray * 2 / np.pi**0.5, abs=4 * found["drift_error"])
    assert found["tokens"] == 300 or not logprobs


def test_a_servers_own_penalty_is_not_taken_for_other_weights(audit):
    model = straying(0, preset=Knobs(repetition_penalty=1.5))
    with endpoint(model, own_noise=True, logprobs=False) as proxy:
        assert audit(proxy.url, lines=[{"prompt": f"{number}"} for number in range(18)]).status == 0


def test_one_short_reply_counts_once_however_often_it_comes(audit):
    def stray(reply):
        for token in listed(reply):
            for second in token["top_logprobs"][1:2]:  # A certain token has none.
                second["logprob"] -= 0.5

    model = straying(0)
    model.engine.logits = lambda tokens: logits(tokens) + 99 * (len(tokens) > 24) * (np.arange(VOCABULARY) == 258)
    with endpoint(model, own_noise=True, change=stray) as proxy:
        assert audit(proxy.url, lines=["Hi"] * 30).status == 4


def test_one_key_goes_to_one_server(audit, monkeypatch):
    monkeypatch.setenv("TRIMTAB_API_KEY", "a-key")
    with stand_in() as one, stand_in() as other:
        assert (audit(one.url, other.url).status, one.bodies, other.bodies) == (2, [], [])


def test_another_template_gets_no_verdict(audit):
    with endpoint(straying(0, chat_template="{{ messages[0].content }}")) as proxy:
        status, out, _ = audit(proxy.url)
        assert (status, "chat templates may differ" in out) == (4, True)
        assert audit(proxy.url, "--raw").status == 0


def listed(reply):
    return (reply["choices"][0]["logprobs"] or {}).get("content", [])


def test_tokens_of_another_vocabulary_are_another_model(audit):
    def lengthen(reply):
        for token in listed(reply):
            token["bytes"] *= 2
        reply["choices"][0]["message"]["content"] = "".join(token["token"] * 2 for token in listed(reply))

    with endpoint(straying(0), change=lengthen) as proxy:
        status, out, _ = audit(proxy.url)
    assert (status, "another vocabulary" in out) == (3, True)


def lose_a_token(reply):
    del listed(reply)[3:4]


def zero_the_logprobs(reply):
    for token in listed(reply):
        for each in (token, *token["top_logprobs"]):
            each["logprob"] = 0


def spell_otherwise(reply):
    for token in listed(reply):
        token["bytes"] = list(f"Ġ{token['token']}".encode())


@pytest.mark.parametrize("change", [lose_a_token, zero_the_logprobs, spell_otherwise])
def test_faulty_logprobs_accuse_no_one(audit, change):
    with endpoint(straying(0), change=change) as proxy:
        assert audit(proxy.url).status == 0


def test_an_endpoint_that_refuses_every_prompt_is_unknown_and_its_password_is_shown_nowhere(audit, tmp_path):
    with stand_in() as server:
        server.answer = lambda path, body: error(400, "model is required")
        status, out, err = audit(server.url.replace("//", "//me:secret@"), "--report", "report.html")
    assert (status, out.rstrip().endswith("model is required")) == (4, True)
    assert "secret" not in out + err + (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("drift", "wrong", "most"), [(SUSPECT, "differs", 0), (ROUNDING, "same", 2)])
def test_the_odds_hold_at_the_limits_however_often_they_are_looked_at(drift, wrong, most):
    random = np.random.default_rng(0)
    wrong_runs = 0
    for _ in range(40):
        evidence = DriftEvidence()
        verdicts = set()
        for errors in random.logistic(scale=drift / np.log(4), size=(20, 15)):
            for each in errors:
                evidence.see_gap(each)
            verdicts.add(evidence.verdict)
        wrong_runs += wrong in verdicts
    assert wrong_runs <= most
