"""The timer, the problems and the section registry that the sections of `speed.py` share."""

import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

import sa_rl

Row = tuple[Any, ...]
GAMMA, GREEDY = 0.9, sa_rl.EpsilonGreedy(0.1)
BLOCK_SIZE = 500  # The JAX peer draws this many steps at once, which is its minimum.
SECTIONS: dict[str, tuple[str, Callable[[], Iterator[Row]]]] = {}
_ACTIONS_AND_SUCCESSORS = {16: (4, 3), 500: (6, 3)}  # As in FrozenLake, and a slippery Taxi.


def register_section(name: str, header: str) -> Callable[..., None]:
    """Return a decorator that registers a generator of table rows as a section of `speed.py`."""

    def register_rows(rows: Callable[[], Iterator[Row]]) -> None:
        SECTIONS[name] = header, rows

    return register_rows


def measure_seconds(*jobs: Callable[[], Any], repeats: int = 3) -> list[float]:
    """Return the minimum time of each job. The jobs alternate, so that load affects all equally."""
    min_seconds = [np.inf] * len(jobs)
    for repetition in range(repeats + 1):
        for index, job in enumerate(jobs):
            start_time = time.perf_counter()
            job()
            if repetition:  # The first repetition compiles.
                min_seconds[index] = min(min_seconds[index], time.perf_counter() - start_time)
    return min_seconds


@cache
def build_garnet(n_states: int) -> sa_rl.FiniteMDP:
    return sa_rl.envs.garnet(
        n_states, *_ACTIONS_AND_SUCCESSORS.get(n_states, (4, 5)), seed=n_states
    )


def draw_policy(n_states: int) -> np.ndarray:
    return np.random.default_rng(0).dirichlet(np.ones(build_garnet(n_states).n_actions), n_states)


def draw_features(n_states: int, size: int = 16) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(n_states, size)) / np.sqrt(size)


def create_training_job(
    agent_class: Any, env: Any, n_steps: int, **settings: Any
) -> Callable[[], Any]:
    return lambda: agent_class(env, gamma=GAMMA, seed=0, **settings).learn(n_steps)


def draw_dataset(n_states: int, n_rows: int = 10**6) -> sa_rl.Transitions:
    """Return a dataset of random outcomes, as from a replay buffer."""
    mdp = build_garnet(n_states)
    rows = np.random.default_rng(0).integers(len(mdp.reward), size=n_rows)
    columns = *divmod(mdp.outcome_pair[rows], mdp.n_actions), mdp.reward[rows], mdp.next_state[rows]
    return sa_rl.Transitions(*columns, np.zeros(n_rows, bool))


def format_cell(item: Any) -> str:
    if not isinstance(item, float):
        return str(item)
    return f"{item:,.0f}" if item >= 100 else f"{item:.3g}"
