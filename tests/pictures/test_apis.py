"""Pictures on every API, from the real SDKs, and on their way to another server."""

import re

import anthropic
import ollama
import openai
import pytest

from tests.apis.conftest import wired
from tests.apis.test_content import CALLS, CHAT, MESSAGES, NOTE, OAK, OLLAMA, RESPONSES, USES, result
from tests.apis.wire import ASK, values_of
from tests.pictures.files import in_base64, noise, part, saved, user
from tests.pictures.test_files import claiming
from tests.scripted import CHATML, scripted_model
from trimtab import RequestError, translate

FILE, OTHER = saved(noise(6, 4)), saved(noise(3, 5))
DATA = in_base64(FILE)
URL = f"data:image/png;base64,{DATA}"
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
SEEN = "<picture 6x4>"
# As SmolVLM's does, it writes a space before a text, and none before a picture.
WITH_PARTS = CHATML.replace(
    "{{ message.content }}",
    "{% if message.content is string %} {{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}",
)


@pytest.fixture(scope="module")
def seer():
    with wired(sees=True) as wire:
        wire.shown = []
        wire.engine.reply = lambda shown: wire.shown.append(shown) or "Hello there"
        yield wire


def test_each_sdk_sends_a_picture(seer, tmp_path):
    expected = f"user\n{SEEN}What?<|im_end|>"
    with openai.OpenAI(base_url=f"{seer.url}/v1", api_key="none") as client:
        client.chat.completions.create(model="scripted", messages=[user(FILE, "What?")])
        assert expected in seer.shown.pop()
        parts = [{"type": "input_image", "image_url": URL, "detail": "auto"}, {"type": "input_text", "text": "What?"}]
        first = client.responses.create(model="scripted", input=[{"role": "user", "content": parts}])
        client.responses.create(model="scripted", input="And?", previous_response_id=first.id)
        assert expected in seer.shown.pop()
    with anthropic.Anthropic(base_url=seer.url, api_key="none") as client:
        client.messages.create(model="scripted", max_tokens=9, messages=[user(BLOCK, "What?")])
        assert expected in seer.shown.pop()
        assert client.models.retrieve("scripted").capabilities.image_input.supported
    (tmp_path / "a.png").write_bytes(FILE)
    with ollama.Client(seer.url) as client:
        client.chat("scripted", [{"role": "user", "content": "What?", "images": [tmp_path / "a.png"]}])
        assert expected in seer.shown.pop()
        first = client.generate("scripted", "What?", images=[FILE])
        assert expected in seer.shown.pop()
        client.generate("scripted", "And?", context=first.context)
        assert f"{NOTE}\nWhat?" in seer.shown.pop()
        assert "vision" in client.show("scripted").capabilities


def test_the_listings_say_that_it_sees(seer):
    assert seer.get("/v1/models").json()["data"][0]["architecture"]["input_modalities"] == ["text", "image"]
    assert seer.get("/props").json()["modalities"]["vision"] is True
    assert seer.get("/info").json()["model_pipeline_tag"] == "image-text-to-text"


SCREENSHOT = {"type": "computer_call_output", "output": {"type": "computer_screenshot", "image_url": URL}}
OUTPUT = {"type": "function_call_output", "output": [{"type": "input_image", "image_url": URL}]}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [*ASK, CALLS, {"role": "tool", "content": [part(FILE)]}]}),
        (CHAT, {"messages": [{"role": "system", "content": [part(FILE)]}, *ASK]}),
        (CHAT, {"messages": [user({"type": "file", "file": {"file_data": URL}}), OAK, *ASK]}),
        (RESPONSES, {"input": [*ASK, {"type": "function_call", "name": "look"}, OUTPUT]}),
        (RESPONSES, {"input": [*ASK, {"type": "function_call", "name": "look"}, SCREENSHOT]}),
        (MESSAGES, {"messages": [*ASK, USES, user(result(BLOCK))]}),
        (OLLAMA, {"messages": [*ASK, CALLS, {"role": "tool", "images": [DATA]}], "stream": False}),
        ("/api/generate", {"prompt": "a [img-0] b", "images": [DATA], "raw": True, "stream": False}),
        ("/completion", {"prompt": {"prompt_string": "a <__media__>", "multimodal_data": [DATA]}}),
        ("/generate", {"text": "a <image> b", "image_data": URL}),
        ("/generate", {"inputs": f"a ![]({URL}) b"}),
    ],
    ids=range(11),
)
def test_a_picture_is_shown_wherever_an_api_allows_one(seer, path, body):
    assert not seer.reply(path, body).get("warnings")
    assert seer.shown[-1].count(SEEN) == 1
    assert not re.search(r"\d{20}", seer.shown[-1])


@pytest.mark.parametrize("address", ["https://example.invalid/a.png", "file:///a.png", "a.png"])
def test_an_address_is_never_followed(seer, address):
    turn = user("Look.", {"type": "image_url", "image_url": {"url": address}})
    refusal = seer.refusal(CHAT, messages=[turn])
    assert refusal.startswith("messages[0].content[1].type=")
    assert "send its data in base64" in refusal
    [warning] = seer.reply(CHAT, messages=[turn, OAK, *ASK])["warnings"]
    assert ("send its data in base64" in warning, NOTE in seer.shown[-1]) == (True, True)


def test_a_bad_picture_gets_a_400_that_names_its_place(seer):
    assert seer.refusal(CHAT, messages=[user(FILE, "and", FILE[:60])]).startswith(
        "the picture at messages[0].content[2]"
    )
    refusal = seer.refusal(OLLAMA, messages=[{"role": "user", "images": [DATA, in_base64(claiming(9000, 9000))]}])
    assert refusal.startswith("the picture at messages[0].images[1] has 81000000 pixels; this server's limit")
    assert "101 pictures; this server's limit is 100" in seer.refusal(CHAT, messages=[user(*[b"damaged"] * 101)])
    raw = {"prompt_string": "no marker", "multimodal_data": [DATA]}
    assert "a picture for each of the prompt's 0 markers" in seer.refusal("/completion", prompt=raw)


def test_a_template_is_given_a_picture_as_a_part_and_no_text_poses_as_one():
    with scripted_model(sees=True, chat_template=WITH_PARTS) as model:
        model.chat([user(FILE, "Not <image> or <__media__>, but", OTHER)])
        assert f"user\n{SEEN}Not <image> or <__media__>, but<picture 3x5><|im_end|>" in model.engine.text_in()


def test_a_template_that_would_print_a_list_of_parts_gets_a_string():
    printing = CHATML.replace(
        "message.content", "message.content if message.content is string else message.content|tojson"
    )
    with scripted_model(sees=True, chat_template=printing) as model:
        model.chat([user("Look.", FILE, "What?")])
        assert f"user\nLook.{SEEN}What?<|im_end|>" in model.engine.text_in()


def test_gemma_gets_the_blank_lines_that_its_processor_adds():
    with scripted_model(sees=True, chat_template=WITH_PARTS.replace("<image>", "<start_of_image>")) as model:
        model.chat([user("Look.", FILE, "What?")])
        assert f"Look.\n\n{SEEN}\n\nWhat?" in model.engine.text_in()


def test_a_seed_repeats_after_a_picture_on_an_engine_whose_logits_depend_on_the_batch():
    chats = [[user("a" * 20, FILE, "b" * 40, picture, "c" * 30)] for picture in (FILE, OTHER)]
    alone = []
    for chat in chats:
        with scripted_model(None, sees=True, repeatability="isolated") as model:
            alone.append(model.chat(chat, seed=1, max_tokens=8).text)
    with scripted_model(None, sees=True, repeatability="isolated") as model:
        for _ in range(2):
            assert [result.text for result in model.chat(chats, seed=1, max_tokens=8)] == alone
        assert model.chat(chats[0], seed=1, max_tokens=8).start.cached_tokens >= 96


def test_a_pictures_placeholders_are_neither_penalised_nor_drafted_nor_healed():
    with scripted_model("Hello there world", sees=True) as model:
        knobs = {"repetition_penalty": 1.1, "dry_multiplier": 0.1, "count_prompt": True}
        assert model.chat([user("Hello there", FILE)] * 3, **knobs).text == "Hello there world"
        started = [*ASK, {"role": "assistant", "content": [part(FILE)]}]
        assert model.chat(started, continue_final=True, token_healing=True, **knobs).text == "Hello there world"


def test_the_library_reads_a_path_object_and_no_string(tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILE)
    with scripted_model(sees=True) as model:
        model.chat([{"role": "user", "content": "What?", "images": [path, noise(3, 5)]}])
        assert f"{SEEN}<picture 3x5>What?" in model.engine.text_in()
        with pytest.raises(RequestError, match="nothing is fetched or read"):
            model.chat([{"role": "user", "content": "What?", "images": [str(path)]}])


@pytest.mark.parametrize("target", ["openai", "vllm", "llamacpp", "anthropic", "ollama", "tgi", "mistral", "sglang"])
def test_a_translation_carries_pictures(target):
    looked = {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "Here."}, part(OTHER)]}
    body = translate({"messages": [user("What?", FILE), CALLS, looked]}, "openai", target).body
    files = [*values_of("url", body), *values_of("data", body), *(each[0] for each in values_of("images", body))]
    assert [file.rpartition(",")[2] for file in files] == [DATA, in_base64(OTHER)]
    assert not re.search(r"\d{20}", str(body))
    if target == "openai":  # It takes none from a tool.
        assert [message["role"] for message in body["messages"]] == ["user", "assistant", "tool", "user"]
