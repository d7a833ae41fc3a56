"""Kernels of a behavior policy whose parameter, such as epsilon, follows a schedule."""

from collections.abc import Callable
from functools import cache
from typing import Any

from sa_rl._jit import kernel
from sa_rl._jit.intrinsics import multiply_add
from sa_rl.engine.update.estimate import UPDATES, EstimateState
from sa_rl.engine.update.exploration import AdaptiveBehavior
from sa_rl.sa.schedules import LinearSchedule

type _Setting = tuple[float, float, float]
"""The start, the end and the step count of a schedule."""


def create_behavior(
    create_constant: Callable[[float], AdaptiveBehavior], parameter: float | LinearSchedule
) -> AdaptiveBehavior:
    """Return the behavior policy of `create_constant` for a constant or scheduled `parameter`."""
    if not isinstance(parameter, LinearSchedule):
        return create_constant(parameter)
    choose, average, _, precompute = create_constant(parameter.end)
    setting = parameter.start, parameter.end, float(parameter.step_count)
    return AdaptiveBehavior(*_build_kernels(choose, average, precompute), setting)


@kernel
def _compute_parameter(setting: _Setting, estimate: EstimateState) -> float:
    start, end, step_count = setting
    elapsed = estimate.clock[UPDATES]
    if elapsed >= step_count:
        return end
    return multiply_add(end - start, elapsed / step_count, start)


@cache
def _build_kernels(
    choose: Callable[..., Any], average: Callable[..., float], precompute: Callable[..., Any]
) -> tuple[Callable[..., Any], Callable[..., float]]:
    @kernel
    def choose_scheduled(setting: _Setting, estimate: EstimateState, state: int, bits: Any) -> Any:
        parameter = _compute_parameter(setting, estimate)
        return choose(parameter, estimate, state, precompute(parameter, bits))

    @kernel
    def average_scheduled(setting: _Setting, estimate: EstimateState, state: int) -> float:
        return average(_compute_parameter(setting, estimate), estimate, state)

    return choose_scheduled, average_scheduled
