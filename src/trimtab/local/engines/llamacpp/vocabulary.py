"""A checkpoint's tokenizer as GGUF metadata, accepted only if llama.cpp then tokenizes as the source does."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import tokenizers

from trimtab.errors import ModelError
from trimtab.local.engines.checkpoint import chat_templates, read_json
from trimtab.local.engines.llamacpp.architecture import unsupported
from trimtab.local.engines.llamacpp.weights import Weights

# llama.cpp has its own copy of each family's splitting rule, which a file can only name.
_SPLITTERS = ("smollm", "llama-bpe", "gpt-2", "qwen2", "deepseek-coder", "deepseek-llm", "tekken", "falcon")
_PROBES = (
    "Hello, world! It's 3:45pm; they'LL pay $1234567.89 (or 12 or 123).",
    "def f(x):\n\tif x:\n        return {'a': [1, 22, 333]}  # done\r\n\r\n\n   end  ",
    "naïve café Привет мир 你好，世界 こんにちは 한국어 مرحبا ๑๒๓ ½ 🦊👩‍💻",
    "camelCaseName snake_case_name HTTPServer a1b2c3 ----- ===== ...!!!\n\n\n1.\n  2. x   42",
)


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    types: list[gguf.TokenType]
    merges: list[tuple[str, ...]]
    bos: int | None
    eos: int | None
    adds_bos: bool
    chat_templates: Mapping[str, str]
    splitter: str | None = None  # None for SentencePiece.
    adds_space: bool = False

    def write_to(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("gpt2" if self.splitter else "llama")
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        if self.splitter:
            writer.add_tokenizer_pre(self.splitter)
            writer.add_token_merges([" ".join(pair) for pair in self.merges])
        else:  # SentencePiece merges the pair that makes the token with the best score.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self.merges)))}
            writer.add_token_scores([-float(ranks.get(token, len(self.merges))) for token in self.tokens])
        if self.bos is not None:
            writer.add_bos_token_id(self.bos)
        if self.eos is not None:
            writer.add_eos_token_id(self.eos)
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_space_prefix(self.adds_space)
        writer.add_chat_template([{"name": name, "template": text} for name, text in self.chat_templates.items()])


def checked_vocabulary(folder: Path, config: Mapping[str, Any], scratch: Path) -> Vocabulary:
    """Tries each way that llama.cpp can split text, in a vocabulary-only file at `scratch`."""
    try:
        source = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"cannot read {folder / 'tokenizer.json'}: {error}") from None
    if any(token >= config["vocab_size"] for token in source.get_vocab().values()):
        raise unsupported("its tokenizer.json has ids past the vocab_size of its config.json")
    source.no_truncation()
    source.no_padding()
    for candidate in _candidates(folder, config, source):
        with closing(gguf.GGUFWriter(scratch, "llama")) as writer:
            candidate.write_to(writer)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        if tokenizes_alike(scratch, lambda text: source.encode(text, add_special_tokens=False).ids):
            return candidate
    raise unsupported("it does not tokenize as the checkpoint does")


def tokenizes_alike(path: Path, encode: Callable[[str], list[int]]) -> bool:
    with closing(Weights([path], vocab_only=True)) as weights:
        return all(weights.encode(probe, False) == encode(probe) for probe in _PROBES)


def _candidates(folder: Path, config: Mapping[str, Any], source: Any) -> Iterator[Vocabulary]:
    model = read_json(folder / "tokenizer.json")["model"]
    if model.get("type", "BPE") != "BPE":
        raise unsupported(f"it has a {model['type']} tokenizer")
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    added = source.get_added_tokens_decoder()
    byte_fallback = bool(model.get("byte_fallback"))
    texts = [source.id_to_token(token) for token in range(config["vocab_size"])]

    def type_of(token: int, text: str | None) -> gguf.TokenType:
        if text is None:
            return gguf.TokenType.UNUSED
        if byte_fallback and re.fullmatch(r"<0x[0-9A-F]{2}>", text):
            return gguf.TokenType.BYTE
        if token in added:
            return gguf.TokenType.CONTROL if added[token].special else gguf.TokenType.USER_DEFINED
        return gguf.TokenType.NORMAL

    def id_of(role: str) -> int | None:
        named = settings.get(f"{role}_token")
        text = named.get("content") if isinstance(named, dict) else named
        token = source.token_to_id(text) if text else config.get(f"{role}_token_id")
        return token if isinstance(token, int) else None

    bos = id_of("bos")
    vocabulary = Vocabulary(
        tokens=[f"[PAD{token}]" if text is None else text for token, text in enumerate(texts)],
        types=[type_of(token, text) for token, text in enumerate(texts)],
        merges=[tuple(merge.split(" ", 1)) if isinstance(merge, str) else tuple(merge) for merge in model["merges"]],
        bos=bos,
        eos=id_of("eos"),
        adds_bos=bos is not None and (settings.get("add_bos_token") is True or source.encode("a").ids[0] == bos),
        chat_templates=chat_templates(folder),
    )
    if byte_fallback:
        yield from (replace(vocabulary, adds_space=adds_space) for adds_space in (True, False))
    else:
        yield from (replace(vocabulary, splitter=splitter) for splitter in _SPLITTERS)
