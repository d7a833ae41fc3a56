"""Least-squares TD (Bradtke and Barto, 1996), whose weights solve Aw = b for the sums

    A = Σ φ(s) (φ(s) − γφ(s'))ᵀ,   b = Σ φ(s) r

A step only adds to the sums. The system is solved when the values are read.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sa_rl._jit import kernel
from sa_rl._util.types import Floats
from sa_rl.agents.agent import Agent
from sa_rl.agents.algorithms.least_squares import (
    SampleSums,
    add_sample,
    create_sample_sums,
    solve_regularized,
)
from sa_rl.agents.algorithms.td import NStepTDAlgorithm
from sa_rl.engine.update.estimate import EstimateState
from sa_rl.engine.update.step import Step
from sa_rl.sa.operator import Operator
from sa_rl.sa.stepsizes import Polynomial, Stepsize
from sa_rl.training.algorithm import Algorithm, Rule, Task

_RIDGE = 1e-11


@kernel
def update_lstd(gamma: float, estimate: EstimateState, sums: SampleSums, step: Step) -> None:
    discount = 0.0 if step.terminated else gamma
    add_sample(estimate, sums, step.state, step.next_state, discount, step.reward)


@dataclass(frozen=True)
class LSTDAlgorithm(Algorithm):
    """The update and operator of `LSTD`."""

    estimates_action_values = False
    on_policy = True
    supports_federation = False
    has_matrix_gain = True

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        return Rule(update_lstd, task.gamma, create_sample_sums("LSTD", estimate))

    def compute_default_stepsize(self, task: Task) -> Stepsize:
        return Polynomial(1.0, 1.0, 1.0)  # The weight of the newest sample in the sums.

    def get_weights(self, estimate: EstimateState, memory: Any) -> Floats:
        weights = estimate.read.copy()  # A weight with no sample keeps its initial value.
        for learner in np.ndindex(weights.shape[:-1]):
            matrix, vector = memory.matrix[learner], memory.vector[learner]
            residual = vector - matrix.reshape(len(vector), -1) @ weights[learner]
            weights[learner] += solve_regularized(matrix, residual, _RIDGE)
        return weights

    def load_memory(self, memory: Any, weights: Floats) -> None:
        memory.vector[...] = memory.matrix.reshape(*memory.vector.shape, -1) @ weights

    def operator(self, task: Task) -> Operator:
        return NStepTDAlgorithm().operator(task)

    def get_bound_unavailable_reason(self, task: Task) -> str | None:
        return (
            "LSTD solves a linear system, and the bounds require a scalar stepsize. Its operator "
            "is that of TD(0), which has the same fixed point. Use certify()."
        )

    def has_exact_fixed_point(self, task: Task) -> bool:
        return True

    def get_batch_algorithm(self) -> Algorithm:
        return NStepTDAlgorithm()


class LSTD(Agent):
    """Least-squares TD, which estimates the state values of the policy that it follows.

    It accepts the keywords of `Agent`, and has no further settings. `stepsize` has no effect.

    Raises:
        ValueError: If there are more than 4,096 states or features, or `polyak` is True.
    """

    algorithm_type = LSTDAlgorithm
