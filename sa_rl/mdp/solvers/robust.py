"""Compute robust values by policy iteration for the adversary.

Each iteration fixes a model, solves it exactly, and replaces it with the worst-case model for the
resulting values. This decreases the values, and is a Newton step on the robust Bellman equation.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.mdp.linear_solve import ROUNDING_TOLERANCE, compute_sup_norm
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.uncertainty import Adversary, UncertaintySet
from sa_rl.sa.operator import NotApplicable

_MAX_ITERATIONS = 1000
# A relative advantage below this that stops decreasing is the planner's numerical error.
_STALL_TOLERANCE = 1e-9


def solve_robust[Plan: tuple[Any, ...]](
    mdp: FiniteMDP,
    uncertainty: UncertaintySet,
    planner: Callable[[Any], Plan],
    get_gain: Callable[[Plan], Floats] | None = None,
) -> tuple[Plan, FiniteMDP]:
    """Return the result of `planner` on the worst-case model, and that model.

    Args:
        mdp: The nominal model.
        uncertainty: The set of transition distributions around each pair's nominal one.
        planner: A function from a continuation matrix to a tuple that starts with the state values.
            For the average reward, those are the bias.
        get_gain: For the average reward, a function from that tuple to the gain. The bias can be
            exactly 0, while its rounding error is proportional to the gain.

    Raises:
        NotApplicable: If the iteration does not converge.
    """
    adversary = Adversary(mdp, uncertainty)
    values: Floats = mdp.mean_reward.reshape(mdp.legal.shape).mean(axis=1)
    atoms = adversary.find_worst_case(values)[1]
    previous_advantage = np.inf
    for _ in range(_MAX_ITERATIONS):
        continuation = adversary.build_continuation(atoms)
        plan = planner(continuation)
        values = plan[0]
        worst_means, next_atoms = adversary.find_worst_case(values)
        advantage, scale = (continuation @ values - worst_means).max(), compute_sup_norm(values)
        if get_gain is not None:
            scale += compute_sup_norm(get_gain(plan))
        if (
            advantage <= ROUNDING_TOLERANCE * scale
            or previous_advantage <= advantage <= _STALL_TOLERANCE * scale
        ):
            return plan, adversary.build_model(atoms)
        atoms, previous_advantage = next_atoms, advantage
    raise NotApplicable(
        f"The worst-case model still changed after {_MAX_ITERATIONS} iterations at "
        f"radius={uncertainty.radius:g}. Use a smaller radius."
    )
