"""Prefetch instructions, which request memory early so that several cache misses overlap."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from sa_rl._jit.codegen import call_llvm, register_intrinsic


def _emit_prefetch(builder: Any, address: Any) -> None:
    options = map(cgutils.int32_t, (0, 3, 1))  # Read access, maximum locality, data cache.
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, *options)


def _define_prefetch_row(array_type: Any, row_type: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(array_type)(context, builder, arguments[0])
        offset = builder.mul(arguments[1], builder.extract_value(array.strides, 0))
        _emit_prefetch(builder, cgutils.pointer_add(builder, array.data, offset, cgutils.voidptr_t))
        return context.get_dummy_value()

    return types.void(array_type, types.intp), generate_code


@register_intrinsic(_define_prefetch_row)
def prefetch_row(array: np.ndarray, row: int | np.integer[Any]) -> None:
    """Prefetch `array[row]` into the CPU cache. An out-of-range `row` is harmless."""


def _define_prefetch_address(address_type: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _emit_prefetch(builder, builder.inttoptr(arguments[0], cgutils.voidptr_t))
        return context.get_dummy_value()

    return types.void(types.intp), generate_code


@register_intrinsic(_define_prefetch_address)
def prefetch_address(address: int) -> None:
    """Prefetch the memory at `address` into the CPU cache. An invalid address is harmless."""
