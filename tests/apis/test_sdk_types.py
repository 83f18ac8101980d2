"""Whatever text the official SDKs can send reaches the prompt, or is refused by its place.

A kind that a newer SDK adds fails here until it is shown, or is listed below with its reason.
"""

import re

import anthropic.types.beta.message_create_params
import anthropic.types.message_create_params
import ollama
import openai.types.chat
import openai.types.responses
import pytest
from typing_extensions import get_type_hints

from tests.apis.sdk_samples import markers_in, samples
from tests.apis.wire import ASK
from tests.scripted import scripted_model
from trimtab import RequestError
from trimtab.apis.registry import DIALECTS

# A template that drops nothing, so that what is missing is the reader's doing.
SHOWS_ALL = (
    "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }} {{ m.name }}\n{{ m.reasoning_content }}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Tools that their API's own service runs. They are skipped with a warning, and their settings with them.
HOSTED = (
    r"web_(search|fetch)(_preview)?[_\d]*|file_search|code_interpreter|code_execution_\d+|image_generation|mcp|clock"
    r"|programmatic_tool_calling|advisor_\d+|tool_search_tool_\w+|mcp_toolset"
)
# Skipped likewise, but only if they say that the service runs them.
SOMETIMES_HOSTED = ("tool_search", "shell", "video_read")
# References to tools, which choose among those that are defined elsewhere.
REFERENCES = r"\w*Tool(set)?ReferenceParam|BetaToolChange\w*ReferenceParam"
# Tools that work by sight; history that only OpenAI can decrypt, or write; and an item that was never stored.
REFUSED = (
    r"computer(_use_preview|_\d+)?|(computer|browser)_toolset_\d+|video_read"
    r"|compaction|compaction_trigger|item_reference"
)


def field_of(params, name):
    return get_type_hints(params)[name]


def among_others(key, role=None):
    """Before the user's last turn, so that a picture is no reason to refuse."""
    return lambda given: {key: [*ASK, *({**each, "role": role} if role else each for each in given), *ASK]}


def as_tools(key):
    return lambda tools: {key: ASK, "tools": tools}


CHAT = openai.types.chat.completion_create_params.CompletionCreateParamsBase
RESPONSES = openai.types.responses.response_create_params.ResponseCreateParamsBase
PLAIN = anthropic.types.message_create_params.MessageCreateParamsBase
BETA = anthropic.types.beta.message_create_params.MessageCreateParamsBase
CASES = {
    "chat messages": ("openai", field_of(CHAT, "messages"), among_others("messages")),
    "chat tools": ("openai", field_of(CHAT, "tools"), as_tools("messages")),
    "chat functions": ("openai", field_of(CHAT, "functions"), lambda given: {"messages": ASK, "functions": given}),
    "responses items": ("openai", openai.types.responses.ResponseInputParam, among_others("input")),
    "responses tools": ("openai", field_of(RESPONSES, "tools"), as_tools("input")),
    "anthropic messages": ("anthropic", field_of(PLAIN, "messages"), among_others("messages")),
    "anthropic system": ("anthropic", field_of(PLAIN, "system"), lambda given: {"messages": ASK, "system": given}),
    "anthropic tools": ("anthropic", field_of(PLAIN, "tools"), as_tools("messages")),
    "anthropic beta messages": ("anthropic", field_of(BETA, "messages"), among_others("messages")),
    "anthropic beta tools": ("anthropic", field_of(BETA, "tools"), as_tools("messages")),
    "ollama messages": ("ollama", list[ollama.Message], among_others("messages", "assistant")),
    "ollama tools": (
        "ollama",
        list[ollama.Tool],
        lambda tools: as_tools("messages")([{**tools[0], "type": "function"}]),
    ),
}


@pytest.fixture(scope="module")
def model():
    with scripted_model(chat_template=SHOWS_ALL, context=8192) as model:
        yield model


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(item)


def value_at(body, place):
    for key in re.findall(r"\w+", place):
        body = body[int(key) if key.isdigit() else key]
    return body


def faults_of(model, dialect, body):
    try:
        request = DIALECTS[dialect].read(body).request
    except RequestError as error:
        kind = value_at(body, error.param.rpartition(".")[0] + ".type")
        is_summary = (dialect, kind) == ("anthropic", "compaction")  # Which is in the clear.
        return [] if re.fullmatch(REFUSED, kind) and not is_summary else [f"refused: {error}"]
    prompt = model.tokenizer.decode(model.planner.plan(request).prompt)
    faults = [warning for warning in request.warnings if "left out" in warning]
    excused = []
    for each in objects_in(body):
        kind = str(each.get("type"))
        if any(f"'{kind}'" in warning and "skipped" in warning for warning in request.warnings):
            excused += markers_in(each)
            if kind not in SOMETIMES_HOSTED and not re.fullmatch(HOSTED, kind):
                faults.append(f"skipped: {kind}")
    return faults + [f"lost: {marker}" for marker in markers_in(body) if marker not in prompt and marker not in excused]


@pytest.mark.parametrize("case", CASES)
def test_each_text_reaches_the_prompt_or_is_refused(model, case):
    dialect, annotation, body_of = CASES[case]
    bodies = [body_of(sample) for sample in samples(annotation, REFERENCES)]
    assert markers_in(bodies)
    assert [(faults, body) for body in bodies if (faults := faults_of(model, dialect, body))] == []
