"""Upper bounds on the action values, from the fixed point of an optimistic backup.

Validity never depends on convergence. With gamma < 1 each sweep adds a margin that is computed from
its residual, and value iteration descends from the maximum value, so every iterate is a bound.
"""

import math
from dataclasses import dataclass

import numpy as np

from sa_rl._util.types import Bools, Floats
from sa_rl.bounds.certificate.assumptions import Assumptions
from sa_rl.bounds.certificate.backups import Backup, OptimisticBackup
from sa_rl.mdp.linear_solve import solve_linear
from sa_rl.mdp.solvers.policies import encode_one_hot

_MAX_NEWTON_SWEEP_COUNT = 50
_MAX_SWEEP_COUNT = 20_000
# The tolerances are relative to the maximum possible absolute value.
_NEWTON_TOLERANCE = 1e-8
_SWEEP_TOLERANCE = 1e-7
# The tolerance of value iteration, relative to the cost of an unobserved outcome.
_SAMPLING_ERROR_FRACTION = 1e-3
_ROUNDING_ERROR = 64 * float(np.finfo(np.float64).eps)


@dataclass(frozen=True, eq=False)
class ExtremalActionRule:
    """Selects the `allowed` action with the maximum (`sign=1`) or minimum (`sign=-1`) value."""

    allowed: Bools
    sign: int

    def compute_weights(self, q: Floats) -> Floats:
        best_actions = np.where(self.allowed, self.sign * q, -np.inf).argmax(axis=-1)
        return encode_one_hot(best_actions, self.allowed)


type ActionRule = ExtremalActionRule | Floats
"""An extremal rule or action probabilities, of shape (S, A) or, with a horizon, (H, S, A)."""


def compute_state_values(q: Floats, rule: ActionRule) -> Floats:
    """Return the state values of the action values `q` under `rule`, extremal or stochastic."""
    return np.einsum("...a,...a->...", _get_action_weights(q, rule), q)


def compute_upper_bounds(backup: Backup, rule: ActionRule) -> Floats:
    """Return upper bounds on the action values at the fixed point of `backup` under `rule`.

    The shape is (S, A) or, with a horizon, (H, S, A).
    """
    assumptions = backup.assumptions
    if assumptions.horizon is not None:
        return _run_backward_pass(backup, rule, assumptions.horizon)
    bounds = np.full(assumptions.legal.shape, assumptions.compute_value_limits()[1])
    if assumptions.gamma < 1 and isinstance(backup, OptimisticBackup):
        bounds, has_converged = _run_newton_method(backup, rule, bounds)
        if has_converged:
            return bounds
    return _run_value_iteration(backup, rule, bounds)


def _get_action_weights(q: Floats, rule: ActionRule) -> Floats:
    return rule.compute_weights(q) if isinstance(rule, ExtremalActionRule) else rule


def _compute_scale(assumptions: Assumptions) -> float:
    return max(map(abs, (*assumptions.compute_value_limits(), *assumptions.reward_limits)))


def _run_backward_pass(backup: Backup, rule: ActionRule, horizon: int) -> Floats:
    bounds = np.empty((horizon, *backup.assumptions.legal.shape))
    v, margin = np.zeros(bounds.shape[1]), _ROUNDING_ERROR * _compute_scale(backup.assumptions)
    for period in reversed(range(horizon)):
        q = bounds[period] = backup.build_action_values(backup.compute_means(v) + margin, period)
        if isinstance(rule, ExtremalActionRule):
            allowed = np.broadcast_to(rule.allowed, bounds.shape)[period]
            v = compute_state_values(q, ExtremalActionRule(allowed, rule.sign))
        else:
            v = compute_state_values(q, np.broadcast_to(rule, bounds.shape)[period])
    return bounds


def _run_value_iteration(backup: Backup, rule: ActionRule, bounds: Floats) -> Floats:
    assumptions, loops = backup.assumptions, None
    scale, v = _compute_scale(assumptions), compute_state_values(bounds, rule)
    is_maximum = isinstance(rule, ExtremalActionRule) and rule.sign == 1
    if assumptions.gamma == 1 and assumptions.model is not None and is_maximum:
        from sa_rl.mdp.solvers.loops import ZeroGainLoops

        loops = ZeroGainLoops.from_model(assumptions.model)
    negligible_error = _SAMPLING_ERROR_FRACTION * backup.balls.radius.min(initial=1.0) * scale
    change = 0.0
    for _ in range(_MAX_SWEEP_COUNT):
        q = backup.build_action_values(backup.compute_means(v) + _ROUNDING_ERROR * scale)
        if loops is not None:
            deflated = loops.deflate_values(np.where(assumptions.usable, q, -np.inf))
            q = np.where(assumptions.usable, deflated, q)
        np.minimum(bounds, q, out=bounds)
        previous, v = v, compute_state_values(bounds, rule)
        previous_change, change = change, float((previous - v).max())
        # If the changes decay geometrically, those that remain sum to change² / decrease.
        decrease = previous_change - change
        if change <= _SWEEP_TOLERANCE * scale or change**2 <= negligible_error * decrease:
            break
    return bounds


def _run_newton_method(
    backup: OptimisticBackup, rule: ActionRule, bounds: Floats
) -> tuple[Floats, bool]:
    """Lower `bounds`, which start at the maximum value, and return whether they have converged."""
    gamma, scale, max_value = (
        backup.assumptions.gamma,
        _compute_scale(backup.assumptions),
        bounds.max(),
    )
    tolerance = max(_NEWTON_TOLERANCE * (1 - gamma), _ROUNDING_ERROR) * scale
    fixed_weights = _get_action_weights(bounds, rule)
    v, min_residual = compute_state_values(bounds, fixed_weights), math.inf
    max_values = np.where(fixed_weights.any(axis=1), max_value, 0.0)
    for _ in range(_MAX_NEWTON_SWEEP_COUNT):
        model = backup.maximize_means(v)
        q = backup.build_action_values(model.means)
        greedy_weights = _get_action_weights(q, rule)
        residual = compute_state_values(q, greedy_weights) - v
        margin = (gamma * max(0.0, residual.max()) + _ROUNDING_ERROR * scale) / (1 - gamma)
        np.minimum(bounds, q + margin, out=bounds)
        residual_norm = np.abs(residual).max()
        if residual_norm <= tolerance:
            return bounds, True
        # Newton's method can cycle under a minimizing rule. Fixing the actions until the residual
        # decreases, or their values are solved, is strategy iteration, which cannot cycle.
        if (
            residual_norm < 0.9 * min_residual
            or np.abs(compute_state_values(q, fixed_weights) - v).max() <= tolerance
        ):
            fixed_weights, min_residual = greedy_weights, min(residual_norm, min_residual)
        transitions = model.build_transitions(fixed_weights * (q < max_value))
        step = solve_linear(gamma * transitions, compute_state_values(q, fixed_weights) - v)
        v = np.minimum(v + step, max_values)
    return bounds, False
