"""The Triton kernels between vLLM's batch and the sampler's."""

from __future__ import annotations

import triton
import triton.language as tl

from trimtab.sampling.gpu import layout
from trimtab.sampling.gpu.edits import history_at

# A slot's words.
ANSWER_PROGRAM = tl.constexpr(0)  # An address, or 0 if the slot is not drawn here.
REASONING_PROGRAM = tl.constexpr(1)  # It becomes 0 once the closing marker is committed.
PROMPT_LENGTH = tl.constexpr(2)
SLOT_WORDS = tl.constexpr(3)

RECENT = tl.constexpr(512)  # More tokens than two steps give one request, so each is seen once it is committed.
BLOCK = tl.constexpr(8192)


@triton.jit(do_not_specialize_on_alignment=["slots", "positions", "draft_counts", "inputs"])
def write_jobs(
    jobs: tl.tensor,
    table: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    draft_counts: tl.tensor,
    inputs: tl.tensor,
    closing: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    job = jobs + row * layout.JOB_WORDS
    slot = tl.load(slots + row).to(tl.int64)
    words = table + slot * SLOT_WORDS
    program = tl.load(words + ANSWER_PROGRAM)
    prompt_length = tl.load(words + PROMPT_LENGTH)
    length = tl.load(positions + row).to(tl.int64) + 1
    draft_count = tl.load(draft_counts + row).to(tl.int64)
    tl.store(job + layout.PROMPT_LENGTH, prompt_length)
    tl.store(job + layout.LENGTH, length)
    tl.store(job + layout.HISTORY, (history + slot * history_stride).to(tl.int64))
    tl.store(job + layout.DRAFT_COUNT, draft_count)
    tl.store(job + layout.DRAFTS, (inputs + row + 1 - draft_count).to(tl.int64))
    tl.store(job + layout.GRAMMAR, 0)
    tl.debug_barrier()

    index = tl.maximum(prompt_length, length - RECENT) + tl.arange(0, RECENT)
    recent = history_at(job, tl.where((program != 0) & (closing >= 0), index, length))
    closed_at = tl.min(tl.where((recent == closing) & (index < length), index, length))
    # Another row of the request may clear this word meanwhile, but only for a marker that this row has found too.
    reasoning_program = tl.load(words + REASONING_PROGRAM)
    program = tl.where((reasoning_program != 0) & (closed_at >= length), reasoning_program, program)
    if closed_at < length - draft_count:
        tl.store(words + REASONING_PROGRAM, 0)
    tl.store(job + layout.PROGRAM, tl.where(length < prompt_length, 0, program))


@triton.jit
def keep_only(
    logits: tl.tensor, stride: tl.tensor, vocab_size: tl.tensor, tokens: tl.tensor, failure: tl.tensor
) -> None:
    """Mask all but each row's token, which leaves vLLM's sampler no choice. A row that failed gets `failure`."""
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(tokens + row)
    if token != layout.SKIPPED:
        ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        kept = ids == tl.where(token == layout.FAILED, failure, token)
        tl.store(logits + row * stride + ids, tl.where(kept, 0.0, -layout.INFINITY), ids < vocab_size)
