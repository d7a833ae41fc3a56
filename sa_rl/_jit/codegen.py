"""Helpers for intrinsics, which are functions whose compiled form is written as LLVM IR."""

import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable


def register_intrinsic[Function: Callable[..., Any]](
    definition: Callable[..., Any],
) -> Callable[[Function], Function]:
    """Return a decorator that compiles calls of a function to IR in the caller's stack frame.

    The body of the decorated function is the equivalent that runs when Python calls it.

    Args:
        definition: Maps the Numba types of the arguments to a signature and a code generator,
            as the definition of a Numba intrinsic does.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return definition(*signature.args)[1](context, builder, signature, arguments)

    def register_function(function: Function) -> Function:
        def infer_signature(*argument_types: Any) -> Any:
            return definition(*map(types.unliteral, argument_types))[0]

        vars(infer_signature)["pysig"] = inspect.signature(function)
        type_callable(function)(lambda _: infer_signature)
        lower_builtin(function, types.VarArg(types.Any))(generate_code)
        vars(function)["jit_definition"] = definition  # Part of the cache key.
        return function

    return register_function


def call_llvm(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name`, and return its result."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, function_type, name)
    return builder.call(function, arguments)


def increment_references(context: Any, builder: Any, numba_type: Any, result: Any) -> None:
    """Emit code that counts the caller's new reference to each array in `result`."""
    if context.enable_nrt:
        context.nrt.incref(builder, numba_type, result)
