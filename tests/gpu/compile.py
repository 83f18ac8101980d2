"""`python -m tests.gpu.compile 80` compiles every kernel for that architecture. It needs no GPU."""

import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from trimtab.plugins.vllm import kernels
from trimtab.sampling.gpu import launch

TYPES = {
    **dict.fromkeys(("logits", "edited"), "*fp32"),
    **dict.fromkeys(("jobs", "table", "slots", "positions"), "*i64"),
    **dict.fromkeys(("tokens", "scratches", "history", "draft_counts", "inputs"), "*i32"),
}
KERNELS = {
    launch.edit_rows: launch.EDIT_SHAPE,
    launch.draw_rows: launch.DRAW_SHAPE | {"groups": 512},
    kernels.write_jobs: {},
    kernels.keep_only: {},
}


def compiled(kernel, shape, architecture):
    signature = {name: "constexpr" if name in shape else TYPES.get(name, "i32") for name in kernel.arg_names}
    aligned = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(signature) if name not in shape}
    source = ASTSource(kernel, signature, shape, aligned)
    return triton.compile(source, GPUTarget("cuda", architecture, 32), launch.OPTIONS)


if __name__ == "__main__":
    for kernel, shape in KERNELS.items():
        binary = compiled(kernel, shape, int(sys.argv[1]))
        print(binary.name, len(binary.asm["cubin"]), binary.metadata.shared)
