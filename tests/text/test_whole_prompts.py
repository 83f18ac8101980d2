"""Whatever the template, a prompt holds every text of its chat, with each result tied to its call."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest

from tests.scripted import CHATML, small_tokenizer
from tests.text.conversations import Conversation, random_conversation
from tests.text.families import FAMILIES, TOOLS
from tests.text.test_fitting import TEMPLATES, built, call, said, with_check
from trimtab import RequestError
from trimtab.text.chat import ChatTemplate
from trimtab.text.chat_builder import ChatBuilder

HERMES = FAMILIES["hermes"].template
HI = said("user", "Hi")
ASKED = [HI, said("assistant", "", tool_calls=[call("Oslo", id="a"), call("Lima", id="b")])]
NESTED = json.loads('{"items": ' * 600 + "{}" + "}" * 600)
STRIPS_REASONING = HERMES.replace("m.content", "m.content.split('</think>')[-1]")
ONE_LINE_FOR_A_TOOL = (
    "{% for t in tools %}{{ t.function.name }}: {{ t.function.description }} ("
    "{% for key, each in t.function.parameters.properties.items() %}{{ key }} {{ each.description }};{% endfor %})"
    "{% endfor %}"
)


def listing_tools(listing):
    return HERMES.replace("{{ tools | tojson }}", listing)


def showing_only(condition):
    return HERMES.replace("{% for m in messages %}", f"{{% for m in messages if {condition} %}}")


AWKWARD = {
    "parts": HERMES.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "needs a user": "{{ raise_exception('Who?') if 'user' not in messages | map(attribute='role') }}" + HERMES,
    "needs reasoning": with_check("m.role == 'assistant' and m.reasoning_content is undefined"),
    "needs every result": with_check("m.tool_calls and not loop.last and loop.nextitem.role != 'tool'"),
    "drops the first message": showing_only("m is not sameas messages[0] or m.role == 'user'"),
    "shows the last two messages": HERMES.replace("in messages", "in messages[-2:]"),
    "shows two calls": HERMES.replace("in m.tool_calls", "in m.tool_calls[:2]"),
    "shows calls backwards": HERMES.replace("in m.tool_calls", "in m.tool_calls[::-1]"),
    "shows only string arguments": FAMILIES["qwen coder"].template.replace(
        "{{ value }}", "{{ value if value is string }}"
    ),
    "shows tools only to a user": listing_tools("{{ tools | tojson if messages[-1].role == 'user' }}"),
    "shows only tools' names": listing_tools("{{ tools | map(attribute='function.name') | join(' ') }}"),
    "shows no nested schema": listing_tools(ONE_LINE_FOR_A_TOOL),
    "fails on a list of types": listing_tools(ONE_LINE_FOR_A_TOOL.replace("each.description", "each.type + ''")),
    "has no place for text beside calls": with_check(
        "m.tool_calls and not loop.first and loop.previtem.role == 'assistant' and not loop.previtem.tool_calls",
        TEMPLATES["drops text beside calls"],
    ),
    "cuts long results": HERMES.replace("m.content", "m.content[:16] if m.role == 'tool' else m.content"),
}


def builder_of(source):
    return ChatBuilder(ChatTemplate(source, small_tokenizer(), {"bos_token": "<s>", "eos_token": "<|im_end|>"}))


def text_of(source, messages, tools=None):
    return built(source, messages, tools).rendered.text


def result(call_id, content):
    return said("tool", content, tool_call_id=call_id)


@pytest.mark.parametrize("name", [*TEMPLATES, *AWKWARD])
def test_a_random_chat_is_shown_whole(name):
    builder = builder_of((TEMPLATES | AWKWARD)[name])
    for seed in range(30):
        conversation = random_conversation(seed)
        prompt = conversation.prompt(builder)
        assert (conversation.lost(prompt), conversation.untied(prompt)) == ([], []), seed


@pytest.mark.sweep
@pytest.mark.skipif("TRIMTAB_TEMPLATES" not in os.environ, reason="needs a folder of templates")
def test_no_real_template_loses_a_text():
    counts = Counter()
    faults = []
    for path in sorted(Path(os.environ["TRIMTAB_TEMPLATES"]).glob("*.jinja")):
        builder = builder_of(path.read_text(encoding="utf-8"))
        counts["templates"] += 1
        for seed in range(200):
            conversation = random_conversation(seed)
            counts.update(conversations=1, texts=len(conversation.words))
            try:
                prompt = conversation.prompt(builder)
            except RequestError as error:
                faults.append((path.name, seed, str(error)))
            else:
                faults += [(path.name, seed, word) for word in conversation.lost(prompt) + conversation.untied(prompt)]
    print(dict(counts))
    assert counts and faults == []


@pytest.mark.parametrize("name", [*FAMILIES, "no tools", "has no place for text beside calls", "needs a user"])
def test_each_turn_of_an_agent_begins_with_the_prompt_of_the_last(name):
    builder = builder_of((TEMPLATES | AWKWARD)[name])
    messages = [said("system", "Be brief.")]
    last = ""
    for turn in range(4):
        calls = [call("Oslo", id="a"), call("Lima", id="b")]
        messages += [said("assistant", f"Turn {turn}.", tool_calls=calls), result("b", "fog"), result("a", "sleet")]
        prompt = Conversation(messages, TOOLS, continue_final=False).prompt(builder)
        assert prompt.startswith(last)
        last = prompt.rpartition("fog")[0]


@pytest.mark.parametrize("name", [*FAMILIES, "no tools"])
def test_results_follow_their_calls_order(name):
    oslo, lima = result("a", "sleet"), result("b", "fog")
    in_order = text_of(TEMPLATES[name], [*ASKED, oslo, lima, HI])
    assert in_order.index("sleet") < in_order.index("fog")
    for others in ([lima, oslo, HI], [lima, HI, oslo], [lima, said("tool", "sleet"), HI]):
        assert text_of(TEMPLATES[name], [*ASKED, *others]) == in_order


@pytest.mark.parametrize(
    ("rest", "shown"),
    [
        ([result("b", "fog")], ["tool\n(no result)", "tool\nfog"]),
        ([result("a", "sleet")], ["tool\nsleet"]),
        (
            [result("a", "sleet"), result("a", "hail")],
            ["tool\nsleet", 'user\nTool result: weather({"city": "Oslo"}) returned: hail'],
        ),
        (
            [HI, said("assistant", "Wait."), result("b", "fog")],
            ["user\nHi", "assistant\nWait.", 'user\nTool result: weather({"city": "Lima"}) returned: fog'],
        ),
        ([result("z", "hail"), result("a", "sleet")], ["tool\nsleet", "user\nTool result: hail"]),
        ([result("x", "sleet"), result("y", "fog")], ["tool\nsleet", "tool\nfog"]),
        ([said("tool", "noon", name="time")], ["user\nTool result: time: noon"]),
    ],
)
def test_no_result_can_be_taken_for_another_calls(rest, shown):
    after_calls = text_of(HERMES, ASKED + rest).partition("</tool_call><|im_end|>\n")[2]
    assert after_calls == "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in shown) + "<|im_start|>assistant\n"


def test_calls_in_messages_of_their_own_are_each_followed_by_their_result():
    oslo, lima = (said("assistant", "", tool_calls=[each]) for each in ASKED[1]["tool_calls"])
    tidy = [HI, oslo, result("a", "sleet"), lima, result("b", "fog")]
    assert text_of(HERMES, [HI, oslo, lima, tidy[4], tidy[2]]) == text_of(HERMES, tidy)


def test_calls_that_share_an_id_get_one_each():
    source = FAMILIES["mistral"].template.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_call_id }}")
    calls = [call("Oslo", id="123456789"), call("Lima", id="123456789")]
    results = [result("123456789", "sleet "), result("123456789", "fog ")]
    text = text_of(source, [HI, said("assistant", "", tool_calls=calls), *results])
    for expected in ('123456789[ARGS]{"city": "Oslo"}', 'call00001[ARGS]{"city": "Lima"}', "fog call00001"):
        assert expected in text


def test_a_template_that_queues_calls_is_given_a_result_for_each():
    source = "{% set queue = [] %}" + HERMES.replace(
        "{{ f | tojson }}", "{{ f | tojson }}{{ queue.append(f.name) or '' }}"
    )
    source = source.replace("{{ m.content }}", "{{ queue.pop(0) + ': ' if m.role == 'tool' }}{{ m.content }}")
    asks_time = said("assistant", "", tool_calls=[{"id": "t", "function": {"name": "time"}}])
    assert "time: noon" in text_of(source, [*ASKED, HI, asks_time, result("t", "noon")])


def test_an_empty_result_keeps_its_place():
    text = text_of(showing_only("m.content or m.tool_calls"), [*ASKED, result("a", ""), result("b", "fog")])
    assert "tool\n(empty)<|im_end|>\n<|im_start|>tool\nfog" in text


def test_a_text_that_other_text_repeats_is_still_missed():
    source = showing_only("m.role != 'tool' or m is sameas messages[-1]")
    assert "Tool result: Oslo\nTool result: Lima" in text_of(source, [*ASKED, result("a", "Oslo"), result("b", "Lima")])


def test_a_text_that_repeats_itself_is_not_cut():
    assert "fog " * 9 in text_of(AWKWARD["cuts long results"], [*ASKED, result("a", "fog " * 9)])


def test_a_text_that_is_only_escaped_is_left_to_the_template():
    source = CHATML.replace("message.content", "message.content | tojson(ensure_ascii=true) | e")
    assert "&#34;\\u00c9t\\u00e9 &lt;1&gt;\\nend&#34;" in text_of(source, [said("user", "Été <1>\nend")])


def test_a_template_that_reads_only_parts_is_given_parts():
    chat = [said("system", "Be brief."), *ASKED, result("a", "sleet")]
    assert text_of(AWKWARD["parts"], chat) == text_of(HERMES, chat)


@pytest.mark.parametrize("source", [AWKWARD["needs a user"], showing_only("messages | length > 1 or m.role == 'user'")])
def test_a_chat_without_a_users_turn_is_given_a_blank_one(source):
    assert text_of(source, [said("system", "Be brief.")]) == text_of(
        HERMES, [said("system", "Be brief."), said("user", " ")]
    )


def test_a_speakers_name_is_shown_once():
    chat = [said("user", "Hi", name="Ann"), said("assistant", "<think>Hm</think>Yes", name="Bot"), HI]
    text = text_of(STRIPS_REASONING, chat)
    assert "user\nAnn: Hi<|im_end|>\n<|im_start|>assistant\nBot: Yes<|im_end|>" in text
    assert "<|im_start|>Ann\nHi<|im_end|>" in text_of(HERMES.replace("{{ m.role }}", "{{ m.name or m.role }}"), chat)


@pytest.mark.parametrize(
    ("role", "content", "shown"),
    [
        ("assistant", "<think>Hm</think>Yes", "Yes"),
        ("assistant", "Hm</think>Yes", "Yes"),
        ("assistant", "<think>Hm</think>End with </think> then.", "End with </think> then."),
        ("assistant", "Put it in <think> and </think> tags.", "Put it in <think> and </think> tags."),
        ("user", "What is </think> for?", "What is </think> for?"),
    ],
)
def test_only_reasoning_is_dropped_for_its_marker(role, content, shown):
    assert f"{role}\n{shown}<|im_end|>" in text_of(STRIPS_REASONING, [HI, said(role, content), HI])


@pytest.mark.parametrize(("content", "shown"), [("Hi/think", "Hi"), ("See docs/thinker.md", "See docs/thinker.md")])
def test_a_template_may_remove_its_own_switch_and_nothing_else(content, shown):
    source = CHATML.replace("message.content", "message.content.replace('/think', '')")
    assert f"user\n{shown}<|im_end|>" in text_of(source, [said("user", content)])


def test_only_a_tool_that_loses_part_of_its_schema_has_it_in_its_description():
    simple = {"properties": {"max_days": {"type": "integer", "title": "Max Days", "description": "How many."}}}
    bounded = {"properties": {"days": {"type": "integer", "maximum": 7}}}
    tools = [
        {"function": {"name": name, "description": "Looks.", "parameters": schema}}
        for name, schema in (("a", simple), ("b", bounded))
    ]
    assert text_of(AWKWARD["shows no nested schema"], [HI], tools).startswith(
        f"a: Looks. (max_days How many.;)b: Looks. The JSON Schema of its parameters: {json.dumps(bounded)} (days ;)"
    )


def test_a_large_number_in_a_call_is_no_width():
    calls = [{"function": {"name": "time", "arguments": {"since": 1700000000}}}]
    assert "time{since:1700000000}" in text_of(TEMPLATES["gemma 4"], [HI, said("assistant", "", tool_calls=calls)])


def test_a_template_may_take_its_tools_as_text():
    source = HERMES.replace("{% if tools %}{{ tools | tojson }}{% endif %}", "{{ functions + ' on ' + datetime }}")
    assert text_of(source, [HI]).startswith("[] on ")
    assert json.loads(text_of(source, [HI], TOOLS).partition(" on ")[0]) == [tool["function"] for tool in TOOLS]


@pytest.mark.parametrize(
    ("source", "chat", "message"),
    [
        ("{{ messages | length }}", Conversation([HI], [], continue_final=False), "template leaves out 'Hi'"),
        (HERMES, Conversation([HI], [{"function": {"name": "f", "parameters": NESTED}}], False), "nested too deeply"),
        (HERMES, Conversation(ASKED, [], continue_final=True), "has tool calls, so it cannot be continued"),
    ],
)
def test_a_chat_that_cannot_be_shown_is_refused(source, chat, message):
    with pytest.raises(RequestError, match=message) as caught:
        chat.prompt(builder_of(source))
    assert caught.value.param == "messages"
