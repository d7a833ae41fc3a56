"""The Bellman optimality operator on state values, for learners that keep no action values."""

from functools import cached_property

import numpy as np

from sa_rl._util.types import Floats, Ints
from sa_rl.mdp.chain import SamplingChain
from sa_rl.mdp.planning import solve
from sa_rl.sa.operator import Operator


class OptimalStateValues(Operator):
    """The mean update of value iteration, on the states that are reachable from the start."""

    def __init__(self, chain: SamplingChain, gamma: float) -> None:
        self._mdp, self._gamma = chain.mdp, gamma
        self._states = np.flatnonzero(chain.mdp.reachable)

    @property
    def entries(self) -> Ints:
        return self._states

    @property
    def dimension(self) -> int:
        return len(self._states)

    @cached_property
    def fixed_point(self) -> Floats:
        return solve(self._mdp, self._gamma).v

    @property
    def root(self) -> Floats:
        return self.fixed_point[self._states]

    def mean(self, x: Floats) -> Floats:
        mdp = self._mdp
        values = np.tile(self.fixed_point, (x.size // self.dimension, 1))
        values[:, self._states] = x.reshape(-1, self.dimension)
        q = mdp.mean_reward + self._gamma * (mdp.continuation @ values.T).T
        max_values = np.where(mdp.legal, q.reshape(-1, *mdp.legal.shape), -np.inf).max(axis=-1)
        return max_values[:, self._states].reshape(x.shape) - x
