"""Agent frameworks, through a whole tool loop. Each program asserts what it gets, and prints what it has tried.

The model is scripted, since a small real one does not call tools reliably. The server is strict, so a default of
a client's that would get a warning fails the test.
"""

import re

import pytest

from tests.clients.conftest import PROGRAMS
from tests.scripted import THINKING_CHATML, scripted_model
from tests.serving import serve

pytestmark = pytest.mark.peers
CITY = '{"name": "Oslo", "tags": ["cold"]}'


def reply_to(prompt):
    turn = re.split(r"<\|im_start\|>user", prompt)[-1]
    if "Tool result" in turn:
        return "It is cold."
    if "Weather" in turn:
        return '{"name": "weather", "arguments": {"city": "Oslo"}}'
    if "Describe" in turn:
        return f'{{"name": "final_result", "arguments": {CITY}}}' if "final_result" in prompt else CITY
    if "Think" in turn:
        return ["<think>", "Hm", "</think>", "Yes"]
    return "You asked before." if "It is cold." in prompt else "Hello there"


@pytest.fixture(scope="module")
def url():
    options = {"name": "local", "context": 4096, "chunk": 512, "strict": True, "chat_template": THINKING_CHATML}
    with scripted_model(reply_to, **options) as model, serve(model) as url:
        yield url


@pytest.mark.parametrize(
    ("program", "tried"),
    [
        ("with_pydantic_ai.py", ["OpenAIChatModel", "OpenAIResponsesModel", "AnthropicModel"]),
        ("with_agents_sdk.py", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel", "previous_response_id"]),
        ("with_litellm.py", ["openai/local", "hosted_vllm/local", "anthropic/local", "ollama_chat/local"]),
    ],
)
def test_a_python_framework(python, url, program, tried):
    assert python((PROGRAMS / program).read_text(), url).split() == tried


def test_the_ai_sdk(node, url):
    tried = node((PROGRAMS / "with_ai_sdk.mjs").read_text(), url).split()
    assert tried == ["openai.responses", "openai.chat", "anthropic.messages"]
