"""What the host and the GPU's kernels agree on. Programs and jobs are arrays of 64-bit words."""

from __future__ import annotations

from itertools import count

import triton
import triton.language as tl

# A job is one row's draw.
_word = map(tl.constexpr, count())
PROGRAM = next(_word)  # An address, or 0 to skip the row.
PROMPT_LENGTH = next(_word)
LENGTH = next(_word)  # Of the prompt and the output, drafts included.
HISTORY = next(_word)  # The address of their ids as int32, if the program reads them.
DRAFT_COUNT = next(_word)  # So many of the last ids are not in HISTORY,
DRAFTS = next(_word)  # but at this address.
GRAMMAR = next(_word)  # The address of a bit for each token that may be drawn, or 0.
JOB_WORDS = next(_word)

# A program is one sampler's knobs. It begins with integers,
_word = map(tl.constexpr, count())
KEY = next(_word)
TOP_K = next(_word)  # 0 is off, and 1 is greedy.
TOP_K_BEFORE_TOP_P = next(_word)
MIN_P_BEFORE_TOP_P = next(_word)
MIN_OUTPUT_TOKENS = next(_word)
NGRAM_SIZE = next(_word)
PENALTY_WINDOW = next(_word)
PENALIZE_PROMPT = next(_word)
COUNT_PROMPT = next(_word)
# then float64s,
SCALE = next(_word)  # 1 / temperature
TOP_P = next(_word)
TOP_P_RATE = next(_word)  # To top-p, a token weighs 2 ** (logit × this).
MIN_P_DEPTH = next(_word)  # How far below the best logit min-p cuts.
REPETITION_PENALTY = next(_word)
FREQUENCY_PENALTY = next(_word)
PRESENCE_PENALTY = next(_word)
# and then the offsets of lists, each of which is its length and its items.
ALLOWED_BITS = next(_word)
BANNED = next(_word)
ENDS = next(_word)
PROTECTED = next(_word)
BIAS_TOKENS = next(_word)
BIAS_VALUES = next(_word)
HEADER_WORDS = next(_word)

# What a row gives in place of a token.
SKIPPED = tl.constexpr(-1)
FAILED = tl.constexpr(-2)  # It holds NaN or +infinity, or every token is masked.

LARGEST = tl.constexpr(3.4028234663852886e38)  # Of float32.
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def program_of(job: tl.tensor) -> tl.tensor:
    return tl.load(job + PROGRAM).to(tl.pointer_type(tl.int64))


@triton.jit
def load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float64, bitcast=True)


@triton.jit
def list_of(program: tl.tensor, field: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A pointer to the items, and their number."""
    start = program + tl.load(program + field)
    return start + 1, tl.load(start).to(tl.int32)


@triton.jit
def saturate(value: tl.tensor) -> tl.tensor:
    """Round to float32 without overflow, so that only a mask ever removes a token."""
    return tl.minimum(tl.maximum(value.to(tl.float32), -LARGEST), LARGEST)
