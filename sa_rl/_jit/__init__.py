"""Compilation, its disk cache, and every use of the internals of Numba and llvmlite."""

from sa_rl._jit.compilation import compile_cached
from sa_rl._jit.kernels import kernel, register_allocating_kernel
from sa_rl._jit.tuple_arguments import register_tuple_models

__all__ = ["compile_cached", "kernel", "register_allocating_kernel"]

register_tuple_models()
