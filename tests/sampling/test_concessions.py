"""What is given up when llguidance refuses a schema goes by its words, so these hold them to the installed release."""

import json
import re

import pytest
from llguidance import LLMatcher

from trimtab import KnobError, Knobs
from trimtab.constraints import preflight
from trimtab.constraints.grammar import compile_grammar
from trimtab.constraints.schemas.keywords import BAD_PATTERN, UNSATISFIABLE, Concession

LINK = {"$ref": "#/$defs/link"}
NULL = {"type": "null"}
# Each with the keyword that ends up being checked.
REFUSED = [
    (Concession.OVERLAPPING_BRANCHES, {"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]}, "oneOf"),
    (Concession.PROPERTY_COUNTS, {"properties": {"a": NULL, "b": NULL}, "maxProperties": 1}, "maxProperties"),
    (Concession.INNER_ANCHORS, {"pattern": "(^a|b)+c"}, "pattern"),
    (Concession.OVERLAPPING_PATTERNS, {"patternProperties": {"a": NULL, "b": NULL}}, "patternProperties"),
    (
        Concession.RECURSIVE_INTERSECTIONS,
        {**LINK, "$defs": {"link": {"properties": {"next": {**LINK, "required": ["a"]}}}}},
        "$defs.link.properties.next.$ref",
    ),
    (Concession.INTERSECTIONS, {"allOf": [{"patternProperties": {key: NULL}} for key in "ab"]}, "allOf"),
]


def refusal(schema):
    return LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}), limits=preflight.LIMITS)


def test_each_concession_that_goes_by_words_has_a_case():
    assert [case[0] for case in REFUSED] == [concession for concession in Concession if concession.value]


@pytest.mark.parametrize(("concession", "schema", "place"), REFUSED, ids=[case[0].name for case in REFUSED])
def test_a_refusal_in_these_words_leaves_the_keyword_to_the_checks(concession, schema, place, tokenizer):
    assert re.search(concession.value, refusal(schema))
    with pytest.raises(KnobError, match=re.escape(f"enforced: {place} is checked as its value closes")):
        compile_grammar(Knobs(json_schema=schema), tokenizer)


@pytest.mark.parametrize(("words", "schema"), [(UNSATISFIABLE, {"enum": []}), (BAD_PATTERN, {"pattern": "(a"})])
def test_the_words_of_a_schemas_own_fault(words, schema):
    assert words in refusal(schema)


def test_a_rewrite_is_given_up_only_if_it_may_be_why_no_value_is_left(tokenizer):
    narrowed_to_nothing = {"type": "array", "prefixItems": [NULL] * 8, "contains": {"type": "string"}}
    assert compile_grammar(Knobs(json_schema=narrowed_to_nothing), tokenizer, takes_back=True).watchlist
    with pytest.raises(KnobError, match=UNSATISFIABLE):
        compile_grammar(Knobs(json_schema={**NULL, "not": NULL}), tokenizer, takes_back=True)
