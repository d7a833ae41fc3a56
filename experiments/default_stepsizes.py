"""Print the table in docs/algorithms.md: the default stepsize's error over the best tuned one's.

    python experiments/default_stepsizes.py [--runs 3] [--live-runs 1] [--only TEXT]

The tuned stepsizes are PerVisit(a, a, 1) for a = 1, 2, 4, ..., 512, sampled from the model. The
exit status is 1 if a ratio exceeds 3 while the error is at least 1e-3 of the range of the values.
"""

import argparse
import random
import sys
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import accumulate, product
from typing import Any

import gymnasium as gym
import numpy as np

import sa_rl
from sa_rl import FiniteMDP, PerVisit, envs
from sa_rl.agents import QLearning

STEP_COUNTS = (10**5, 10**6, 10**7)
LIVE_STEP_COUNTS = STEP_COUNTS[:2]
MAX_RATIO, NEGLIGIBLE_ERROR = 3.0, 1e-3
CARDS = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}


class Simulator(gym.Env[int, int]):
    """Steps `model` without exposing it, so that an agent takes the live path."""

    def __init__(self, model: FiniteMDP) -> None:
        self.observation_space = gym.spaces.Discrete(model.n_states)
        self.action_space = gym.spaces.Discrete(model.n_actions)
        self._start = list(accumulate(model.start.tolist()))
        self._time_limit, self._random = model.time_limit, random.Random()
        self._outcomes = {}
        for state, action in np.argwhere(model.legal).tolist():
            outcomes = model.outcomes(state, action)
            thresholds = list(accumulate(outcome[0] for outcome in outcomes))[:-1]
            self._outcomes[state, action] = thresholds, outcomes

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        if seed is not None:
            self._random.seed(seed)
        self._state = bisect(self._start, self._random.random() * self._start[-1])
        self._elapsed = 0
        return self._state, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        thresholds, outcomes = self._outcomes[self._state, action]
        _, self._state, reward, terminated = outcomes[bisect(thresholds, self._random.random())]
        self._elapsed += 1
        return self._state, reward, terminated, self._elapsed == self._time_limit, {}


def add_card(total: int, has_usable_ace: bool, card: int) -> tuple[int, bool]:
    """Return a Blackjack hand's total, and whether an ace counts as 11, after drawing `card`."""
    hard_total = total - 10 * has_usable_ace + card
    is_usable = (has_usable_ace or card == 1) and hard_total <= 11
    return hard_total + 10 * is_usable, is_usable


@cache
def compute_dealer_totals(total: int, has_usable_ace: bool) -> dict[int, float]:
    """Return the distribution of the dealer's final total, which is 0 after a bust."""
    if total >= 17:
        return {total if total <= 21 else 0: 1.0}
    totals: dict[int, float] = defaultdict(float)
    for card, probability in CARDS.items():
        for final, weight in compute_dealer_totals(*add_card(total, has_usable_ace, card)).items():
            totals[final] += probability * weight
    return totals


def build_blackjack() -> FiniteMDP:
    """Build the exact model of Blackjack-v1 with natural=False and sab=False."""

    def list_outcomes(state: tuple[int, bool, int], action: int) -> Iterator[tuple[Any, ...]]:
        total, has_usable_ace, dealer_card = state
        if action == 0:
            for final, weight in compute_dealer_totals(*add_card(0, False, dealer_card)).items():
                yield weight, state, float(np.sign(total - final)), True
            return
        for card, probability in CARDS.items():
            hand = add_card(total, has_usable_ace, card)
            is_bust = hand[0] > 21
            yield probability, state if is_bust else (*hand, dealer_card), -1.0 * is_bust, is_bust

    start: dict[tuple[int, bool, int], float] = defaultdict(float)
    for first, second, dealer_card in product(CARDS, repeat=3):
        hand = add_card(*add_card(0, False, first), second)
        start[*hand, dealer_card] += CARDS[first] * CARDS[second] * CARDS[dealer_card]
    return FiniteMDP.from_function(list_outcomes, dict(start), 2)


def build_chain(length: int) -> FiniteMDP:
    """Build episodes of `length` steps, whose rewards are 0.1 or 0.3 by action, plus or minus 1."""

    def list_outcomes(state: int, action: int) -> list[tuple[Any, ...]]:
        successor, mean = (state + 1) % length, 0.1 + 0.2 * action
        return [(0.5, successor, mean + noise, successor == 0) for noise in (-1, 1)]

    return FiniteMDP.from_function(list_outcomes, 0, 2)


def build_wait_or_gamble() -> FiniteMDP:
    """Build a one-step gamble beside a loop of zero reward, which retains overestimates."""
    outcomes = [[(1.0, 0, 0.0, False)], [(0.6, 0, 1.0, True), (0.4, 0, -1.0, True)]]
    return FiniteMDP.from_function(lambda state, action: outcomes[action], 0, 2)


def build_problems() -> dict[str, FiniteMDP]:
    """Build the suite, by title."""
    return {
        "One step": build_chain(1),
        "Chain of 5": build_chain(5),
        "Chain of 50": build_chain(50),
        "Wait or gamble": build_wait_or_gamble(),
        "Blackjack": build_blackjack(),
        "FrozenLake": FiniteMDP.from_env("FrozenLake-v1"),
        "CliffWalking": FiniteMDP.from_env("CliffWalking-v1"),
        "Taxi": FiniteMDP.from_env(next(id for id in gym.registry if id.startswith("Taxi-"))),
        "Four rooms, slip 0.2": envs.gridworld(slip=0.2),
        "Garnet 10×4, continuing": envs.garnet(10, 4, 3),
        "Garnet 200×4, continuing": envs.garnet(200, 4, 5),
        "5×5 grid, continuing": envs.sutton_barto_gridworld(),
    }


def measure_errors(
    agent: QLearning, model: FiniteMDP, optimal_values: np.ndarray, step_counts: tuple[int, ...]
) -> np.ndarray:
    """Return the RMS over runs of the sup-norm error at `step_counts`, over the value range."""
    entries = model.legal & model.reachable[:, None]
    expected, errors = optimal_values[entries], []
    for step_count in step_counts:
        agent.learn(step_count - agent.num_timesteps, log_at=[], progress_bar=False)
        sup_errors = np.abs(agent.all_values[:, entries] - expected).max(axis=1)
        errors.append(np.sqrt(np.mean(sup_errors**2)))
    return np.array(errors) / np.ptp(expected)


def measure_best_errors(model: FiniteMDP, gamma: float, run_count: int) -> np.ndarray:
    """Return the minimum over the tuned stepsizes of the error at each of `STEP_COUNTS`."""
    optimal_values = sa_rl.solve(model, gamma).q
    agents = (
        QLearning(model, gamma=gamma, stepsize=PerVisit(a, a, 1), n_runs=run_count, seed=0)
        for a in 2.0 ** np.arange(10)
    )
    errors = [measure_errors(agent, model, optimal_values, STEP_COUNTS) for agent in agents]
    return np.min(errors, axis=0)


def compare_default(
    agent: QLearning, model: FiniteMDP, best_errors: np.ndarray
) -> tuple[list[str], bool]:
    """Return the table cells for `agent`, and whether each of its errors meets the criterion."""
    step_counts = STEP_COUNTS[: len(best_errors)]
    errors = measure_errors(agent, model, sa_rl.solve(model, agent.gamma).q, step_counts)
    ratios = errors / np.maximum(best_errors, 1e-300)
    is_negligible = errors < NEGLIGIBLE_ERROR
    cells = ["–" if is_negligible[i] else f"{ratio:.1f}" for i, ratio in enumerate(ratios)]
    return [f"{agent.stepsize.a:.0f}", *cells], bool((is_negligible | (ratios <= MAX_RATIO)).all())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="runs on the model")
    parser.add_argument("--live-runs", type=int, default=1, help="runs without the model")
    parser.add_argument("--only", default="", help="text that a problem's title must contain")
    arguments = parser.parse_args()
    print("| Problem | γ | a | 1e5 | 1e6 | 1e7 | Live a | Live 1e5 | Live 1e6 |")
    print("|---" * 9 + "|")
    has_failed = False
    for (title, model), gamma in product(build_problems().items(), (0.9, 0.99)):
        if arguments.only not in title:
            continue
        best_errors = measure_best_errors(model, gamma, arguments.runs)
        agent = QLearning(model, gamma=gamma, n_runs=arguments.runs, seed=0)
        cells, has_passed = compare_default(agent, model, best_errors)
        live_agent = QLearning(
            lambda model=model: Simulator(model),
            gamma=gamma,
            action_mask=None if model.legal[model.can_act].all() else model.legal,
            n_runs=arguments.live_runs,
            seed=0,
        )
        live_cells, live_has_passed = compare_default(
            live_agent, model, best_errors[: len(LIVE_STEP_COUNTS)]
        )
        has_failed |= not (has_passed and live_has_passed)
        print("|", " | ".join([title, str(gamma), *cells, *live_cells]), "|", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
