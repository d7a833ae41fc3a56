"""The same algorithms in JAX with rlax, in float64, written for speed.

Like sa_rl, the peer draws an action and its outcome at once from an alias table, and uses a
per-visit stepsize. Random numbers come in blocks, and indexing is unchecked. Problems are
continuing Garnets.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import rlax
from jax_updates import EPSILON, GAMMA, Peer, Step, apply_update, read_unchecked, update_double_q
from timing import BLOCK_SIZE

from sa_rl import FiniteMDP, Transitions
from sa_rl.engine.sources.alias import build_alias_table

jax.config.update("jax_enable_x64", True)


class DeviceSampler(NamedTuple):
    threshold: jax.Array
    alias: jax.Array
    next_state: jax.Array
    reward: jax.Array


class DeviceProblem(NamedTuple):
    by_state: DeviceSampler
    by_pair: DeviceSampler
    policy: jax.Array
    features: jax.Array


def build_problem(mdp: FiniteMDP, policy: np.ndarray, features: np.ndarray) -> DeviceProblem:
    def build_sampler(offsets: np.ndarray) -> DeviceSampler:
        cells = build_alias_table(offsets, mdp.probability).cells
        columns = cells["threshold"] / 2**32, cells["alias"].astype(np.int32)
        return DeviceSampler(*map(jnp.asarray, (*columns, mdp.next_state, mdp.reward)))

    samplers = build_sampler(mdp.offsets[:: mdp.n_actions]), build_sampler(mdp.offsets)
    return DeviceProblem(*samplers, jnp.asarray(policy), jnp.asarray(features))


def draw_outcome(sampler: DeviceSampler, n_rows: int, row: jax.Array, u: jax.Array) -> jax.Array:
    width = len(sampler.alias) // n_rows
    column = (u * width).astype(jnp.int32)
    slot = row * width + column
    return jnp.where(
        u * width - column < read_unchecked(sampler.threshold, slot),
        slot,
        read_unchecked(sampler.alias, slot),
    )


def take_uniform_step(p: DeviceProblem, values: Any, state: jax.Array, u: jax.Array) -> Step:
    n_states, n_actions = p.policy.shape
    outcome = draw_outcome(p.by_state, n_states, state, u)
    action = outcome // (len(p.by_state.alias) // p.policy.size) - state * n_actions
    return Step(
        state,
        action,
        read_unchecked(p.by_state.reward, outcome),
        read_unchecked(p.by_state.next_state, outcome),
    )


def take_greedy_step(p: DeviceProblem, values: Any, state: jax.Array, u: jax.Array) -> Step:
    n_actions = p.policy.shape[1]
    choice, u = jnp.divmod(u * 2**20, 1.0)  # One random number serves for both draws.
    random = (choice * (n_actions / EPSILON / 2**20)).astype(jnp.int32)
    action = jnp.where(
        random < n_actions, random, read_unchecked(values, state).argmax().astype(jnp.int32)
    )
    outcome = draw_outcome(p.by_pair, p.policy.size, state * n_actions + action, u)
    return Step(
        state,
        action,
        read_unchecked(p.by_pair.reward, outcome),
        read_unchecked(p.by_pair.next_state, outcome),
    )


def create_learner(p: DeviceProblem, peer: Peer) -> tuple[Any, Any, Any]:
    """Return the initial values, the visit counts or the step count, and the memory."""
    n_states, n_actions = p.policy.shape
    shape = (n_states, n_actions) if peer.estimates_action_values else (n_states,)
    if peer.linear:
        shape = (*shape[1:], p.features.shape[1])
    values = jnp.zeros((2, *shape) if peer.update is update_double_q else shape)
    memory: Any = values if peer.has_second_table else jnp.int32(0)
    if peer.window:
        indices = jnp.zeros(peer.window, jnp.int32)
        memory = Step(indices, indices, jnp.zeros(peer.window), indices)
    return values, jnp.zeros(()) if peer.linear else values, memory


def create_training_job(
    p: DeviceProblem, peer: Peer, greedy: bool, n_runs: int, n_steps: int, batch: int
) -> Callable[[], np.ndarray]:
    """Return a job that executes all runs, `batch` at a time with `vmap`, or without it for 0."""
    act = take_greedy_step if greedy else take_uniform_step

    def execute_run(p: DeviceProblem, key: jax.Array) -> jax.Array:
        def take_step(carry: Any, u: jax.Array) -> Any:
            state, *learner = carry
            s = act(p, learner[0], state, u)
            return (s.next_state, *peer.update(p, *learner, s)), None

        def run_block(carry: Any, key: jax.Array) -> Any:
            return jax.lax.scan(take_step, carry, jax.random.uniform(key, (BLOCK_SIZE,)))[0], None

        keys = jax.random.split(key, n_steps // BLOCK_SIZE)
        return jax.lax.scan(run_block, (jnp.int32(0), *create_learner(p, peer)), keys)[0][1]

    @jax.jit
    def execute_runs(p: DeviceProblem, keys: jax.Array) -> jax.Array:
        return jax.lax.map(lambda key: execute_run(p, key), keys, batch_size=batch or None)

    keys = jax.random.split(jax.random.key(0, impl="rbg"), n_runs)
    return lambda: np.asarray(execute_runs(p, keys))


def create_replay_job(
    p: DeviceProblem, peer: Peer, dataset: Transitions, epochs: int
) -> Callable[[], np.ndarray]:
    """Return a job that executes one run over a dataset that is already on the device."""
    columns = dataset.states, dataset.actions, dataset.rewards, dataset.next_states
    steps = Step(*(jnp.asarray(x, jnp.int32 if x.dtype.kind == "i" else None) for x in columns))

    @jax.jit
    def replay_dataset(p: DeviceProblem, steps: Step) -> jax.Array:
        def run_epoch(_: Any, learner: Any) -> Any:
            return jax.lax.scan(lambda carry, s: (peer.update(p, *carry, s), None), learner, steps)[
                0
            ]

        return jax.lax.fori_loop(0, epochs, run_epoch, create_learner(p, peer))[0]

    return lambda: np.asarray(replay_dataset(p, steps))


def create_conventional_job(mdp: FiniteMDP, n_runs: int, n_steps: int) -> Callable[[], np.ndarray]:
    """Return a job for conventional Q-learning: `jit` of `vmap` of `scan`, with a key per step."""
    shape = mdp.n_states, mdp.n_actions
    columns = mdp.probability, mdp.next_state, mdp.reward
    probabilities, successors, rewards = (jnp.asarray(x.reshape(*shape, -1)) for x in columns)
    cumulative = probabilities.cumsum(axis=-1)[..., :-1]

    def take_step(carry: Any, key: jax.Array) -> Any:
        state, q, visits = carry
        u, v = jax.random.uniform(key, (2,))
        action = (u * mdp.n_actions).astype(int)
        outcome = state, action, (cumulative[state, action] < v).sum()
        next_state = successors[outcome]
        error = rlax.q_learning(q[state], action, rewards[outcome], GAMMA, q[next_state])
        return (next_state, *apply_update(q, visits, (state, action), error)), None

    def execute_run(key: jax.Array) -> jax.Array:
        start = jnp.int32(0), jnp.zeros(shape), jnp.zeros(shape)
        return jax.lax.scan(take_step, start, jax.random.split(key, n_steps))[0][1]

    execute_runs, keys = jax.jit(jax.vmap(execute_run)), jax.random.split(jax.random.key(0), n_runs)
    return lambda: np.asarray(execute_runs(keys))
