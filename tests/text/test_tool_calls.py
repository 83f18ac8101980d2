import json
import random

import pytest

from trimtab.text.formats.description import ChatFormat
from trimtab.text.replies.parser import AnswerText, ReplyParser
from trimtab.text.tools import Toolset

ARGUMENTS = '{"text": "a \\"}\\" </tool_call> \\\\", "more": {"n": [1]}}'
F, G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name":"g","arguments":{}}'
ONE, BOTH = [("f", ARGUMENTS)], [("f", ARGUMENTS), ("g", "{}")]
TYPES = {"s": {"type": "string"}, "n": {"type": "integer"}, "o": {"anyOf": [{"type": "string"}, {"type": "null"}]}}
FUNCTIONS = {"f": {"parameters": {"properties": TYPES}}, "g": {}}
VALUES = {"s": "1", "n": "2", "o": "None", "b": "True", "x": " a\n<b>"}
TAGGED = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in VALUES.items())
CALLS = [
    (
        f"<tool_call>\n<function=f>\n{TAGGED}</function>\n</tool_call>\n<tool_call><function=g></function></tool_call>",
        "",
        [("f", '{"s": "1", "n": 2, "o": null, "b": true, "x": " a\\n<b>"}'), ("g", "{}")],
    ),
    (f"<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", "", BOTH),
    (f"Let me look. <tool_call>{F}</tool_call>Done", "Let me look. Done", ONE),
    (f"<tool_call>{F}", "", ONE),
    (F.replace("arguments", "parameters"), "", ONE),
    (f'<|python_tag|>{{"type": "function", {F[1:]}; {G}', "", BOTH),
    (f'[TOOL_CALLS] [{F[:-1]}, "id": "abc"}}, {G}]', "", BOTH),
    (f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[ARGS]{{}}", "", BOTH),
    (f"[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}", "", ONE),
    (f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "f"}}</tool_call>', "", ONE),
    (json.dumps({"name": "f", "arguments": ARGUMENTS}), "", ONE),
    ('<tool_call>{"name": "g"}</tool_call>', "", [("g", "{}")]),
]
NOT_CALLS = [
    "a < b <tool",
    " [1, 2]",
    '{"name": "f"}',
    '{"name": "Ada", "arguments": {}}',
    '{"colour": "red"} and more',
    "<tool_call><function=h></function>",
    "<tool_call>oops</tool_call>",
    '<tool_call>{"name": "f", "arguments": 3}</tool_call>',
    f"For example: {F}",
    '{"name": ["f"], "arguments": {}}',
    '{"arguments": {"a": NaN}, "name": "f"}',
    '{"arguments": {"a": "\\ud800"}, "name": "f"}',
]
FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "<|python_tag|>", F, G, ARGUMENTS),
    *('{"name": "f", "arguments": ', '"name"', '"arguments"', '"type": "function", ', '"f"', "null"),
    *("<tool_call><function=f>", "</function>", "<parameter=n>", "</parameter>"),
    *'{}[]":,;\\<f \n\xa0é',
]


def parse(chunks, parallel=True):
    tools = tuple({"function": {"name": name, **function}} for name, function in FUNCTIONS.items())
    parser = ReplyParser(ChatFormat(), Toolset(tools, parallel=parallel))
    content, calls = "", []
    for part in [*(part for chunk in chunks for part in parser.feed(chunk)), *parser.finish()]:
        if isinstance(part, AnswerText):
            content += part.text
            continue
        if part.name:
            assert (part.index, len(part.id)) == (len(calls), 9)
            calls.append((part.name, ""))
        calls[part.index] = (calls[part.index][0], calls[part.index][1] + part.arguments)
    return content, calls, parser.call_cut_short


@pytest.mark.parametrize(("text", "content", "calls"), [*CALLS, *((text, text, []) for text in NOT_CALLS)])
def test_each_form_at_each_split(text, content, calls):
    for chunks in (text, *((text[:at], text[at:]) for at in range(len(text)))):
        assert parse(chunks) == (content, calls, False)


def test_arguments_stream_before_the_call_is_complete():
    assert parse(['<tool_call>{"name": "f", "arguments": {"a']) == ("", [("f", '{"a')], True)
    assert parse(["<tool_call><function=f><parameter=s>1</function>"]) == ("", [("f", '{"s": "1</function>')], True)


def test_one_call_is_all_without_parallel_calls():
    assert parse([f"{F}; {G}"], parallel=False) == ("", ONE, False)


def test_deep_nesting_is_content():
    text = '{"arguments": ' + "[" * 20_000 + "]" * 20_000 + "}"
    assert parse([text]) == (text, [], False)


@pytest.mark.parametrize("rounds", [2000, pytest.param(200_000, marks=pytest.mark.sweep)])
def test_any_text_reads_the_same_however_it_is_split_and_none_is_lost(rounds):
    chance = random.Random(rounds)
    for _ in range(rounds):
        text, parallel = "".join(chance.choices(FRAGMENTS, k=chance.randint(1, 9))), chance.random() < 0.8
        cuts = sorted(chance.choices(range(len(text)), k=chance.randint(1, 30)))
        content, calls, _ = whole = parse([text], parallel)
        assert parse([text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], parallel) == whole, text
        assert calls or content == text
