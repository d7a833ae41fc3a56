"""Every-visit Monte Carlo (Sutton and Barto, 2018). At the end of an episode, for each step k:

    Q(S_k, A_k) += α (G_k − Q(S_k, A_k)),   G_k = R_k + γG_{k+1}

An episode that is truncated, or that fills the buffer, ends its return with the estimated value of
the last state. Omitting that value would bias the estimate.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from sa_rl._jit import kernel
from sa_rl._util.validation import validate_integer
from sa_rl.agents.agent import Agent
from sa_rl.agents.algorithms.sarsa import SARSAAlgorithm, SarsaParams
from sa_rl.agents.algorithms.sarsa_lambda import (
    SARSALambdaAlgorithm,
    describe_one_step_operator,
    require_table,
)
from sa_rl.engine.update.estimate import EstimateState, add, value
from sa_rl.engine.update.step import Step
from sa_rl.engine.update.windows import Window, append_step, clear_window, new_window, step_at
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa.operator import Operator
from sa_rl.sa.stepsizes import Stepsize
from sa_rl.training.algorithm import (
    MAX_WINDOW_LENGTH,
    Algorithm,
    Rule,
    Task,
    build_per_visit_stepsize,
)


@cache
def build_monte_carlo_update(compute_mean_value: Callable[..., float]) -> Callable[..., None]:
    @kernel
    def update_monte_carlo(
        params: SarsaParams, estimate: EstimateState, episode: Window, step: Step
    ) -> None:
        size = append_step(episode, step)
        if step.last or size == episode.length:
            target = 0.0
            if not step.terminated:
                target = compute_mean_value(params.policy, estimate, step.next_state)
            for index in range(size - 1, -1, -1):
                earlier_step = step_at(episode, index)
                target = earlier_step.reward + params.gamma * target
                add(estimate, earlier_step.pair, target - value(estimate, earlier_step.pair))
            clear_window(episode)

    return update_monte_carlo


@dataclass(frozen=True)
class MonteCarloAlgorithm(SARSAAlgorithm):
    """The settings, update and operator of `MonteCarlo`."""

    max_episode_length: int = 1000

    sampling_modes = (SamplingMode.TRAJECTORY,)

    def __post_init__(self) -> None:
        length = validate_integer(
            "max_episode_length", self.max_episode_length, 2, MAX_WINDOW_LENGTH
        )
        object.__setattr__(self, "max_episode_length", length)

    @property
    def window(self) -> int:  # type: ignore[override]
        return self.max_episode_length

    def rule(self, task: Task, estimate: EstimateState) -> Rule:
        explorer = self._get_next_action_explorer(task)
        params = SarsaParams(task.gamma, explorer.setting)
        return Rule(build_monte_carlo_update(explorer.average), params, new_window(self.window))

    def compute_default_stepsize(self, task: Task) -> Stepsize:
        time_limit = task.model.time_limit if task.model else None
        length = min(self.window, time_limit or self.window)
        # The gap is 1 minus the mean weight of the bootstrapped value in an episode's returns.
        weights = (task.effective_gamma**count for count in range(1, length + 1))
        return build_per_visit_stepsize(1 - sum(weights) / length)

    def operator(self, task: Task) -> Operator:
        require_table(task, "MonteCarlo")
        return super().operator(task)

    def get_bound_unavailable_reason(self, task: Task) -> str | None:
        return describe_one_step_operator("MonteCarlo", "SARSA")

    def get_batch_algorithm(self) -> Algorithm:
        return SARSALambdaAlgorithm(lam=1.0)


class MonteCarlo(Agent):
    """Every-visit Monte Carlo: ε-greedy control by default, or on-policy evaluation of `policy`.

    It accepts the keywords of `Agent` and the settings below.

    Args:
        max_episode_length: The number of steps after which the returns of an unfinished episode
            are completed with the estimate and applied. The default is 1,000.

    Raises:
        ValueError: If a setting is outside its range.
    """

    algorithm_type = MonteCarloAlgorithm
