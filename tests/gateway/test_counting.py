"""The routes that count a prompt, and the Responses API's usage, through a gateway."""

from tests.gateway import wire
from tests.gateway.stand_in import Reply, only
from tests.gateway.test_claims import front_of

PATH = "/v1/responses"
BODY = {"input": "Hi"}


@only("openai")
def test_a_count_is_the_upstreams_or_there_is_none(upstream):
    with front_of(upstream) as client:
        counted = client.post(f"{PATH}/input_tokens", json=BODY).json()
        upstream.replies += [Reply(lambda events: [*events[:-2], wire.DONE])] * 2
        uncounted = client.post(f"{PATH}/input_tokens", json=BODY)
        response = client.post(PATH, json=BODY).json()
    assert (counted["object"], counted["input_tokens"]) == ("response.input_tokens", wire.PROMPT_TOKENS)
    assert (uncounted.status_code, "does not count" in uncounted.text) == (502, True)
    assert (response["status"], response["usage"]) == ("completed", None)
