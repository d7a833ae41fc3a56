"""Q-learning (Watkins, 1989):

    Q(s, a) += α (r + γ max_a' Q(s', a') − Q(s, a))

With features this update can diverge, so the default is then a stable variant. It takes the maximum
over a target network, which is a periodic copy of the weights, and clips the result to the range of
possible values. A round is the interval between two copies.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.intrinsics import multiply_add
from sa_rl._jit.tiers import register_interpretable_kernel
from sa_rl._util.stored_keys import declare_stored_keys
from sa_rl._util.types import Floats, Ints
from sa_rl._util.validation import validate_integer, validate_range
from sa_rl.agents.agent import Agent
from sa_rl.agents.algorithms import finite_horizon
from sa_rl.engine.update.estimate import (
    UPDATES,
    EstimateState,
    add,
    best,
    replace_weights,
    reset_estimate,
    value,
)
from sa_rl.engine.update.step import Step
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa.operator import Operator
from sa_rl.sa.stepsizes import Stepsize
from sa_rl.training.algorithm import Algorithm, Rule, Task

_LINEAR_ONLY = {"linear": True}


@register_interpretable_kernel
def update_q_learning(gamma: float, estimate: EstimateState, memory: None, step: Step) -> None:
    next_value = 0.0 if step.terminated else best(estimate, step.next_state)
    target = multiply_add(gamma, next_value, step.reward)
    add(estimate, step.pair, target - value(estimate, step.pair))


class TargetNetworkParams(NamedTuple):
    gamma: float
    period: int
    restart: bool
    horizon: float
    """A reward r widens the clip range to include r * horizon. With 0 the range is fixed."""


@declare_stored_keys(target="target", clip_range="limits", steps_in_round="steps_in_round")
class TargetNetworkMemory(NamedTuple):
    target: EstimateState
    clip_range: Floats
    steps_in_round: Ints


@kernel
def update_with_target_network(
    params: TargetNetworkParams, estimate: EstimateState, memory: TargetNetworkMemory, step: Step
) -> None:
    clip_range, discounted_sum = memory.clip_range, step.reward * params.horizon
    if params.horizon:
        clip_range[0] = min(clip_range[0], discounted_sum)
        clip_range[1] = max(clip_range[1], discounted_sum)
    next_value = 0.0
    if not step.terminated:
        next_value = min(max(best(memory.target, step.next_state), clip_range[0]), clip_range[1])
    target = step.reward + params.gamma * next_value
    add(estimate, step.pair, target - value(estimate, step.pair))
    memory.steps_in_round[0] += 1
    if memory.steps_in_round[0] == params.period:
        memory.steps_in_round[0] = 0
        for index in range(len(estimate.write)):
            memory.target.read[index] = estimate.write[index]
        if params.restart:
            reset_estimate(estimate)
            estimate.clock[UPDATES] = estimate.clock_increment - 1.0  # The end of a sweep adds 1.


@dataclass(frozen=True)
class QLearningAlgorithm(Algorithm):
    """The settings, update and operator of `QLearning`."""

    stable: bool = field(default=True, metadata=_LINEAR_ONLY)
    target_every: int | None = field(default=None, metadata=_LINEAR_ONLY)
    clip: float | tuple[float, float] | None = field(default=None, metadata=_LINEAR_ONLY)
    restart: bool = field(default=False, metadata=_LINEAR_ONLY)

    control = True
    maximizes = True
    takes_horizon = True

    def __post_init__(self) -> None:
        if self.target_every is not None:
            object.__setattr__(
                self, "target_every", validate_integer("target_every", self.target_every)
            )
        if self.clip is not None:
            self._parse_clip()
        if not self.stable and self._has_target_settings:
            raise ValueError(
                "target_every, clip and restart require stable=True, got stable=False."
            )

    @property
    def _has_target_settings(self) -> bool:
        return self.target_every is not None or self.clip is not None or self.restart

    @property
    def supports_federation(self) -> bool:  # type: ignore[override]
        return not self.restart

    def _parse_clip(self) -> tuple[float, float]:
        if isinstance(self.clip, tuple | list) and len(self.clip) == 2:
            low = validate_range("The lower end of clip", self.clip[0], -math.inf, math.inf)
            return low, validate_range("The upper end of clip", self.clip[1], low, math.inf)
        size = validate_range("clip", self.clip, 0, math.inf)
        return -size, size

    def _get_clip_range(self, task: Task) -> tuple[float, float]:
        """Return `clip` if it is set, else the value range that the rewards of `task` imply."""
        if self.clip is not None:
            return self._parse_clip()
        if task.gamma == 1:
            return -math.inf, math.inf
        min_reward, max_reward = task.reward_range or (0.0, 0.0)
        return min(min_reward, 0.0) / (1 - task.gamma), max(max_reward, 0.0) / (1 - task.gamma)

    def _compute_round_size(self, task: Task) -> tuple[int, int]:
        """Return the number of updates in a round, and the number of steps in an update."""
        steps = self.target_every or (100_000 if self.restart else 1_000)
        sweep_size = (
            int(task.chain.visited_pairs.sum()) if task.sampling == SamplingMode.SYNCHRONOUS else 1
        )
        return -(-steps // sweep_size), sweep_size

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        if not task.linear and self._has_target_settings:
            raise ValueError(
                "target_every, clip and restart need features, got features=None. Omit them: "
                "tabular Q-learning is stable without a target network."
            )
        if task.horizon is not None:
            sizes = finite_horizon.FiniteHorizonParams(task.gamma, task.horizon, task.legal.size)
            return Rule(finite_horizon.update_all_periods, sizes)
        if not (task.linear and self.stable):
            return Rule(update_q_learning, task.gamma)
        if self.restart and (estimate.lag is not None or estimate.read.any()):
            raise ValueError(
                "restart=True starts each round from zero weights, so it cannot be combined with "
                f"initial or polyak, got polyak={estimate.lag is not None} and "
                f"{np.count_nonzero(estimate.read)} nonzero initial weights. Omit both."
            )
        is_clip_adaptive = self.clip is None and task.reward_range is None and task.gamma < 1
        horizon = 1 / (1 - task.gamma) if is_clip_adaptive else 0.0
        params = TargetNetworkParams(
            task.gamma, math.prod(self._compute_round_size(task)), bool(self.restart), horizon
        )
        target = replace_weights(estimate, estimate.read.copy())
        memory = TargetNetworkMemory(
            target, np.array(self._get_clip_range(task)), np.zeros(1, np.int64)
        )
        return Rule(update_with_target_network, params, memory)

    def compute_default_stepsize(self, task: Task) -> Stepsize:
        if task.horizon is None:
            return super().compute_default_stepsize(task)
        return finite_horizon.build_period_stepsize(task.gamma, task.horizon)

    def get_weights(self, estimate: EstimateState, memory: Any) -> Floats:
        return memory.target.read if self.restart else super().get_weights(estimate, memory)

    def operator(self, task: Task) -> Operator:
        if task.horizon is not None:
            from sa_rl.operators.finite_horizon import FiniteHorizonOperator

            return FiniteHorizonOperator(task.chain, task.gamma, task.horizon)
        if task.linear and self.stable:
            from sa_rl.operators.target_network import TargetNetworkOperator

            round_settings = (
                self._get_clip_range(task),
                self._compute_round_size(task)[0],
                bool(self.restart),
            )
            return TargetNetworkOperator(task.chain, task.gamma, task.features, *round_settings)
        from sa_rl.operators.control import build_control_operator

        return build_control_operator(task.chain, task.gamma, task.features)

    def get_bound_unavailable_reason(self, task: Task) -> str | None:
        if task.linear and self.stable and not self.restart:
            return (
                "With restart=False each round starts from the weights of the previous round. "
                "That learns faster, but the bound requires rounds that start from 0. Pass "
                "restart=True."
            )
        return None

    def get_forecast_unavailable_reason(self, task: Task) -> str | None:
        return None  # The target network tracks the weights once a round is shorter than 1/α.

    def has_exact_fixed_point(self, task: Task) -> bool:
        return True

    def get_batch_algorithm(self) -> Algorithm:
        # The batch solver sets the target network itself, so no round may end.
        return replace(self, target_every=2**62, restart=False) if self.stable else self


class QLearning(Agent):
    """Q-learning, which finds the optimal values if the behavior policy visits every pair.

    It accepts the keywords of `Agent` and, with `features`, the settings below.

    Args:
        stable: Whether to use a target network and clipping, as by default. Without them the
            weights can diverge.
        target_every: The number of steps between copies to the target network, rounded up to whole
            sweeps. The default is 1,000, or 100,000 with `restart`.
        clip: The range of the target network's values: (low, high), or c for (−c, c). The default
            is the range that the rewards allow.
        restart: Whether each round starts from zero weights and the initial stepsize. Only this
            variant of the target network has a bound. The default is False.

    Raises:
        ValueError: If `target_every`, `clip` or `restart` is set without `features` or with
            `stable=False`.
    """

    algorithm_type = QLearningAlgorithm
