"""The requests whose tokens are drawn on the host, which waits for the GPU to hand over their rows."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from trimtab.errors import BatchSamplingError, SamplingError
from trimtab.knobs import Knobs
from trimtab.plugins.vllm.model import HostedModel
from trimtab.plugins.vllm.sequence import HostSequence, Trail
from trimtab.sampling.batch import sample_batch

_THREADS = 4  # Every tensor-parallel rank has as many.
_log = logging.getLogger("vllm.trimtab")  # vLLM shows only the loggers below its own.


class LogitsRow(NamedTuple):
    """One row of a step's logits. A request has one more for each token that was drafted."""

    number: int
    slot: int
    length: int  # Of the prompt and the output before the token to draw.
    drafts: int  # How many of those are drafts,
    last_token: int  # and the last one.


class HostSlots:
    def __init__(self, model: HostedModel, states: Any) -> None:
        self._model = model
        self._states = states
        self.requests: dict[int, tuple[Knobs, int]] = {}  # By slot: the knobs and the choice.
        self.sequences: dict[int, HostSequence] = {}  # Made at a request's first draw, when its prompt can be read.
        # A preempted request comes back as a new one, and nothing tells it from one that has ended.
        self._past_trails: deque[Trail] = deque(maxlen=16 * states.max_num_reqs)

    def clear(self, slot: int) -> None:
        self.requests.pop(slot, None)
        sequence = self.sequences.pop(slot, None)
        if sequence and sequence.learns:
            self._past_trails.appendleft(sequence.trail)

    def apply(self, logits: torch.Tensor, ctx: Any) -> None:
        rows = self._rows(ctx)
        if not rows:
            return
        self._catch_up([row for row in rows if not row.drafts])
        copied = logits[[row.number for row in rows]].cpu().numpy()
        if self._model.spare_token is not None:
            copied[:, self._model.spare_token] = -np.inf
        logits_of = dict(zip(rows, copied, strict=True))
        drawn: dict[int, int] = {}
        for drafts in range(max(row.drafts for row in rows) + 1):
            # vLLM rejects a draft that is not the token drawn before it, and never reads the rows after that.
            wave = [row for row in rows if row.drafts == drafts]
            wave = [row for row in wave if not drafts or drawn.get(row.number - 1) == row.last_token]
            tokens = self._draw([self.sequences[row.slot] for row in wave], [logits_of[row] for row in wave])
            drawn.update(zip((row.number for row in wave), tokens, strict=True))
        logits[list(drawn)] = -torch.inf
        logits[list(drawn), list(drawn.values())] = 0

    def _rows(self, ctx: Any) -> list[LogitsRow]:
        """Ours, but for the chunks of a prompt, whose tokens vLLM throws away."""
        columns = [ctx.expanded_idx_mapping, ctx.pos + 1, ctx.expanded_local_pos, ctx.input_ids]
        table = torch.stack([column.long() for column in columns], dim=1).tolist()
        rows = (LogitsRow(number, *values) for number, values in enumerate(table))
        prefill_lengths = self._states.prefill_len.np
        return [row for row in rows if row.slot in self.requests and row.length >= prefill_lengths[row.slot]]

    def _catch_up(self, rows: Sequence[LogitsRow]) -> None:
        spans = []
        for row in rows:
            sequence = self.sequences.get(row.slot)
            start = self._states.prompt_len.np[row.slot] + sequence.committed if sequence else 0
            spans.append(self._states.all_token_ids.gpu[row.slot, start : row.length])
        ids = torch.cat(spans).cpu()
        ids[(ids < 0) | (ids >= self._model.vocab_size)] = self._model.end_token  # An image's placeholders may be.
        for row, tokens in zip(rows, torch.split(ids, [len(span) for span in spans]), strict=True):
            if row.slot in self.sequences:
                self.sequences[row.slot].follow(tokens.tolist())
            else:
                self.sequences[row.slot] = self._begin(row.slot, tokens.tolist())

    def _begin(self, slot: int, tokens: list[int]) -> HostSequence:
        prompt_length = self._states.prompt_len.np[slot]
        sequence = HostSequence(self._model, *self.requests[slot], tokens[:prompt_length])
        sequence.follow(tokens[prompt_length:])
        if sequence.committed and sequence.learns:
            sequence.resume([*(other.trail for other in self.sequences.values()), *self._past_trails])
        return sequence

    def _draw(self, sequences: Sequence[HostSequence], rows: Sequence[NDArray[np.float32]]) -> list[int]:
        """An exception would stop the whole engine, so a row that fails gets the failure token."""
        tokens: dict[HostSequence, int | None] = {}
        errors: list[SamplingError] = []
        plain = {}
        for sequence, row in zip(sequences, rows, strict=True):
            if sequence.undecided:
                try:
                    tokens[sequence] = sequence.draw_first(row)
                except SamplingError as error:
                    errors.append(error)
            else:
                plain[sequence] = row
        try:
            drawn: Any = sample_batch([each.sampler for each in plain], list(plain.values()), threads=_THREADS)
        except BatchSamplingError as error:
            drawn = error.tokens
            errors += error.errors.values()
        tokens.update(zip(plain, drawn, strict=True))
        for failure in errors:
            _log.warning("A request has failed: %s", failure)
        return [self._recorded(sequence, tokens.get(sequence)) for sequence in sequences]

    def _recorded(self, sequence: HostSequence, token: int | None) -> int:
        if token is None:
            token = self._model.failure_token
            sequence.accept(token)
        else:
            sequence.record(token)
        return token
