"""What Numba cannot say, written in LLVM's portable vector types. LLVM picks the host's instructions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import alloca_once
from numba.extending import intrinsic

BLOCK = 256  # Logits under one maximum.
LANES = 64  # Logits under one bit mask.
_CACHE_LINE = 64
_FLOAT = ir.FloatType()
_INDEX = ir.IntType(32)
_FLOATS = types.Array(types.float32, 1, "C")


def _unary(signature: Any) -> Callable[[Callable[[Any, Any], Any]], Any]:
    def define(build: Callable[[Any, Any], Any]) -> Any:
        def resolve(typing: Any, value: Any) -> Any:
            return signature, lambda context, builder, _, arguments: build(builder, arguments[0])

        return intrinsic(resolve)

    return define


@_unary(types.voidptr(types.int64))
def pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.IntType(8).as_pointer())


@_unary(types.float32(types.int32))
def float_from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, _FLOAT)


@_unary(types.int64(types.float64))
def bits_of_double(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, ir.IntType(64))


@_unary(types.int64(types.uint64))
def lowest_bit(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, ir.Constant(ir.IntType(1), 1))


@_unary(types.int64(types.int64))
def fetch_and_increment(builder: Any, address: Any) -> Any:
    """Atomically add one to the int64 at an address, and return what it held."""
    counter = builder.inttoptr(address, ir.IntType(64).as_pointer())
    return builder.atomic_rmw("add", counter, ir.Constant(ir.IntType(64), 1), "release")


@_unary(types.int64(types.int64))
def counter_at(builder: Any, address: Any) -> Any:
    """With it, a thread sees all that others wrote before they added to it."""
    return builder.load_atomic(builder.inttoptr(address, ir.IntType(64).as_pointer()), "acquire", align=8)


@intrinsic  # type: ignore[untyped-decorator]
def prefetch_block(typing: Any, address: Any) -> Any:
    """Ask memory for a block of logits. The address need not be valid."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        byte = ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [byte, _INDEX, _INDEX, _INDEX])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [byte], kind)
        start = builder.inttoptr(arguments[0], byte)
        for offset in range(0, 4 * BLOCK, _CACHE_LINE):
            # For reading, into every cache, as data.
            builder.call(prefetch, [builder.gep(start, [_INDEX(offset)]), _INDEX(0), _INDEX(3), _INDEX(1)])

    return types.void(types.int64), build


def _vector_at(context: Any, builder: Any, array: Any, start: Any, offset: int, width: int) -> Any:
    data = context.make_array(_FLOATS)(context, builder, array).data
    element = builder.gep(data, [builder.add(start, ir.Constant(start.type, offset))])
    return builder.bitcast(element, ir.VectorType(_FLOAT, width).as_pointer())


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _lanes(builder: Any, vector: Any, indices: Any) -> Any:
    indices = list(indices)
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INDEX, len(indices)), indices))


def _folded(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Combines the upper half of the lanes with the lower, until one is left."""
    while half := vector.type.count // 2:
        vector = combine(_lanes(builder, vector, range(half)), _lanes(builder, vector, range(half, 2 * half)))
    return builder.extract_element(vector, _INDEX(0))


@intrinsic  # type: ignore[untyped-decorator]
def block_maximum(typing: Any, values: Any, start: Any) -> Any:
    """The largest of `values[start : start + BLOCK]`, or NaN if one of them is."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, first = arguments
        width = 16
        best = None
        unordered = None
        for offset in range(0, BLOCK, 2 * width):
            left, right = (
                builder.load(_vector_at(context, builder, array, first, at, width), align=4)
                for at in (offset, offset + width)
            )
            pair = _larger(builder, left, right)
            nan = builder.fcmp_unordered("uno", left, right)
            best = pair if best is None else _larger(builder, best, pair)
            unordered = nan if unordered is None else builder.or_(unordered, nan)
        nans = builder.bitcast(unordered, ir.IntType(width))
        is_nan = builder.icmp_unsigned("!=", nans, ir.Constant(nans.type, 0))
        largest = _folded(builder, best, partial(_larger, builder))
        return builder.select(is_nan, ir.Constant(_FLOAT, float("nan")), largest)

    return types.float32(_FLOATS, types.int64), build


@intrinsic  # type: ignore[untyped-decorator]
def block_on_stack(typing: Any) -> Any:
    """The address of room for BLOCK doubles, until the calling kernel returns."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        room = alloca_once(builder, ir.ArrayType(ir.DoubleType(), BLOCK))
        room.align = 64
        return builder.ptrtoint(room, ir.IntType(64))

    return types.int64(), build


@intrinsic  # type: ignore[untyped-decorator]
def block_sum(typing: Any, values: Any) -> Any:
    """Of BLOCK floats or doubles, in one order on every processor: the upper half is added to the lower, and so on."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(values)(context, builder, arguments[0]).data
        width = 16
        vectors = builder.bitcast(data, ir.VectorType(context.get_value_type(values.dtype), width).as_pointer())
        parts = [builder.load(builder.gep(vectors, [_INDEX(index)]), align=4) for index in range(BLOCK // width)]
        while half := len(parts) // 2:
            parts = [builder.fadd(*pair) for pair in zip(parts[:half], parts[half:], strict=True)]
        return _folded(builder, parts[0], builder.fadd)

    return values.dtype(values), build


@intrinsic  # type: ignore[untyped-decorator]
def lanes_at_least(typing: Any, values: Any, start: Any, floor: Any) -> Any:
    """Bit i is set where `values[start + i] >= floor`, for LANES values."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, first, least = arguments
        vector = builder.load(_vector_at(context, builder, array, first, 0, LANES), align=4)
        single = builder.insert_element(ir.Constant(vector.type, ir.Undefined), least, ir.Constant(_INDEX, 0))
        reached = builder.fcmp_ordered(">=", vector, _lanes(builder, single, [0] * LANES))
        return builder.bitcast(reached, ir.IntType(LANES))

    return types.uint64(_FLOATS, types.int64, types.float32), build


@intrinsic  # type: ignore[untyped-decorator]
def copy_lanes(typing: Any, source: Any, target: Any, start: Any, bits: Any) -> Any:
    """Copy the LANES values from `start`, with -inf in place of each whose bit is clear."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        *arrays, first, mask = arguments
        read, written = (_vector_at(context, builder, array, first, 0, LANES) for array in arrays)
        vector = builder.load(read, align=4)
        kept = builder.bitcast(mask, ir.VectorType(ir.IntType(1), LANES))
        builder.store(builder.select(kept, vector, ir.Constant(vector.type, [float("-inf")] * LANES)), written, align=4)
        return context.get_dummy_value()

    return types.void(_FLOATS, _FLOATS, types.int64, types.uint64), build
