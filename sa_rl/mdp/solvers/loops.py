"""Find and deflate loops of zero gain, which make the undiscounted Bellman equation ambiguous.

Consider a maximal end component in which a policy can stay forever at a mean reward of 0. Adding a
constant to the values of its internal pairs leaves the Bellman equation satisfied, so an iteration
never corrects its maximum overestimate there, and a greedy policy may never leave. The optimal
value is the minimal solution: the value of the component's best exit, or of staying at zero reward.
Resetting the internal pairs to that value is known as deflation.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csgraph

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.solvers.policies import (
    build_policy_matrix,
    build_reward_table,
    find_terminating_pairs,
)
from sa_rl.mdp.solvers.reward_chain import compute_distances_to
from sa_rl.mdp.solvers.undiscounted import (
    choose_exit_actions,
    compute_optimal_total_values,
    find_end_components,
)

_TIE_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class ZeroGainLoops:
    """The maximal end components of zero gain in a model.

    Attributes:
        model: The model, in which a pair that has never been sampled may be missing.
        states: The indices of the states that lie in a component.
        component: The component of each of `states`, numbered from 0.
        is_internal: For each of `states` and each action, whether it stays in the component.
        potential: The value of each of `states`, up to a constant for each component. It is 0
            where all internal rewards are.
        floor: The constant that staying forever yields in each component, or −inf.
    """

    model: FiniteMDP
    states: Ints
    component: Ints
    is_internal: Bools
    potential: Floats
    floor: Floats

    @classmethod
    def from_model(cls, model: FiniteMDP) -> Self:
        """Find the components of `model`.

        Raises:
            NotApplicable: If a loop has a positive gain, so that the optimal value is unbounded.
        """
        continuation, reward = model.continuation, build_reward_table(model)
        repeatable = find_end_components(continuation, model.legal & ~find_terminating_pairs(model))
        internal = zero_reward_pairs = find_end_components(continuation, repeatable & (reward == 0))
        potential = np.zeros(model.n_states)
        # Rewards of both signs may cancel, as shaped rewards do.
        if (reward[repeatable] > 0).any():
            potential, action_values, _ = compute_optimal_total_values(model)
            internal = find_end_components(
                continuation, repeatable & _find_greedy_pairs(action_values)
            )
        states = np.flatnonzero(internal.any(axis=1))
        adjacency = build_policy_matrix(continuation, internal.astype(np.float64))
        labels = csgraph.connected_components(adjacency, connection="strong")[1]
        roots, component = np.unique(labels[states], return_inverse=True)
        floor = np.full(len(roots), -np.inf)
        has_zero_reward_loop = zero_reward_pairs[states].any(axis=1)
        np.maximum.at(
            floor, component[has_zero_reward_loop], -potential[states][has_zero_reward_loop]
        )
        return cls(model, states, component, internal[states], potential[states], floor)

    def deflate_values(self, action_values: Floats) -> Floats:
        """Return a copy of `action_values` (S, A) in which loops have their best exit's value.

        An illegal pair must have the value −inf, and keeps it.
        """
        rows = action_values[self.states]
        best_exit = rows.max(axis=1, where=~self.is_internal, initial=-np.inf)
        level = self.floor.copy()
        np.maximum.at(level, self.component, best_exit - self.potential)
        loop_values = (self.potential + level[self.component])[:, None]
        is_reset = self.is_internal & np.isfinite(loop_values) & np.isfinite(rows)
        deflated = action_values.copy()
        deflated[self.states] = np.where(is_reset, loop_values, rows)
        return deflated

    def choose_actions(self, action_values: Floats) -> Ints:
        """Return actions greedy for `action_values`; in a loop they lead to its best exit."""
        model, action_values = self.model, self.deflate_values(action_values)
        greedy = _find_greedy_pairs(action_values)
        is_internal = np.zeros_like(greedy)
        is_internal[self.states] = self.is_internal
        exits = greedy & ~is_internal
        adjacency = build_policy_matrix(model.continuation, greedy.astype(np.float64))
        distance = compute_distances_to(adjacency, exits.any(axis=1))
        # The model guides the policy to an exit only if its estimate exceeds that of staying.
        level = action_values[self.states].max(axis=1) - self.potential
        should_exit = np.zeros(len(greedy), bool)
        should_exit[self.states] = level > self.floor[self.component]
        actions = choose_exit_actions(model.continuation, greedy, exits, distance)
        return np.where(should_exit & np.isfinite(distance), actions, action_values.argmax(axis=1))


def _find_greedy_pairs(action_values: Floats) -> Bools:
    is_finite = np.isfinite(action_values)
    best = action_values.max(axis=1, keepdims=True)
    scale = np.abs(best).max(where=np.isfinite(best), initial=0.0)
    return is_finite & (action_values >= best - _TIE_TOLERANCE * scale)
