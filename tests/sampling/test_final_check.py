"""The check that every finished reply passes, with no tokenizer and no grammar."""

import pytest

from trimtab.constraints.final_check import answer_fault, call_fault, reply_fault
from trimtab.text.tools import CallDelta, Toolset

TOWN = {"type": "object", "properties": {"town": {"type": "string"}}, "required": ["town"]}
NESTED = {"properties": {"rows": {"items": {"$ref": "#/$defs/row"}}}, "$defs": {"row": TOWN}}


def toolset(parameters, choice=None):
    functions = [{"name": "weather", "parameters": parameters}, {"name": "time"}]
    return Toolset.checked([{"function": function} for function in functions], choice)


@pytest.mark.parametrize(
    ("schema", "text", "fault"),
    [
        ({"uniqueItems": True}, " [1,\n 2] ", None),
        ({"uniqueItems": True}, "[1, 1.0]", "fails its schema's uniqueItems"),
        (NESTED, '{"rows": [{"town": "Oslo"}, {"town": 5}]}', "fails its schema's type at rows[1].town"),
        (
            TOWN | {"additionalProperties": False},
            '{"town": "", "x": 1}',
            "fails its schema's additionalProperties at x",
        ),
        ({"multipleOf": 0.01}, "0.07", None),
        ({"pattern": "^a$"}, '"a\\n"', "fails its schema's pattern"),
        ({}, "NaN", "is not JSON: it holds NaN"),
        ({}, "", "is not JSON: Expecting value: line 1 column 1 (char 0)"),
    ],
)
def test_an_answer_is_held_to_its_schema(schema, text, fault):
    assert answer_fault(schema, text) == (fault and f"the answer {fault}")


def test_a_schema_that_cannot_be_checked_passes_nothing():
    assert "could not be checked" in answer_fault({"$ref": "#"}, "1")


def test_a_call_is_held_to_its_tool():
    tools = toolset(TOWN)
    assert call_fault(tools, "weather", '{"town": "Oslo", "day": 1}') is None
    assert call_fault(tools, "time", "{}") is None
    assert call_fault(tools, "time", "[]") == "the call to time fails its schema's type"
    assert call_fault(tools, "weather", "{}") == "the call to weather fails its schema's required"
    assert "'news', which is not among the tools" in call_fault(tools, "news", "{}")
    assert "'time', which is not among the tools" in call_fault(toolset(TOWN, {"name": "weather"}), "time", "{}")


@pytest.mark.parametrize("odd", [{"type": "int"}, {"$ref": "https://example.com/s"}, {"pattern": "("}, "string"])
def test_a_keyword_that_cannot_be_understood_does_not_excuse_the_others(odd):
    tools = toolset(TOWN | {"properties": {"day": odd, **TOWN["properties"]}})
    assert call_fault(tools, "weather", '{"town": "Oslo", "day": "x"}') is None
    assert call_fault(tools, "weather", '{"town": 5, "day": "x"}').endswith("type at town")


def test_a_reply_owes_an_answer_or_calls():
    pieces = [CallDelta(0, "", "a", "time"), CallDelta(1, '{"town"', "b", "weather"), CallDelta(0, "{}")]
    assert reply_fault("", [*pieces, CallDelta(1, ': "Oslo"}')], TOWN, toolset(TOWN)) is None
    assert reply_fault("", pieces, TOWN, toolset(TOWN)).startswith("the call to weather is not JSON")
    assert reply_fault("{}", [], TOWN, toolset(TOWN)) == "the answer fails its schema's required"
    assert "one was required" in reply_fault("Hello", [], None, toolset(TOWN, "required"))
    assert reply_fault("Hello", [], None, toolset(TOWN)) is None
