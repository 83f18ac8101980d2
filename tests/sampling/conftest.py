import pytest

from trimtab import Tokenizer

WORDS = [b"ab", b"abc", b"yes", b"no", b"\n\n", b'":', b"12", b'{"', b"true"]


@pytest.fixture(scope="session")
def tokenizer():
    """A user's own: each byte is its token's id, then come some words, a control token and the end token."""
    pieces = [*(bytes([byte]) for byte in range(256)), *WORDS, b"<tool>", b"<end>"]
    control = [len(pieces) - 2, len(pieces) - 1]
    return Tokenizer(pieces, lambda text, _: list(text.encode()), end_tokens=control[1:], special=control)
