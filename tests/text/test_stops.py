from hypothesis import given
from hypothesis import strategies as st

from trimtab.text.stops import IndentLimit, Patterns, StopMatcher

TEXTS = st.text("abé", max_size=4)


@given(st.lists(TEXTS, max_size=8), st.lists(TEXTS.filter(bool), max_size=4), st.booleans())
def test_a_stream_stops_where_the_whole_text_would(chunks, stops, include):
    matcher, fed, out = StopMatcher(Patterns(stops), include=include), "", ""
    for chunk in chunks:
        fed += chunk
        out += matcher.feed(chunk)
        if matcher.matched:
            break
        held = fed[len(out) :]
        assert not held or any(stop.startswith(held) for stop in stops)
    whole = "".join(chunks)
    spans = [(whole.index(stop) + len(stop), whole.index(stop)) for stop in stops if stop in whole]
    end, start = min(spans, default=(len(whole), len(whole)))
    assert out + matcher.flush() == whole[: end if include else start]
    assert matcher.matched == (whole[start:end] or None)


def test_a_vetoed_match_gives_way_to_the_next():
    assert StopMatcher(Patterns(["-"])).feed("a-b-c", lambda ending: "b" in ending) == "a-b"


def test_indentation_counts_from_the_second_line_and_ignores_blank_ones():
    limit = IndentLimit(2)
    assert "".join(map(limit.feed, "a\r\n\r\n\t\tb\n ")) == "a\r\n\r\n\t\tb\n "
    assert (limit.reached, limit.feed("c"), limit.reached) == (False, "", True)
