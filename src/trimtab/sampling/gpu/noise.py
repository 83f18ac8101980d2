"""`sampling.noise`, which defines these numbers, in Triton."""

from __future__ import annotations

import triton
import triton.language as tl

from trimtab.sampling import noise

GROUP = tl.constexpr(noise.GROUP)
_GOLDEN = tl.constexpr(noise.GOLDEN)
_FIRST_MULTIPLIER = tl.constexpr(noise.MULTIPLIERS[0])
_SECOND_MULTIPLIER = tl.constexpr(noise.MULTIPLIERS[1])
_EXCESS = tl.constexpr(noise.EXCESS)
_LEAST = tl.constexpr(noise.LEAST)


@triton.jit
def hashed(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    bits = key + (counter + 1).to(tl.uint64) * _GOLDEN
    bits = (bits ^ (bits >> 30)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 27)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 31)


@triton.jit
def _exponential(bits: tl.tensor) -> tl.tensor:
    uniform = ((bits >> 12).to(tl.float64) + 0.5) * 2.0**-52
    return -tl.log(1 - uniform)  # The subtraction is exact.


@triton.jit
def leaders(key: tl.tensor, groups: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The token with the least noise in each group, and that noise."""
    bits = hashed(key, 4 * groups + _LEAST)
    return groups * GROUP + (bits & (GROUP - 1)).to(tl.int32), _exponential(bits) * (1 / GROUP)


@triton.jit
def exponentials(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    leader, least = leaders(key, tokens // GROUP)
    return tl.where(tokens == leader, least, least + _exponential(hashed(key, 4 * tokens + _EXCESS)))
