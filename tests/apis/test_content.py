"""Documents, pictures and the other things that a message may hold, on every API and in the library."""

import base64

import pytest

from tests.apis.conftest import wired
from tests.apis.wire import ASK, TOOLS, values_of
from tests.scripted import scripted_model
from trimtab import RequestError, TrimtabWarning
from trimtab.apis.registry import DIALECTS

CHAT, RESPONSES, MESSAGES, OLLAMA = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"
NOTE = "[Here was an image, which you cannot read.]"
PNG = base64.b64encode(b"\x89PNG\r\n").decode()
PDF = base64.b64encode(b"%PDF-1.4 all in ASCII").decode()
OAK = {"role": "assistant", "content": "Oak."}
CALLS = {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look", "arguments": {}}}]}
USES = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]}
IMAGE_URL = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
INPUT_IMAGE = {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
SCANNED = {"type": "document", "title": "Deed", "source": {"type": "base64", "data": PDF}}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def text(words):
    return {"type": "text", "text": words}


def result(*parts):
    return {"type": "tool_result", "tool_use_id": "c", "content": list(parts)}


def read(dialect, **body):
    return DIALECTS[dialect].read(body).request


def said(dialect, **body):
    return [(message["role"], message["content"]) for message in read(dialect, **body).prompt.messages]


# For each route: its field, a user's turn with a picture and that picture's place, and a tool's call and picture.
PICTURES = {
    CHAT: ("messages", user(IMAGE_URL), ".content[0].type", [CALLS, {"role": "tool", "content": [IMAGE_URL]}]),
    RESPONSES: (
        "input",
        user(INPUT_IMAGE),
        ".content[0].type",
        [{"type": "function_call", "name": "look"}, {"type": "function_call_output", "output": [INPUT_IMAGE]}],
    ),
    MESSAGES: ("messages", user(IMAGE), ".content[0].type", [USES, user(result(IMAGE))]),
    OLLAMA: ("messages", {"role": "user", "images": [PNG]}, ".images", [CALLS, {"role": "tool", "images": [PNG]}]),
}


@pytest.fixture
def prompts(wire):
    """What the model has been shown, the latest last."""
    seen = []
    wire.engine.reply = lambda shown: seen.append(shown) or "Hello there"
    return seen


@pytest.mark.parametrize("path", PICTURES)
def test_a_picture_in_the_users_last_turn_is_refused(wire, path):
    key, turn, place, _ = PICTURES[path]
    for after in ([], [{"role": "system", "content": "Be brief."}], [OAK]):
        refusal = wire.refusal(path, {key: [*ASK, OAK, turn, *after]})
        assert refusal.startswith(f"{key}[2]{place}=")
        assert refusal.endswith("the model is text only, and cannot be shown an image")


@pytest.mark.parametrize("path", PICTURES)
def test_any_other_picture_becomes_a_note_and_a_warning(wire, prompts, path):
    key, turn, _, looked = PICTURES[path]
    for turns in ([turn, OAK, *ASK], [turn, *ASK], [*ASK, *looked]):
        [warning] = wire.reply(path, {key: turns, "stream": False})["warnings"]
        assert f"a note stands for an image at {key}[" in warning
        assert NOTE in prompts[-1]
        assert PNG not in prompts[-1]


def test_the_library_has_the_same_rule_for_pictures():
    with scripted_model() as model:
        with pytest.raises(RequestError, match=r"messages\[0\].content\[0\].type='image_url': the model is text only"):
            model.chat([user(IMAGE_URL)])
        with pytest.warns(TrimtabWarning, match=r"an image at messages\[0\].content\[1\]"):
            model.chat([user(text("Look."), IMAGE_URL), OAK, *ASK])
        assert any(f"Look.\n{NOTE}" in model.engine.text_in(slot) for slot in range(4))


def test_a_strict_server_refuses_any_picture():
    with wired(strict=True) as strict:
        assert "an image" in strict.refusal(MESSAGES, messages=[*ASK, USES, user(result(IMAGE))])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/api/generate", {"prompt": "a", "images": [PNG]}),
        ("/completion", {"prompt": "a", "image_data": [{"data": PNG}]}),
        ("/generate", {"text": "a", "image_data": PNG}),
    ],
)
def test_a_picture_beside_a_raw_prompt_is_refused(wire, path, body):
    assert "the model is text only" in wire.refusal(path, body)


def test_a_document_and_a_search_result_are_shown_with_their_labels():
    plain = {"type": "document", "title": "Farm", "context": "Old", "source": {"type": "text", "data": "Forty pears"}}
    blocks = {"type": "document", "source": {"type": "content", "content": [text("A"), text("B")]}}
    found = {"type": "search_result", "source": "notes", "title": "Pond", "content": [text("Deep")]}
    shown = (
        "<document>\ntitle: Farm\ncontext: Old\nForty pears\n</document>\n<document>\nA\nB\n</document>\n"
        "<search_result>\nsource: notes\ntitle: Pond\nDeep\n</search_result>"
    )
    assert said("anthropic", messages=[user(plain, blocks, found)]) == [("user", shown)]
    assert said("anthropic", messages=[USES, user(result(plain, blocks, found))])[1] == ("tool", shown)


def test_the_real_model_answers_from_a_document(real):
    document = {"type": "document", "source": {"type": "text", "data": "The dog is called Biscuit."}}
    turns = [user(document, text("What is the dog called?"))]
    reply = real.reply(MESSAGES, messages=turns, temperature=0, max_tokens=16)
    assert ("Biscuit" in reply["content"][0]["text"], reply.get("warnings")) == (True, None)


@pytest.mark.parametrize(
    "data",
    [
        base64.b64encode("Café 1".encode()).decode(),
        "data:text/plain;base64," + base64.b64encode("Café 1".encode("utf-8-sig")).decode(),
        "data:text/csv;charset=utf-16;base64," + base64.b64encode("Café 1".encode("utf-16")).decode(),
        "data:application/pdf;base64," + base64.b64encode("Café 1".encode()).decode(),
        "data:,Caf%C3%A9%201",
    ],
)
def test_a_file_of_text_is_shown(data):
    file = {"filename": "a.txt", "file_data": data}
    shown = [("user", "<document>\ntitle: a.txt\nCafé 1\n</document>")]
    assert said("openai", messages=[user({"type": "file", "file": file})]) == shown
    assert said("openai", input=[user({"type": "input_file", **file})]) == shown


@pytest.mark.parametrize(
    "file", [{"file_data": PDF}, {"file_data": PNG}, {"file_data": "*"}, {"file_id": "f"}, {"file_url": "/notes.txt"}]
)
def test_any_other_file_is_refused(wire, file):
    refusal = wire.refusal(RESPONSES, input=[user({"type": "input_file", **file})])
    assert refusal.startswith("input[0].content[0].type='input_file': the model is text only")


def test_a_file_that_comes_beside_a_result_alone_is_the_tools(wire):
    shown = "Read.\n<document>\ntitle: Deed\n[Here was a file that is not given as plain text, which you cannot read.]"
    assert said("anthropic", messages=[USES, user(result(text("Read.")), SCANNED)])[1] == (
        "tool",
        f"{shown}\n</document>",
    )
    assert "content[1].type" in wire.refusal(MESSAGES, messages=[USES, user(result(), SCANNED, text("And this?"))])


@pytest.mark.parametrize(
    ("path", "body", "place"),
    [
        (MESSAGES, {"messages": [user({"type": "novel", "a": [{"b": "c"}]}), *ASK]}, "messages[0].content[0].type"),
        (MESSAGES, {"messages": [USES, user(result({"type": "novel"}))]}, "messages[1].content[0].content[0].type"),
        (MESSAGES, {"messages": ASK, "tools": [{"type": "novel", "description": "a"}]}, "tools[0].type"),
        (MESSAGES, {"messages": ASK, "tools": [{"type": "bash_20990101", "name": "bash"}]}, "tools[0].type"),
        (MESSAGES, {"messages": ASK, "thread": {"type": "continue", "previous_message_id": "m"}}, "thread"),
        (MESSAGES, {"messages": ASK, "compaction": {"type": "summarize"}}, "compaction"),
        (RESPONSES, {"input": [*ASK, {"type": "novel", "text": "a"}]}, "input[1].type"),
        (RESPONSES, {"input": [{"type": "compaction", "encrypted_content": "a"}, *ASK]}, "input[0].type"),
        (RESPONSES, {"input": [user({"type": "novel", "text": "a"})]}, "input[0].content[0].type"),
        (RESPONSES, {"input": "a", "tools": [{"type": "novel", "parameters": {"a": 1}}]}, "tools[0].type"),
        (RESPONSES, {"input": "a", "messages": ASK}, "messages"),
        (CHAT, {"messages": [user({"type": "novel", "text": "a"}), *ASK]}, "messages[0].content[0].type"),
        (CHAT, {"messages": [{**CALLS, "role": "user", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": ASK, "system": "Be brief."}, "system"),
        (CHAT, {"messages": ASK, "documents": [{"text": "a"}]}, "documents"),
        (CHAT, {"messages": ASK, "tool_prompt": "Use these."}, "tool_prompt"),
        ("/completion", {"prompt": "a", "system_prompt": "Be brief."}, "system_prompt"),
        (
            "/v1/completions",
            {"prompt": "a", "response_format": {"type": "text", "description": "b"}},
            "response_format",
        ),
        ("/api/generate", {"prompt": "a", "tools": TOOLS}, "tools"),
        ("/api/generate", {"prompt": "a", "raw": True, "system": "Be brief."}, "system"),
    ],
)
def test_text_or_a_tool_that_cannot_be_shown_is_refused_by_its_place(wire, path, body, place):
    assert wire.refusal(path, body).startswith(f"{place}=")


def test_only_what_has_nothing_to_say_is_left_out(wire):
    marker = {"type": "novel", "id": "a", "status": "completed", "count": 1}
    for path, body in ((RESPONSES, {"input": [marker, *ASK]}), (MESSAGES, {"messages": [user(marker, text("a"))]})):
        assert "'novel' held no text" in wire.reply(path, body)["warnings"][0]


@pytest.mark.parametrize(
    ("fields", "reasoning"),
    [
        ({"reasoning_content": "One", "reasoning": "Two", "thinking": "One"}, "One\n\nTwo"),
        ({"reasoning": "One two", "reasoning_details": [{"text": "One"}, {"text": "two"}, {"data": "x"}]}, "One two"),
        ({"reasoning_details": [{"type": "reasoning.summary", "summary": "One"}]}, "One"),
        ({"reasoning_content": "", "thinking_blocks": [{"type": "thinking", "thinking": "One"}]}, "One"),
        ({"reasoning_content": "One", "content": [{"type": "thinking", "thinking": "Two"}]}, "One\n\nTwo"),
    ],
)
def test_each_spelling_of_reasoning_is_kept_once(fields, reasoning):
    message = read("openai", messages=[{"role": "assistant", **fields}, *ASK]).prompt.messages[0]
    assert message == {"role": "assistant", "content": "", "reasoning_content": reasoning}


def test_a_refusal_beside_text_and_a_transcript_are_shown():
    turn = {"role": "assistant", "content": "Well.", "refusal": "No.", "audio": {"id": "a", "transcript": "Sorry."}}
    assert said("openai", messages=[turn, *ASK])[0] == ("assistant", "Well.\nNo.\nSorry.")


@pytest.mark.parametrize(
    ("written", "kept"),
    [
        ('{"a": 1, "b": "Os', {"a": 1, "b": "Os"}),
        ('{"a": [1, 2,', {"a": [1, 2]}),
        *(
            (written, {"input": written})
            for written in ('{"a": 1, "cut', '{"a": 1}{"b": 2}', '{"a": 1, "a": 2}', "[1]")
        ),
    ],
)
def test_all_of_a_calls_arguments_are_kept(written, kept):
    turn = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": written}}]}
    assert values_of("arguments", read("openai", messages=[turn, *ASK]).prompt.messages) == [kept]


def test_a_formats_description_ends_the_system_prompt_and_a_name_alone_changes_nothing():
    form = {"name": "tree", "description": "A tree's name.", "schema": {"type": "string"}}
    told = "Reply in the JSON format tree: A tree's name."
    asked = ("user", "Name a tree.")
    in_chat = {"type": "json_schema", "json_schema": form}
    assert said("openai", messages=ASK, response_format=in_chat) == [("system", told), asked]
    in_text = {"format": {"type": "json_schema", **form}}
    assert said("openai", input=ASK, instructions="Hi.", text=in_text) == [("system", f"Hi.\n\n{told}"), asked]
    del form["description"]
    assert said("openai", messages=ASK, response_format=in_chat) == [asked]


def test_ollamas_system_is_shown_once_wherever_it_is_given():
    rules = {"role": "system", "content": "Be brief."}
    for messages in (ASK, [rules, *ASK]):
        assert read("ollama", messages=messages, system="Be brief.").prompt.messages == [rules, *ASK]
    assert read("ollama", prompt="a", system="Be brief.", template="{{ .Prompt }}").prompt == "Be brief.\n\na"
    assert read("ollama", prompt="a", system="Be brief.", suffix="b").prompt.prefix == "Be brief.\n\na"


def test_a_model_without_a_chat_template_is_shown_ollamas_system():
    with wired(chat_template=None) as bare:
        assert "warnings" not in bare.reply("/api/generate", prompt="a", system="Be brief.", stream=False)
        assert any(bare.engine.text_in(slot).startswith("Be brief.\n\na") for slot in range(4))


def test_mistrals_prefix_continues_the_message(wire):
    reply = wire.reply(CHAT, messages=[*ASK, {"role": "assistant", "content": "Hello", "prefix": True}])
    assert (values_of("content", reply), reply.get("warnings")) == ([" there"], None)
