"""The mean operator of finite-horizon control, in which one sample updates every period.

The mean update is Ḡ(Q)_t = D(R + γP max_a Q_{t+1} − Q_t), with Q_H = 0.
"""

from functools import cached_property

import numpy as np

from sa_rl._util.types import Floats, Ints
from sa_rl.mdp.chain import SamplingChain
from sa_rl.mdp.planning import solve
from sa_rl.mdp.solvers.policies import build_reward_table
from sa_rl.sa.operator import Operator


class FiniteHorizonOperator(Operator):
    """The mean update of an (H, S, A) table, whose root is the result of backward induction."""

    def __init__(self, chain: SamplingChain, gamma: float, horizon: int) -> None:
        self.chain, self.mdp, self.gamma, self.horizon = chain, chain.mdp, gamma, horizon

    @cached_property
    def entries(self) -> Ints:
        """The legal pairs of the reachable states, in every period.

        If the time limit hides a state from the samples, only the periods in which an episode can
        be in a state are included. The values of those do not depend on the hidden states.
        """
        mdp, periods = self.mdp, np.arange(self.horizon)[:, None]
        distances = mdp.compute_start_distances()
        is_hidden = mdp.reachable & (distances >= (mdp.time_limit or np.inf))
        is_included = (distances <= periods) | (mdp.reachable & ~is_hidden.any())
        return np.flatnonzero(is_included[..., None] & mdp.legal)

    @property
    def dimension(self) -> int:
        return len(self.entries)

    @cached_property
    def fixed_point(self) -> Floats:
        return solve(self.mdp, self.gamma, horizon=self.horizon).q

    @cached_property
    def root(self) -> Floats:
        return self.fixed_point.ravel()[self.entries]

    @property
    def frequencies(self) -> Floats:
        return self.chain.pair_frequencies[self.entries % self.mdp.n_pairs]

    def mean(self, x: Floats) -> Floats:
        return np.apply_along_axis(self._compute_mean_update, -1, x)

    def _compute_mean_update(self, x: Floats) -> Floats:
        q = np.full((self.horizon + 1, *self.mdp.legal.shape), -np.inf)
        q.flat[self.entries] = x
        next_values = np.nan_to_num(q[1:].max(axis=-1), neginf=0.0)
        expected_values = (self.mdp.continuation @ next_values.T).T
        targets = build_reward_table(self.mdp).ravel() + self.gamma * expected_values
        return self.frequencies * (targets.ravel()[self.entries] - x)
