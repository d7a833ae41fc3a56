"""Scalar instructions and compiler hints that Numba does not expose, with Python equivalents."""

import math
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target

from sa_rl._jit.codegen import call_llvm, increment_references, register_intrinsic
from sa_rl._jit.kernels import kernel

_MAX_UNROLLED_LENGTH = 8

type StaticLength = tuple[bool, ...] | None
"""A length encoded as a tuple of that length, which makes it part of the compiled type."""


def _define_select(condition: Any, if_true: Any, if_false: Any) -> Any:
    result_type = cpu_target.typing_context.unify_types(if_true, if_false)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = builder.select(*arguments)
        result.set_metadata("unpredictable", builder.module.add_metadata([]))
        increment_references(context, builder, result_type, result)
        return result

    return result_type(types.boolean, result_type, result_type), generate_code


@register_intrinsic(_define_select)
def select[Value](condition: bool | np.bool_, if_true: Value, if_false: Value) -> Value:
    """Return one of two values without a branch, which is faster for an unpredictable condition.

    Args:
        condition: The condition to test.
        if_true: The result if `condition` holds. Both values are always evaluated.
        if_false: The result otherwise.

    Returns:
        `if_true if condition else if_false`.
    """
    return if_true if condition else if_false


def _define_unlikely(condition: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call_llvm(builder, "llvm.expect.i1", cgutils.bool_t, *arguments, cgutils.false_bit)

    return types.boolean(types.boolean), generate_code


@register_intrinsic(_define_unlikely)
def unlikely(condition: Any) -> bool:
    """Return `condition`, and tell the compiler to optimize for the case that it is false."""
    return bool(condition)


@cache
def _has_fused_multiply_add() -> bool:
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return not triple.startswith("x86") or not {"+fma", "+fma4"}.isdisjoint(features.split(","))


def _define_multiply_add(*_: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call_llvm(builder, "llvm.fmuladd.f64", ir.DoubleType(), *arguments)

    return types.float64(types.float64, types.float64, types.float64), generate_code


@register_intrinsic(_define_multiply_add)
def multiply_add(left: float, right: float, addend: float) -> float:
    """Return `left * right + addend`, with one rounding if the processor has fused multiply-add."""
    if _has_fused_multiply_add():
        # `math.fma` rejects arrays, and results that are infinite or NaN.
        with suppress(TypeError, OverflowError, ValueError):
            return math.fma(left, right, addend)
    return left * right + addend


def _define_minimum(*_: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *arguments), *arguments)

    return types.float64(types.float64, types.float64), generate_code


@register_intrinsic(_define_minimum)
def compute_minimum(left: Any, right: Any) -> Any:
    """Return the minimum of two floats in one instruction. `left` must not be NaN."""
    return np.minimum(left, right)


def encode_static_length(length: int) -> StaticLength:
    """Return `length` as a `StaticLength`, or None if it is too long for loops to be unrolled."""
    return (False,) * length if length <= _MAX_UNROLLED_LENGTH else None


@kernel
def decode_static_length(static_length: StaticLength, length: int) -> int:
    """Return `length`, as a compile-time constant unless `static_length` is None."""
    return length if static_length is None else len(static_length)
