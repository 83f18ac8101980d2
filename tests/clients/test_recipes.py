"""The recipes of docs/clients.md, as they stand there, and the `ollama` command: all against the real model."""

import re
from pathlib import Path

import pytest

from tests.conftest import SMOL
from tests.gateway.peers import ollama_command

pytestmark = pytest.mark.peers
PAGE = (Path(__file__).parents[2] / "docs/clients.md").read_text(encoding="utf-8")
# Those marked `python` need no more than the quick suite has, which runs them.
RECIPES = {
    heading: (language, code)
    for heading, section in re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", PAGE, re.DOTALL | re.MULTILINE)
    for language, code in re.findall(r"^```(py|js)\n(.*?)^```", section, re.DOTALL | re.MULTILINE)
}


@pytest.mark.parametrize("client", ["pydantic-ai", "OpenAI Agents SDK", "LiteLLM", "AI SDK"])
def test_a_recipe_gets_an_answer(request, smol_url, client):
    language, code = RECIPES[client]
    run = request.getfixturevalue("python" if language == "py" else "node")
    assert "Paris" in run(code.replace("http://127.0.0.1:8080", smol_url), smol_url)


def test_the_ollama_command(smol_url, tmp_path):
    def ollama(*arguments):
        return ollama_command(smol_url, tmp_path, *arguments)

    for listing in ("list", "ps"):
        assert re.search(rf"{SMOL} +[0-9a-f]{{12}} +[1-9]\d+ MB", ollama(listing))
    assert re.search(r"architecture +llama", ollama("show", SMOL))
    assert ollama("run", SMOL, "--format", "json", "Answer with an empty JSON object.").lstrip().startswith("{")
    assert ollama("run", SMOL, "Say hello in one word.").strip()
