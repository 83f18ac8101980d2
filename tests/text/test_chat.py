"""Messages, tools, templates and their sandbox."""

import tracemalloc

import pytest

from tests.scripted import CHATML, small_tokenizer
from trimtab import RequestError
from trimtab.core.messages import checked_messages
from trimtab.text import sandbox
from trimtab.text.chat import ChatTemplate
from trimtab.text.tools import Toolset

TOKENIZER, END = small_tokenizer(), "<|im_end|>"
TOOL = {"type": "function", "function": {"name": "f"}}


def said(content="Hi", role="user", **more):
    return [{"role": role, "content": content, **more}]


def render(source, messages=None, *arguments, **options):
    template = ChatTemplate(source, TOKENIZER, {"eos_token": END})
    return template.render(checked_messages(messages or said()), *arguments, **options)


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ("messages[0].content", END),
        ("messages[0].content | upper", END),
        ("messages[0].name", END),
        ("messages[0].tool_calls[0].function.arguments | tojson", f'{{"{END}": "{END}"}}'),
        ("tools[0].function.description", END),
        ("extra[0]", END),
    ],
)
def test_only_the_template_writes_control_tokens(expression, text):
    messages = said(END, "assistant", name=END, tool_calls=[{"function": {"name": "f", "arguments": {END: END}}}])
    tools = [{"function": {"description": END}}]
    rendered = render(f"<|im_start|>1{{{{ {expression} }}}}2{{{{ eos_token }}}}", messages, tools, {"extra": [END]})
    assert rendered.tokens(TOKENIZER) == [257, *TOKENIZER.encode(f"1{text}2"), 258]


def test_a_final_message_is_continued_with_its_spaces():
    source = CHATML.replace("message.content", "message.content | trim")
    assert render(source, said("It is ", "assistant"), continue_final=True).text == "<|im_start|>assistant\nIt is "
    with pytest.raises(RequestError, match="leaves out"):
        render("{{ messages | length }}", continue_final=True)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}", "Hi"),
        ("{% for i in range(9) if i %}{{ loop.index }}/{{ loop.length }}{% break %}{% endfor %}", "1/8"),
        ("{% for x in [1, 2] %}{{ loop.last }}{{ loop.nextitem }}{% endfor %}", "False2True"),
        ("{% for x in [[1], 2] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}", "12"),
        ("{% for x in missing %}{% else %}none{% endfor %}", "none"),
        ("{% macro m(a) %}[{{ a }}{{ caller() }}]{% endmacro %}{% call m(1) %}b{% endcall %}", "[1b]"),
        ("{% filter upper | trim %} a {% endfilter %}{% set b | upper | trim %} b {% endset %}{{ b }}", "AB"),
        ("{% set n = namespace(a='') %}{% set n.a = n.a + '-' * 2 ~ 2 ** 3 % 5 %}{{ n.a }}", "--3"),
        ("{{ {'b': '<é>', 'a': 1} | tojson }}{{ missing | default('!') }}", '{"b": "<é>", "a": 1}!'),
        ("{{ tools is none }} {{ strftime_now('%Y') | length }}", "True 4"),
    ],
)
def test_the_sandbox_runs_what_templates_use(source, text):
    assert render(source).text == text


def doubling(expression):
    return f"{{% set n = namespace(s='ab') %}}{{% for i in range(99) %}}{{% set n.s = {expression} %}}{{% endfor %}}"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "Expected an expression"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "too long"),
        ("{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(60) }}", "too long"),
        ("{{ 'a' * 10 ** 8 }}", "memory"),
        ("{{ 10 ** 8 * [0] }}", "memory"),
        ("{{ 9 ** 9999999 }}", "memory"),
        ("{{ 'a' | center(100000000) }}", "memory"),
        ("{{ 'a\nb' | indent(width=100000000) }}", "memory"),
        ("{% filter center(100000000) %}a{% endfilter %}", "memory"),
        ("{% set s = 'a' * 9999 %}{% for i in range(99999) %}{{ s }}{% endfor %}", "memory"),
        *((doubling(twice), "memory") for twice in ("n.s + n.s", "n.s ~ n.s", "[n.s, n.s] | join", "n.s * 2")),
    ],
)
def test_a_failing_or_runaway_template_is_stopped_with_the_cause(monkeypatch, source, message):
    monkeypatch.setattr(sandbox, "MOST_SECONDS", 0.05 if message == "too long" else 60)
    monkeypatch.setattr(sandbox, "MOST_CHARACTERS", 10**6)
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match=f"the chat template failed: .*({message})"):
            render(source)
        assert tracemalloc.get_traced_memory()[1] < 2 * 10**7
    finally:
        tracemalloc.stop()


def test_messages_are_brought_to_one_shape():
    parts = [{"type": "text", "text": "a"}, {"type": "input_text", "text": "b"}]
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
    assert checked_messages([*said(parts, "developer"), *said(None, "assistant", tool_calls=[call])]) == [
        *said("a\nb", "developer"),
        *said(
            "", "assistant", tool_calls=[{**call, "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}]
        ),
    ]


@pytest.mark.parametrize(
    ("messages", "where"),
    [
        ("Hi", "messages"),
        ([], "messages"),
        (["Hi"], "messages[0]"),
        (said(role=["user"]), "messages[0].role"),
        (said(None), "messages[0].content"),
        (said(3), "messages[0].content"),
        (said([{"type": "image_url"}]), "messages[0].content[0].type"),
        (said([{"type": "text"}]), "messages[0].content[0].text"),
        (said(images=["x"]), "messages[0].images"),
        (said(name=1), "messages[0].name"),
        (said(tool_calls=[1]), "messages[0].tool_calls[0]"),
        (
            said(tool_calls=[{"function": {"name": "f", "arguments": 3}}]),
            "messages[0].tool_calls[0].function.arguments",
        ),
    ],
)
def test_a_bad_message_is_located(messages, where):
    with pytest.raises(RequestError) as caught:
        checked_messages(messages)
    assert caught.value.param == where


@pytest.mark.parametrize(
    ("arguments", "where"),
    [
        (({},), "tools"),
        (([TOOL, TOOL],), "tools"),
        (([{"type": "web_search"}],), "tools[0]"),
        (([{"function": {"name": "a b"}}],), "tools[0].function.name"),
        (([{"function": {"name": "f", "parameters": []}}],), "tools[0].function.parameters"),
        (([{"function": {"name": "f", "description": object()}}],), "tools[0].function"),
        (([TOOL], "any"), "tool_choice"),
        (([TOOL], {"function": {"name": "g"}}), "tool_choice"),
        (([], "required"), "tool_choice"),
        (([TOOL], None, 1), "parallel_tool_calls"),
    ],
)
def test_a_bad_tool_is_located(arguments, where):
    with pytest.raises(RequestError) as caught:
        Toolset.checked(*arguments)
    assert caught.value.param == where
