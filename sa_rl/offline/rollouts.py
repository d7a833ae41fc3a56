"""Estimate a policy's value from its own episodes, with common random numbers for a baseline."""

import math
import random
from bisect import bisect_right
from typing import Any

import numpy as np
from scipy.special import stdtrit

from sa_rl._util.types import Floats
from sa_rl.bounds.betting import compute_betting_lower_bound
from sa_rl.envs.adapters.environment import Environment
from sa_rl.envs.adapters.probing import preserve_generator
from sa_rl.envs.adapters.validation import convert_reward
from sa_rl.offline.approximate import SIGNS, get_estimand_range
from sa_rl.offline.assessment import Objective
from sa_rl.offline.dataset import IndexedDataset
from sa_rl.offline.empirical import EmpiricalModel
from sa_rl.offline.result import PolicyValueEstimate
from sa_rl.offline.returns import (
    compute_return_limits,
    compute_returns,
    compute_tail_discounts,
    resolve_value_range,
    validate_rewards,
)

_MIN_EPISODE_COUNT = 30
_MAX_TAIL_WEIGHT = 1e-3
"""An episode is truncated once the discount has fallen to this value."""


class _EpisodeRecorder:
    """Runs one policy, and records its transitions with the actions omitted."""

    def __init__(self, environment: Environment, policy: Any, name: str) -> None:
        self._environment, self._name = environment, name
        self._observations, model = environment.require_observations(), environment.model
        shape = self._observations.size, environment.actions.size
        self._policy = environment.build_policy_table(
            policy, np.ones(shape, bool) if model is None else model.legal, name
        )
        self._thresholds: dict[int, list[float]] = {}
        self.rows: list[tuple[int, float, int, bool, bool]] = []

    def run_episode(self, env: Any, seed: int, max_length: int, horizon: int | None) -> None:
        """Record one episode of at most `max_length` steps in `env`.

        `seed` determines the random draws of the environment and of the policy.
        """
        # An environment may use random.Random(seed), and the policy must not repeat its draws.
        environment, draw = self._environment, random.Random(f"policy {seed}").random
        observation, info = env.reset(seed=seed)
        state = self._observations.index(observation)
        for length in range(1, max_length + 1):
            if environment.read_mask is not None:
                weights = self._policy[state] * environment.read_mask(env, observation, info)
                thresholds = weights.cumsum().tolist()
            elif (thresholds := self._thresholds.get(state)) is None:
                thresholds = self._thresholds[state] = self._policy[state].cumsum().tolist()
            if thresholds[-1] == 0:
                raise ValueError(
                    f"{self._name} has no legal action in {environment.names.format_state(state)}. "
                    "Give some legal action a positive probability there."
                )
            action = environment.actions.get_element(
                bisect_right(thresholds, draw() * thresholds[-1])
            )
            observation, reward, terminated, truncated, info = env.step(action)
            next_state = self._observations.index(observation)
            terminated = bool(terminated) or length == horizon
            if truncated and not terminated and horizon is not None:
                raise ValueError(
                    f"{environment.name} truncated an episode after {length} steps, before "
                    f"horizon={horizon}. Raise its time limit, or lower horizon."
                )
            is_last = terminated or bool(truncated) or length == max_length
            self.rows.append((state, convert_reward(reward), next_state, terminated, is_last))
            if is_last:
                break
            state = next_state

    def build_dataset(self) -> IndexedDataset:
        """Return the recorded transitions as a dataset with one action and the visited states."""
        states, rewards, next_states, terminated, is_last = map(
            np.array, zip(*self.rows, strict=True)
        )
        labels, indices = np.unique([states, next_states], return_inverse=True)
        states, next_states = indices.reshape(2, -1)
        actions = np.zeros_like(states)
        return IndexedDataset(
            labels.tolist(), [0], states, actions, rewards, next_states, terminated, is_last
        )


def estimate_from_rollouts(
    environment: Environment,
    policies: dict[str, Any],
    objective: Objective,
    total_timesteps: int,
    horizon: int | None,
    seed: int | None,
) -> PolicyValueEstimate:
    """Run each of `policies` on the same seeds, for at most `total_timesteps` steps in all."""
    gamma, reward_range = objective.gamma, objective.reward_range
    if reward_range is None and environment.model is not None and not environment.is_live:
        reward_range = environment.model.reward.min(), environment.model.reward.max()
    limits = resolve_value_range(objective.value_range, reward_range, gamma, horizon)
    if total_timesteps < (minimum := _MIN_EPISODE_COUNT * len(policies) * (horizon or 1)):
        raise ValueError(
            f"total_timesteps must be at least {minimum:,}, for {_MIN_EPISODE_COUNT} episodes of "
            f"each policy, got {total_timesteps:,}."
        )
    max_length = horizon or total_timesteps // (_MIN_EPISODE_COUNT * len(policies))
    if horizon is None and gamma < 1:
        tail_length = math.log(_MAX_TAIL_WEIGHT) / math.log(gamma) if gamma else 1
        max_length = min(max_length, math.ceil(tail_length))
    recorders = [_EpisodeRecorder(environment, policy, name) for name, policy in policies.items()]
    episode_seed, step_count = int(np.random.default_rng(seed).integers(2**31)), 0
    with environment.open_instance() as env, preserve_generator(env):
        while step_count + max_length * len(recorders) <= total_timesteps:
            episode_seed += 1
            for recorder in recorders:
                recorder.run_episode(env, episode_seed, max_length, horizon)
            step_count = sum(len(recorder.rows) for recorder in recorders)
    datasets = [recorder.build_dataset() for recorder in recorders]
    for dataset in datasets:
        validate_rewards(dataset, reward_range)
    return _summarize_episodes(datasets, gamma, limits, objective.delta)


def _summarize_episodes(
    datasets: list[IndexedDataset], gamma: float, limits: tuple[float, float], delta: float
) -> PolicyValueEstimate:
    values, influences, tail_weights, exit_probabilities = zip(
        *(_estimate_mean_return(dataset, gamma) for dataset in datasets), strict=True
    )
    value = sum(sign * term for sign, term in zip(SIGNS, values, strict=False))
    influence = sum(sign * term for sign, term in zip(SIGNS, influences, strict=False))
    lower, upper = compute_return_limits(datasets[0], gamma, limits)
    if len(datasets) == 2:
        baseline_lower, baseline_upper = compute_return_limits(datasets[1], gamma, limits)
        lower, upper = lower - baseline_upper, upper - baseline_lower
    (low, high), episode_count = get_estimand_range(limits, len(datasets)), len(lower)
    notes, standard_error, interval = [], math.inf, (low, high)
    if math.isfinite(value):
        value = min(max(value, low), high)
        standard_error = float(np.std(influence, ddof=1)) / math.sqrt(episode_count)
        margin = float(stdtrit(episode_count - 1, 1 - delta / 2)) * standard_error
        interval = max(value - margin, low), min(value + margin, high)
    else:
        notes.append(
            "The total reward is infinite, because episodes do not terminate. Pass horizon= to sum "
            "a fixed number of steps, or use gamma < 1."
        )
    if max(tail_weights) > 0.01:
        notes.append(
            f"Truncation cut off {max(tail_weights):.0%} of the discounted weight. The estimate "
            "continues those episodes in the empirical model, and the proven bounds assume the "
            "worst. To evaluate only the steps within a time limit, pass it as horizon=."
        )
    return PolicyValueEstimate(
        value=value,
        approximate_interval=interval,
        lower_bound=compute_betting_lower_bound(lower, low, delta / 2) if low > -math.inf else low,
        upper_bound=(
            0.0 - compute_betting_lower_bound(-upper, -high, delta / 2) if high < math.inf else high
        ),
        standard_error=standard_error,
        unsupported_probability=max(exit_probabilities),
        policy_value=values[0],
        baseline_value=values[1] if len(values) == 2 else None,
        gamma=gamma,
        delta=delta,
        episode_count=episode_count * len(datasets),
        step_count=sum(len(dataset.rewards) for dataset in datasets),
        notes=tuple(notes),
    )


def _estimate_mean_return(
    dataset: IndexedDataset, gamma: float
) -> tuple[float, Floats, float, float]:
    """Return the mean return of `dataset`, discounted by `gamma`.

    Each truncated episode is continued in the empirical model.

    Also return each episode's influence on that mean, the mean discount at truncation,
    and the probability that a continuation leaves the data.
    """
    returns = compute_returns(dataset, gamma)
    last_rows, episode_count = np.flatnonzero(dataset.is_last), len(returns)
    discounts = compute_tail_discounts(dataset, gamma)
    if not discounts.any():
        return float(returns.mean()), returns, 0.0, 0.0
    model, last_states = EmpiricalModel(dataset, gamma), dataset.next_states[last_rows]
    evaluation = model.evaluate_policy(np.ones(dataset.shape))
    tail_start = np.bincount(last_states, discounts, dataset.shape[0]) / episode_count
    values = evaluation.finite_values
    targets = dataset.rewards + gamma * values[dataset.next_states] * ~dataset.terminated
    weights = evaluation.compute_occupancy(tail_start) / np.maximum(model.pair_counts, 1)
    weights[evaluation.is_recurrent | evaluation.is_exit] = 0.0
    row_influences = weights[dataset.states] * (targets - values[dataset.states])
    model_influences = episode_count * np.add.reduceat(row_influences, dataset.first_rows)
    return (
        float(returns.mean()) + evaluation.compute_start_value(tail_start),
        returns + discounts * values[last_states] + model_influences,
        float(discounts.mean()),
        model.compute_unsupported_probability(evaluation, tail_start),
    )
