import json

from hypothesis import given, settings
from hypothesis import strategies as st

from trimtab import KnobError, Knobs
from trimtab.knobs.names import SPELLINGS, parse_key

ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("1a", max_size=2), inner, max_size=2),
    max_leaves=4,
)
WORDS = sorted({word for spelling in SPELLINGS for word in spelling.split("_")} | set(SPELLINGS))
KEYS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=3).map("_".join)
_IDS = st.lists(st.integers(0, 1), min_size=1, max_size=2)
# The knobs that can contradict each other, in a range so small that they often do.
_ENTANGLED = {
    "min_tokens": st.integers(0, 3),
    "max_tokens": st.integers(1, 3),
    "allowed_tokens": _IDS,
    "banned_tokens": _IDS,
    "regex": st.just("a"),
    "grammar": st.just("b"),
}


def checked(values):
    try:
        return Knobs(**values)
    except KnobError:
        return None


LAYERS = (
    st.lists(
        st.one_of(
            st.tuples(st.just(stage + key), values) for stage in ("", "a_") for key, values in _ENTANGLED.items()
        ),
        max_size=5,
    )
    .map(lambda pairs: checked(dict(pairs)))
    .filter(bool)
)


@settings(max_examples=150)
@given(st.sampled_from(sorted(SPELLINGS)) | KEYS, ANYTHING)
def test_any_value_is_refused_by_name_or_survives_json(key, value):
    try:
        knobs = Knobs(**{key: value})
    except KnobError as error:
        assert [fault.key for fault in error.faults] == [key]
    else:
        again = Knobs(**json.loads(json.dumps(knobs.to_dict(), allow_nan=False)))
        assert (again, hash(again)) == (knobs, hash(knobs))


@settings(max_examples=150)
@given(KEYS)
def test_a_key_means_the_same_under_its_own_name(key):
    if parsed := parse_key(key):
        assert parse_key("_".join(filter(None, parsed[:2]))) == (*parsed[:2], 0)


@settings(max_examples=150)
@given(LAYERS, LAYERS)
def test_layering_keeps_the_upper_values_and_gives_valid_knobs(upper, lower):
    merged = upper.over(lower)
    assert Knobs(**merged.to_dict()) == merged
    assert upper.over(Knobs()) == Knobs().over(upper) == upper
    for stage in ("a", "b"):
        own, effective = upper.for_stage(stage).to_dict(), merged.for_stage(stage).to_dict()
        assert {key: effective.get(key) for key in own} == own
