"""Compilation of a problem's mapping F, with a fallback to Python."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import compile_cached, kernel
from sa_rl._jit.user_functions import (
    COMPILATION_ERRORS,
    convert_to_kernel,
    is_convertible,
    summarize_compilation_error,
)
from sa_rl._util.types import Floats
from sa_rl.sa.problem import Problem


class CompiledMapping(NamedTuple):
    """The functions through which the training loop and the analysis evaluate F.

    Attributes:
        image: The kernel `image(buffer, x, y, params)`, which returns F(x, y). It overwrites
            `buffer`, an array of the same length as x.
        mean_directions: `mean_directions(points, ys, weights, params)` returns the weighted mean
            over `ys` of F(x, y) − x, for each row x of `points`.
        is_compiled: False if F runs as Python.
    """

    image: Callable[[Floats, Floats, Any, Any], Any]
    mean_directions: Callable[[Floats, Any, Floats, Any], Floats]
    is_compiled: bool


def compile_mapping(problem: Problem) -> CompiledMapping:
    """Compile `problem.F`. If that fails, warn with the reason and fall back to Python."""
    function, takes_params = problem.F, problem.params is not None
    if is_convertible(function):
        mapping = _build_mapping(convert_to_kernel(function), takes_params, True)
        try:  # A call with no points triggers compilation.
            points = np.empty((0, problem.dimension))
            mapping.mean_directions(points, problem.noise.values, np.empty(0), problem.params)
        except COMPILATION_ERRORS as error:
            reason = summarize_compilation_error(error)
        else:
            return mapping
    else:
        reason = f"F must be a function, got a {type(function).__name__}."
    warnings.warn(
        "F could not be compiled, so it runs as Python, which is about 100 times slower. A "
        f"compilable F uses only numbers, NumPy arrays and functions of its own module. {reason}",
        RuntimeWarning,
        stacklevel=3,
    )
    return _build_mapping(lambda *arguments: function(*arguments), takes_params, False)


@cache
def _build_mapping(
    function: Callable[..., Any], takes_params: bool, is_compiled: bool
) -> CompiledMapping:
    @kernel
    def call_without_params(x: Floats, y: Any, params: None) -> Any:
        return function(x, y)

    call_function = function if takes_params else call_without_params

    @kernel
    def evaluate_mapping(buffer: Floats, x: Floats, y: Any, params: Any) -> Any:
        for i in range(len(x)):  # F receives a copy, because it may modify its argument.
            buffer[i] = x[i]
        result = call_function(buffer, y, params)
        if len(result) != len(x):
            raise ValueError("F must return a vector of the same length as x, for every x and y.")
        return result

    def compute_directions(points: Floats, ys: Any, weights: Floats, params: Any) -> Floats:
        means, buffer = np.zeros_like(points), np.empty(points.shape[1])
        for row in range(len(points)):
            for sample in range(len(weights)):
                result = evaluate_mapping(buffer, points[row], ys[sample], params)
                for i in range(len(buffer)):
                    means[row, i] += weights[sample] * (result[i] - points[row, i])
        return means

    directions = compile_cached(compute_directions) if is_compiled else compute_directions
    return CompiledMapping(evaluate_mapping, directions, is_compiled)
