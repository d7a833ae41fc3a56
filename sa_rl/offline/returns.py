"""Limits on the returns of episodes, and importance-weighted samples that bound a value."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from sa_rl._util.types import Floats, Ints
from sa_rl._util.validation import validate_reward_range
from sa_rl.offline.dataset import IndexedDataset

_RELATIVE_TOLERANCE = 1e-9
_MAX_LOG_RATIO = 200.0


def resolve_value_range(
    value_range: Any, reward_range: Any, gamma: float, horizon: int | None = None
) -> tuple[float, float]:
    """Return the bounds on a return that `value_range` and `reward_range` imply.

    The return is discounted by `gamma` over `horizon` steps. The bounds may be infinite.
    """
    low, high = -math.inf, math.inf
    if reward_range is not None:
        min_reward, max_reward = validate_reward_range(reward_range)
        step_count = horizon or math.inf
        length = step_count if gamma == 1 else (1 - gamma**step_count) / (1 - gamma)
        low = min_reward * length if min_reward < 0 else min_reward
        high = max_reward * length if max_reward > 0 else max_reward
    if value_range is not None:
        declared_low, declared_high = validate_reward_range(value_range, "value_range")
        low, high = max(low, declared_low), min(high, declared_high)
    if low > high:
        raise ValueError(f"value_range={value_range} contradicts reward_range={reward_range}.")
    return low, high


def validate_rewards(dataset: IndexedDataset, reward_range: Any) -> None:
    """Raise ValueError if a reward in `dataset` is outside `reward_range`, unless that is None."""
    if reward_range is None:
        return
    low, high = validate_reward_range(reward_range)
    if (is_outside := (dataset.rewards < low) | (dataset.rewards > high)).any():
        row = int(is_outside.argmax())
        raise ValueError(
            f"Row {row} has {dataset.rewards[row]:g} in the column reward, outside "
            f"reward_range={reward_range}. Declare a range that contains every possible reward."
        )


def compute_returns(dataset: IndexedDataset, gamma: float) -> Floats:
    """Return the sum of the rewards of each episode in `dataset`, discounted by `gamma`."""
    first_rows, lengths = dataset.first_rows, dataset.episode_lengths
    steps = np.arange(len(dataset.rewards)) - np.repeat(first_rows, lengths)
    return np.add.reduceat(dataset.rewards * (gamma ** np.arange(lengths.max()))[steps], first_rows)


def compute_tail_discounts(dataset: IndexedDataset, gamma: float) -> Floats:
    """Return `gamma` ** length for each episode in `dataset`, or 0 if the episode terminated."""
    return gamma**dataset.episode_lengths * ~dataset.terminated[dataset.is_last]


def compute_return_limits(
    dataset: IndexedDataset, gamma: float, value_range: tuple[float, float]
) -> tuple[Floats, Floats]:
    """Return the minimum and maximum possible return of each episode in `dataset`.

    Raises:
        ValueError: If an episode's return cannot lie in `value_range`.
    """
    discounts = compute_tail_discounts(dataset, gamma)
    tails = np.where(discounts > 0, np.array(value_range)[:, None], 0.0)
    limits = compute_returns(dataset, gamma) + discounts * tails
    low, high = value_range
    finite_limits = [abs(limit) for limit in value_range if math.isfinite(limit)]
    tolerance = _RELATIVE_TOLERANCE * max(finite_limits, default=0.0)
    if (is_outside := (limits[0] > high + tolerance) | (limits[1] < low - tolerance)).any():
        episode = int(is_outside.argmax())
        observed = limits[0, episode] if limits[0, episode] > high else limits[1, episode]
        raise ValueError(
            f"The episode that starts in row {dataset.first_rows[episode]} has a return of "
            f"{observed:g}, outside value_range={value_range}. Declare a range that contains the "
            "return of every possible trajectory."
        )
    lower, upper = np.clip(limits, low, high)
    return lower, upper


def compute_weighted_excesses(
    dataset: IndexedDataset, policy: Floats, gamma: float, limit: float, sign: float
) -> Floats:
    """Return a nonnegative sample per episode, whose mean is at most `sign` · (value − `limit`).

    `limit` is the minimum return if `sign` is 1, and the maximum if it is −1. Each increase of the
    return that an episode is assured of is weighted by the importance ratio up to that step.
    """
    assert dataset.propensities is not None
    with np.errstate(divide="ignore"):
        log_ratios = np.log(policy.take(dataset.pairs) / dataset.propensities)
    samples = np.empty(len(dataset.first_rows))
    for episodes, rows in _group_episodes(dataset):
        excesses = sign * (_complete_returns(dataset, rows, gamma, limit) - limit)
        assured = np.maximum.accumulate(np.maximum(excesses, 0.0), axis=1)
        # Reducing a ratio only lowers the sample, so the cap keeps the bound valid.
        ratios = np.exp(np.minimum(log_ratios[rows].cumsum(axis=1), _MAX_LOG_RATIO))
        samples[episodes] = (ratios * np.diff(assured, axis=1, prepend=0.0)).sum(axis=1)
    return samples


def _group_episodes(dataset: IndexedDataset) -> Iterator[tuple[Ints, Ints]]:
    """Yield the episodes of `dataset` by length, with their (episodes, length) row indices."""
    lengths = dataset.episode_lengths
    order = np.argsort(lengths)
    for episodes in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
        yield episodes, dataset.first_rows[episodes, None] + np.arange(lengths[episodes[0]])


def _complete_returns(dataset: IndexedDataset, rows: Ints, gamma: float, tail: float) -> Floats:
    """Return the episode's return after each of `rows`, if the remaining return were `tail`."""
    discounts = gamma ** np.arange(rows.shape[1] + 1.0)
    returns = (dataset.rewards[rows] * discounts[:-1]).cumsum(axis=1)
    return returns + np.where(dataset.terminated[rows], 0.0, discounts[1:] * tail)
