"""A model's logits at each token of a reply that is already written."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from trimtab.apis.openai import API
from trimtab.cli.batch.output import Held
from trimtab.cli.batch.samples import Sample
from trimtab.core.events import Token
from trimtab.local.engines.protocol import Run
from trimtab.local.model import Model
from trimtab.local.plan import Plan
from trimtab.local.slots import common_length


class Scorer:
    """It takes the engine over, so the model generates nothing afterwards."""

    def __init__(self, model: Model) -> None:
        model.worker.stop()
        self.tokenizer = model.tokenizer
        self.context = model.context
        self._planner = model.planner
        self._engine = model.engine
        self._ids = {piece: token for token, piece in enumerate(self.tokenizer.pieces) if piece}
        self._held: list[int] = []
        for slot in range(self._engine.sequences):
            self._engine.truncate(slot, 0)

    def plan(self, held: Held) -> Plan:
        """The request as this model takes it, on the day of its reply."""
        task, entry = held
        body = {"template_date": entry["response"]["body"].get("template_date")} | task.request.body
        return self._planner.plan(API.read(body | {"token_healing": False}, self._planner.stages).request)

    def id_of(self, token: Token) -> int | None:
        """By its bytes, since a server may give no ids, or those of another vocabulary."""
        pieces = self.tokenizer.pieces
        is_ours = 0 <= token.id < len(pieces) and pieces[token.id] == token.bytes
        return token.id if is_ours else self._ids.get(token.bytes)

    def listed_ids(self, tokens: Sequence[Token]) -> list[int] | None:
        """None unless this vocabulary has them all."""
        ids = [found for found in map(self.id_of, tokens) if found is not None]
        return ids if len(ids) == len(tokens) else None

    def encoded(self, sample: Sample, *, is_chat: bool) -> list[int]:
        """A chat's reply lacks the space that SentencePiece puts first."""
        return self.tokenizer.encode(sample.text) if is_chat else self.tokenizer.encode_exactly(sample.text)

    def rows(self, prompt: Sequence[int], reply: Sequence[int]) -> Iterator[NDArray[np.float32]]:
        """The logits after the prompt, and after each token of the reply. A row lasts until the next is asked for."""
        tokens = [*prompt, *reply]
        first = len(prompt) - 1
        engine = self._engine
        kept = engine.truncate(0, min(common_length(self._held, tokens), first))
        for start in range(kept, len(tokens), engine.chunk):
            end = min(start + engine.chunk, len(tokens))
            wanted = end - max(start, first)
            [rows] = engine.evaluate([Run(0, start, tokens[start:end], max(wanted, 1))])
            self._held = tokens[:end]
            if wanted > 0:
                yield from rows
