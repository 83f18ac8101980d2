from hypothesis import given
from hypothesis import strategies as st

from trimtab.apis.reply import compact, encoded
from trimtab.server import encoding
from trimtab.server.encoding import encode_in_pieces

TEXTS = st.text(st.sampled_from('a"\\é\u2028\ud83d'), max_size=4)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(TEXTS | st.integers(), inner)
)


@given(VALUES)
def test_pieces_join_to_what_one_call_writes(value):
    assert encode_in_pieces(value) == encoded(compact(value))


def test_no_piece_is_large_however_a_reply_is_shaped(monkeypatch):
    sizes = []

    def measured(value):
        sizes.append(len(text := compact(value)))
        return text

    monkeypatch.setattr(encoding, "compact", measured)
    for choices, tokens in ((1, 60_000), (6, 10_000), (2000, 30)):
        reply = {"choices": [{"logprobs": [{"token": "abc", "logprob": -1.25}] * tokens}] * choices}
        assert encode_in_pieces(reply) == encoded(compact(reply))
    assert max(sizes) < 100_000
