"""Backward induction over H periods, in which period t has H − t steps left:

Q_t = R + γ P V_{t+1},   V_t(s) = max_a Q_t(s, a) or Σ_a π_t(a | s) Q_t(s, a),   V_H = 0
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from sa_rl._util.types import Bools, Floats
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.solvers.policies import build_reward_table
from sa_rl.mdp.uncertainty import Adversary, UncertaintySet


def run_backward_induction(
    reward: Floats,
    compute_next_values: Callable[[Floats], Floats],
    gamma: float,
    horizon: int,
    policy: Floats | None = None,
) -> tuple[Floats, Floats]:
    """Return the (H, S) state values and the (H, S, A) action values.

    Args:
        reward: The (S, A) mean rewards, with −inf for illegal actions.
        compute_next_values: Maps (S,) state values to the mean next-state value of each pair.
        gamma: The discount.
        horizon: The number of periods, H.
        policy: The (H, S, A) probabilities to evaluate, or None to maximize.
    """
    legal = reward > -np.inf
    can_act = legal.any(axis=1)
    v, q = np.zeros((horizon + 1, len(reward))), np.empty((horizon, *reward.shape))
    for period in reversed(range(horizon)):
        q[period] = reward + gamma * compute_next_values(v[period + 1]).reshape(reward.shape)
        if policy is None:
            v[period] = np.where(can_act, q[period].max(axis=1), 0.0)
        else:
            v[period] = np.einsum("sa,sa->s", policy[period], np.where(legal, q[period], 0.0))
    return v[:-1], q


def compute_period_values(
    mdp: FiniteMDP,
    gamma: float,
    horizon: int,
    policy: Floats | None = None,
    uncertainty: UncertaintySet | None = None,
) -> tuple[Floats, Floats]:
    """Run backward induction on `mdp`, against the worst case in `uncertainty` if it is given."""
    adversary = None if uncertainty is None else Adversary(mdp, uncertainty)

    def compute_next_values(values: Floats) -> Floats:
        if adversary is None:
            return np.asarray(mdp.continuation @ values)
        return adversary.find_worst_case(values)[0]

    reward = build_reward_table(mdp)
    return run_backward_induction(reward, compute_next_values, gamma, horizon, policy)


def build_period_policy(
    policy: Any, legal: Bools, horizon: int, tabulate: Callable[[Any], Floats]
) -> Floats:
    """Return `policy` as (H, S, A) probabilities. `tabulate` converts the policy of one period.

    Raises:
        ValueError: If `policy` is for another horizon, or is invalid in some period.
    """
    policy_horizon = getattr(policy, "horizon", None)
    if isinstance(getattr(policy, "policy", None), np.ndarray):
        is_per_period = policy_horizon is not None
        policy = policy.policy
    else:
        is_per_period = _has_period_axis(policy, legal.shape, horizon)
    if not is_per_period:
        return np.broadcast_to(tabulate(policy), (horizon, *legal.shape))
    if len(policy) != horizon:
        raise ValueError(
            f"policy has {len(policy):,} periods, got horizon={horizon}. Pass "
            f"horizon={len(policy)}, or an array with one policy for each period."
        )
    tables = np.empty((horizon, *legal.shape))
    for period, period_policy in enumerate(np.asarray(policy)):
        try:
            tables[period] = tabulate(period_policy)
        except ValueError as error:
            raise ValueError(f"In period {period}: {error}") from None
    return tables


def _has_period_axis(policy: Any, table_shape: tuple[int, ...], horizon: int) -> bool:
    if not isinstance(policy, list | tuple) and not hasattr(policy, "__array__"):
        return False
    array = np.asarray(policy)
    if array.ndim != 2 or array.shape[1] != table_shape[0]:
        return array.ndim == 3
    if array.shape != table_shape:
        return True
    # With S = A, an (S, A) table has the shape of S periods of actions.
    if len(array) != horizon or array.dtype.kind not in "iu":
        return False
    if array.min() >= 0 and (array.sum(axis=1) == 1).all():
        raise ValueError(
            f"policy is an integer array of shape {array.shape}, which may be (S, A) probabilities "
            "or (H, S) actions. Pass probabilities as floats, of shape (S, A) or (H, S, A)."
        )
    return True
