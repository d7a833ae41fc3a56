"""The updates of the JAX peer, written with rlax.

Each maps (problem, values, visits, memory, step) to the new (values, visits, memory).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import rlax

GAMMA, N, LAM, EPSILON, TARGET_EVERY = 0.9, 4, 0.8, 0.1, 1000
UNCHECKED = {"mode": "promise_in_bounds"}


class Step(NamedTuple):
    state: jax.Array
    action: jax.Array
    reward: jax.Array
    next_state: jax.Array


class Peer(NamedTuple):
    update: Callable[..., Any]
    estimates_action_values: bool = True
    linear: bool = False
    window: int = 0
    has_second_table: bool = False
    """Whether its memory is shaped like its values: a trace or a target network."""


def read_unchecked(array: jax.Array, *index: Any) -> jax.Array:
    return array.at[index].get(**UNCHECKED)


def apply_update(values: jax.Array, visits: jax.Array, entry: Any, error: jax.Array) -> Any:
    visits = visits.at[entry].add(1.0, **UNCHECKED)
    change = 20 / (visits.at[entry].get(**UNCHECKED) + 19) * error
    return values.at[entry].add(change, **UNCHECKED), visits


def slide_window(window: Step, s: Step) -> Step:
    return jax.tree.map(lambda old, new: jnp.append(old[1:], new), window, s)


def update_q_learning(p: Any, q: Any, visits: Any, memory: Any, s: Step) -> Any:
    error = rlax.q_learning(
        read_unchecked(q, s.state), s.action, s.reward, GAMMA, read_unchecked(q, s.next_state)
    )
    return *apply_update(q, visits, (s.state, s.action), error), memory


def update_double_q(p: Any, q: Any, visits: Any, active: Any, s: Step) -> Any:
    """Update one of the two tables in `q`. They alternate, which avoids a random draw."""
    inactive = 1 - active
    rows = read_unchecked(q, inactive, s.next_state), read_unchecked(q, active, s.next_state)
    error = rlax.double_q_learning(
        read_unchecked(q, active, s.state), s.action, s.reward, GAMMA, *rows
    )
    return *apply_update(q, visits, (active, s.state, s.action), error), inactive


def update_expected_sarsa(p: Any, q: Any, visits: Any, memory: Any, s: Step) -> Any:
    rows = read_unchecked(q, s.state), read_unchecked(q, s.next_state)
    probabilities = rlax.epsilon_greedy(EPSILON).probs(rows[1])
    error = rlax.expected_sarsa(rows[0], s.action, s.reward, GAMMA, rows[1], probabilities)
    return *apply_update(q, visits, (s.state, s.action), error), memory


def update_sarsa(p: Any, q: Any, visits: Any, window: Step, s: Step) -> Any:
    state, action, reward, _ = (column[0] for column in window)
    error = rlax.sarsa(
        read_unchecked(q, state), action, reward, GAMMA, read_unchecked(q, s.state), s.action
    )
    return *apply_update(q, visits, (state, action), error), slide_window(window, s)


def update_n_step_td(p: Any, v: Any, visits: Any, window: Step, s: Step) -> Any:
    w = slide_window(window, s)
    target = rlax.discounted_returns(w.reward, jnp.full(N, GAMMA), read_unchecked(v, s.next_state))[
        0
    ]
    return *apply_update(v, visits, w.state[0], target - read_unchecked(v, w.state[0])), w


def update_td_lambda(p: Any, v: Any, visits: Any, trace: Any, s: Step) -> Any:
    error = rlax.td_learning(
        read_unchecked(v, s.state), s.reward, GAMMA, read_unchecked(v, s.next_state)
    )
    trace, visits = apply_update(trace * (GAMMA * LAM), visits, s.state, 0.28)
    return v + error * trace, visits, trace


def build_off_policy_peer(
    coefficient: Callable[..., jax.Array], rho_bar: float | None = None
) -> Peer:
    """Return the n-step update with the trace `coefficient(target_probability, ratio)`."""

    def update(p: Any, q: Any, visits: Any, window: Step, s: Step) -> Any:
        w, n_actions = slide_window(window, s), p.policy.shape[1]
        weights, rows = read_unchecked(p.policy, w.next_state), read_unchecked(q, w.next_state)
        if rho_bar is not None:
            weights = jnp.minimum(weights, rho_bar / n_actions)
        action_values, probabilities = (
            read_unchecked(q, w.state, w.action),
            read_unchecked(p.policy, w.state[1:], w.action[1:]),
        )
        c = coefficient(probabilities, probabilities * n_actions)
        targets = rlax.general_off_policy_returns_from_q_and_v(
            action_values[1:], (weights * rows).sum(axis=1), w.reward, jnp.full(N, GAMMA), c
        )
        return *apply_update(q, visits, (w.state[0], w.action[0]), targets[0] - action_values[0]), w

    return Peer(update, window=N)


def update_v_trace(p: Any, v: Any, visits: Any, window: Step, s: Step) -> Any:
    w = slide_window(window, s)
    ratios = read_unchecked(p.policy, w.state, w.action) * p.policy.shape[1]
    values = read_unchecked(v, w.state), read_unchecked(v, w.next_state)
    errors = rlax.vtrace(*values, w.reward, jnp.full(N, GAMMA), ratios, clip_rho_threshold=2.0)
    return *apply_update(v, visits, w.state[0], errors[0]), w


def update_off_policy_td(p: Any, v: Any, visits: Any, memory: Any, s: Step) -> Any:
    error = rlax.td_learning(
        read_unchecked(v, s.state), s.reward, GAMMA, read_unchecked(v, s.next_state)
    )
    ratio = read_unchecked(p.policy, s.state, s.action) * p.policy.shape[1]
    return *apply_update(v, visits, s.state, ratio * error), memory


def update_linear_td(p: Any, weights: Any, clock: Any, memory: Any, s: Step) -> Any:
    phi, next_phi = read_unchecked(p.features, s.state), read_unchecked(p.features, s.next_state)
    error = rlax.td_learning(phi @ weights, s.reward, GAMMA, next_phi @ weights)
    return weights + 20 / (clock + 200) * error * phi, clock + 1, memory


def update_linear_q(p: Any, weights: Any, clock: Any, target: Any, s: Step) -> Any:
    phi, next_phi = read_unchecked(p.features, s.state), read_unchecked(p.features, s.next_state)
    future = jnp.clip(target @ next_phi, 0.0, 1 / (1 - GAMMA))
    error = rlax.q_learning(weights @ phi, s.action, s.reward, GAMMA, future)
    weights = weights.at[s.action].add(20 / (clock + 200) * error * phi, **UNCHECKED)
    return weights, clock + 1, jnp.where((clock + 1) % TARGET_EVERY == 0, weights, target)


PEERS = {
    "QLearning": Peer(update_q_learning),
    "DoubleQLearning": Peer(update_double_q),
    "SARSA": Peer(update_sarsa, window=1),
    "ExpectedSARSA": Peer(update_expected_sarsa),
    "NStepTD": Peer(update_n_step_td, estimates_action_values=False, window=N),
    "TDLambda": Peer(update_td_lambda, estimates_action_values=False, has_second_table=True),
    "ImportanceSampling": build_off_policy_peer(lambda probability, ratio: ratio),
    "QPiLambda": build_off_policy_peer(lambda probability, ratio: jnp.full_like(probability, 0.5)),
    "TreeBackup": build_off_policy_peer(lambda probability, ratio: probability),
    "Retrace": build_off_policy_peer(lambda probability, ratio: jnp.minimum(1.0, ratio)),
    "QTrace": build_off_policy_peer(
        lambda probability, ratio: jnp.minimum(1.0, ratio), rho_bar=2.0
    ),
    "VTrace": Peer(update_v_trace, estimates_action_values=False, window=N),
    "OffPolicyTD": Peer(update_off_policy_td, estimates_action_values=False),
    "linear NStepTD": Peer(update_linear_td, estimates_action_values=False, linear=True),
    "linear QLearning": Peer(update_linear_q, linear=True, has_second_table=True),
}
