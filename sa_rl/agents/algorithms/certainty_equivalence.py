"""Certainty equivalence: the optimal values of the empirical model.

With n(s, a, s') observed transitions and the mean observed reward r̂(s, a), the values solve

    Q(s, a) = r̂(s, a) + γ Σ_s' n(s, a, s') / n(s, a) · max_a' Q(s', a')

over the visited pairs. A step only increments a count, and the equation is solved when the
values are read.
"""

from dataclasses import dataclass

from sa_rl._jit import kernel
from sa_rl.agents.agent import Agent
from sa_rl.agents.algorithms.q_learning import QLearningAlgorithm
from sa_rl.engine.update.estimate import EstimateState
from sa_rl.engine.update.step import Step
from sa_rl.mdp.policies import Optimistic
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa.operator import Operator
from sa_rl.sa.stepsizes import Stepsize, convert_to_stepsize
from sa_rl.training.algorithm import Algorithm, Rule, Task


@kernel
def _skip_update(params: float, estimate: EstimateState, memory: None, step: Step) -> None:
    pass


@dataclass(frozen=True)
class CertaintyEquivalenceAlgorithm(Algorithm):
    """The properties and the operator of `CertaintyEquivalence`."""

    control = True
    maximizes = True
    is_model_based = True
    takes_features = False
    takes_horizon = True
    supports_federation = False
    sampling_modes = (SamplingMode.TRAJECTORY,)
    default_behavior = Optimistic()

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        return Rule(_skip_update, task.gamma)

    def compute_default_stepsize(self, task: Task) -> Stepsize:
        return convert_to_stepsize(1.0)  # No update reads it.

    def operator(self, task: Task) -> Operator:
        return QLearningAlgorithm().operator(task)  # It has the same fixed point.

    def get_bound_unavailable_reason(self, task: Task) -> str | None:
        return (
            "The a-priori bounds cover stochastic approximation, but CertaintyEquivalence solves "
            "its empirical model. Use certify()."
        )

    def has_exact_fixed_point(self, task: Task) -> bool:
        return True


class CertaintyEquivalence(Agent):
    """The model-based agent, which plans in its empirical model. Use it if samples are expensive.

    Its values are the exact optimal values of the observed frequencies and mean rewards, and its
    policy prefers a visited action to an unvisited one. Its default behavior is `Optimistic()`. Its
    model takes memory in proportion to the number of distinct outcomes observed.

    It accepts the keywords of `Agent`, except `features`, `stepsize`, `polyak` and `sampling`.
    """

    algorithm_type = CertaintyEquivalenceAlgorithm
