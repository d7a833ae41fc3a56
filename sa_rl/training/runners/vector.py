"""Segments from a Gymnasium vector environment, in each of its three autoreset modes."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from sa_rl._jit.compilation import compile_entry_point
from sa_rl._jit.trees import get_learner_view, infer_type
from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.engine.sources.batches import TransitionBatch
from sa_rl.engine.update.random import generate_bits
from sa_rl.envs.adapters.validation import convert_reward
from sa_rl.envs.adapters.vector import VectorEnvView, select_mask_info
from sa_rl.training.resolution import ResolvedConfig
from sa_rl.training.run_state import RunState
from sa_rl.training.runners.fingerprint import compute_fingerprint
from sa_rl.training.runners.segments import LearnerIndex, Segment


class VectorSource:
    """A `SegmentSource` that steps the user's vector environment. It never closes it."""

    def __init__(self, resolved: ResolvedConfig, run_state: RunState, view: VectorEnvView) -> None:
        config, learners, indexer = resolved.config, run_state.learners, resolved.indexer
        self._view, self._env, self.env_count = view, view.vector_env, view.vector_env.num_envs
        if learners.n_runs * learners.n_agents > 1 or config.n_envs not in (1, self.env_count):
            raise ValueError(
                f"A vector environment feeds one learner with its {self.env_count} environments, "
                f"got n_runs={config.n_runs}, n_agents={learners.n_agents} and n_envs="
                f"{config.n_envs}. Pass a function that makes one environment, with n_envs=."
            )
        self._learners, self._actions = learners, resolved.environment.actions
        observe = indexer.create_observe_function(0, view)
        self._observe = indexer.omitted_states.wrap_observe(observe)
        (behavior,) = resolved.list_behaviors()
        self._policy = learners.state.estimate, learners.stack_templates([behavior.setting])
        self._kernels = behavior.precompute, behavior.choose, infer_type(self._policy)
        self._states = np.zeros(self.env_count, np.int64)
        self._is_at_start, self._awaits_reset = np.zeros((2, self.env_count), bool)
        self._fingerprint: list[Any] | None = None

    def collect_segments(self, learner_index: LearnerIndex, length: int) -> list[Segment]:
        """Call the vector environment's `step` `length` times."""
        progress = self._learners.state.progress
        key = generate_bits(~progress.key[0, 0], self._learners.steps[0])
        seeds = generate_bits(key, np.arange(length + 2))
        if self._fingerprint != self._compute_fingerprint():  # Other code may have used it.
            self._reset_all(seeds[length], seeds[length + 1])
        starts_episode = (self._is_at_start | self._awaits_reset).tolist()
        rows: list[list[tuple[Any, ...]]] = [[] for _ in range(self.env_count)]
        for seed in seeds[:length]:
            for env_index, transition in self._take_step(seed).items():
                rows[env_index].append(transition)
        self._fingerprint = self._compute_fingerprint()
        batches = (TransitionBatch(*map(np.array, zip(*each, strict=True))) for each in rows)
        return list(map(Segment, range(self.env_count), batches, starts_episode, strict=True))

    def close(self) -> None:
        """Abandon the current episodes."""
        self._fingerprint = None

    def _compute_fingerprint(self) -> list[Any]:
        base_env: Any = self._env.unwrapped
        return list(map(compute_fingerprint, getattr(base_env, "envs", [base_env])))

    def _reset_all(self, env_seed: Any, action_seed: Any) -> None:
        is_reset = np.ones(self.env_count, bool)
        self._start_episodes(is_reset, *self._env.reset(seed=int(env_seed >> np.uint64(34))))
        has_pipes = not getattr(self._env.unwrapped, "shared_memory", True)
        if has_pipes and self._view.autoreset_mode is AutoresetMode.NEXT_STEP:
            # In Gymnasium 1.4, the reset of an AsyncVectorEnv without shared memory does not
            # cancel a pending autoreset. The next step may therefore be one, and is discarded.
            self._take_step(action_seed)
            if not self._awaits_reset.any():
                self._start_episodes(is_reset, *self._env.reset())

    def _start_episodes(self, is_reset: Bools, observations: Any, infos: dict[str, Any]) -> None:
        observed = self._view.split_batch(observations, infos)
        for index in np.flatnonzero(is_reset).tolist():
            self._states[index] = self._observe(*observed[index], False)
        self._is_at_start[is_reset], self._awaits_reset[is_reset] = True, False

    def _take_step(self, seed: Any) -> dict[int, tuple[Any, ...]]:
        """Step the environments, and return the transition of each one that did not just reset."""
        states, mode = self._states, self._view.autoreset_mode
        actions, probabilities = np.empty_like(states), np.empty(self.env_count)
        _compile_action_sampler(*self._kernels)(self._policy, seed, states, actions, probabilities)
        result = self._env.step(self._actions.get_elements(actions))
        observations, rewards, terminations, truncations, infos = result
        has_ended, transitions = np.logical_or(terminations, truncations), {}
        for index, (observation, info) in enumerate(self._view.split_batch(observations, infos)):
            if self._awaits_reset[index]:  # The step ignored the action, and reset instead.
                states[index] = self._observe(observation, info, False)
                continue
            state, terminated, last = int(states[index]), terminations[index], has_ended[index]
            if last and mode is AutoresetMode.SAME_STEP:
                states[index] = self._observe(observation, info, False)
                final_info = select_mask_info(infos.get("final_info", {}), index)
                skips_mask = terminated or (bool(info) and not final_info)
                next_state = self._observe(infos["final_obs"][index], final_info, skips_mask)
            else:
                states[index] = next_state = self._observe(observation, info, terminated)
            pair, reward = state * self._actions.size + actions[index], rewards[index]
            outcome = convert_reward(reward), next_state, bool(terminated), last
            transitions[index] = state, pair, *outcome, probabilities[index]
        self._is_at_start = self._awaits_reset | (has_ended & (mode is AutoresetMode.SAME_STEP))
        self._awaits_reset = has_ended & (mode is AutoresetMode.NEXT_STEP)
        if mode is AutoresetMode.DISABLED and has_ended.any():
            self._start_episodes(has_ended, *self._env.reset(options={"reset_mask": has_ended}))
        return transitions


@cache
def _compile_action_sampler(
    precompute_bits: Callable[..., Any], choose_action: Callable[..., Any], policy_type: Any
) -> Callable[..., None]:
    def sample_actions(
        policy: Any, seed: Any, states: Ints, actions: Ints, probabilities: Floats
    ) -> None:
        estimate, setting = get_learner_view(policy, 0, 0)
        for index in range(len(states)):
            bits = precompute_bits(setting, generate_bits(seed, index))
            actions[index], probabilities[index] = choose_action(
                setting, estimate, states[index], bits
            )

    examples = np.uint64(0), np.zeros(1, np.int64), np.zeros(1, np.int64), np.zeros(1)
    return compile_entry_point(sample_actions, policy_type, *map(infer_type, examples))
