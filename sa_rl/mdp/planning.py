"""Compute exact values of a known model: `solve` optimizes, and `evaluate` takes a policy.

A time limit is ignored, because a truncated step bootstraps and so does not change the values. To
end the sum of rewards after a number of steps, pass `horizon`.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sa_rl._util.types import Floats, Ints
from sa_rl._util.validation import validate_horizon, validate_range
from sa_rl.mdp.labeled_results import Columns, LabeledResult, ValueTable
from sa_rl.mdp.limits import validate_horizon_size
from sa_rl.mdp.linear_solve import solve_linear
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.solvers.discounted import compute_optimal_values
from sa_rl.mdp.solvers.finite_horizon import build_period_policy, compute_period_values
from sa_rl.mdp.solvers.policies import (
    build_policy_matrix,
    build_reward_table,
    compute_policy_reward,
    encode_one_hot,
    resolve_model,
    resolve_model_and_tabulator,
)
from sa_rl.mdp.solvers.robust import solve_robust
from sa_rl.mdp.solvers.undiscounted import compute_optimal_total_values, compute_total_values
from sa_rl.mdp.uncertainty import UncertaintySet


@dataclass(frozen=True, eq=False, repr=False)
class Solution(LabeledResult):
    """A policy and its values.

    With a horizon H, each array has a first axis of H periods, of which period 0 has H steps left.

    Attributes:
        v: The (S,) state values, which are 0 in states with no legal action.
        q: The (S, A) action values, which are −inf for illegal actions.
        policy: The (S, A) action probabilities.
        start_value: The mean of `v` under the start distribution, in period 0.
        worst_model: With an uncertainty set, the model in it under which the policy has these
            values. Otherwise None, and with a horizon too, where each period has its own.
        estimated: Whether the model was estimated from samples, so that the values are estimates.
        state_labels: The model's label of each state.
        action_labels: The model's label of each action.
    """

    v: Floats
    q: Floats
    policy: Floats
    start_value: float
    worst_model: FiniteMDP | None = None
    estimated: bool = False
    state_labels: Sequence[Hashable] = ()
    action_labels: Sequence[Hashable] = ()

    @property
    def actions(self) -> Ints:
        """The policy's most probable action in each state."""
        return self.policy.argmax(axis=-1)

    @property
    def horizon(self) -> int | None:
        """The number of periods, or None if the horizon is infinite."""
        return len(self.v) if self.v.ndim == 2 else None

    def to_columns(self) -> Columns:
        """Return the action, the value and the action values of each state, in each period."""
        labels = self.state_labels, self.action_labels
        return ValueTable(self.v, self.q, self.policy, *labels).to_columns()

    def __repr__(self) -> str:
        state_count, action_count = self.q.shape[-2:]
        periods = "" if self.horizon is None else f", {self.horizon:,} periods"
        return (
            f"Solution({state_count:,} states, {action_count:,} actions{periods}: the "
            f"{'estimated ' * self.estimated}value at the start is {self.start_value:.6g})"
        )


def solve(
    mdp: Any,
    gamma: float | None = None,
    *,
    horizon: int | None = None,
    uncertainty: UncertaintySet | None = None,
) -> Solution:
    """Compute the optimal values and a deterministic optimal policy.

    Args:
        mdp: A `FiniteMDP`, or anything that `FiniteMDP.from_env` accepts.
        gamma: The discount, in [0, 1]. At 1, the optimum is taken over the policies that terminate
            or stay among actions of zero reward. It is required without `horizon`, and 1 by
            default with it.
        horizon: The number of steps whose rewards count. The policy then depends on the period.
        uncertainty: An uncertainty set. If given, the worst-case value is maximized.

    Returns:
        The optimal policy and its values.

    Raises:
        TypeError: If both `gamma` and `horizon` are omitted.
        ValueError: If `gamma` is outside [0, 1], or is 1 with `uncertainty` and no `horizon`.
        NotApplicable: If the optimal value is unbounded. This is a subclass of ValueError.
    """
    horizon, worst_model = validate_horizon(horizon), None
    gamma, model = _validate_gamma(gamma, horizon, uncertainty), resolve_model(mdp)
    if horizon is not None:
        validate_horizon_size(horizon, model.n_pairs)
        v, q = compute_period_values(model, gamma, horizon, None, uncertainty)
        actions: Ints = q.argmax(axis=-1)
    elif gamma == 1:
        v, q, actions = compute_optimal_total_values(model)
    else:
        planner = partial(compute_optimal_values, reward=build_reward_table(model), gamma=gamma)
        if uncertainty is None:
            v, q, actions = planner(model.continuation)
        else:
            (v, q, actions), worst_model = solve_robust(model, uncertainty, planner)
    table = encode_one_hot(actions, model.legal)
    return _build_solution(model, v, q, table, worst_model)


def evaluate(
    mdp: Any,
    policy: Any,
    gamma: float | None = None,
    *,
    horizon: int | None = None,
    uncertainty: UncertaintySet | None = None,
) -> Solution:
    """Compute the values of a policy.

    Args:
        mdp: A `FiniteMDP`, or anything that `FiniteMDP.from_env` accepts.
        policy: An (S, A) table of probabilities, an (S,) array of action indices, a function of the
            observation, or an object with a `predict` method. With `horizon`, also (H, S) actions,
            (H, S, A) probabilities, or an agent or a solution with that horizon.
        gamma: The discount, in [0, 1]. At 1, a state has an infinite value if the policy can
            continue forever from it at a nonzero mean reward. It is required without `horizon`,
            and 1 by default with it.
        horizon: The number of steps whose rewards count.
        uncertainty: An uncertainty set. If given, the worst-case values are computed.

    Returns:
        The policy's table and its values.

    Raises:
        TypeError: If `policy` has an unsupported type, or both `gamma` and `horizon` are omitted.
        ValueError: If `policy` is invalid, or `gamma` is outside [0, 1] or is 1 with
            `uncertainty` and no `horizon`.
    """
    horizon, worst_model = validate_horizon(horizon), None
    gamma = _validate_gamma(gamma, horizon, uncertainty)
    model, tabulate = resolve_model_and_tabulator(mdp)
    if horizon is not None:
        validate_horizon_size(horizon, model.n_pairs)
        table = build_period_policy(policy, model.legal, horizon, tabulate)
        v, q = compute_period_values(model, gamma, horizon, table, uncertainty)
        return _build_solution(model, v, q, table, None)
    table = tabulate(policy)
    planner = partial(_compute_discounted_values, model, table, gamma)
    if gamma == 1:
        v, q = compute_total_values(model, table)
    elif uncertainty is None:
        v, q = planner(model.continuation)
    else:
        (v, q), worst_model = solve_robust(model, uncertainty, planner)
    return _build_solution(model, v, q, table, worst_model)


def _compute_discounted_values(
    mdp: FiniteMDP, policy: Floats, gamma: float, continuation: Any
) -> tuple[Floats, Floats]:
    matrix = build_policy_matrix(continuation, gamma * policy, may_be_dense=True)
    v = solve_linear(matrix, compute_policy_reward(mdp, policy))
    return v, build_reward_table(mdp) + gamma * (continuation @ v).reshape(policy.shape)


def _build_solution(
    mdp: FiniteMDP, v: Floats, q: Floats, policy: Floats, worst_model: FiniteMDP | None
) -> Solution:
    with np.errstate(invalid="ignore"):  # The mean of +inf and −inf is NaN.
        start_value = float(mdp.start @ np.where(mdp.start > 0, np.atleast_2d(v)[0], 0.0))
    labels = mdp.state_labels, mdp.action_labels
    return Solution(v, q, policy, start_value, worst_model, mdp.estimated, *labels)


def _validate_gamma(
    gamma: float | None, horizon: int | None, uncertainty: UncertaintySet | None
) -> float:
    if gamma is None and horizon is None:
        raise TypeError("gamma and horizon are both None. Pass a discount, a horizon or both.")
    gamma = 1.0 if gamma is None else validate_range("gamma", gamma, 0, 1)
    if gamma == 1 and horizon is None and uncertainty is not None:
        raise ValueError(
            f"uncertainty= requires gamma < 1, got gamma={gamma}: an adversary can prevent "
            "termination. Pass horizon=, or for a continuing task, pass uncertainty= to "
            "sa_rl.mdp.average.solve_average."
        )
    return gamma
