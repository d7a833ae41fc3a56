"""The empirical model of transition counts, and its exact values."""

import warnings

import numpy as np

from sa_rl._util.types import Floats, Ints
from sa_rl.bounds.transition_counts import TransitionCounts
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.planning import Solution, evaluate, solve
from sa_rl.sa.operator import NotApplicable
from sa_rl.training.dataset.coverage import normalize_rows, renormalize_policy

_FALLBACK_GAMMA = 1 - 1e-6


def compute_unlogged_state_value(counts: TransitionCounts, gamma: float) -> float:
    """Return min(0, mean return), the value of a state with no action in `counts`.

    The mean return is that of a process with the dataset's mean reward and termination rate. With
    costs, 0 alone would make leaving the data equivalent to terminating at no cost.
    """
    rows = counts.to_arrays()
    row_count, terminated_count = rows["counts"].sum(), rows["counts"][rows["terminated"]].sum()
    stopping_weight = (1 - gamma) * row_count + gamma * terminated_count
    return min(0.0, float(rows["reward_sum"].sum() / stopping_weight)) if stopping_weight else 0.0


def build_model(counts: TransitionCounts, gamma: float, unlogged_values: Floats) -> FiniteMDP:
    """Return the empirical model of `counts`, in which only observed actions are legal.

    A transition into a state with no observed action terminates, and its reward includes `gamma`
    times that state's entry of `unlogged_values`.
    """
    rows, pair_counts = counts.to_arrays(), counts.count_pairs()
    leaves_data = ~pair_counts.any(axis=1)[rows["next_states"]] & ~rows["terminated"]
    bootstrap = np.where(leaves_data, unlogged_values[rows["next_states"]], 0.0)
    states, actions = np.divmod(rows["pairs"], counts.n_actions)
    return FiniteMDP.from_outcomes(
        states,
        actions,
        rows["counts"] / pair_counts.take(rows["pairs"]),
        rows["next_states"],
        rows["reward_sum"] / rows["counts"] + gamma * bootstrap,
        rows["terminated"] | leaves_data,
        n_states=counts.n_states,
        n_actions=counts.n_actions,
    )


def solve_model(
    model: FiniteMDP, policy: Floats | None, gamma: float, warns: bool = True
) -> Solution:
    """Return the values of `policy` on `model` (optimal if None), discounted if infinite."""

    def compute_solution(discount: float) -> Solution:
        return solve(model, discount) if policy is None else evaluate(model, policy, discount)

    try:
        solution = compute_solution(gamma)
        if np.isfinite(solution.q[model.legal]).all():
            return solution
    except NotApplicable:
        if gamma < 1:
            raise
    if not warns:
        return compute_solution(_FALLBACK_GAMMA)
    warnings.warn(
        "learn_from cannot converge at gamma=1: the dataset has a cycle with nonzero reward that "
        f"never terminates, so some values are infinite. The values for gamma={_FALLBACK_GAMMA} "
        "are used instead. Mark the ends of episodes with terminated, or use gamma < 1.",
        stacklevel=2,
    )
    return compute_solution(_FALLBACK_GAMMA)


def compute_unlogged_probability(
    counts: TransitionCounts, start_counts: Ints, policy: Floats, gamma: float
) -> float:
    """Return the probability that `policy` takes a pair absent from `counts`, in their model.

    Episodes start as in `start_counts`, and continue with probability `gamma` at each step.
    """
    is_logged = counts.count_pairs() > 0
    logged_mass = (policy * is_logged).sum(axis=1)
    rows = counts.to_arrays()
    states, actions = np.divmod(rows["pairs"], counts.n_actions)
    weights = policy.take(rows["pairs"]) * rows["counts"] / counts.count_pairs().take(rows["pairs"])
    every_state = np.arange(counts.n_states)
    # One action per state: follow a logged transition, or terminate with a reward of 1.
    chain = FiniteMDP.from_outcomes(
        np.concatenate([states, every_state]),
        0,
        np.concatenate([weights, np.maximum(1 - logged_mass, 0.0)]),
        np.concatenate([rows["next_states"], every_state]),
        np.concatenate([np.zeros(len(actions)), np.ones(counts.n_states)]),
        np.concatenate([rows["terminated"], np.ones(counts.n_states, bool)]),
        n_states=counts.n_states,
        n_actions=1,
    )
    values = evaluate(chain, np.ones((counts.n_states, 1)), gamma).v
    return float(np.clip(normalize_rows(start_counts) @ values, 0.0, 1.0))


def select_policy(
    counts: TransitionCounts, policy: Floats | None, is_on_policy: bool
) -> Floats | None:
    """Return the policy to evaluate on the empirical model, or None in control."""
    pair_counts = counts.count_pairs()
    if is_on_policy:
        return normalize_rows(pair_counts)
    return None if policy is None else renormalize_policy(policy, pair_counts > 0)
