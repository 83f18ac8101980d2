"""Each family's calls and reasoning: derived from its template, read, and enforced."""

import json
import logging
import random

import jsonschema
import numpy as np
import pytest

from tests.generation.conftest import HI
from tests.scripted import CHATML, CONTROLS, ScriptedEngine, small_tokenizer
from tests.text.families import CALLS, FAMILIES, HARMONY, TOOLS, WEATHER, template
from trimtab import Model, RequestError, TrimtabWarning
from trimtab.local.planner import Planner
from trimtab.text.files import read_description
from trimtab.text.formats.description import ChatFormat
from trimtab.text.replies.parser import ReplyParser
from trimtab.text.tools import CallDelta, Toolset

every_family = pytest.mark.parametrize("name", FAMILIES)
every_vocabulary = pytest.mark.parametrize("markers", ["control", "ordinary", "spelt"])
THINKS = "{# <think> #}"


def drawing_from(model, row_after):
    """`row_after` gives the logits after the tokens of the reply so far."""
    plans = []

    def plan(request):
        plans.append(Planner.plan(model.planner, request))
        return plans[-1]

    model.planner.plan = plan
    model.engine.logits = lambda tokens: row_after(tokens[len(plans[-1].prompt) :])
    return model


def recite(model, text, **options):
    """The reply of a model that wants to write just this text, and then to end."""
    script = [*model.tokenizer.encode(text, parse_special=True), model.tokenizer.end_tokens[-1]]

    def row_after(written):
        row = np.zeros(len(model.tokenizer), np.float32)
        row[script[min(len(written), len(script) - 1)]] = 40
        return row

    drawing_from(model, row_after)
    return model.chat(HI, **{"temperature": 0, "max_tokens": 600} | options)


def calls_of(result):
    return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]


def expected_of(name):
    return CALLS if FAMILIES[name].parallel else CALLS[:1]


@every_family
@every_vocabulary
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_model_may_write_its_own_calls_token_for_token(family, name, markers, choice):
    result = recite(family(name, markers), FAMILIES[name].reply, tools=TOOLS, tool_choice=choice)
    assert (calls_of(result), result.text, result.finish_reason) == (expected_of(name), "", "tool_calls")
    assert b"".join(token.bytes for token in result.tokens).decode() == FAMILIES[name].reply


@every_family
def test_calls_are_read_alike_however_they_are_split(family, name):
    chat_format, reply = family(name).planner.chat.format, FAMILIES[name].reply
    for chunks in (reply, *((reply[:at], reply[at:]) for at in range(len(reply)))):
        parser = ReplyParser(chat_format, Toolset.checked(TOOLS))
        parts = [*(part for chunk in chunks for part in parser.feed(chunk)), *parser.finish()]
        assert all(isinstance(part, CallDelta) for part in parts)
        calls = [
            (first.name, json.loads("".join(part.arguments for part in parts if part.index == first.index)))
            for first in parts
            if first.name
        ]
        assert calls == expected_of(name)


@every_family
def test_any_mix_of_a_familys_markup_reads_the_same_however_it_is_split(family, name):
    chat_format, reply, chance = (
        family(name, more=THINKS).planner.chat.format,
        FAMILIES[name].reply,
        random.Random(name),
    )

    def read(chunks):
        parser, joined = ReplyParser(chat_format, Toolset.checked(TOOLS)), {}
        for part in [*(part for chunk in chunks for part in parser.feed(chunk)), *parser.finish()]:
            key, text = (
                (part.index, (part.name or "") + part.arguments) if type(part) is CallDelta else (type(part), part.text)
            )
            joined[key] = joined.get(key, "") + text
        return joined, parser.call_cut_short

    for _ in range(150):
        cuts = [sorted(chance.choices(range(len(reply) + 1), k=2)) for _ in range(3)]
        scraps = [reply[:end] if chance.random() < 0.6 else reply[start:end] for start, end in cuts]
        text = "".join(chance.sample([*scraps, *chat_format.markers, " é\n"], 4))
        assert read(text) == read([text]), text


PLACE = {"type": "object", "properties": {"lat": {"type": "number", "minimum": 0, "maximum": 9}}, "required": ["lat"]}
HARD = {
    "type": "object",
    "$defs": {"code": {"type": "string", "maxLength": 3}, "place": PLACE | {"additionalProperties": False}},
    "properties": {
        "code": {"$ref": "#/$defs/code"},
        "year": {"enum": ["2024", "null", 7]},
        "day": {"type": "string", "format": "date"},
        "digits": {"type": "string", "pattern": "^[0-9]{2}$"},
        "either": {"oneOf": [{"type": "string", "maxLength": 4}, {"type": "null"}]},
        "on": {"type": "boolean"},
        "keys": {"type": "object", "properties": {"a b:": {"const": 1}}, "additionalProperties": False},
        "places": {"type": "array", "items": {"$ref": "#/$defs/place"}, "maxItems": 2},
        "place": {"$ref": "#/$defs/place"},
    },
    "required": ["code", "year", "digits", "place", "keys"],
}


@every_family
@pytest.mark.parametrize(("markers", "choice"), [("control", "auto"), ("spelt", "required")])
def test_once_a_call_opens_even_noise_keeps_to_the_schema(family, name, markers, choice):
    model = family(name, markers)
    opening = model.tokenizer.encode(FAMILIES[name].reply.partition("weather")[0], parse_special=True)
    if not model.planner.chat.format.calls[0].opener:  # Only a tool's name shows that this is a call.
        opening = model.tokenizer.encode(FAMILIES[name].reply.partition("weather")[0] + "weather")
        opening += model.tokenizer.encode("(" if name == "llama 4" else '", "parameters":')

    def row_after(written):
        row = np.random.default_rng(written[-9:]).random(len(model.tokenizer))
        row[[*b"12", *model.tokenizer.end_tokens]] += 2
        row[opening[len(written) :][:1]] = 40
        return row

    drawing_from(model, row_after)
    tools = [{"function": {"name": "weather", "parameters": HARD}}]
    result = model.chat(HI, seed=1, n=4, max_tokens=1500, tools=tools, tool_choice=choice, parallel_tool_calls=False)
    for reply in result.choices:
        assert (reply.finish_reason, reply.text) == ("tool_calls", "")
        [(_, arguments)] = calls_of(reply)
        jsonschema.validate(arguments, HARD | {"additionalProperties": False})


@pytest.mark.parametrize("name", ["qwen coder", "glm", "deepseek v4", "gemma 4", "lfm2"])
def test_values_of_every_kind_come_back_as_the_template_wrote_them(family, name):
    arguments = {"b": ' a\n"</function>" \\é ', "a": [1.5, {"k": "v"}], "c": None, "d": True, "e": "[1]", "f": ""}
    kinds = {"a": "array", "b": "string", "c": ["string", "null"], "d": "boolean", "e": "string", "f": "string"}
    schema = {"properties": {key: {"type": kind} for key, kind in kinds.items()}}
    chat = family(name).planner.chat
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    text = chat.template.probe({"messages": [call]}).partition("\n")[2].partition("<|im_end|>")[0]
    parser = ReplyParser(chat.format, Toolset.checked([{"function": {"name": "f", "parameters": schema}}]))
    assert json.loads("".join(part.arguments for part in parser.feed(text))) == arguments


def test_arguments_that_are_written_one_by_one_may_come_in_any_order(family):
    reply = "<tool_call>weather<arg_key>unit</arg_key><arg_value>F</arg_value>"
    reply += "<arg_key>city</arg_key><arg_value></arg_value>"
    assert calls_of(recite(family("glm"), reply + "</tool_call>", tools=TOOLS)) == [
        ("weather", {"unit": "F", "city": ""})
    ]


def test_text_is_free_until_a_call_opens_and_no_stop_cuts_the_call(family):
    model = family("hermes")
    wanted = 'See <b>.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "unit": "K"}}\n</tool_call>'
    result = recite(model, wanted, tools=TOOLS, stop=["Oslo"], logit_bias={ord("F"): 1})
    assert (result.text, calls_of(result)) == ("See <b>.\n", [("weather", {"city": "Oslo", "unit": "F"})])


def test_a_call_may_open_in_the_middle_of_a_token(scripted):
    model = scripted(chat_template=FAMILIES["hermes"].template, tokenizer=small_tokenizer([" <", '>{"']))
    model.engine.reply = 'So <tool_call>{"name": "weather", "arguments": {"unit": "K"}}'
    result = model.chat(HI, tools=TOOLS, seed=0, parallel_tool_calls=False, logit_bias={ord('"'): 5})
    assert result.text == "So "
    jsonschema.validate(calls_of(result)[0][1], WEATHER)


@pytest.mark.parametrize(
    "form", ['{{"name": "weather", "arguments": {}}}', '```json\n{{"name":"weather","arguments":{}}}\n```']
)
def test_a_model_without_a_format_is_held_to_the_schema_too(scripted, form):
    reply = form.format('{"city": "Oslo", "unit": "K"}') + "\nDone."
    result = recite(scripted(), reply, tools=TOOLS, logit_bias={ord("F"): 1})
    assert (result.text, calls_of(result)) == ("Done.", [("weather", {"city": "Oslo", "unit": "F"})])


def test_under_auto_only_a_keyword_that_cannot_be_read_is_warned_of(family):
    tools = [
        *TOOLS,
        {"function": {"name": "odd", "parameters": {"$ref": "https://example.com/schema"}, "strict": True}},
    ]
    with pytest.warns(TrimtabWarning, match=r"in the tool odd, \$ref names .* so it is ignored") as caught:
        result = recite(
            family("glm"), "<tool_call>odd<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>", tools=tools
        )
    assert (len(caught), calls_of(result)) == (1, [("odd", {"a": 1})])


def test_a_call_may_come_before_the_reasoning_is_closed_or_without_its_outer_tags(family):
    model, reply = family("qwen coder", more=THINKS), FAMILIES["qwen coder"].reply
    early = recite(model, f"<think>Hm{reply}", tools=TOOLS)
    assert (early.reasoning, calls_of(early)) == ("Hm", CALLS)
    assert calls_of(recite(model, "<function=time>\n</function>", tools=TOOLS)) == CALLS[1:]


THOUGHTS = {
    "a newline first": (CHATML + THINKS, ("<think>", "</think>"), "\n<think>Hm</think>\n", ""),
    "gemma 4": (
        CHATML + "{# <|channel>thought #}",
        ("<|channel>", "<channel|>"),
        "<|channel>thought\nHm<channel|>",
        "",
    ),
    "gpt-oss": (
        HARMONY,
        ("<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"),
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    ),
}


@pytest.mark.parametrize("name", THOUGHTS)
@pytest.mark.parametrize("as_controls", [True, False])
@pytest.mark.parametrize("knobs", [{}, {"choice": ["Yes", "No"], "stop": "s"}, {"banned_phrases": "Ye!"}])
def test_reasoning_and_its_markup_stay_out_of_the_answer(scripted, name, as_controls, knobs):
    source, markers, thought, header = THOUGHTS[name]
    model = scripted(chat_template=source, tokenizer=small_tokenizer((), CONTROLS + markers * as_controls))
    result = recite(model, f"{thought.rstrip()}{header}Yes", **knobs)
    assert (result.reasoning, result.text, result.finish_reason) == ("Hm", "Yes", "stop")
    direct = recite(model, f"{header}Yes", **knobs)
    assert (direct.reasoning, direct.text) == ("", "Yes")


def test_gpt_oss_calls_as_it_was_trained_to_after_a_preamble(family):
    reply = (
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.time <|constrain|>json<|message|>{}"
    )
    model = family("gpt-oss")
    result = recite(model, reply, tools=TOOLS)
    assert (result.reasoning, result.text, calls_of(result)) == ("Hm", "Wait.", CALLS[1:])
    assert [recite(model, reply, max_tokens=limit).text for limit in range(1, 24)] == [""] * 23


@pytest.mark.parametrize("switch", ["", "{{ '<think></think>' if enable_thinking is false }}"])
def test_an_effort_of_none_stops_reasoning_with_or_without_the_templates_help(scripted, switch):
    model = scripted(
        lambda text: "Yes" if "</think>" in text else "<think>Hm</think>", chat_template=CHATML + THINKS + switch
    )
    result = model.chat(HI, variables={"reasoning_effort": "none"})
    assert (result.reasoning, result.text, result.warnings) == ("", "Yes", ())


ODD = template("CALL {{ f.name }} WITH {% for k in f.arguments %}{{ f.arguments[k] }} AS {{ k }};{% endfor %}")
ODD_FORMAT = """
format = 1
reasoning = { open = "HMM", close = "SO" }

[[calls]]
call = "CALL {name} WITH{arguments} END"
opener = "CALL"
argument = " {key} IS {value};"
"""


def test_a_format_that_is_not_understood_is_named_at_loading_and_can_be_given_in_a_file(scripted, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        scripted(chat_template=ODD)
        assert "--chat-format" in caplog.text
        caplog.clear()
        (tmp_path / "odd.toml").write_text(ODD_FORMAT)
        with Model(
            ScriptedEngine(chat_template=ODD), "odd", chat_format=read_description(tmp_path / "odd.toml", ChatFormat)
        ) as model:
            result = recite(model, "HMM rain SO CALL weather WITH city IS 2024; days IS 3; END", tools=TOOLS)
        assert (caplog.text, result.reasoning, calls_of(result)) == ("", "rain ", CALLS[:1])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "format"),
        ("{name}", "", "must hold {name}"),
        ('"CALL"', '"WITH"', "opener must be the start"),
        ("{value};", "{value}", "something must follow"),
        ("opener", "opening", "opening"),
    ],
)
def test_a_bad_format_file_is_refused_with_its_fault(tmp_path, old, new, message):
    (tmp_path / "odd.toml").write_text(ODD_FORMAT.replace(old, new))
    with pytest.raises(RequestError, match=f"odd.toml: .*{message}"):
        read_description(tmp_path / "odd.toml", ChatFormat)
