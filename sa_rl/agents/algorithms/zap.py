"""Zap Q-learning (Devraj and Meyn, 2017), a stochastic Newton method, applied in batches.

The weights stay fixed for a batch of m steps, which ends when the step count n has grown by 10%.
With the features φ' of the greedy next pair, the TD error δ and means over the batch:

    Â += β (mean φ(φ − γφ')ᵀ − Â),   w += α Â⁻¹ mean φδ

Here α = m·stepsize(n) and β = 2m/n. A step therefore costs no multiplication by a matrix.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.intrinsics import select
from sa_rl._util.stored_keys import declare_stored_keys
from sa_rl._util.types import Floats
from sa_rl.agents.agent import Agent
from sa_rl.agents.algorithms.least_squares import (
    SampleSums,
    add_sample,
    create_sample_sums,
    solve_regularized,
)
from sa_rl.agents.algorithms.q_learning import QLearningAlgorithm
from sa_rl.engine.update.estimate import (
    UPDATES,
    EstimateState,
    compute_stepsize,
    get_action_count,
    legal_value,
    value,
)
from sa_rl.engine.update.step import Step
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa.operator import Operator
from sa_rl.sa.stepsizes import Polynomial, Stepsize
from sa_rl.training.algorithm import Algorithm, Rule, Task

# At gamma = 1, a greedy policy that never terminates would make Â singular. Any invertible Â has
# the same fixed point.
_UNDISCOUNTED_GAIN_GAMMA = 0.999
_FORGETTING_RATE = 2.0


class ZapParams(NamedTuple):
    gamma: float
    gain_gamma: float


@declare_stored_keys(batch="batch", mean_matrix="mean_matrix", batch_start="batch_start")
class ZapMemory(NamedTuple):
    batch: SampleSums
    mean_matrix: Floats
    batch_start: Floats
    """The update count at which the current batch began."""


@kernel
def update_zap(params: ZapParams, estimate: EstimateState, memory: ZapMemory, step: Step) -> None:
    next_pair, next_value, discount = 0, 0.0, 0.0
    if not step.terminated:
        first_pair, discount = step.next_state * get_action_count(estimate), params.gain_gamma
        next_pair, next_value = first_pair, legal_value(estimate, first_pair)
        for action in range(1, get_action_count(estimate)):
            candidate = legal_value(estimate, first_pair + action)
            next_pair = select(candidate > next_value, first_pair + action, next_pair)
            next_value = candidate if candidate > next_value else next_value
    error = step.reward + params.gamma * next_value - value(estimate, step.pair)
    add_sample(estimate, memory.batch, step.pair, next_pair, discount, error)


def apply_newton_step(estimate: EstimateState, memory: ZapMemory) -> None:
    """Apply the batch in `memory` to the matrix gain and to `estimate`, and start a new batch."""
    count, (matrix, vector) = estimate.clock[UPDATES], memory.batch
    batch_size = count - memory.batch_start[0]
    if batch_size <= 0:
        return
    alpha = min(1.0, batch_size * compute_stepsize(estimate.stepsize, count))
    # With β ≥ α, the first sample of a pair cannot move its value beyond its target.
    beta = min(1.0, max(alpha, _FORGETTING_RATE * batch_size / count))
    matrix *= beta / batch_size
    memory.mean_matrix[:] *= 1 - beta
    memory.mean_matrix[:] += matrix
    ridge = max(0.1 * len(vector) / count, 1e-9)  # It damps the steps of few samples.
    estimate.read[:] += alpha / batch_size * solve_regularized(memory.mean_matrix, vector, ridge)
    matrix[:], vector[:], memory.batch_start[0] = 0.0, 0.0, count


@dataclass(frozen=True)
class ZapQLearningAlgorithm(Algorithm):
    """The update and operator of `ZapQLearning`."""

    control = True
    maximizes = True
    supports_federation = False
    has_matrix_gain = True
    sampling_modes = (SamplingMode.TRAJECTORY, SamplingMode.IID)

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        if estimate.visits is not None:
            raise ValueError(
                "The matrix gain of ZapQLearning already accounts for the visit counts, got a "
                "PerVisit stepsize. Pass a number or a Polynomial as stepsize."
            )
        batch = create_sample_sums("ZapQLearning", estimate)
        params = ZapParams(task.gamma, task.gamma if task.gamma < 1 else _UNDISCOUNTED_GAIN_GAMMA)
        memory = ZapMemory(batch, np.zeros(batch.matrix.shape), np.zeros(1))
        return Rule(update_zap, params, memory, adjust=apply_newton_step)

    def compute_default_stepsize(self, task: Task) -> Stepsize:
        # Compared with 1/n, this has 12% more asymptotic error, and forgets early policies sooner.
        return Polynomial(1.8, 1.8, 1.0)

    def load_memory(self, memory: Any, weights: Floats) -> None:
        memory.batch.vector[...] = 0.0  # The TD errors at `weights` sum to zero.

    def operator(self, task: Task) -> Operator:
        return QLearningAlgorithm(stable=False).operator(task)

    def get_bound_unavailable_reason(self, task: Task) -> str | None:
        return (
            "ZapQLearning has a matrix gain, and the bounds require a scalar stepsize. Its "
            "operator is that of Q-learning, which has the same fixed point. Use certify()."
        )

    def has_exact_fixed_point(self, task: Task) -> bool:
        return True

    def get_batch_algorithm(self) -> Algorithm:
        return QLearningAlgorithm().get_batch_algorithm()


class ZapQLearning(Agent):
    """Zap Q-learning, whose error is near that of planning in the empirical model.

    It accepts the keywords of `Agent`, and has no further settings. Its values change at step 100,
    and then whenever the step count has grown by 10%.

    Raises:
        ValueError: If there are more than 4,096 pairs or features, `polyak` is True, or `stepsize`
            is a `PerVisit` rule.
    """

    algorithm_type = ZapQLearningAlgorithm
