"""The policies between which `Optimistic` alternates, as action weights on the visited states.

A policy is followed for many steps before it is planned again. Each is therefore randomized over
the actions that are nearly as attractive as the best one, so that those share the samples.
"""

import math

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.training.exploration.model import ExplorationModel

_COVERAGE_GAMMA = 0.99
_COVERAGE_TOLERANCE = 1e-3
_RELATIVE_TOLERANCE = 1e-4
_NEGLIGIBLE = 1e-9
_POOLED_SAMPLE_COUNT = 2  # The weight of a state's variance in that of each of its actions.
_MIN_WEIGHT = 1e-3  # Summed over the actions, and relative to the best one.


def plan_coverage_policy(model: ExplorationModel) -> Floats:
    """Return the maximum-entropy policy for the reward −log(count), which seeks rare pairs."""
    # The offset is a pair's mean number of samples until the next plan. It keeps the pairs that
    # are rarest now from taking all of those samples.
    offset = 1 + 0.1 * model.counts.sum() / model.legal.sum()
    rewards = -np.log(model.pair_counts + offset)
    _, action_values = model.iterate_values(
        rewards, _COVERAGE_GAMMA, _COVERAGE_TOLERANCE, is_soft=True, restarts=True
    )
    return _compute_weights(action_values, 1.0)


def plan_candidate_policy(model: ExplorationModel, gamma: float, temperature: float) -> Floats:
    """Return a policy that samples each action of `model` that may still be optimal.

    An action's weight is exp(−gap / (`temperature` × its standard error)), or 1 if it is untried.
    """
    means, variances = _compute_target_moments(model, gamma)
    counts = model.pair_counts
    # A few equal samples must not pass for a deterministic outcome.
    state_variances = np.average(variances, axis=1, weights=counts, keepdims=True)
    variances += (state_variances - variances) / (1 + counts / _POOLED_SAMPLE_COUNT)
    errors = np.sqrt(variances / np.maximum(counts, 1)) + _NEGLIGIBLE * model.reward_scale
    best_means = means.max(axis=1, where=counts > 0, initial=-np.inf, keepdims=True)
    return _compute_weights(np.where(counts > 0, means, best_means), temperature * errors)


def plan_optimistic_policy(
    model: ExplorationModel,
    gamma: float,
    temperature: float,
    bonus: float,
    max_value: float = math.inf,
) -> Floats:
    """Return a nearly greedy policy for the optimal values of the rewards plus a bonus.

    Args:
        model: The observed outcomes.
        gamma: The discount, which is below 1.
        temperature: The gap, in units of an action's bonus, that divides its weight by e.
        bonus: The number of standard errors. As in Bernstein's inequality, each pair also has
            `bonus`² / 2 fictitious transitions to the best state.
        max_value: A known upper bound on the values, or infinity to use the best estimate.
    """
    counts, mean_rewards = model.pair_counts, model.average_outcomes(model.rewards)
    _, variances = _compute_target_moments(model, gamma)
    error_bonuses = bonus * np.sqrt(variances / np.maximum(counts, 1))
    prior_count = bonus**2 / 2
    prior_weights = prior_count / (counts + prior_count)
    prior_reward = model.rewards.max() if max_value == math.inf else (1 - gamma) * max_value
    values, action_values = model.iterate_values(
        mean_rewards + prior_weights * (prior_reward - mean_rewards) + error_bonuses,
        gamma,
        _RELATIVE_TOLERANCE * model.reward_scale,
        prior_count=prior_count,
        max_value=max_value,
    )
    prior_gaps = prior_reward + gamma * values[-2] - np.where(model.legal, action_values, 0.0)
    bonuses = error_bonuses + prior_weights * np.abs(prior_gaps) + _NEGLIGIBLE * model.reward_scale
    return _compute_weights(action_values, temperature * bonuses)


def _compute_target_moments(model: ExplorationModel, gamma: float) -> tuple[Floats, Floats]:
    """Return each pair's mean and variance of reward + `gamma` × optimal next-state value."""
    mean_rewards = model.average_outcomes(model.rewards)
    values, _ = model.iterate_values(
        np.where(model.pair_counts > 0, mean_rewards, model.rewards.min()),
        gamma,
        _RELATIVE_TOLERANCE * model.reward_scale,
        prior_count=_NEGLIGIBLE,
    )
    targets = model.rewards + gamma * values[model.columns]
    means = model.average_outcomes(targets)
    deviations = targets - means.take(model.pairs)
    return means, model.average_outcomes(deviations**2 + model.reward_variances)


def _compute_weights(action_values: Floats, temperatures: Floats | float) -> Floats:
    gaps = action_values.max(axis=1, keepdims=True) - action_values
    return np.exp(-gaps / temperatures) + _MIN_WEIGHT / action_values.shape[1]
