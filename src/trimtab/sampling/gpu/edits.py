"""The kernel that copies a row as float32, and applies its masks, bias and penalties. One block runs one row.

NaN and +infinity are never changed, so that the draw finds them. Edits are rounded as they are on the host.
"""

from __future__ import annotations

import triton
import triton.language as tl

from trimtab.sampling.gpu import layout
from trimtab.sampling.gpu.layout import INFINITY, list_of, load_float, program_of, saturate


@triton.jit
def _copy_allowed(
    given: tl.tensor, row: tl.tensor, vocab_size: tl.tensor, job: tl.tensor, threads: tl.constexpr
) -> None:
    allowed, allowed_count = list_of(program_of(job), layout.ALLOWED_BITS)
    allowed_words = allowed.to(tl.pointer_type(tl.int32))
    grammar = tl.load(job + layout.GRAMMAR)
    grammar_words = grammar.to(tl.pointer_type(tl.int32))
    bit = tl.arange(0, 32)[None, :]
    for start in range(0, tl.cdiv(vocab_size, 32), threads):
        word = start + tl.arange(0, threads)
        end = tl.cdiv(vocab_size, 32)
        bits = tl.load(allowed_words + word, word < tl.where(allowed_count > 0, end, 0), other=-1)
        bits &= tl.load(grammar_words + word, word < tl.where(grammar != 0, end, 0), other=-1)
        tokens = word[:, None] * 32 + bit
        logits = tl.load(given + tokens, tokens < vocab_size).to(tl.float32)
        masked = ((bits[:, None] >> bit) & 1 == 0) & (logits < INFINITY)
        tl.store(row + tokens, tl.where(masked, -INFINITY, logits), tokens < vocab_size)
    tl.debug_barrier()


@triton.jit
def _mask(row: tl.tensor, tokens: tl.tensor, chosen: tl.tensor) -> None:
    logits = tl.load(row + tokens, chosen, other=0.0)
    tl.store(row + tokens, -INFINITY, chosen & (logits < INFINITY))


@triton.jit
def _ban(row: tl.tensor, program: tl.tensor, field: tl.constexpr, threads: tl.constexpr) -> None:
    tokens, count = list_of(program, field)
    for start in range(0, count, threads):
        index = start + tl.arange(0, threads)
        _mask(row, tl.load(tokens + index, index < count, other=0), index < count)


@triton.jit
def history_at(job: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The ids at these places, and -1 past the end."""
    length = tl.load(job + layout.LENGTH)
    settled = length - tl.load(job + layout.DRAFT_COUNT)
    history = tl.load(job + layout.HISTORY).to(tl.pointer_type(tl.int32))
    drafts = tl.load(job + layout.DRAFTS).to(tl.pointer_type(tl.int32))
    return tl.load(tl.where(index < settled, history + index, drafts + (index - settled)), index < length, other=-1)


@triton.jit
def _tokens_at(job: tl.tensor, index: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    """Also -1 for an id without a logit, such as the placeholder of an image."""
    tokens = history_at(job, index)
    return tl.where(tokens < vocab_size, tokens, -1)


@triton.jit
def _first_visible(job: tl.tensor, with_prompt: tl.constexpr) -> tl.tensor:
    return tl.where(tl.load(program_of(job) + with_prompt) != 0, 0, tl.load(job + layout.PROMPT_LENGTH))


@triton.jit
def _ban_repeated_ngrams(
    row: tl.tensor, vocab_size: tl.tensor, job: tl.tensor, size: tl.tensor, threads: tl.constexpr
) -> None:
    length = tl.load(job + layout.LENGTH)
    for start in range(_first_visible(job, layout.PENALIZE_PROMPT) + size - 1, length, threads):
        index = start + tl.arange(0, threads)
        tokens = _tokens_at(job, index, vocab_size)
        repeats = tokens >= 0
        for back in range(1, size):
            repeats &= history_at(job, index - back) == history_at(job, length - back)
        _mask(row, tokens, repeats)


@triton.jit
def _bias(row: tl.tensor, program: tl.tensor, threads: tl.constexpr) -> None:
    tokens, count = list_of(program, layout.BIAS_TOKENS)
    values, _ = list_of(program, layout.BIAS_VALUES)
    for start in range(0, count, threads):
        index = start + tl.arange(0, threads)
        token = tl.load(tokens + index, index < count, other=0)
        bias = tl.load(values + index, index < count, other=0).to(tl.float64, bitcast=True)
        logits = tl.load(row + token, index < count, other=-INFINITY)
        tl.store(row + token, saturate(logits.to(tl.float64) + bias), tl.abs(logits) < INFINITY)
    tl.debug_barrier()


@triton.jit
def _tally(counts: tl.tensor, vocab_size: tl.tensor, job: tl.tensor, first: tl.tensor, threads: tl.constexpr) -> None:
    """Count the history's unprotected tokens from `first` on. Other entries of `counts` stay undefined."""
    length = tl.load(job + layout.LENGTH)
    for start in range(first, length, threads):
        tokens = _tokens_at(job, start + tl.arange(0, threads), vocab_size)
        tl.store(counts + tokens, 0, tokens >= 0)
    tl.debug_barrier()
    for start in range(first, length, threads):
        tokens = _tokens_at(job, start + tl.arange(0, threads), vocab_size)
        tl.atomic_add(counts + tokens, 1, tokens >= 0, sem="relaxed")
    tl.debug_barrier()
    protected, count = list_of(program_of(job), layout.PROTECTED)
    for offset in range(0, count, threads):
        index = offset + tl.arange(0, threads)
        tl.store(counts + tl.load(protected + index, index < count, other=0), 0, index < count)
    tl.debug_barrier()


@triton.jit
def _penalise(
    row: tl.tensor,
    counts: tl.tensor,
    vocab_size: tl.tensor,
    job: tl.tensor,
    repetition: tl.constexpr,
    threads: tl.constexpr,
) -> None:
    """The repetition penalty, or else the frequency and presence penalties."""
    program = program_of(job)
    length = tl.load(job + layout.LENGTH)
    first = _first_visible(job, layout.PENALIZE_PROMPT if repetition else layout.COUNT_PROMPT)
    window = tl.load(program + layout.PENALTY_WINDOW)
    if window > 0:
        first = tl.maximum(first, length - window)
    _tally(counts, vocab_size, job, first, threads)
    for start in range(first, length, threads):
        tokens = _tokens_at(job, start + tl.arange(0, threads), vocab_size)
        # Only one of a token's occurrences gets its count, and so edits it.
        count = tl.atomic_xchg(counts + tokens, tl.zeros_like(tokens), tokens >= 0, sem="relaxed")
        logits = tl.load(row + tokens, (tokens >= 0) & (count > 0), other=-INFINITY).to(tl.float64)
        if repetition:
            factor = load_float(program + layout.REPETITION_PENALTY)
            changed = tl.where(logits > 0, logits / factor, logits * factor)
        else:
            penalty = count.to(tl.float64) * load_float(program + layout.FREQUENCY_PENALTY)
            changed = logits - (penalty + load_float(program + layout.PRESENCE_PENALTY))
        tl.store(row + tokens, saturate(changed), tl.abs(logits) < INFINITY)
    tl.debug_barrier()


@triton.jit
def edit_rows(
    logits: tl.tensor,
    stride: tl.tensor,
    vocab_size: tl.tensor,
    jobs: tl.tensor,
    edited: tl.tensor,
    scratches: tl.tensor,
    scratch_stride: tl.tensor,
    threads: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    job = jobs + index * layout.JOB_WORDS
    if tl.load(job + layout.PROGRAM) == 0:
        return
    program = program_of(job)
    row = edited + index * vocab_size
    counts = scratches + index * scratch_stride

    _copy_allowed(logits + index * stride, row, vocab_size, job, threads)
    _ban(row, program, layout.BANNED, threads)
    position = tl.load(job + layout.LENGTH) - tl.load(job + layout.PROMPT_LENGTH)
    if position < tl.load(program + layout.MIN_OUTPUT_TOKENS):
        _ban(row, program, layout.ENDS, threads)
    ngram_size = tl.load(program + layout.NGRAM_SIZE)
    if ngram_size > 0:
        _ban_repeated_ngrams(row, vocab_size, job, ngram_size, threads)
    tl.debug_barrier()

    _bias(row, program, threads)
    if load_float(program + layout.REPETITION_PENALTY) != 1:
        _penalise(row, counts, vocab_size, job, True, threads)
    if (load_float(program + layout.FREQUENCY_PENALTY) != 0) | (load_float(program + layout.PRESENCE_PENALTY) != 0):
        _penalise(row, counts, vocab_size, job, False, threads)
