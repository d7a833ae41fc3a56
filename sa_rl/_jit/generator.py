"""A `numpy.random.Generator` for compiled code, whose state is one integer in the stack frame.

Numba implements the methods of a generator through three function pointers. Here they point to
SplitMix64, so a generator costs nothing to create, and each step can have its own.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import overload_method

from sa_rl._jit.codegen import register_intrinsic
from sa_rl._jit.kernels import register_overload

_GENERATOR_TYPE = types.NumPyRandomGeneratorType("NumPyRandomGeneratorType")
_BIT_GENERATOR_TYPE = types.NumPyRandomBitGeneratorType("bit_generator")
_INT64 = ir.IntType(64)
_PROBABILITY_TOLERANCE = 1.5e-8  # The tolerance of NumPy's `choice`.


def _emit_next_function(module: Any, name: str, result_type: Any) -> Any:
    """Define the function that advances the state at an address, and returns a `result_type`."""
    function_type = ir.FunctionType(result_type, [_INT64])
    function = cgutils.get_or_insert_function(module, function_type, f"sa_rl_splitmix_{name}")
    if not function.is_declaration:
        return function
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    state = builder.inttoptr(function.args[0], _INT64.as_pointer())
    bits = builder.add(builder.load(state), _INT64(0x9E3779B97F4A7C15))
    builder.store(bits, state)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        bits = builder.mul(builder.xor(bits, builder.lshr(bits, _INT64(shift))), _INT64(factor))
    if isinstance(result_type, ir.DoubleType):
        mantissa = builder.sitofp(builder.lshr(bits, _INT64(11)), result_type)
        builder.ret(builder.fmul(mantissa, result_type(2.0**-53)))
    else:
        builder.ret(builder.trunc(bits, result_type))
    return function


def _define_create_generator(_: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bit_generator = cgutils.create_struct_proxy(_BIT_GENERATOR_TYPE)(context, builder)
        state = cgutils.alloca_once_value(builder, arguments[0])
        bit_generator.state = builder.ptrtoint(state, _INT64)
        result_types = {"uint64": _INT64, "uint32": ir.IntType(32), "double": ir.DoubleType()}
        for name, result_type in result_types.items():
            function = _emit_next_function(builder.module, name, result_type)
            setattr(bit_generator, f"fnptr_next_{name}", builder.ptrtoint(function, _INT64))
        generator = cgutils.create_struct_proxy(_GENERATOR_TYPE)(context, builder)
        generator.bit_generator = bit_generator._getvalue()
        return generator._getvalue()

    # Numba finds these methods by type. The reference makes them part of the cache key.
    assert _ADDED_METHODS
    return _GENERATOR_TYPE(types.uint64), generate_code


@register_intrinsic(_define_create_generator)
def create_generator(seed: Any) -> np.random.Generator:
    """Return a generator for the uint64 `seed`, which is valid until the caller returns."""
    return np.random.default_rng(seed)


def _select_index_sampler(rng: Any, count: Any, probabilities: Any) -> Any:
    if cgutils.is_nonelike(probabilities):
        return lambda rng, count, probabilities: rng.integers(0, count)

    def draw_weighted_index(rng: Any, count: int, probabilities: Any) -> int:
        if len(probabilities) != count:
            raise ValueError("In rng.choice, a and p must have the same size.")
        threshold, total, selection = rng.random(), 0.0, 0
        for index in range(count):
            probability = probabilities[index]
            if probability < 0:
                raise ValueError("In rng.choice, p must not be negative.")
            selection = index if (total <= threshold) & (probability > 0) else selection
            total += probability
        if not abs(total - 1.0) <= tolerance:
            raise ValueError("In rng.choice, p must sum to 1.")
        return selection

    is_single_precision = getattr(probabilities, "dtype", None) == types.float32
    tolerance = _PROBABILITY_TOLERANCE ** (0.5 if is_single_precision else 1.0) * 3
    return draw_weighted_index


@register_overload(_select_index_sampler)
def _draw_index(rng: Any, count: int, probabilities: Any) -> int:
    return int(rng.choice(count, p=probabilities))


@overload_method(types.NumPyRandomGeneratorType, "choice", strict=False)
def _overload_choice(rng: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
    if not cgutils.is_nonelike(size):
        raise TypingError("A compiled rng.choice draws one element. Omit size, and use a loop.")
    if isinstance(a, types.Integer):
        return lambda rng, a, size=None, replace=True, p=None: _draw_index(rng, a, p)
    return lambda rng, a, size=None, replace=True, p=None: a[_draw_index(rng, len(a), p)]


@overload_method(types.NumPyRandomGeneratorType, "multinomial", strict=False)
def _overload_multinomial(rng: Any, n: Any, pvals: Any) -> Any:
    def draw_multinomial(rng: Any, n: int, pvals: Any) -> Any:
        counts, remaining_probability = np.zeros(len(pvals), np.int64), 1.0
        for index in range(len(pvals) - 1):
            if not 0 <= pvals[index] <= remaining_probability + _PROBABILITY_TOLERANCE:
                raise ValueError("In rng.multinomial, pvals must be probabilities that sum to 1.")
            if n > 0 and pvals[index] > 0:
                is_last = pvals[index] >= remaining_probability
                probability = 1.0 if is_last else pvals[index] / remaining_probability
                counts[index] = rng.binomial(n, probability)
            n, remaining_probability = n - counts[index], remaining_probability - pvals[index]
        counts[len(pvals) - 1] = n
        return counts

    return draw_multinomial


@overload_method(types.NumPyRandomGeneratorType, "hypergeometric", strict=False)
def _overload_hypergeometric(rng: Any, ngood: Any, nbad: Any, nsample: Any) -> Any:
    def draw_hypergeometric(rng: Any, ngood: int, nbad: int, nsample: int) -> int:
        if min(ngood, nbad, nsample) < 0 or nsample > ngood + nbad:
            raise ValueError("rng.hypergeometric requires 0 <= nsample <= ngood + nbad.")
        count = 0
        for index in range(nsample):
            count += rng.random() * (ngood + nbad - index) < ngood - count
        return count

    return draw_hypergeometric


_ADDED_METHODS = _overload_choice, _overload_multinomial, _overload_hypergeometric
