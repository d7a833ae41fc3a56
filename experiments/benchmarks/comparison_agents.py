"""Time six agents against the same algorithms in JAX and NumPy, and print a Markdown table.

    python experiments/benchmarks/comparison_agents.py

Each time is the CPU time of one run on a continuing Garnet after compilation, with sa_rl's
construction and logging included. The error columns show that both sides learn the same values,
although the peers do not copy the default stepsizes.
"""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax_peer
import numpy as np
from jax_updates import GAMMA, LAM, Peer, Step, apply_update, read_unchecked, slide_window
from timing import BLOCK_SIZE, GREEDY, build_garnet, draw_features, draw_policy

from sa_rl import agents

STATE_COUNT, STEP_COUNT = 16, 3_000_000
MDP, POLICY = build_garnet(STATE_COUNT), draw_policy(STATE_COUNT)
PROBLEM = jax_peer.build_problem(MDP, POLICY, draw_features(STATE_COUNT))
BETA = GAMMA / np.sqrt((4 * POLICY**2).sum(axis=1).max())
NO_STEP = Step(*(jnp.zeros(1, dtype) for dtype in (jnp.int32, jnp.int32, float, jnp.int32)))


def run_scan(take_step: Callable[..., Any], start: Any, end_block: Any = None) -> Callable[[], Any]:
    """Return a job that scans `take_step` over blocks of random numbers."""

    def run_block(carry: Any, key: jax.Array) -> Any:
        carry, steps = jax.lax.scan(take_step, carry, jax.random.uniform(key, (BLOCK_SIZE,)))
        return (carry, steps) if end_block is None else (end_block(carry, steps), None)

    run = jax.jit(lambda keys: jax.lax.scan(run_block, start, keys))
    keys = jax.random.split(jax.random.key(0, impl="rbg"), STEP_COUNT // BLOCK_SIZE)
    return lambda: jax.block_until_ready(run(keys))


def build_online_job(peer: Peer, act: Callable[..., Step], memory: Any) -> Callable[[], Any]:
    def take_step(carry: Any, u: jax.Array) -> Any:
        state, *learner = carry
        step = act(PROBLEM, learner[0], state, u)
        return (step.next_state, *peer.update(*learner, step)), None

    job = run_scan(take_step, (jnp.int32(0), *jax_peer.create_learner(PROBLEM, peer)[:2], memory))
    return lambda: job()[0][1]


def build_trace_job(is_watkins: bool) -> Callable[[], Any]:
    def update(q: Any, visits: Any, memory: Any, s: Step) -> Any:
        trace, window = memory
        state, action, reward, _ = (column[0] for column in window)
        target, decay = read_unchecked(q, s.state, s.action), GAMMA * LAM
        if is_watkins:
            maximum = read_unchecked(q, s.state).max()
            target, decay = maximum, decay * (target >= maximum)
        error = reward + GAMMA * target - read_unchecked(q, state, action)
        trace, visits = apply_update(trace, visits, (state, action), 0.28)
        return q + error * trace, visits, (trace * decay, slide_window(window, s))

    memory = jnp.zeros(POLICY.shape), NO_STEP
    return build_online_job(Peer(update), jax_peer.take_greedy_step, memory)


def update_emphatic_td(v: Any, visits: Any, follow_on: Any, s: Step) -> Any:
    weight = follow_on * read_unchecked(PROBLEM.policy, s.state, s.action) * MDP.n_actions
    error = s.reward + GAMMA * read_unchecked(v, s.next_state) - read_unchecked(v, s.state)
    return *apply_update(v, visits, s.state, 0.1 * weight * error), 1 + BETA * weight


def build_monte_carlo_job() -> Callable[[], Any]:
    def take_step(carry: Any, u: jax.Array) -> Any:
        step = jax_peer.take_greedy_step(PROBLEM, carry[1], carry[0], u)
        return (step.next_state, *carry[1:]), step

    def update_entry(carry: Any, s: Step) -> Any:
        target, q, visits = s.reward + GAMMA * carry[0], *carry[1:]
        error = target - read_unchecked(q, s.state, s.action)
        return (target, *apply_update(q, visits, (s.state, s.action), error)), None

    def end_block(carry: Any, steps: Step) -> Any:
        state, q, visits = carry
        start = 0.9 * q[state].max() + 0.1 * q[state].mean(), q, visits
        return state, *jax.lax.scan(update_entry, start, steps, reverse=True)[0][1:]

    job = run_scan(take_step, (jnp.int32(0), *jnp.zeros((2, *POLICY.shape))), end_block)
    return lambda: job()[0][1]


def build_sampling_job() -> Callable[[], Step]:
    """Return a job that draws a trajectory in JAX. NumPy then accumulates it faster than JAX."""

    def take_step(state: jax.Array, u: jax.Array) -> Any:
        step = jax_peer.take_uniform_step(PROBLEM, None, state, u)
        return step.next_state, step

    job = run_scan(take_step, jnp.int32(0))
    return lambda: Step(*(np.asarray(column).ravel() for column in job()[1]))


def sum_matrix(entries: Any, next_entries: Any, size: int) -> np.ndarray:
    counts = np.bincount(entries * size + next_entries, minlength=size * size).reshape(size, size)
    return np.diag(counts.sum(axis=1)) - GAMMA * counts


def solve_lstd(s: Step) -> np.ndarray:
    matrix = sum_matrix(s.state, s.next_state, STATE_COUNT)
    return np.linalg.solve(matrix, np.bincount(s.state, s.reward))


def run_zap(s: Step) -> np.ndarray:
    q, matrix, start, stop = np.zeros(POLICY.shape), 0.0, 0, 100
    while stop <= STEP_COUNT:
        state, action, reward, next_state = (column[start:stop] for column in s)
        pairs, size = state * MDP.n_actions + action, stop - start
        next_pairs = (np.arange(STATE_COUNT) * MDP.n_actions + q.argmax(axis=1)).take(next_state)
        errors = reward + GAMMA * q.take(next_pairs) - q.take(pairs)
        alpha, beta = min(1, 1.8 * size / stop), min(1, 2 * size / stop)
        matrix = (1 - beta) * matrix + beta / size * sum_matrix(pairs, next_pairs, q.size)
        shift = np.diag(np.where(matrix.diagonal() > 0, matrix.diagonal() * 6.4 / stop, 1.0))
        change = np.linalg.solve(matrix + shift, np.bincount(pairs, errors, q.size))
        q += alpha / size * change.reshape(q.shape)
        start, stop = stop, stop + stop // 10
    return q


def measure_cpu_seconds(job: Callable[[], Any]) -> tuple[float, Any]:
    """Return the minimum CPU time of three calls, of which the first compiles, and a result."""
    times = []
    for _ in range(3):
        start_time = time.process_time()
        result = job()
        times.append(time.process_time() - start_time)
    return min(times), result


def main() -> None:
    draw_steps = build_sampling_job()
    emphatic_peer = Peer(update_emphatic_td, estimates_action_values=False)
    emphatic_job = build_online_job(emphatic_peer, jax_peer.take_uniform_step, jnp.ones(()))
    cases = {
        "SARSALambda": ({}, build_trace_job(is_watkins=False)),
        "QLambda": ({"behavior": GREEDY}, build_trace_job(is_watkins=True)),
        "MonteCarlo": ({"max_episode_length": BLOCK_SIZE}, build_monte_carlo_job()),
        "EmphaticTD": ({"policy": POLICY}, emphatic_job),
        "LSTD": ({}, lambda: solve_lstd(draw_steps())),
        "ZapQLearning": ({}, lambda: run_zap(draw_steps())),
    }
    print("| Agent | ns per step | Peer | Ratio | Error | Peer's error |\n" + "|---" * 6 + "|")
    for name, (settings, peer_job) in cases.items():

        def train_agent(name: str = name, settings: Any = settings) -> Any:
            agent = getattr(agents, name)(MDP, gamma=GAMMA, seed=0, **settings).learn(STEP_COUNT)
            return agent, agent.values

        seconds, (agent, values) = measure_cpu_seconds(train_agent)
        peer_seconds, peer_values = measure_cpu_seconds(peer_job)
        errors = (np.abs(each - agent.operator.fixed_point).max() for each in (values, peer_values))
        times = (1e9 * each / STEP_COUNT for each in (seconds, peer_seconds))
        cells = (f"{cell:.3g}" for cell in (*times, peer_seconds / seconds, *errors))
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
