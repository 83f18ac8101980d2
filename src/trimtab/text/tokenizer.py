"""A model's vocabulary, in the one shape that the rest of Trimtab needs."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

from trimtab.errors import RequestError, brief

Encode = Callable[[str, bool], list[int]]
# SentencePiece puts a space before any text. Text after this character gets none, and never merges with it.
_SHIELD = "\n☺"


class Tokenizer:
    """Each token's bytes, and a way to encode.

    `encode(text, parse_special)` adds no BOS. `special` are the control tokens, which text cannot spell
    unless asked to. `bos` is the token that starts every prompt, for a model that wants one.
    """

    def __init__(
        self,
        pieces: Sequence[bytes],
        encode: Encode,
        *,
        end_tokens: Iterable[int],
        special: Iterable[int] = (),
        bos: int | None = None,
    ) -> None:
        self.pieces = pieces
        self.bos = bos
        self.end_tokens = tuple(end_tokens)
        self.special = frozenset(special)
        self._encode = encode

    @classmethod
    def from_huggingface(
        cls, tokenizer: Any, *, vocab_size: int | None = None, end_tokens: Iterable[int] | None = None
    ) -> Tokenizer:
        """Wrap a fast tokenizer of `transformers`, or a `tokenizers.Tokenizer` (which needs `end_tokens`).

        `vocab_size` is the width of the model's logits, where that is padded past the tokenizer's.
        """
        source = getattr(tokenizer, "backend_tokenizer", tokenizer)
        description = source.to_str()
        raw, literal = (type(source).from_str(description) for _ in range(2))
        for copy in (raw, literal):
            copy.no_padding()
            copy.no_truncation()
        literal.encode_special_tokens = True
        vocabulary = raw.get_vocab()
        added = raw.get_added_tokens_decoder()
        to_bytes = _piece_reader(json.dumps(json.loads(description)["decoder"], ensure_ascii=False))
        pieces = [b""] * max(max(vocabulary.values()) + 1, vocab_size or 0)
        for text, token in vocabulary.items():
            pieces[token] = text.encode() if token in added else to_bytes(text)
        if end_tokens is None:
            if getattr(tokenizer, "eos_token_id", None) is None:
                raise ValueError("this tokenizer names no end token; pass end_tokens")
            end_tokens = [tokenizer.eos_token_id]
        framed = raw.encode("a").ids
        bare = raw.encode("a", add_special_tokens=False).ids
        return cls(
            pieces[:vocab_size],
            lambda text, parse: list((raw if parse else literal).encode(text, add_special_tokens=False).ids),
            end_tokens=end_tokens,
            special=[token for token, entry in added.items() if entry.special and token < (vocab_size or len(pieces))],
            bos=framed[0] if framed[0] != bare[0] else None,
        )

    def __len__(self) -> int:
        return len(self.pieces)

    def __deepcopy__(self, memo: object) -> Tokenizer:
        return self  # It never changes.

    def encode(self, text: str, *, parse_special: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the text holds half of a surrogate pair, at character {error.start}") from None
        return self._encode(text, parse_special) if text else []

    def encode_exactly(self, text: str) -> list[int]:
        """Tokens that spell just `text`, even where the tokenizer would normalise it."""
        tokens = self.encode_unspaced(text)
        data = text.encode()
        return tokens if b"".join(self.pieces[token] for token in tokens) == data else self._spell(data)

    def encode_unspaced(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts first."""
        if not self.adds_space:
            return self.encode(text)
        shield = self.encode(_SHIELD)
        shielded = self.encode(_SHIELD + text)
        return shielded[len(shield) :] if shielded[: len(shield)] == shield else self._spell(text.encode())

    def encode_markup(self, text: str) -> list[int]:
        """Like `encode_exactly`, but the name of a control token stands for that token."""
        tokens = []
        for part in filter(None, self.special_pattern.split(text)):
            token = self.find(part)
            tokens += self.encode_exactly(part) if token is None else [token]
        return tokens

    def avoiding(self, tokens: list[int], avoid: Collection[int]) -> list[int]:
        """The same text with each id in `avoid` spelt out. Some markers are ordinary tokens that text can produce."""
        if not avoid or set(avoid).isdisjoint(tokens):
            return tokens
        spelt = {token: self._spell(self.pieces[token], avoid) for token in set(avoid).intersection(tokens)}
        return [part for token in tokens for part in spelt.get(token, (token,))]

    def start(self, tokens: Sequence[int]) -> list[int]:
        """A prompt with exactly the BOS that the model wants."""
        return list(tokens) if self.bos is None or list(tokens[:1]) == [self.bos] else [self.bos, *tokens]

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(self.pieces[token] for token in tokens).decode(errors="replace")

    def find(self, text: str) -> int | None:
        """The single token, control or not, that is spelt `text`."""
        return self._by_piece.get(text.encode())

    def check_ids(self, tokens: Iterable[int], name: str) -> None:
        for token in tokens:
            if type(token) is not int or not 0 <= token < len(self.pieces):
                raise RequestError(f"{name} holds {brief(token)}, but ids go from 0 to {len(self) - 1}", param=name)

    @cached_property
    def adds_space(self) -> bool:
        return self.decode(self.encode("a")) == " a"

    @cached_property
    def newlines(self) -> tuple[int, ...]:
        return tuple(token for token, piece in enumerate(self.pieces) if piece == b"\n")

    @cached_property
    def longest_piece(self) -> int:
        return max(map(len, self.pieces))

    @cached_property
    def special_names(self) -> frozenset[str]:
        return frozenset(self.decode([token]) for token in self.special) - {""}

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return alternation(self.special_names)

    @cached_property
    def _by_piece(self) -> dict[bytes, int]:
        by_piece = {piece: token for token, piece in enumerate(self.pieces)}
        return by_piece | {self.pieces[token]: token for token in self.special}

    def _spell(self, data: bytes, avoid: Collection[int] = ()) -> list[int]:
        """Longest match first. Bytes that the vocabulary lacks are dropped, as `encode` drops them."""
        tokens = []
        start = 0
        while start < len(data):
            for end in range(min(len(data), start + self.longest_piece), start, -1):
                token = self._by_piece.get(data[start:end])
                if token is not None and token not in avoid and token not in self.special:
                    tokens.append(token)
                    break
            start = end
        return tokens


def alternation(names: Iterable[str]) -> re.Pattern[str]:
    """Matches any of these, the longest first, as one group."""
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _piece_reader(decoder: str) -> Callable[[str], bytes]:
    """How a Hugging Face vocabulary's entries turn into bytes, judged from its decoder's JSON."""
    if '"ByteLevel"' in decoder:
        # GPT-2's scheme: printable bytes stand for themselves, and the others for code points from 256 up.
        printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
        others = [byte for byte in range(256) if byte not in printable]
        table = {256 + index: byte for index, byte in enumerate(others)}
        return lambda text: text.translate(table).encode("latin-1", errors="replace")
    if "▁" in decoder:
        byte = re.compile(r"<0x([0-9A-F]{2})>")
        return lambda text: bytes.fromhex(text[3:5]) if byte.fullmatch(text) else text.replace("▁", " ").encode()
    raise ValueError("only byte-level and SentencePiece tokenizers are supported")
