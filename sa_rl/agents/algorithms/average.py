"""One-step and J-step methods for the average reward, based on relative value iteration.

Each method is a discounted update at γ = 1, with the mean of the estimate subtracted from the
reward. For Q-learning this is

    Q(s, a) += α (r − mean(Q) + max_a' Q(s', a') − Q(s, a))

The subtraction keeps the values bounded, and the mean converges to the gain. In a synchronous sweep
it shifts all entries equally, which leaves the span of the error unchanged.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.trees import share_array
from sa_rl._util.stored_keys import declare_stored_keys
from sa_rl._util.types import Bools, Floats
from sa_rl._util.validation import validate_integer
from sa_rl.agents.agent import Agent
from sa_rl.agents.algorithms.q_learning import update_q_learning
from sa_rl.agents.algorithms.robust.values import RobustAlgorithm
from sa_rl.engine.sources.batches import TransitionBatch
from sa_rl.engine.sources.outcomes import OutcomeTable, build_pair_outcomes, draw_outcome
from sa_rl.engine.update.estimate import UPDATES, EstimateState, add, best, legal_value, value
from sa_rl.engine.update.random import generate_bits
from sa_rl.engine.update.step import Step
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa.operator import Operator
from sa_rl.sa.stepsizes import PerVisit, Polynomial, Stepsize
from sa_rl.training.algorithm import (
    MAX_WINDOW_LENGTH,
    Algorithm,
    Rule,
    Task,
    build_per_visit_stepsize,
)

GAIN, HAS_TERMINATED, _TIMESTAMP = range(3)


@declare_stored_keys(statistics="ledger", inner="inner")
class AverageMemory(NamedTuple):
    statistics: Floats
    """The gain per target, a termination flag, and the update count at which the gain is valid."""
    inner: Any
    """The memory of the wrapped update."""


def create_average_memory(inner: Any = None) -> AverageMemory:
    return AverageMemory(np.array([0.0, 0.0, -1.0]), inner)


def _validate_no_termination(memory: AverageMemory) -> None:
    """Raise ValueError if `memory` records a terminated episode."""
    if memory.statistics[..., HAS_TERMINATED].any():
        raise ValueError(
            "An episode has terminated, but the average reward is defined for tasks that never "
            "end. Use a discounted agent, or make the environment restart without terminating."
        )


@dataclass(frozen=True)
class AverageAlgorithm(Algorithm):
    """The base class of the average-reward algorithms, whose memory is an `AverageMemory`."""

    discounted = False
    supports_federation = False

    @property
    def rewards_per_target(self) -> int:
        return 1

    def get_gains(self, memory: AverageMemory) -> Floats:
        """Return each run's estimate of the reward per step, from the stacked `memory`."""
        _validate_no_termination(memory)
        return memory.statistics[:, 0, GAIN] / self.rewards_per_target

    def get_weights(self, estimate: EstimateState, memory: AverageMemory) -> Floats:
        _validate_no_termination(memory)
        return super().get_weights(estimate, memory)

    def metrics(self, memory: AverageMemory) -> dict[str, float]:
        return {"policy/gain_estimate": float(self.get_gains(memory).mean())}

    def set_gain(
        self,
        task: Task,
        params: Any,
        memory: AverageMemory,
        block: TransitionBatch,
        weights: Floats,
    ) -> None:
        if params is not None:
            memory.statistics[..., GAIN] = params[0] @ weights


class AverageAgent(Agent):
    """The base class of agents whose values are defined up to an additive constant."""

    algorithm: AverageAlgorithm

    @property
    def gain(self) -> float:
        """The first run's estimate of the reward per step."""
        return float(self.all_gains[0])

    @property
    def all_gains(self) -> Floats:
        """The estimated reward per step of each run, of shape (n_runs,)."""
        return self.algorithm.get_gains(self.run_state.learners.state.memory)


def validate_model_structure(task: Task, policy: Floats | None) -> None:
    """Raise ValueError unless `task` has a unique gain under `policy` (None for control)."""
    if task.model is not None:
        from sa_rl.mdp.average import validate_average_reward_model

        validate_average_reward_model(task.model, policy)


@cache
def _build_relative_update(
    update_inner: Callable[..., None], estimates_action_values: bool
) -> Callable[..., None]:
    @kernel
    def update_relative_values(
        params: Any, estimate: EstimateState, memory: AverageMemory, step: Step
    ) -> None:
        (mean_weights, inner_params), statistics = params, memory.statistics
        if not step.opens:
            return
        if statistics[_TIMESTAMP] != estimate.clock[UPDATES]:
            statistics[GAIN] = 0.0
            for index in range(len(mean_weights)):
                statistics[GAIN] += mean_weights[index] * estimate.read[index]
        if step.terminated:
            statistics[HAS_TERMINATED] = 1.0
        entry = step.pair if estimates_action_values else step.state
        previous_value, reward = value(estimate, entry), step.reward - statistics[GAIN]
        relative_step = Step(step.state, step.pair, reward, *step[3:])
        update_inner(inner_params, estimate, memory.inner, relative_step)
        statistics[GAIN] += mean_weights[np.uint64(entry)] * (
            value(estimate, entry) - previous_value
        )
        statistics[_TIMESTAMP] = estimate.clock[UPDATES]

    return update_relative_values


def _build_relative_rule(task: Task, rule: Rule, estimates_action_values: bool) -> Rule:
    """Return `rule` with the mean of the visited entries subtracted from each reward."""
    is_visited: Bools = np.ones(
        task.n_states * (task.n_actions if estimates_action_values else 1), dtype=bool
    )
    if task.model is not None:
        is_visited = (
            task.chain.visited_pairs if estimates_action_values else task.chain.visited_states
        )
    params = share_array(is_visited / is_visited.sum()), rule.params
    return Rule(
        _build_relative_update(rule.update, estimates_action_values),
        params,
        create_average_memory(rule.memory),
    )


def compute_average_reward_stepsize(
    task: Task, initial_stepsize: float, target_length: float = 1.0
) -> Stepsize:
    """Return the default stepsize for `task`. A larger `target_length` makes it decay sooner."""
    rule = build_per_visit_stepsize(0.0, initial_stepsize)
    h = max(1.0, rule.h / target_length)
    stepsize_type = Polynomial if task.sampling == SamplingMode.SYNCHRONOUS else PerVisit
    return stepsize_type(initial_stepsize * h**rule.z, h, rule.z)


@dataclass(frozen=True)
class RVIQLearningAlgorithm(AverageAlgorithm):
    """The settings, update and operator of `RVIQLearning`."""

    control = True
    supports_optimism = True
    takes_features = False

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        validate_model_structure(task, None)
        return _build_relative_rule(
            task, Rule(update_q_learning, 1.0), estimates_action_values=True
        )

    def compute_default_stepsize(self, task: Task) -> Stepsize:
        return compute_average_reward_stepsize(task, 1.0, self.rewards_per_target)

    def operator(self, task: Task) -> Operator:
        from sa_rl.operators.average import RelativeOperator

        return RelativeOperator(task.chain)


class RVIQLearning(AverageAgent):
    """Average-reward Q-learning by relative value iteration. The mean of Q estimates the gain.

    It accepts the keywords of `Agent`, and has no further settings.

    Raises:
        ValueError: If an episode can terminate, or the gain depends on the start state.
    """

    algorithm_type = RVIQLearningAlgorithm


@kernel
def update_with_greedy_rollout(
    params: tuple[OutcomeTable, int], estimate: EstimateState, memory: None, step: Step
) -> None:
    (outcomes, length), total_reward, state = params, step.reward, step.next_state
    for index in range(1, length):
        greedy_pair = state * estimate.n_actions
        for pair in range(greedy_pair + 1, greedy_pair + estimate.n_actions):
            greedy_pair = (
                pair
                if legal_value(estimate, pair) > legal_value(estimate, greedy_pair)
                else greedy_pair
            )
        _, reward, state, _, _ = draw_outcome(
            outcomes, greedy_pair, generate_bits(step.noise, index)
        )
        total_reward += reward
    target = total_reward + best(estimate, state)
    add(estimate, step.pair, target - value(estimate, step.pair))


@dataclass(frozen=True)
class SynchronousQLearningAlgorithm(RVIQLearningAlgorithm):
    """The settings, update and operator of `SynchronousQLearning`."""

    j: int = 1

    sampling_modes = (SamplingMode.SYNCHRONOUS,)

    def __post_init__(self) -> None:
        object.__setattr__(self, "j", validate_integer("j", self.j, 1, MAX_WINDOW_LENGTH))

    @property
    def window(self) -> int:  # type: ignore[override]
        return self.j

    @property
    def rewards_per_target(self) -> int:
        return self.j

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        if self.j == 1 or task.model is None:
            return super().rule(task, estimate)
        from sa_rl.operators.average import validate_rollout_length

        validate_rollout_length(task.model, self.j)
        rollout = Rule(update_with_greedy_rollout, (build_pair_outcomes(task.model), self.j))
        return _build_relative_rule(task, rollout, estimates_action_values=True)

    def operator(self, task: Task) -> Operator:
        from sa_rl.operators.average import RolloutOperator

        return super().operator(task) if self.j == 1 else RolloutOperator(task.chain, self.j)


class SynchronousQLearning(AverageAgent):
    """Average-reward Q-learning in synchronous sweeps over a model.

    It accepts the keywords of `Agent` and the settings below.

    Args:
        j: The number of rewards in one target. After its first step, a target follows the greedy
            policy. The default is 1.

    Raises:
        ValueError: If an episode can terminate, or the gain depends on the start state, or `j`
            shares a factor with the period of the optimal chain.
    """

    algorithm_type = SynchronousQLearningAlgorithm


@dataclass(frozen=True)
class RobustAverageTDAlgorithm(AverageAlgorithm, RobustAlgorithm):
    """The settings, update and operator of `RobustAverageTD`."""

    estimates_action_values = False
    on_policy = True

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        validate_model_structure(task, task.policy)
        return _build_relative_rule(
            task, super().rule(task, estimate), estimates_action_values=False
        )

    def compute_default_stepsize(self, task: Task) -> Stepsize:
        return compute_average_reward_stepsize(task, self.initial_stepsize)

    def operator(self, task: Task) -> Operator:
        from sa_rl.operators.average import RelativeOperator

        return RelativeOperator(task.chain, task.policy, self.uncertainty, self.max_level)


class RobustAverageTD(AverageAgent):
    """Robust average-reward TD, which estimates the worst-case gain and bias of `policy`.

    It accepts the keywords of `Agent` and the settings below.

    Args:
        uncertainty: The set around each transition distribution. It is required. `Contamination`
            runs on one trajectory. The other sets require `sampling="iid"` or `"synchronous"`.
        max_level: The maximum level of the multilevel estimator that those other sets use. The bias
            is that of 2^(max_level + 1) samples per target. The default is 16.

    Raises:
        TypeError: If `uncertainty` is not an uncertainty set.
        ValueError: If an episode can terminate, if `sampling` does not suit the set, or if the
            behavior does not visit every state that the adversary can select.
    """

    algorithm_type = RobustAverageTDAlgorithm
