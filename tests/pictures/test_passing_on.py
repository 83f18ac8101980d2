"""Pictures through a gateway, and in a recording."""

import pytest

from tests.apis.conftest import wired
from tests.apis.test_content import CALLS, CHAT, NOTE
from tests.apis.wire import ASK, Wire, values_of
from tests.gateway.stand_in import StandIn, refusing
from tests.pictures.files import noise, part, saved, user
from tests.replay.conftest import file, replay, server, trimtab_command  # noqa: F401 - fixtures.
from tests.serving import serve
from trimtab.server.gateway import Gateway

WEBP = saved(noise(6, 4), "WEBP")
LOOKED = [*ASK, CALLS, {"role": "tool", "tool_call_id": "c", "content": [part(noise(3, 5))]}]


@pytest.mark.parametrize("dialect", ["openai", "anthropic", "ollama", "llamacpp"])
def test_the_gateway_passes_pictures_on(dialect):
    with wired(sees=True) as upstream, serve(Gateway(upstream.url, dialect)) as url, Wire(url) as gateway:
        shown = []
        upstream.engine.reply = lambda text: shown.append(text) or "Hello there"
        gateway.reply(CHAT, messages=[user(WEBP, "What?"), *LOOKED])
        assert "<picture 6x4>What?" in shown[-1]
        assert shown[-1].count("<picture 3x5>") == 1
        assert "image" in gateway.get("/v1/models").json()["data"][0]["architecture"]["input_modalities"]


def test_a_screenshot_does_not_end_a_chat_with_an_upstream_that_turns_out_not_to_see():
    with StandIn("openai") as upstream, serve(Gateway(upstream.url, "openai")) as url, Wire(url) as gateway:
        upstream.replies.append(refusing("Invalid content type. image_url is only supported by certain models."))
        for _ in range(2):
            [warning] = gateway.reply(CHAT, messages=LOOKED)["warnings"]
            assert "a note stands for an image at messages[2].content[0]" in warning
            assert upstream.seen[-1].body["messages"][-1]["content"] == NOTE
        assert [len(values_of("image_url", seen.body)) for seen in upstream.seen] == [1, 0, 0]
        assert "the model is text only" in gateway.refusal(CHAT, messages=[user(WEBP)])


def test_a_request_with_a_picture_replays(server, replay):  # noqa: F811
    with server(record=True, sees=True) as client:
        assert client.post(CHAT, json={"messages": [user(WEBP, "What?")]}).status_code == 200
    with server(sees=True) as client:
        assert replay("--server", client.base_url).out.endswith("1 of 1 requests are identical.\n")
