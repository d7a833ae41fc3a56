"""The periodic projection of agents whose iterates have no deterministic bound.

The instance bound must start from a known error. Eligibility traces, off-policy windows and
features have none after their large first steps, so these agents move their values into a fixed
interval whenever their step count doubles. The interval has a margin around every possible value,
and ordinary runs never leave it. See "The start" in docs/theory/instance.md.
"""

from functools import cached_property

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.bounds.projection import Projection
from sa_rl.engine.loop.learners import Learners
from sa_rl.engine.update.estimate import compute_reported_weights
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa.operator import NotApplicable
from sa_rl.training.adjustments import find_next_grid_step
from sa_rl.training.resolution import ResolvedConfig
from sa_rl.training.validity import RunValidity

_STEPS = find_next_grid_step(2 ** np.arange(12, 61))
_STEP_SET = frozenset(_STEPS.tolist())
# In widths of the value range. The initial error fades exponentially with features, and only
# polynomially in a table.
_TABULAR_MARGIN, _LINEAR_MARGIN = 0.125, 10.0


def may_need_projection(resolved: ResolvedConfig) -> bool:
    """Return whether the settings allow a projection. This does not build the operator."""
    config, algorithm, task = resolved.config, resolved.algorithm, resolved.tasks[0]
    return (
        config.projects
        and task.model is not None
        and task.exploration is None
        and task.sampling == SamplingMode.TRAJECTORY
        and algorithm.discounted
        and task.gamma < 1
        and not (config.polyak or resolved.stepsize.is_constant or algorithm.maximizes)
        and (task.linear or algorithm.uses_trace or algorithm.window > 1)
    )


class ProjectionAdjustment:
    """Projects the values of an agent for which `may_need_projection` holds."""

    def __init__(self, resolved: ResolvedConfig, learners: Learners, validity: RunValidity) -> None:
        self._resolved, self._learners, self._validity = resolved, learners, validity

    @cached_property
    def projection(self) -> Projection | None:
        """The projection, or None if the method is unstable or its bound does not need one."""
        from sa_rl.bounds.instance import needs_projection  # It imports SciPy.

        resolved, candidate = self._resolved, self._candidate
        if resolved.algorithm.get_bound_unavailable_reason(resolved.tasks[0]):
            return None
        if not resolved.has_default_stepsize():
            return None
        try:
            is_needed = needs_projection(resolved.operator, resolved.stepsize, candidate)
        except NotApplicable:
            return None
        return candidate if is_needed else None

    def adjust_run(self, run: int) -> None:
        """Project each agent of `run`, if it is at a projection step and outside the interval."""
        if int(self._learners.steps[run].max()) not in _STEP_SET:
            return
        if self._validity.model_mismatch_reason:  # Other samples can have another fixed point.
            return
        for agent in range(self._learners.n_agents):
            estimate = self._learners.get_learner(run, agent).estimate
            weights = compute_reported_weights(estimate)
            is_outside = self._candidate.compute_margin(self._compute_values(weights)) < 0
            if is_outside and np.isfinite(weights).all() and self.projection is not None:
                estimate.read[:] += self._project_weights(weights) - weights

    @cached_property
    def _candidate(self) -> Projection:
        resolved, task = self._resolved, self._resolved.tasks[0]
        model = task.model
        assert model is not None
        sums = np.where(model.terminated, model.reward, model.reward / (1 - task.gamma))
        initial = self._compute_values(resolved.initial)
        low, high = min(sums.min(), initial.min(), 0.0), max(sums.max(), initial.max(), 0.0)
        margin = (high - low) * (_LINEAR_MARGIN if task.linear else _TABULAR_MARGIN)
        return Projection(float(low - margin), float(high + margin), _STEPS.astype(np.float64))

    def _compute_values(self, weights: Floats) -> Floats:
        task = self._resolved.tasks[0]
        return task.features @ weights if task.linear else weights

    def _project_weights(self, weights: Floats) -> Floats:
        low, high = self._candidate.low, self._candidate.high
        if not self._resolved.tasks[0].linear:
            return np.clip(weights, low, high)
        # Entries that no trajectory reaches are not part of the error, and must not cause a change.
        values = self._resolved.operator.compute_readout(weights)
        return weights / max(values.min() / low, values.max() / high, 1.0)
