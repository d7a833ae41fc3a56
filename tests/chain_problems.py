"""Small MDPs with each type of sampling chain, and brute-force reference computations."""

from dataclasses import replace

import numpy as np

from sa_rl.mdp.model import FiniteMDP

CHAIN_TYPES = ("continuing", "episodic", "time_limited", "periodic")


def build_problem(chain_type, seed=0, n_states=4, n_actions=2):
    """Return a random MDP. In the periodic type, even and odd states alternate."""
    rng = np.random.default_rng(seed)
    rows = []
    for state, action in np.ndindex(n_states, n_actions):
        candidates = np.arange(n_states)
        candidates = (
            candidates[candidates % 2 != state % 2] if chain_type == "periodic" else candidates
        )
        targets = [(state + 1) % n_states, *rng.choice(candidates, 2)]
        probabilities = rng.dirichlet([4, 4, 4])
        for index, (target, probability) in enumerate(zip(targets, probabilities, strict=True)):
            terminated = (
                chain_type in ("episodic", "time_limited") and index == 2 and state % 2 == 1
            )
            rows.append(
                (state, action, probability, target, rng.uniform(-1, 1) + action, terminated)
            )
    model = FiniteMDP.from_outcomes(*zip(*rows, strict=True), start=0)
    return replace(model, time_limit=n_states + 1) if chain_type == "time_limited" else model


def draw_random_policy(model, seed):
    return np.random.default_rng(seed).dirichlet(np.full(model.n_actions, 4.0), model.n_states)


def build_dense_arrays(model):
    """Return the (S, A, S) probabilities of continuing, and the (S, A) mean rewards."""
    transitions = np.zeros((model.n_states, model.n_actions, model.n_states))
    rewards = np.zeros(transitions.shape[:2])
    for pair in np.ndindex(rewards.shape):
        for probability, target, reward, terminated in model.outcomes(*pair):
            transitions[pair][target] += probability * (not terminated)
            rewards[pair] += probability * reward
    return transitions, rewards


def run_value_iteration(model, gamma, state_values):
    transitions, rewards = build_dense_arrays(model)
    q = np.zeros_like(rewards)
    for _ in range(600):
        q = rewards + gamma * transitions @ state_values(q)
    return q


def enumerate_steps(model, behavior, position):
    """Yield (probability, (s, a, r, s', terminated, last), next position) from (state, elapsed)."""
    state, elapsed = position
    for action in np.flatnonzero(behavior[state]):
        for probability, target, reward, terminated in model.outcomes(state, action):
            last = terminated or elapsed + 1 == model.time_limit
            step = (state, int(action), reward, target, terminated, last)
            probability *= behavior[state, action]
            if not last:
                yield probability, step, (target, elapsed + 1 if model.time_limit else 0)
                continue
            for start_state in np.flatnonzero(model.start):
                yield probability * model.start[start_state], step, (int(start_state), 0)


def enumerate_chain(starts, successors):
    """Return the nodes that are reachable from `starts`, and their transition matrix."""
    nodes, edges = list(starts), []
    index = {node: node_index for node_index, node in enumerate(nodes)}
    for node in nodes:
        for probability, next_node in successors(node):
            if next_node not in index:
                index[next_node] = len(nodes)
                nodes.append(next_node)
            edges.append((index[node], index[next_node], probability))
    matrix = np.zeros((len(nodes), len(nodes)))
    origins, targets, probabilities = zip(*edges, strict=True)
    np.add.at(matrix, (origins, targets), probabilities)
    return nodes, matrix


def build_product_chain(model, behavior):
    """Return the nodes and the transition matrix of the chain on (state, elapsed steps)."""
    starts = [(int(state), 0) for state in np.flatnonzero(model.start)]
    return enumerate_chain(
        starts,
        lambda node: [(p, next_node) for p, _, next_node in enumerate_steps(model, behavior, node)],
    )


def compute_distribution_and_deviation(matrix):
    size = len(matrix)
    distribution = np.linalg.solve((np.eye(size) - matrix + 1).T, np.ones(size))
    return distribution, np.linalg.inv(np.eye(size) - matrix + distribution) - distribution
