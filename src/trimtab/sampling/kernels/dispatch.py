"""From a step's opcode to its kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from trimtab.knobs.steps import DEFAULT_ORDER
from trimtab.sampling.kernels.jit import inlined
from trimtab.sampling.kernels.layout import Row, State

MASKS = ("allowed_tokens", "grammar", "banned_tokens", "min_output_tokens", "no_repeat_ngram")
OPS = (*MASKS, *DEFAULT_ORDER, "greedy")  # An opcode is an index into this.

StepKernel = Callable[[Row, State], None]
Dispatcher = Callable[[int, Row, State], None]
_KERNELS: dict[str, StepKernel] = {}


def step(kernel: StepKernel) -> StepKernel:
    """Marks the kernel that runs the step, or mask, of the same name."""
    _KERNELS[kernel.__name__] = kernel
    return kernel


def dispatcher(names: Sequence[str]) -> Dispatcher:
    """A kernel that runs `names[opcode]`."""
    if unmatched := set(names) ^ set(_KERNELS):
        raise NotImplementedError(f"a step needs both a declaration and a kernel: {', '.join(sorted(unmatched))}")
    return _branches([_KERNELS[name] for name in names], 0)


def _branches(kernels: Sequence[StepKernel], first_opcode: int) -> Dispatcher:
    """Split by halves, so that the nesting that Numba has to inline stays shallow."""
    if len(kernels) == 1:
        [only] = kernels
        return inlined(lambda opcode, row, state: only(row, state))
    half = len(kernels) // 2
    middle_opcode = first_opcode + half
    lower = _branches(kernels[:half], first_opcode)
    upper = _branches(kernels[half:], middle_opcode)

    @inlined
    def branch(opcode: int, row: Row, state: State) -> None:
        if opcode < middle_opcode:
            lower(opcode, row, state)
        else:
            upper(opcode, row, state)

    return branch
