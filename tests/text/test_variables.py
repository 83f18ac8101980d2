"""An effort is fitted to the levels that a template has."""

import pytest

from tests.scripted import CHATML
from tests.text.test_whole_prompts import HI, builder_of
from trimtab import RequestError

REFUSES = "{% set e = reasoning_effort or 'low' %}{{ e if e in ['low', 'medium', 'xhigh'] else raise_exception('No') }}"
IGNORES = "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'default' }}"


def at_effort(source, effort):
    prompt = builder_of(source + CHATML).build([HI], None, {"reasoning_effort": effort}, continue_final=False)
    return prompt.rendered.text.partition("<")[0], prompt.warnings


@pytest.mark.parametrize(
    ("source", "asked", "used"),
    [(REFUSES, "high", "xhigh"), (REFUSES, "minimal", "low"), (REFUSES, "max", "xhigh"), (IGNORES, "max", "high")],
)
def test_an_effort_that_the_template_lacks_becomes_the_nearest_with_a_warning(source, asked, used):
    warning = f"the chat template has no reasoning_effort '{asked}', so '{used}' is used"
    assert at_effort(source, asked) == (used, [warning])


@pytest.mark.parametrize(
    ("source", "asked", "used"),
    [
        (REFUSES, "medium", "medium"),
        (REFUSES.replace("low", "high"), "none", "medium"),
        (IGNORES, "medium", "default"),
        ("{{ reasoning_effort }}", "max", "max"),
    ],
)
def test_any_other_effort_has_no_warning(source, asked, used):
    assert at_effort(source, asked) == (used, [])


def test_an_effort_that_is_no_level_is_refused_by_name():
    with pytest.raises(RequestError, match="low, medium, xhigh") as caught:
        at_effort(REFUSES, "hard")
    assert caught.value.param == "reasoning_effort"
