"""How a cross-encoder reads a query and a document as one text."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trimtab.errors import ModelError

SEGMENT_OFFSET_KEY = "trimtab.segment_offset"  # In an import.


@dataclass(frozen=True)
class PairForm:
    """A pair is `before`, the query, `between`, the document, and `after`.

    BERT gives each token a segment too. Its id here is the vocabulary's, plus the segment times the vocabulary's size.
    """

    tokenize: Callable[[str], list[int]]  # Without markers. A marker's name in the text is ordinary text.
    before: list[int]
    between: list[int]
    after: list[int]
    document_offset: int = 0

    @property
    def markers(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def joined(self, query: list[int], document: list[int]) -> list[int]:
        shifted = [token + self.document_offset for token in document]
        return [*self.before, *query, *self.between, *shifted, *self.after]


def form_of_tokenizer(tokenizer: Any, segment_offset: int) -> PairForm:
    """From a `tokenizers.Tokenizer`. The offset is 0 for a model that takes no segments."""
    sample = tokenizer.encode("a", "b")
    ids = [token + segment * segment_offset for token, segment in zip(sample.ids, sample.type_ids, strict=True)]
    query, document = ([place for place, owner in enumerate(sample.sequence_ids) if owner == text] for text in (0, 1))
    if not (query and document) or query[0] > document[0] or sample.type_ids[query[0]] or max(sample.type_ids) > 1:
        raise ModelError("this cross-encoder's tokenizer does not put a query first and a document second")
    return PairForm(
        lambda text: tokenizer.encode(text, add_special_tokens=False).ids,
        before=ids[: query[0]],
        between=ids[query[-1] + 1 : document[0]],
        after=ids[document[-1] + 1 :],
        document_offset=sample.type_ids[document[0]] * segment_offset,
    )


def form_of_template(template: str, encode: Callable[[str, bool], list[int]]) -> PairForm:
    """From a GGUF file's own, such as Qwen3's. `encode` is told whether to read markers' names as markers."""
    parts = re.fullmatch(r"(.*?)( ?)\{query\}(.*?)\2\{document\}(.*)", template, re.DOTALL)
    if parts is None:
        raise ModelError("this reranker's template does not have {query} and then {document}")
    before, space, between, after = parts.groups()  # A space is a part of the token that follows it.
    return PairForm(
        lambda text: encode(space + text, False), encode(before, True), encode(between, True), encode(after, True)
    )
