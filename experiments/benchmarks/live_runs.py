"""Q-learning on a live environment, compared with table-rl and with stepping alone."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from timing import (
    GAMMA,
    GREEDY,
    Row,
    build_garnet,
    create_training_job,
    measure_seconds,
    register_section,
)

import sa_rl
from sa_rl import agents

LIVE_STEPS = 50_000


class OpaqueWrapper(gym.Wrapper):
    """An unknown wrapper, which forces sa_rl to step the environment instead of its model."""


def draw_actions(env: gym.Env, n_steps: int) -> list[int]:
    return np.random.default_rng(0).integers(env.action_space.n, size=n_steps).tolist()


def run_bare_loop(env: gym.Env, n_steps: int) -> None:
    env.reset(seed=0)
    for action in draw_actions(env, n_steps):
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()


def run_table_rl(env: gym.Env, n_steps: int, epsilon: float | None) -> None:
    """Train table-rl. If `epsilon` is None, it takes uniform actions that were drawn in advance."""
    from table_rl import explorers, learners, step_size_schedulers

    class PresampledExplorer(explorers.GreedyExplorer):
        def __init__(self) -> None:
            self._actions = iter(draw_actions(env, n_steps))

        def select_action(self, *_: Any) -> int:
            return next(self._actions)

    n_states, n_actions = env.observation_space.n, env.action_space.n
    epsilon_greedy = explorers.ConstantEpsilonGreedy(epsilon, n_actions)
    explorer = PresampledExplorer() if epsilon is None else epsilon_greedy
    stepsize = step_size_schedulers.ConstantStepSize(0.1)
    learner = learners.QLearning(n_states, n_actions, stepsize, explorer, GAMMA)
    observation, _ = env.reset(seed=0)
    for _ in range(n_steps):
        observation, reward, terminated, truncated, _ = env.step(learner.act(observation, True))
        learner.observe(observation, reward, terminated, truncated, True)
        if terminated or truncated:
            observation, _ = env.reset()


@register_section(
    "live",
    "Live environment | Behavior | sa_rl, ns | Times the bare loop's cost "
    "| Times as fast as table-rl | As table-rl with actions drawn in advance",
)
def benchmark_live_environments() -> Iterator[Row]:
    warnings.filterwarnings("ignore", ".*stepped live")
    environments = {
        f"Garnet, {n:,} states": sa_rl.envs.MDPEnv(build_garnet(n)) for n in (100, 100_000)
    }
    environments |= {name: gym.make(name) for name in ("FrozenLake-v1", "Taxi-v4")}
    cases = [(name, OpaqueWrapper(env), {}) for name, env in environments.items()]
    cases.append(("Taxi-v4, reading its masks", cases[-1][1], {"action_mask": True}))
    for name, env, settings in cases:
        for behavior, epsilon in (None, 1.0), (GREEDY, GREEDY.epsilon):
            duration, bare_duration, *peer_durations = measure_seconds(
                create_training_job(
                    agents.QLearning, env, LIVE_STEPS, behavior=behavior, **settings
                ),
                partial(run_bare_loop, env, LIVE_STEPS),
                *(
                    partial(run_table_rl, env, LIVE_STEPS, peer_epsilon)
                    for peer_epsilon in (epsilon, None)
                ),
                repeats=2,
            )
            ratios = (
                duration / bare_duration,
                peer_durations[0] / duration,
                "" if behavior else peer_durations[1] / duration,
            )
            yield name, "ε-greedy" if behavior else "fixed", duration * 1e9 / LIVE_STEPS, *ratios
