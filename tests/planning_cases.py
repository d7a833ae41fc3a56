"""Small models for the solvers' tests, built from tables of outcomes."""

import numpy as np

from sa_rl import FiniteMDP


def build_model_from_table(table, start=None):
    """Build a model in which `table[s][a]` lists (probability, next state, reward, terminated)."""
    n_states, n_actions = len(table), max(map(len, table))
    rows = [
        row[action] if action < len(row) else [] for row in table for action in range(n_actions)
    ]
    probability, next_state, reward, terminated = zip(
        *(x for row in rows for x in row), strict=True
    )
    can_act = np.array([any(row) for row in table])
    return FiniteMDP(
        n_states,
        n_actions,
        np.cumsum([0, *map(len, rows)]),
        np.array(probability, dtype=float),
        np.array(next_state, dtype=np.int32),
        np.array(reward, dtype=float),
        np.array(terminated, dtype=bool),
        can_act / can_act.sum() if start is None else np.eye(n_states)[start],
    )


def build_deterministic_outcome(next_state, reward=0.0):
    return [(1.0, next_state, reward, False)]


def build_terminal_outcome(reward=0.0):
    return [(1.0, 0, reward, True)]


def build_random_model(
    seed, n_states=4, n_actions=3, ending=0.2, rewards=(-2, -1, 0, 0, 1), width=2
):
    """Build a model with few successors and rewards, so that ties and cycles are common."""
    rng = np.random.default_rng(seed)

    def draw_outcomes():
        count, reward = rng.integers(1, width + 1), rng.choice(rewards)
        return [
            (1 / count, rng.integers(n_states), reward, rng.random() < ending) for _ in range(count)
        ]

    def draw_actions():
        legal = (rng.random(n_actions) < 0.7) | (np.arange(n_actions) == rng.integers(n_actions))
        return [draw_outcomes() if allowed else [] for allowed in legal]

    return build_model_from_table([draw_actions() for _ in range(n_states)])


def build_dense_arrays(mdp):
    """Return the (S, A, S) transitions without termination and the (S, A) mean rewards."""
    transition = np.zeros((mdp.n_states, mdp.n_actions, mdp.n_states))
    reward = np.zeros((mdp.n_states, mdp.n_actions))
    for pair in range(reward.size):
        index = divmod(pair, mdp.n_actions)
        for i in range(mdp.offsets[pair], mdp.offsets[pair + 1]):
            reward[index] += mdp.probability[i] * mdp.reward[i]
            transition[index][mdp.next_state[i]] += mdp.probability[i] * (not mdp.terminated[i])
    return transition, reward


def build_forest():
    """Build a forest with three ages, whose actions are to wait, at a 10% fire risk, or to cut."""
    return build_model_from_table(
        [
            [
                [(0.1, 0, wait, False), (0.9, min(age + 1, 2), wait, False)],
                build_deterministic_outcome(0, cut),
            ]
            for age, (wait, cut) in enumerate([(0, 0), (0, 1), (4, 2)])
        ]
    )
