"""A model's template for tools reaches its chats, from every kind of file."""

import json

import pytest

import trimtab
from tests.engines import tiny
from tests.scripted import CHATML, ScriptedEngine, scripted_model
from tests.text.families import CALLS, FAMILIES, TOOLS

GLM = FAMILIES["glm"]


def listed(folder):
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    templates = [{"name": "tool_use", "template": GLM.template}, {"name": "default", "template": tiny.TEMPLATE}]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": templates}))


def in_files(folder):
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(GLM.template)


@pytest.mark.parametrize("store", [listed, in_files])
@pytest.mark.parametrize("engine", ["llamacpp", "transformers"])
def test_it_is_fetched_and_read_from_a_checkpoint(hub, checkpoint, store, engine):
    store(checkpoint)
    hub.repos["owner/tiny"] = checkpoint
    with trimtab.load("owner/tiny", engine=engine, threads=1, context=64) as model:
        assert (model.engine.info.chat_template, model.engine.info.tool_template) == (tiny.TEMPLATE, GLM.template)


def test_it_is_used_and_gives_the_form_of_calls_only_when_there_are_tools():
    with scripted_model(GLM.reply, tool_template="For tools:" + GLM.template) as model:
        calls = model.chat("Hi", tools=TOOLS).tool_calls
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
        assert model.engine.text_in().startswith("For tools:[")
    with scripted_model("Yes", tool_template=GLM.template) as model, scripted_model("Yes") as without:
        assert model.chat("Hi").prompt_tokens == without.chat("Hi").prompt_tokens
        assert model.system_fingerprint != without.system_fingerprint


def test_a_template_that_the_user_gives_replaces_both():
    with trimtab.Model(ScriptedEngine("Yes", tool_template=GLM.template), "given", chat_template=CHATML) as model:
        model.chat("Hi", tools=TOOLS)
        assert "You can call these tools" in model.engine.text_in()
