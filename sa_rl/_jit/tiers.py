"""Execution in Python, for work that takes less time than its compilation would.

Results must not depend on the tier. Only functions whose Python execution is bitwise equal to
their machine code opt in, and `tests/engine/test_tiers.py` compares the two.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import numba
import numpy as np

from sa_rl._jit.compilation import compile_cached
from sa_rl._jit.disk_cache import DiskCache
from sa_rl._jit.kernels import kernel
from sa_rl._jit.trees import map_leaves

MAX_PYTHON_ITERATIONS = 250_000
"""For each function. Python runs this many simple loop iterations in the time of a compilation."""


class PythonBudget:
    """The work that one function may still do in Python before it is compiled.

    Args:
        dispatcher: The result of `compile_cached`.
        limit: The total work, in any unit.
    """

    def __init__(self, dispatcher: Any, limit: float) -> None:
        self._dispatcher, self.remaining = dispatcher, limit
        self._has_checked_cache = False

    def try_spend(self, work: float, get_argument_types: Callable[[], tuple[Any, ...]]) -> bool:
        """Deduct `work` and return True, unless it exceeds the budget or machine code exists."""
        dispatcher = self._dispatcher
        if dispatcher.overloads or work > self.remaining:
            return False
        if not self._has_checked_cache:
            self._has_checked_cache, cache = True, dispatcher._cache
            codegen = dispatcher.targetctx.codegen()
            if isinstance(cache, DiskCache) and cache.has_entry(get_argument_types(), codegen):
                self.remaining = -1
                return False
        self.remaining -= work
        return True


def compile_when_hot[Function: Callable[..., Any]](
    estimate_iterations: Callable[..., float],
) -> Callable[[Function], Function]:
    """Return a decorator like `compile_cached`, which runs the first small calls in Python.

    Only Python can call the decorated function.

    Args:
        estimate_iterations: Maps the function's arguments to the approximate number of
            iterations of its inner loops.
    """

    def decorate_function(function: Function) -> Function:
        dispatcher = compile_cached(function)
        budget = PythonBudget(dispatcher, MAX_PYTHON_ITERATIONS)

        @wraps(function)
        def call_function(*arguments: Any) -> Any:
            iteration_count = estimate_iterations(*arguments)
            if not budget.try_spend(iteration_count, lambda: tuple(map(numba.typeof, arguments))):
                return dispatcher(*arguments)
            with np.errstate(all="ignore"):
                return map_leaves(_convert_scalar, function(*arguments))

        vars(call_function).update(dispatcher=dispatcher, budget=budget)
        return cast(Function, call_function)

    return decorate_function


def _convert_scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def register_interpretable_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Register `function` as bitwise equal in Python and machine code, for tabular estimates."""
    vars(function)["is_interpretable"] = True
    return kernel(function)


def is_interpretable(function: Callable[..., Any]) -> bool:
    """Return whether `function` was registered by `register_interpretable_kernel`."""
    return getattr(function, "is_interpretable", False)
