"""Problems with known values, and a vectorized sampler of datasets, for `offline_studies.py`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

import sa_rl


@dataclass
class Problem:
    """A model with K outcomes for each pair. The next state S stands for termination."""

    name: str
    successors: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray
    start: np.ndarray
    gamma: float
    time_limit: int
    value_range: tuple[float, float]
    logging_policy: np.ndarray = None
    target_policy: np.ndarray = None

    @cached_property
    def model(self):
        states, actions, _ = np.indices(self.successors.shape).reshape(3, -1)
        successors, size = self.successors.ravel(), len(self.start)
        columns = self.probabilities.ravel(), successors % size, self.rewards.ravel()
        return sa_rl.FiniteMDP.from_outcomes(
            states, actions, *columns, successors == size, start=self.start
        )

    @cached_property
    def optimal_q(self):
        return sa_rl.solve(self.model, self.gamma).q

    def compute_value(self, policy):
        return sa_rl.evaluate(self.model, policy, self.gamma).start_value

    def sample_dataset(self, episode_count, rng):
        """Return episodes of the logging policy, with their propensities."""
        size, _, outcome_count = self.successors.shape
        joint = (self.logging_policy[:, :, None] * self.probabilities).ravel()
        support = np.flatnonzero(joint)
        cumulative = joint[support].cumsum()  # The outcomes of state s span [s, s + 1).
        episodes, blocks = np.arange(episode_count), []
        states = rng.choice(size, episode_count, p=self.start)
        lengths = np.zeros(episode_count, int)
        while len(states) and len(blocks) < self.time_limit:
            draws = states + rng.uniform(1e-9, 1 - 1e-9, len(states))
            outcomes = support[cumulative.searchsorted(draws)]
            blocks.append((episodes, outcomes))
            lengths[episodes] += 1
            states = self.successors.take(outcomes)
            episodes, states = episodes[states < size], states[states < size]
        ends, rows = lengths.cumsum(), np.empty(lengths.sum(), int)
        for step, (episodes, outcomes) in enumerate(blocks):
            rows[ends[episodes] - lengths[episodes] + step] = outcomes
        pairs, successors = rows // outcome_count, self.successors.take(rows)
        truncated = np.zeros(len(rows), bool)
        truncated[ends - 1] = successors[ends - 1] < size
        return sa_rl.Transitions(
            *np.divmod(pairs, self.successors.shape[1]),
            self.rewards.take(rows),
            successors % size,
            successors == size,
            truncated,
            self.logging_policy.take(pairs),
        )


def build_softmax(scores, allowed=True):
    weights = np.exp(scores - scores.max(axis=1, keepdims=True)) * allowed
    return weights / weights.sum(axis=1, keepdims=True)


def assign_policies(problem, rng, allowed=True):
    """Set a logging policy that is informed but noisy, and a target policy that is better."""
    advantages = problem.optimal_q - problem.optimal_q.mean(axis=1, keepdims=True)
    advantages /= advantages.std()
    scores = 0.5 * advantages + 0.5 * rng.normal(size=advantages.shape)
    problem.logging_policy = build_softmax(scores, allowed)
    problem.target_policy = build_softmax(scores + advantages, allowed)
    return problem


def build_treatment(name, state_count, action_count, logged_action_count, seed=0):
    """Return an episodic problem that pays 1 for recovery, with some states rarely visited."""
    rng, shape = np.random.default_rng(seed), (state_count, action_count)
    frequency = rng.dirichlet(np.full(state_count, 2.0))
    successors = rng.choice(state_count, (*shape, 8), p=frequency)
    successors[..., :2] = state_count
    recovery = 1 / (1 + np.exp(-1 - rng.normal(size=(state_count, 1)) - rng.normal(size=shape)))
    probabilities = np.empty(successors.shape)
    probabilities[..., 0], probabilities[..., 1] = 0.2 * recovery, 0.2 * (1 - recovery)
    probabilities[..., 2:] = 0.8 * rng.dirichlet(np.ones(6), shape)
    rewards = np.zeros(successors.shape)
    rewards[..., 0] = 1
    problem = Problem(name, successors, probabilities, rewards, frequency, 1.0, 10**6, (0, 1))
    return assign_policies(problem, rng, rng.random(shape).argsort(axis=1) < logged_action_count)


def build_continuing(name, seed=0):
    """Return a problem that never terminates, logged in segments of 10 steps."""
    rng, shape = np.random.default_rng(seed), (20, 4)
    outcomes = rng.integers(20, size=(*shape, 4)), rng.dirichlet(np.ones(4), shape)
    rewards, start = rng.random((*shape, 4)), np.full(20, 0.05)
    return assign_policies(Problem(name, *outcomes, rewards, start, 0.9, 10, (0, 10)), rng)


def build_frozen_lake(name):
    """Return FrozenLake-v1 at gamma = 0.95, logged by the optimal policy with 60% exploration."""
    import gymnasium

    table = gymnasium.make("FrozenLake-v1").unwrapped.P
    outcomes = np.array([[(table[s][a] * 3)[:3] for a in range(4)] for s in range(16)], float)
    successors = np.where(outcomes[..., 3], 16, outcomes[..., 1]).astype(int)
    arrays = successors, np.full(successors.shape, 1 / 3), outcomes[..., 2], np.eye(16)[0]
    problem = Problem(name, *arrays, 0.95, 100, (0, 1))
    greedy = np.eye(4)[problem.optimal_q.argmax(axis=1)]
    problem.logging_policy, problem.target_policy = 0.4 * greedy + 0.15, 0.8 * greedy + 0.05
    return problem


BUILDERS = {
    "episodic": lambda name: build_treatment(name, 30, 4, 4),
    "continuing": build_continuing,
    "frozen-lake": build_frozen_lake,
    "sparse": lambda name: build_treatment(name, 700, 25, 4),
}
