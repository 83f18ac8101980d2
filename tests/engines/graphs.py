"""Single ggml operations on NumPy arrays, run by the CPU kernels that are in use."""

import ctypes
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from trimtab.local.engines.llamacpp.library import cpu_kernels


class Settings(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def call(name, *arguments):
    """An int is passed as one of 64 bits, and a float as one of 32."""
    function = getattr(cpu_kernels(), f"ggml_{name}")
    function.restype = c_void_p
    kinds = {int: c_int64, float: c_float}
    return c_void_p(function(*(kinds[type(each)](each) if type(each) in kinds else each for each in arguments)))


class Graph:
    def __init__(self):
        self._context = call("init", Settings(64 << 20, None, False))

    def close(self):
        call("free", self._context)

    def tensor(self, array, kind=None):
        """With a `kind`, the array's last axis holds a row's bytes."""
        array = np.ascontiguousarray(array)
        shape = list(array.shape[::-1])
        if kind is None:
            kind = GGMLQuantizationType[f"{array.dtype.kind.upper()}{8 * array.itemsize}"]
        weights, size = GGML_QUANT_SIZES[kind]
        shape[0] = shape[0] * array.itemsize // size * weights
        tensor = self.node("new_tensor", int(kind), len(shape), (c_int64 * len(shape))(*shape))
        ctypes.memmove(call("get_data", tensor), array.ctypes.data, array.nbytes)
        return tensor

    def node(self, operation, *arguments):
        given = [self.tensor(each) if isinstance(each, np.ndarray) else each for each in arguments]
        return call(operation, self._context, *given)

    def result(self, node, shape, threads=1):
        graph = self.node("new_graph")
        call("build_forward_expand", graph, node)
        self.node("graph_compute_with_ctx", graph, c_int(threads))
        assert call("nelements", node).value == np.prod(shape)
        return np.ctypeslib.as_array(ctypes.cast(call("get_data", node), ctypes.POINTER(c_float)), shape).copy()
