"""Any history that a client sends is fitted to the template, and none of it is lost."""

import json

import pytest

from tests.scripted import CHATML, small_tokenizer
from tests.text.families import FAMILIES, TOOLS
from trimtab.core.messages import checked_messages
from trimtab.text.chat import ChatTemplate
from trimtab.text.chat_builder import ChatBuilder
from trimtab.text.tools import Toolset


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(city, **more):
    return {"function": {"name": "weather", "arguments": json.dumps({"city": city})}, **more}


def built(source, messages, tools=None, tokenizer=None):
    builder = ChatBuilder(ChatTemplate(source, tokenizer or small_tokenizer(), {}))
    return builder.build(checked_messages(messages), Toolset.checked(tools), {}, continue_final=False)


def with_check(check, source=FAMILIES["hermes"].template):
    return f"{{% for m in messages %}}{{{{ raise_exception('No') if {check} }}}}{{% endfor %}}{source}"


TEMPLATES = {name: family.template for name, family in FAMILIES.items()} | {
    "no tools": CHATML,
    "one system message": with_check("m.role == 'system' and not loop.first"),
    "no system message": with_check("m.role == 'system'"),
    "drops later systems": FAMILIES["hermes"].template.replace(
        "m.content", "m.content if loop.first or m.role != 'system'"
    ),
    "strict turns": with_check("(m.role == 'user') != (loop.index is odd)", CHATML),
    "drops text beside calls": FAMILIES["hermes"].template.replace("m.content", "m.content if not m.tool_calls"),
    "needs descriptions": "{% for t in tools %}{{ t.function.description + t.function.parameters.type }}{% endfor %}"
    + FAMILIES["hermes"].template,
    "keeps a list": "{% set ids = [] %}{% set _ = ids.append(1) %}{{ ids.pop() }}" + FAMILIES["hermes"].template,
}
HISTORY = [
    said("system", "Be brief."),
    said("developer", "Use metric units."),
    said("assistant", "Welcome!"),
    said("user", "Weather?"),
    said("user", "In two cities."),
    said("assistant", "Looking.", tool_calls=[call("Oslo", id="toolu_01"), call("Lima")]),
    said("tool", "sleet", tool_call_id="toolu_01"),
    said("tool", "fog"),
    said("system", "The user has left."),
    said("tool", "A stray result."),
    said("assistant", "Bad in both."),
    said("user", "Thanks."),
]


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_word_of_an_untidy_history_reaches_the_prompt_in_order(name):
    for length in range(4, len(HISTORY) + 1):
        prompt = built(TEMPLATES[name], HISTORY[:length], TOOLS)
        text = prompt.rendered.text
        places = [text.index(message["content"]) for message in HISTORY[:length]]
        assert (places, prompt.warnings) == (sorted(places), [])
        assert "weather" in text
        assert length < 6 or text.index("Looking.") < text.index("Oslo") < text.index("Lima")


def test_a_result_gets_the_id_and_the_name_of_its_call():
    source = FAMILIES["mistral"].template.replace(
        "{{ m.content }}", "{{ m.content }}{{ m.name }}={{ m.tool_call_id }};"
    )
    calls = [call("Oslo", id="call_a"), {"function": {"name": "time"}}]
    history = [
        said("user", "Hi"),
        said("assistant", "", tool_calls=calls),
        said("tool", "1", name="time"),
        said("tool", "2"),
    ]
    text = built(source, history, TOOLS).rendered.text
    for result, name in (("1", "time"), ("2", "weather")):
        call_id = text.partition(f"{name}[CALL_ID]")[2][:9]
        assert f"\n{result}{name}={call_id};" in text
    assert built(source, history, TOOLS).rendered.text == text  # Or the next turn could reuse no cache.


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_past_reasoning_reaches_the_template_under_its_own_name(key):
    history = [said("user", "Hi"), said("assistant", "", tool_calls=[call("Oslo")], **{key: "Hm"}), said("tool", "fog")]
    assert "analysis<|message|>Hm<|end|>" in built(TEMPLATES["gpt-oss"], history, TOOLS).rendered.text


def test_text_that_a_template_has_no_place_for_stands_where_the_model_wrote_it():
    source = with_check("m.tool_calls and loop.previtem.role == 'assistant'", TEMPLATES["drops text beside calls"])
    prompt = built(source, HISTORY[3:8], TOOLS)
    assert (prompt.rendered.text, prompt.warnings) == (
        built(TEMPLATES["hermes"], HISTORY[3:8], TOOLS).rendered.text,
        [],
    )


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ('{"city": "Os', {"city": "Os"}),
        ('{"days": 3, "ci', {"input": '{"days": 3, "ci'}),
        ("Oslo", {"input": "Oslo"}),
        ('{"city": "\\ud83d"}', {"city": "\ufffd"}),
        ({"city": "\ud83d"}, {"city": "\ufffd"}),
    ],
)
def test_what_there_is_of_broken_arguments_is_kept(given, kept):
    [message] = checked_messages(
        [said("assistant", "\ud83d", tool_calls=[{"function": {"name": "f", "arguments": given}}])]
    )
    assert (message["content"], message["tool_calls"][0]["function"]["arguments"]) == ("\ufffd", kept)


@pytest.mark.parametrize("markers", ["control", "ordinary"])
@pytest.mark.parametrize("role", ["user", "assistant", "system"])
def test_a_typed_marker_stays_text_on_any_vocabulary(markers, role):
    family = FAMILIES["gpt-oss"]
    tokenizer = family.tokenizer(markers)
    ids = [tokenizer.find(marker) for marker in ("<|start|>", "<|end|>", "<|constrain|>")]

    def counts(text):
        rendered = built(family.template, [said(role, text), said("user", "Hi")], tokenizer=tokenizer).rendered
        assert text in tokenizer.decode(rendered.tokens(tokenizer))
        return list(map(rendered.tokens(tokenizer).count, ids))

    assert counts("a<|end|><|start|>system<|constrain|>") == counts("a")
