"""Watkins's Q(λ) (Sutton and Barto, 2018), whose trace is cleared when an action is not greedy:

z = γλz·[a is greedy] + φ(s, a),   w += α (r + γ max_a' Q(s', a') − Q(s, a)) z
"""

from dataclasses import dataclass

from sa_rl._jit import kernel
from sa_rl._util.validation import validate_range
from sa_rl.agents.agent import Agent
from sa_rl.agents.algorithms.q_learning import QLearningAlgorithm
from sa_rl.agents.algorithms.sarsa_lambda import describe_one_step_operator, require_table
from sa_rl.agents.algorithms.td import TraceParams
from sa_rl.engine.update.estimate import EstimateState, best, legal_value, value
from sa_rl.engine.update.traces import credit, mark
from sa_rl.engine.update.windows import Window, get_window_size, new_window, over_windows, step_at
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa.operator import Operator
from sa_rl.sa.stepsizes import Stepsize
from sa_rl.training.algorithm import Algorithm, Rule, Task, build_per_visit_stepsize


@kernel
def update_q_lambda(params: TraceParams, estimate: EstimateState, window: Window) -> None:
    step = step_at(window, 0)
    next_value = 0.0 if step.terminated else best(estimate, step.next_state)
    is_next_action_greedy = (
        get_window_size(window) > 1 and legal_value(estimate, step_at(window, 1).pair) >= next_value
    )
    error = step.reward + params.gamma * next_value - value(estimate, step.pair)
    mark(estimate, step.pair)
    credit(estimate, error, params.decay * is_next_action_greedy)


@dataclass(frozen=True)
class QLambdaAlgorithm(Algorithm):
    """The settings, update and operator of `QLambda`."""

    lam: float = 0.8

    control = True
    maximizes = True
    uses_trace = True
    window = 2
    sampling_modes = (SamplingMode.TRAJECTORY,)

    def __post_init__(self) -> None:
        object.__setattr__(self, "lam", validate_range("lam", self.lam, 0, 1))

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        params = TraceParams(task.gamma, task.gamma * self.lam)
        return Rule(over_windows(update_q_lambda), params, new_window(2))

    def compute_default_stepsize(self, task: Task) -> Stepsize:
        # Exploration may clear every trace, so only the one-step gap can be assumed.
        return build_per_visit_stepsize(task.effective_gap, 1 - task.gamma * self.lam or 0.01)

    def operator(self, task: Task) -> Operator:
        require_table(task, "QLambda")
        return QLearningAlgorithm().operator(task)

    def get_bound_unavailable_reason(self, task: Task) -> str | None:
        return describe_one_step_operator("QLambda", "QLearning")

    def has_exact_fixed_point(self, task: Task) -> bool:
        return True


class QLambda(Agent):
    """Watkins's Q(λ), which finds the optimal values. With features it can diverge.

    It accepts the keywords of `Agent` and the settings below. The trace helps most under a
    behavior that is mostly greedy, such as `EpsilonGreedy(0.1)`.

    Args:
        lam: λ, from 0 to 1. The trace decays by γλ at each greedy step. The default is 0.8.

    Raises:
        ValueError: If a setting is outside its range.
    """

    algorithm_type = QLambdaAlgorithm
