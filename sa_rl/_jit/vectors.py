"""SIMD operations on short, contiguous float64 rows.

On a row of a few dozen values, the compiler's own vectorized loops spend most of their time on
checks and remainders. These loops unroll if the length is a constant, and sum in a fixed order.
An operation on two rows takes the length from the second.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from sa_rl._jit.codegen import call_llvm, register_intrinsic
from sa_rl._jit.intrinsics import multiply_add
from sa_rl._util.types import Floats

_VECTOR_WIDTHS = 8, 4, 2, 1


def _define_layout_test(array_type: Any) -> Any:
    result = cgutils.bool_t(array_type.dtype == types.float64 and array_type.layout == "C")
    return types.boolean(array_type), lambda *_: result


@register_intrinsic(_define_layout_test)
def is_contiguous_float64(array: np.ndarray) -> bool:
    """Return whether `slice_row` accepts `array`. The result is a compile-time constant."""
    return array.dtype == np.float64 and array.flags.c_contiguous


def _define_slice_row(array_type: Any, *_: Any) -> Any:
    row_type = array_type.copy(ndim=1)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(array_type)(context, builder, arguments[0])
        row, item_size = context.make_array(row_type)(context, builder), array.itemsize
        data = builder.gep(array.data, [arguments[1]])
        return populate_array(row, data, [arguments[2]], [item_size], item_size, None)._getvalue()

    return row_type(array_type, types.intp, types.intp), generate_code


@register_intrinsic(_define_slice_row)
def slice_row(array: Floats, start: int, length: int) -> Floats:
    """Return a view of `length` values of the flattened `array`, beginning at `start`.

    Compiled code does not clip or check the range, so a constant `length` remains a constant.
    """
    if not 0 <= start <= array.size - length:
        raise IndexError(f"index {start} is out of bounds for {array.size} values")
    return array.reshape(-1)[start : start + length]


def _create_vector(width: int, value: float) -> Any:
    return ir.VectorType(ir.DoubleType(), width)([value] * width)


def _emit_vector_call(builder: Any, name: str, *operands: Any) -> Any:
    vector_type = operands[0].type
    return call_llvm(builder, f"llvm.{name}.v{vector_type.count}f64", vector_type, *operands)


def _emit_shuffle(builder: Any, vector: Any, indices: list[int]) -> Any:
    mask = ir.VectorType(cgutils.int32_t, len(indices))(indices)
    return builder.shuffle_vector(vector, vector, mask)


def _unpack_rows(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    return [
        context.make_array(argument_type)(context, builder, argument)
        for argument_type, argument in zip(signature.args, arguments, strict=True)
        if isinstance(argument_type, types.Array)
    ]


@contextmanager
def _emit_vector_loop(builder: Any, rows: list[Any], width: int) -> Iterator[list[Any]]:
    """Emit a loop over the remainder of `rows` in vectors of `width`, and yield addresses."""
    previous_width = 0 if width == _VECTOR_WIDTHS[0] else 2 * width
    start = builder.and_(rows[-1].nitems, cgutils.intp_t(-previous_width))
    stop = builder.and_(rows[-1].nitems, cgutils.intp_t(-width))
    pointer_type = _create_vector(width, 0.0).type.as_pointer()
    with cgutils.for_range_slice(builder, start, stop, cgutils.intp_t(width)) as (index, _):
        yield [builder.bitcast(builder.gep(row.data, [index]), pointer_type) for row in rows]


def _define_reduction(
    identity: float, accumulate: Callable[..., Any], combine: Callable[..., Any]
) -> Any:
    """Return the definition of an intrinsic that reduces its rows to one float.

    Args:
        identity: The identity element of the reduction.
        accumulate: `accumulate(builder, *vectors, total)` emits the new total.
        combine: `combine(builder, total, other_total)` emits their combination.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = _unpack_rows(context, builder, signature, arguments)
        total = _create_vector(2 * _VECTOR_WIDTHS[0], identity)
        for width in _VECTOR_WIDTHS:
            halves = (list(range(start, start + width)) for start in (0, width))
            total = combine(builder, *(_emit_shuffle(builder, total, half) for half in halves))
            # Two accumulators alternate, which halves the length of the dependency chain.
            even = cgutils.alloca_once_value(builder, _create_vector(width, identity))
            odd = cgutils.alloca_once_value(builder, _create_vector(width, identity))
            with _emit_vector_loop(builder, rows, width) as addresses:
                vectors = (builder.load(address, align=8) for address in addresses)
                accumulator = accumulate(builder, *vectors, builder.load(even))
                builder.store(builder.load(odd), even)
                builder.store(accumulator, odd)
            total = combine(builder, total, combine(builder, builder.load(even), builder.load(odd)))
        return builder.extract_element(total, cgutils.int32_t(0))

    return lambda *argument_types: (types.float64(*argument_types), generate_code)


def _emit_multiply_add(builder: Any, *operands: Any) -> Any:
    return _emit_vector_call(builder, "fmuladd", *operands)


# The compiler can remove an addition of −0.0, but not one of 0.0.
@register_intrinsic(_define_reduction(-0.0, _emit_multiply_add, ir.IRBuilder.fadd))
def compute_dot_product(row: Floats, other_row: Floats) -> float:
    """Return `row` · `other_row`. Python rounds and sums in the order of the machine code."""
    terms = list(zip(row.tolist(), other_row.tolist(), strict=False))
    totals, start = [-0.0] * (2 * _VECTOR_WIDTHS[0]), 0
    for width in _VECTOR_WIDTHS:
        stop, accumulators = len(terms) & -width, [-0.0] * (2 * width)
        for index, (left, right) in enumerate(terms[start:stop]):
            lane = index % (2 * width)
            accumulators[lane] = multiply_add(left, right, accumulators[lane])
        totals = [
            (totals[lane] + totals[lane + width])
            + (accumulators[lane] + accumulators[lane + width])
            for lane in range(width)
        ]
        start = stop
    return np.float64(totals[0])  # As in compiled code, division by this type never raises.


def _emit_maximum(builder: Any, *operands: Any) -> Any:
    *terms, maximum = operands
    candidate = builder.fadd(*terms) if terms[1:] else terms[0]
    result = _emit_vector_call(builder, "maxnum", candidate, maximum)
    result.fastmath.add("nnan")  # A run stops at its first NaN.
    return result


@register_intrinsic(_define_reduction(-math.inf, _emit_maximum, _emit_maximum))
def compute_row_maximum(row: Floats, offsets: Floats | None) -> float:
    """Return the maximum of `row + offsets`, or of `row` if `offsets` is None."""
    return float(max((row if offsets is None else row + offsets).tolist()))


def _define_add_scaled_row(target_type: Any, scale_type: Any, row_type: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = _unpack_rows(context, builder, signature, arguments)
        scale = builder.insert_element(_create_vector(1, 0.0), arguments[1], cgutils.int32_t(0))
        for width in _VECTOR_WIDTHS:
            scales = _emit_shuffle(builder, scale, [0] * width)
            with _emit_vector_loop(builder, rows, width) as addresses:
                target, row = (builder.load(address, align=8) for address in addresses)
                result = _emit_multiply_add(builder, scales, row, target)
                builder.store(result, addresses[0], align=8)
        return context.get_dummy_value()

    return types.void(target_type, types.float64, row_type), generate_code


@register_intrinsic(_define_add_scaled_row)
def add_scaled_row(target: Floats, scale: float, row: Floats) -> None:
    """Add `scale * row` to `target` in place."""
    target += scale * row
