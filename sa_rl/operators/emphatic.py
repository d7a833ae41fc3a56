"""The operator of emphatic TD: Ḡ(w) = Φᵀ diag(f) (R_π + γP_π Φw − Φw).

The emphasis f = d + βP_πᵀf sums the follow-on trace over the behavior's state distribution d.
"""

from functools import cached_property
from typing import Any

import numpy as np

from sa_rl._util.types import Bools, Floats
from sa_rl.mdp.chain import SamplingChain
from sa_rl.mdp.linear_solve import solve_linear
from sa_rl.mdp.planning import evaluate
from sa_rl.mdp.solvers.policies import build_policy_matrix, compute_policy_reward
from sa_rl.operators.base import ChainOperator, densify_matrix, scale_rows
from sa_rl.operators.stability import Stability, analyze_affine_stability
from sa_rl.sa.operator import NotApplicable


class EmphaticOperator(ChainOperator):
    """The mean update of emphatic TD(0) for `policy`, whose follow-on trace decays by `beta`."""

    policy: Floats

    def __init__(
        self, chain: SamplingChain, gamma: float, beta: float, policy: Floats, features: Any = None
    ) -> None:
        super().__init__(chain, gamma, False, features)
        self.beta, self.policy = beta, policy
        self._transitions = build_policy_matrix(self.mdp.continuation, policy)
        self._reward = compute_policy_reward(self.mdp, policy)

    @cached_property
    def true_values(self) -> Floats:
        return evaluate(self.mdp, self.policy, self.gamma).v

    @cached_property
    def bootstrapped_entries(self) -> Bools:
        return self.find_next_states(self.active_pairs & (self.policy > 0).ravel())

    @cached_property
    def emphasis(self) -> Floats:
        """The emphasis of each state: its frequency times the mean follow-on trace in it."""
        backward = (self.beta * self._transitions.T).tocsr()
        if not self.chain.time_limit:
            return solve_linear(backward, self.chain.state_frequencies)
        total, emphasis = np.zeros((2, self.n_entries))
        for distribution in self.chain.occupancy:
            emphasis = distribution + backward @ emphasis
            total += emphasis
        return total

    def mean(self, x: Floats) -> Floats:
        values = self.design_matrix @ x.reshape(-1, self.dimension).T
        errors = self._reward[:, None] + self.gamma * (self._transitions @ values) - values
        return (self.design_matrix.T @ scale_rows(self.emphasis, errors)).T.reshape(x.shape)

    @cached_property
    def _reduced_matrix(self) -> Floats:
        """The matrix of the mean update, in the coordinates of `basis`."""
        basis, features = self.basis, self.design_matrix
        slopes = scale_rows(self.emphasis, self.gamma * (self._transitions @ features) - features)
        return basis.T @ densify_matrix(features.T @ slopes) @ basis

    @cached_property
    def stability(self) -> Stability:
        """The classification of the mean dynamics as stable or unstable."""
        return analyze_affine_stability(self._reduced_matrix)

    def _compute_root_weights(self) -> Floats:
        offset = self.mean(np.zeros(self.dimension)) @ self.basis
        try:
            return self.basis @ np.linalg.solve(self._reduced_matrix, -offset)
        except np.linalg.LinAlgError:
            raise NotApplicable(
                "The mean update is singular, so its fixed point is not unique. At gamma=1 every "
                f"episode must terminate, got gamma={self.gamma}."
            ) from None
