"""Step an environment with random actions, and count the outcomes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from sa_rl._util.types import Bools, Floats
from sa_rl.envs.adapters.masks import MaskReader
from sa_rl.envs.adapters.validation import convert_reward
from sa_rl.mdp.spaces import SpaceIndex


class ObservedOutcome(NamedTuple):
    """One observed transition, with states and actions as indices."""

    state: int
    action: int
    next_state: int
    reward: float
    terminated: bool


@dataclass
class RolloutStatistics:
    """Counts from `sample_rollouts`. The size depends only on the number of distinct outcomes.

    Attributes:
        outcomes: The number of times that each outcome occurred.
        mean_rewards: With `pool_rewards`, the mean reward of each outcome (whose `reward` is 0).
        starts: The number of episodes that started in each state.
        masks: The first action mask that was observed in each state.
        varying_mask_states: The states whose mask differed between visits.
        dead_end_states: The non-terminal states in which no action could be taken.
        truncation_lengths: The lengths of the truncated episodes.
        max_untruncated_length: The maximum number of steps after which an episode continued.
        has_ignored_masks: Whether `info` contained a mask although there was no mask reader.
    """

    outcomes: Counter[ObservedOutcome] = field(default_factory=Counter)
    mean_rewards: dict[ObservedOutcome, float] = field(default_factory=dict)
    starts: Counter[int] = field(default_factory=Counter)
    masks: dict[int, Bools] = field(default_factory=dict)
    varying_mask_states: set[int] = field(default_factory=set)
    dead_end_states: set[int] = field(default_factory=set)
    truncation_lengths: set[int] = field(default_factory=set)
    max_untruncated_length: int = 0
    has_ignored_masks: bool = False

    @property
    def has_consistent_truncation(self) -> bool:
        """Whether one time limit, or none, explains every truncation."""
        return len(self.truncation_lengths) < 2 and all(
            length > self.max_untruncated_length for length in self.truncation_lengths
        )

    @property
    def time_limit(self) -> int | None:
        """The step at which episodes were truncated, if that was always the same."""
        return (
            min(self.truncation_lengths, default=None) if self.has_consistent_truncation else None
        )

    def estimate_start_distribution(self, n_states: int) -> Floats:
        """Return the empirical distribution of the start state."""
        counts = np.bincount(list(self.starts), list(self.starts.values()), n_states)
        return counts / counts.sum()


@contextmanager
def preserve_generator(env: gym.Env[Any, Any]) -> Iterator[None]:
    """Disable human rendering in the block, and then restore the random generator of `env`."""
    names = "_np_random", "_np_random_seed", "render_mode"
    saved_attributes = {name: getattr(env.unwrapped, name) for name in names}
    if saved_attributes["render_mode"] == "human":
        env.unwrapped.render_mode = None
    try:
        yield
    finally:
        for name, value in saved_attributes.items():
            if getattr(env.unwrapped, name) is not value:
                setattr(env.unwrapped, name, value)


def sample_rollouts(
    env: gym.Env[Any, Any],
    observations: SpaceIndex,
    actions: SpaceIndex,
    steps: int,
    *,
    read_mask: MaskReader | None = None,
    weights: Floats | Bools | None = None,
    resets: int = 0,
    seed: int | None = 0,
    pool_rewards: bool = False,
    allow_non_finite: bool = False,
) -> RolloutStatistics:
    """Take `steps` random legal actions, and return the counts of what was observed.

    Args:
        env: The instance. Its random generator is restored afterwards.
        observations: The index of the observation space.
        actions: The index of the action space.
        steps: The number of steps.
        read_mask: The reader of the legal actions, or None if every action is legal.
        weights: The (S, A) weights to which the action probabilities are proportional.
        resets: The number of additional resets, which sample the start distribution.
        seed: The seed of the actions and of the environment.
        pool_rewards: Whether to average rewards, so that continuous ones use bounded memory.
        allow_non_finite: Whether to record a NaN or infinite reward instead of raising ValueError.
    """
    rng, statistics = np.random.default_rng(seed), RolloutStatistics()
    all_legal = np.ones(actions.size, dtype=bool)
    with preserve_generator(env):
        env.reset(seed=int(rng.integers(2**31)))
        statistics.starts.update(observations.index(env.reset()[0]) for _ in range(resets))
        episode_length = 0
        for _ in range(steps):
            if episode_length == 0:
                observation, info = env.reset()
                state = observations.index(observation)
                statistics.starts[state] += 1
            legal = all_legal
            if read_mask is not None:
                legal = read_mask(env, observation, info)
                if statistics.masks.setdefault(state, legal).tobytes() != legal.tobytes():
                    statistics.varying_mask_states.add(state)
            elif "action_mask" in info:
                statistics.has_ignored_masks = True
            cumulative = (legal if weights is None else legal * weights[state]).cumsum()
            if cumulative[-1] == 0:
                statistics.dead_end_states.add(state)
                episode_length = 0
                continue
            action = int(cumulative.searchsorted(rng.random() * cumulative[-1], side="right"))
            observation, reward, terminated, truncated, info = env.step(actions.get_element(action))
            next_state = observations.index(observation)
            skip_validation = allow_non_finite and isinstance(reward, float | np.floating)
            reward_value = float(reward) if skip_validation else convert_reward(reward)
            outcome = ObservedOutcome(
                state, action, next_state, 0.0 if pool_rewards else reward_value, bool(terminated)
            )
            statistics.outcomes[outcome] += 1
            if pool_rewards:
                mean = statistics.mean_rewards.get(outcome, 0.0)
                statistics.mean_rewards[outcome] = (
                    mean + (reward_value - mean) / statistics.outcomes[outcome]
                )
            state, episode_length = next_state, episode_length + 1
            if truncated and not terminated:
                statistics.truncation_lengths.add(episode_length)
            if terminated or truncated:
                episode_length = 0
            statistics.max_untruncated_length = max(
                statistics.max_untruncated_length, episode_length
            )
    return statistics
