"""A template's clock is reported, and can be pinned."""

from datetime import date, datetime

import pytest

from tests.scripted import CHATML
from trimtab import KnobError, Knobs
from trimtab.text import clock

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def set_time(monkeypatch):
    def set_to(moment):
        stopped = type("Stopped", (datetime,), {"now": lambda: datetime.fromisoformat(moment)})
        monkeypatch.setattr(clock, "datetime", stopped)

    return set_to


def echoing(scripted, source, **options):
    """Its reply is the first line of its prompt."""
    return scripted(lambda text: text.partition("\n")[0], chat_template=f"{source}.\n{CHATML}", **options)


@pytest.mark.parametrize(
    ("source", "written", "reported"),
    [
        ("{{ strftime_now('%d %B %Y') }}", "31 January 2025.", "2025-01-31"),
        ("{{ strftime_now('%d, %H:%M:%S.%f') }}", "31, 23:59:58.000000.", "2025-01-31T23:59:58"),
        ("{{ 'Today is ' + datetime }}", "Today is Jan 31 2025.", "2025-01-31"),
        ("{{ strftime_now('%Y') if tools else 'Never' }}", "Never.", None),
    ],
)
def test_the_reported_date_gives_the_same_prompt_after_midnight(scripted, set_time, source, written, reported):
    model = echoing(scripted, source, strict=True)
    set_time("2025-01-31T23:59:58.25")
    first = model.chat(HI)
    assert (first.text, first.start.knobs.template_date) == (written, reported)
    set_time("2025-02-01T00:00:03")
    assert model.chat(HI, first.start.knobs).text == written
    assert (model.chat(HI).text == written) == (reported is None)


def test_a_pinned_date_is_harmless_where_no_clock_is_read(scripted):
    model = scripted("Yes", strict=True)
    knobs = Knobs(template_date=date(2024, 2, 29))
    for result in (model.chat(HI, knobs), model.complete("Hi", knobs)):
        assert (result.text, result.start.knobs.template_date) == ("Yes", "2024-02-29")


def test_a_day_that_does_not_exist_is_refused():
    with pytest.raises(KnobError, match=r"template_date.*day"):
        Knobs(template_date="2025-02-29")
