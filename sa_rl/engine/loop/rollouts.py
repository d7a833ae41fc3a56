"""Rollouts of Gymnasium environments, whose transitions are passed to the compiled update."""

import math
import operator
from abc import ABC, abstractmethod
from array import array
from bisect import bisect
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np
from gymnasium import Env, spaces

from sa_rl._util.types import Floats, Ints
from sa_rl.engine.loop.learners import Learners
from sa_rl.engine.loop.outer_loop import NO_TRANSITION, compile_live_step
from sa_rl.engine.loop.progress import EPISODES, STEPS
from sa_rl.engine.sources.batches import TransitionBatch
from sa_rl.engine.sources.observations import FiniteIndexer, ObservationIndexer
from sa_rl.engine.update.estimate import has_diverged
from sa_rl.engine.update.exploration import AdaptiveBehavior
from sa_rl.engine.update.random import draw_uniform, generate_bits
from sa_rl.envs.adapters.validation import convert_reward

_NEEDS_RESET = -1
_INVALID_STEP_MESSAGE = (
    "env.step() must return (observation, reward, terminated, truncated, info), as in Gymnasium. "
    "The four values of the older Gym API do not distinguish termination from truncation."
)
_SCALAR_TYPES = float, int, np.floating, np.integer
_ENVIRONMENT_STREAM = np.uint64(0x5EED)  # Separates an environment's seeds from its learner's bits.


class RolloutCollector(ABC):
    """Steps one learner's environment, and applies the update to the transitions.

    Args:
        learners: All learners.
        learner_index: The (run, agent) that this collector advances.
        env: That learner's environment instance.
        indexer: Maps observations to rows of the tables.
        record_batch: Called with every batch of transitions that the learner has learned from.
    """

    def __init__(
        self,
        learners: Learners,
        learner_index: tuple[int, int],
        env: Env[Any, Any],
        indexer: ObservationIndexer,
        record_batch: Callable[[TransitionBatch], None] | None,
    ) -> None:
        self._learners, self._learner_index, self._env = learners, learner_index, env
        self._indexer, self._record_batch = indexer, record_batch
        run, agent = learner_index
        observe = indexer.create_observe_function(run * learners.n_agents + agent, env)
        self._observe = indexer.omitted_states.wrap_observe(observe)
        actions = indexer.environment.actions
        self._env_actions = [actions.get_element(action) for action in range(actions.size)]
        _, self._estimate, _, self._progress = learners.get_learner(run, agent)
        self._state = _NEEDS_RESET

    def advance(self, n_steps: int) -> None:
        """Take `n_steps` steps, or fewer if the learner reaches its episode limit or diverges."""
        while n_steps > 0 and (max_episodes := self._count_remaining_episodes()) > 0:
            if self._state == _NEEDS_RESET:
                self._start_rollout()
            batch_size = min(n_steps, self._indexer.max_batch_size)
            try:
                self._collect_steps(batch_size, max_episodes)
            except BaseException:
                self._state = _NEEDS_RESET  # The environment's state is now unknown.
                raise
            n_steps -= batch_size

    def _count_remaining_episodes(self) -> int:
        if has_diverged(self._estimate):
            return 0
        return int(self._progress.episode_limit[0] - self._progress.counts[EPISODES])

    def _start_rollout(self) -> None:
        """Discard the current episode, and reset the environment with a reproducible seed."""
        self._learners.reset_episode(*self._learner_index)
        with np.errstate(over="ignore"):
            key = generate_bits(self._progress.key[0] ^ _ENVIRONMENT_STREAM, 0)
            bits = generate_bits(key, self._progress.counts[STEPS])
        self._state = self._reset_env(seed=int(bits >> np.uint64(33)))

    def _reset_env(self, seed: int | None = None) -> int:
        observation, info = self._env.reset(seed=seed)
        return self._observe(observation, info, False)

    @abstractmethod
    def _collect_steps(self, n_steps: int, max_episodes: int) -> None:
        """Take and learn from `n_steps` steps, stopping early after `max_episodes` episodes."""


class FixedRolloutCollector(RolloutCollector):
    """A collector for a behavior that does not depend on the estimate. It learns in batches."""

    def __init__(self, behavior: Floats, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._behavior, indexer = behavior, self._indexer
        self._get_thresholds: Callable[[int], list[float]]
        self._get_thresholds = lambda row: compute_thresholds(behavior[row].tobytes())
        is_finite = isinstance(indexer, FiniteIndexer)
        if is_finite:
            self._get_thresholds = lru_cache(2**16)(self._get_thresholds)
        # If the action does not depend on the state, NumPy draws the actions and indexes the
        # observations of an entire batch.
        self._is_open_loop = (
            is_finite
            and isinstance(indexer.environment.observation_space, spaces.Discrete)
            and indexer.read_mask is None
            and bool((behavior == behavior[0]).all())
        )

    def _collect_steps(self, n_steps: int, max_episodes: int) -> None:
        first_step = int(self._progress.counts[STEPS])
        step_indices = np.arange(first_step, first_step + n_steps, dtype=np.uint64)
        draws = draw_uniform(generate_bits(~self._progress.key, step_indices))
        # Local variables avoid attribute lookups in the loop.
        step_env, env_actions, state = self._env.step, self._env_actions, self._state
        observe, get_thresholds = self._observe, self._get_thresholds
        is_open_loop, to_integer = self._is_open_loop, operator.index
        if is_open_loop:
            draws = np.searchsorted(get_thresholds(0), draws, "right")
        actions, next_states, episode_ends = [], [], []
        rewards = array("d")  # Appending copies the value, so the environment may reuse a buffer.
        try:
            for action in draws.tolist():
                if not is_open_loop:
                    actions.append(action := bisect(get_thresholds(state), action))
                result = step_env(env_actions[action])
                try:
                    observation, reward, terminated, truncated, info = result
                except TypeError, ValueError:
                    raise TypeError(_INVALID_STEP_MESSAGE) from None
                if is_open_loop:
                    try:
                        state = to_integer(observation)
                    except TypeError:  # Rejects 2.7 and None, and converts 2.0.
                        states = self._indexer.environment.require_observations()
                        state = states.get_element(states.index(observation))
                else:
                    state = observe(observation, info, terminated)
                try:
                    rewards.append(reward)  # type: ignore[arg-type]
                except TypeError, ValueError:
                    rewards.append(convert_reward(reward))
                next_states.append(state)
                if terminated or truncated:
                    # The end is recorded before the reset, which may raise an exception.
                    episode_ends.append([len(next_states) - 1, bool(terminated), 0])
                    episode_ends[-1][2] = state = self._reset_env()
                    if len(episode_ends) == max_episodes:
                        break
        finally:  # The steps collected before an exception are still learned from.
            if next_states:
                batch_actions = draws if is_open_loop else actions
                self._learn_batch(batch_actions, rewards, next_states, episode_ends)

    def _learn_batch(
        self, actions: Any, rewards: Sequence[float], successors: list[Any], episode_ends: list[Any]
    ) -> None:
        """Update on a batch of steps. `episode_ends` has [row, terminated, next start state]."""
        size, space_index = len(successors), self._indexer.environment.observations
        next_states: Ints = np.fromiter(successors, np.int64, size)
        if self._is_open_loop and space_index is not None:
            next_states = space_index.get_indices(next_states)
        end_rows, is_terminal, start_states = np.array(episode_ends, np.int64).reshape(-1, 3).T
        states = np.append(self._state, next_states)
        states[end_rows + 1] = start_states
        terminated, last = np.zeros((2, size), bool)
        terminated[end_rows], last[end_rows] = is_terminal, True
        if self._is_open_loop:  # These observations did not pass through `_observe`.
            self._indexer.omitted_states.validate_states(next_states[~terminated])
        pairs = states[:-1] * len(self._env_actions) + actions[:size]
        batch = TransitionBatch(
            states[:-1],
            pairs,
            _validate_rewards(rewards),
            next_states,
            terminated,
            last,
            self._behavior.reshape(-1)[pairs],
        )
        self._learners.replay_batch(batch, self._learner_index)
        self._state = int(states[-1])
        if self._record_batch is not None:
            self._record_batch(batch)


class AdaptiveRolloutCollector(RolloutCollector):
    """A collector for a behavior that depends on the estimate. It learns after every step."""

    def __init__(self, behavior: AdaptiveBehavior, *arguments: Any) -> None:
        """Compile the step for `behavior`, whose `setting` must already be stacked."""
        super().__init__(*arguments)
        learners = self._learners
        self._stacked_state = learners.state, behavior.setting
        self._live_step = compile_live_step(learners.update, behavior, learners.state)

    def _collect_steps(self, n_steps: int, max_episodes: int) -> None:
        # Local variables avoid attribute lookups in the loop.
        state, (run, agent) = self._state, self._learner_index
        step_env, env_actions, observe = self._env.step, self._env_actions, self._observe
        live_step, stacked_state, n_actions = self._live_step, self._stacked_state, len(env_actions)
        transitions = []
        action, probability = live_step(stacked_state, run, agent, NO_TRANSITION, 0, state)
        try:
            while action >= 0 and n_steps and max_episodes:
                result = step_env(env_actions[action])
                try:
                    observation, reward, terminated, truncated, info = result
                except TypeError, ValueError:
                    raise TypeError(_INVALID_STEP_MESSAGE) from None
                # Rewards and flags may be buffers that the next reset or step overwrites.
                if not (isinstance(reward, _SCALAR_TYPES) and math.isfinite(reward)):
                    reward = convert_reward(reward)
                terminated = bool(terminated)
                last, pair = terminated or bool(truncated), state * n_actions + action
                next_state = observe(observation, info, terminated)
                transition = state, pair, float(reward), next_state, terminated, last, probability
                state = self._reset_env() if last else next_state
                action, probability = live_step(stacked_state, run, agent, transition, 1, state)
                transitions.append(transition)
                n_steps, max_episodes = n_steps - 1, max_episodes - last
            self._state = state
        finally:
            if self._record_batch is not None and transitions:
                self._record_batch(TransitionBatch(*map(np.array, zip(*transitions, strict=True))))


@lru_cache(256)
def compute_thresholds(row: bytes) -> list[float]:
    """Return the cumulative probabilities that separate the actions of a float64 policy row.

    They stop before the last possible action, so that rounding cannot select an impossible one.
    """
    probabilities = np.frombuffer(row).tolist()
    while not probabilities.pop():
        pass
    return list(accumulate(probabilities))


def _validate_rewards(rewards: Sequence[float]) -> Floats:
    result = np.array(rewards)
    for reward in result[~np.isfinite(result)].tolist():
        convert_reward(reward)  # Raises ValueError.
    return result


class RolloutRunner:
    """Advances the collectors of all learners, and averages federated agents between rounds."""

    def __init__(self, learners: Learners, collectors: Sequence[RolloutCollector]) -> None:
        self._learners, self.collectors = learners, collectors

    def advance(self, n_steps: int, threads: int | None = None) -> None:
        """Take `n_steps` steps in every run. `threads` is unused: environments hold the GIL."""
        for step_count in self._learners.split_into_rounds(n_steps):
            for collector in self.collectors:
                collector.advance(step_count)
