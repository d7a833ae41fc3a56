"""The finite-horizon values of a dataset, by backward induction in its empirical model."""

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.bounds.transition_counts import TransitionCounts
from sa_rl.mdp.solvers.finite_horizon import run_backward_induction
from sa_rl.mdp.solvers.policies import build_reward_table
from sa_rl.training.dataset.empirical import build_model


def compute_period_tables(counts: TransitionCounts, gamma: float, horizon: int) -> Floats:
    """Return the (horizon, S, A) optimal action values over the actions observed in `counts`.

    A state with no observed action has value 0, or the mean return over the remaining periods if
    that is lower, as in `compute_unlogged_state_value`. All its actions get that value.
    """
    rows, pair_counts = counts.to_arrays(), counts.count_pairs()
    has_data, continuing_counts = pair_counts.any(axis=1), rows["counts"] * ~rows["terminated"]
    step_reward = min(0.0, rows["reward_sum"].sum() / counts.samples)
    decay = gamma * continuing_counts.sum() / counts.samples
    unlogged_values = np.append(0.0, np.cumsum(step_reward * decay ** np.arange(horizon)))
    exit_counts = continuing_counts * ~has_data[rows["next_states"]]
    exit_probability = np.bincount(rows["pairs"], exit_counts, pair_counts.size)
    exit_probability /= np.maximum(pair_counts.ravel(), 1)
    model = build_model(counts, gamma, np.zeros(counts.n_states))
    next_unlogged_values = iter(unlogged_values)  # The induction starts at the last period.

    def compute_next_values(values: Floats) -> Floats:
        exit_values = exit_probability * next(next_unlogged_values)
        return np.asarray(model.continuation @ values + exit_values)

    _, q = run_backward_induction(build_reward_table(model), compute_next_values, gamma, horizon)
    is_entered = np.bincount(rows["next_states"], exit_counts, counts.n_states) > 0
    fill = unlogged_values[:0:-1, None, None] * is_entered[:, None]
    return np.where(pair_counts > 0, q, fill)
