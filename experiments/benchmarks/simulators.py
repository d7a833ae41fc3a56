"""The speed of learning from a simulator: compiled, in Python, and in worker processes.

    python experiments/benchmarks/simulators.py compiled    # CPU time
    python experiments/benchmarks/simulators.py workers     # wall time; needs two idle cores

It exits with status 1 if a ratio misses its target.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numba
import numpy as np

from sa_rl.agents import QLearning
from sa_rl.envs import SimulatorEnv

CAPACITY, MAX_ORDER = 19, 2
PARAMS = (1.0, 0.7)  # The mean demands of two products.
STATE_COUNT, ACTION_COUNT = (CAPACITY + 1) ** 2, (MAX_ORDER + 1) ** 2
SPACES = tuple(gym.spaces.MultiDiscrete([size + 1] * 2) for size in (CAPACITY, MAX_ORDER))
SHORT_STEPS, LONG_STEPS, PYTHON_STEPS, WORKER_STEPS = 10**7, 10**8, 50_000, 100_000
SLOW_STEP_SECONDS = 50e-6


def step(state: Any, action: Any, rng: Any, params: Any) -> tuple[Any, float, bool]:
    first, second = min(state[0] + action[0], CAPACITY), min(state[1] + action[1], CAPACITY)
    sales = min(first, rng.poisson(params[0])), min(second, rng.poisson(params[1]))
    reward = 4.0 * sales[0] + 6.0 * sales[1] - action[0] - 2.0 * action[1] - 0.1 * (first + second)
    return (first - sales[0], second - sales[1]), reward, False


def reset(rng: Any, params: Any) -> Any:
    return 0, 0


class PythonInventory(gym.Env[Any, Any]):
    observation_space, action_space = gym.spaces.Discrete(STATE_COUNT), SPACES[1]

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.state = reset(self.np_random, PARAMS)
        return 0, {}

    def step(self, action: Any) -> Any:
        self.state, reward, terminated = step(self.state, action.tolist(), self.np_random, PARAMS)
        return self.state[0] * (CAPACITY + 1) + self.state[1], reward, terminated, False, {}


class SlowEnv(gym.Env[Any, Any]):
    observation_space, action_space = gym.spaces.Discrete(25), gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.state = 0
        return 0, {}

    def step(self, action: int) -> Any:
        deadline = time.perf_counter() + SLOW_STEP_SECONDS
        while time.perf_counter() < deadline:
            pass
        self.state = (self.state + action) % 25
        return self.state, float(self.state == 0), False, False, {}


compiled_step = numba.njit(step, inline="always")


@numba.njit
def run_bare_loop(rng: Any, params: Any, step_count: int) -> float:
    """Take random actions without learning."""
    state, total = (0, 0), 0.0
    for _ in range(step_count):
        action = divmod(int(rng.random() * ACTION_COUNT), MAX_ORDER + 1)
        state, reward, _ = compiled_step(state, action, rng, params)
        total += reward
    return total


def measure_step_seconds(
    jobs: list[tuple[Callable[[int], Any], int]], clock: Callable[[], float], repeats: int
) -> list[float]:
    """Return each job's minimum time for one step. The jobs alternate, after compilation."""
    results = [np.inf] * len(jobs)
    for job, _ in jobs:
        job(500)
    for _ in range(repeats):
        for index, (job, step_count) in enumerate(jobs):
            start_time = clock()
            job(step_count)
            results[index] = min(results[index], (clock() - start_time) / step_count)
    return results


def create_job(env: Any, **settings: Any) -> Callable[[int], None]:
    def train_agent(step_count: int) -> None:
        QLearning(env, gamma=0.95, seed=0, **settings).learn(step_count).close()

    return train_agent


def report_ratio(name: str, ratio: float, low: float = 0, high: float = np.inf) -> bool:
    print(f"{name}: {ratio:.2f} (target: {f'at least {low}' if low else f'at most {high}'})")
    return low <= ratio <= high


def benchmark_compiled() -> bool:
    env, rng = SimulatorEnv(step, reset, *SPACES, PARAMS), np.random.default_rng(0)
    python_agent = QLearning(PythonInventory, gamma=0.95, seed=0).learn(3 * PYTHON_STEPS)
    jobs = [
        (lambda step_count: run_bare_loop(rng, PARAMS, step_count), 3 * SHORT_STEPS),
        (create_job(env), SHORT_STEPS),
        (create_job(env), LONG_STEPS),
        (python_agent.learn, PYTHON_STEPS),  # It is past the early steps, which replan most often.
    ]
    bare, short, compiled, python = measure_step_seconds(jobs, time.process_time, 1)
    print(
        f"ns: bare {bare * 1e9:.0f}, SimulatorEnv {compiled * 1e9:.0f}, Python {python * 1e9:.0f}"
    )
    print(f"Cost relative to the bare loop, 1e7 steps: {short / bare:.2f}")
    is_near_bare = report_ratio(
        "Cost relative to the bare loop, 1e8 steps", compiled / bare, high=2
    )
    return report_ratio("Speedup over Python", python / compiled, low=30) and is_near_bare


def benchmark_workers() -> bool:
    jobs = [(create_job(SlowEnv, n_envs=count), WORKER_STEPS) for count in (1, 2)]
    one, two = measure_step_seconds(jobs, time.perf_counter, 2)
    print(f"µs: n_envs=1 {one * 1e6:.1f}, n_envs=2 {two * 1e6:.1f}")
    return report_ratio("Speedup of two workers", one / two, low=1.7)


if __name__ == "__main__":
    sections = {"compiled": benchmark_compiled, "workers": benchmark_workers}
    results = [sections[name]() for name in sys.argv[1:] or sections]
    sys.exit(not all(results))
