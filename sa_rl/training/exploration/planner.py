"""The adjustment that replans each run's behavior policy, for `behavior=Optimistic()`."""

import numpy as np

from sa_rl._util.arrays import validate_elements
from sa_rl._util.types import Floats
from sa_rl.engine.loop.learners import Learners
from sa_rl.mdp.policies import Optimistic
from sa_rl.training.adjustments import get_grid_index
from sa_rl.training.exploration.model import ExplorationModel
from sa_rl.training.exploration.policies import (
    plan_candidate_policy,
    plan_coverage_policy,
    plan_optimistic_policy,
)
from sa_rl.training.resolution import ResolvedConfig
from sa_rl.training.run_counts import RunCounts

_MAX_GAMMA = 0.999
_UNDISCOUNTED_GAMMA = 0.99
_CERTIFICATE_BONUS = 5.0  # About the radius of a certificate, in standard errors.
_TEMPERATURE = 0.5  # Of an optimistic policy, in units of an action's bonus.
# Stochastic approximation is noisier than the empirical model, so more actions seem the best to it.
_ITERATE_ERROR_RATIO = 30.0
# A value iteration reads at most this many outcomes, plus this many for each step so far.
_BASE_OPERATION_BUDGET, _OPERATIONS_PER_STEP = 10**6, 30


class BehaviorPlanner:
    """Writes a run's action weights from its transition counts, at each point of the step grid.

    Attributes:
        tables: The positive weights, of shape (runs, agents, S, A). A run takes the legal actions
            in proportion to them. They are equal in the states that it has not visited.
    """

    def __init__(
        self, resolved: ResolvedConfig, behavior: Optimistic, learners: Learners, counts: RunCounts
    ) -> None:
        self._resolved, self._behavior = resolved, behavior
        self._learners, self._counts = learners, counts
        self.tables: Floats = learners.stack_templates(
            [task.explorer.setting for task in resolved.tasks]
        )

    def adjust_run(self, run: int) -> None:
        """Plan the policy that `run` follows until the next point of the grid."""
        step_count, counts = int(self._learners.steps[run].max()), self._counts.get_counts(run)
        if not len(counts):
            return
        budget = _BASE_OPERATION_BUDGET + _OPERATIONS_PER_STEP * step_count
        with np.errstate(all="ignore"):  # The squares of rewards above 1e154 overflow.
            model = ExplorationModel.from_counts(counts, self._resolved.indexer.legal, budget)
            weights = self._plan_policy(model, get_grid_index(step_count))
        self.tables[run][:, model.states] = np.nan_to_num(weights, nan=1.0)

    def restore_tables(self, tables: Floats) -> None:
        """Restore the `tables` of a saved agent.

        Raises:
            ValueError: If they have another shape, or a weight with which no action can be drawn.
        """
        if tables.shape != self.tables.shape:
            raise ValueError(
                f"The saved behavior_weights must have shape {self.tables.shape}, got "
                f"{tables.shape}. The file is damaged: save the agent again."
            )
        is_valid = (tables > 1e-100) & (tables <= 2)
        validate_elements("The saved behavior_weights", tables, is_valid, "in (1e-100, 2]")
        self.tables[...] = tables

    def _plan_policy(self, model: ExplorationModel, plan_index: int) -> Floats:
        gamma, bonus = self._compute_gamma(), self._behavior.bonus
        is_model_based = self._resolved.algorithm.is_model_based
        if plan_index % 2:
            error_ratio = 1.0 if is_model_based else _ITERATE_ERROR_RATIO
            return plan_candidate_policy(model, gamma, bonus * error_ratio)
        max_value = self._compute_max_value()
        # Optimism up to a known maximum also seeks rare pairs, so coverage needs fewer plans.
        if max_value is not None and plan_index % 6:
            return plan_optimistic_policy(model, gamma, _TEMPERATURE, _CERTIFICATE_BONUS, max_value)
        # Iterates need more coverage: a maximum over noisy values overrates the rare states.
        if max_value is None and is_model_based and plan_index % 4:
            return plan_optimistic_policy(model, gamma, _TEMPERATURE, bonus)
        return plan_coverage_policy(model)

    def _compute_gamma(self) -> float:
        """Return the discount of the plans, which replaces a finite or an infinite horizon."""
        config = self._resolved.config
        if config.horizon is not None:
            return min(config.gamma or 0.0, 1 - 1 / config.horizon, _MAX_GAMMA)
        if config.gamma is None or config.gamma == 1:
            return _UNDISCOUNTED_GAMMA
        return min(config.gamma, _MAX_GAMMA)

    def _compute_max_value(self) -> float | None:
        """Return the upper bound on the values that a certificate assumes, or None without one."""
        config, reward_range = self._resolved.config, self._resolved.tasks[0].reward_range
        limits = [] if config.value_range is None else [config.value_range[1]]
        if reward_range is not None and config.gamma is not None:
            limits.append(max(reward_range[1], 0.0) / (1 - self._compute_gamma()))
        return min(limits, default=None)
