"""Training speed on a model or a dataset, compared with JAX and rlax or with Q-learning."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from jax_processes import distribute_jobs
from timing import (
    BLOCK_SIZE,
    GAMMA,
    GREEDY,
    Row,
    build_garnet,
    create_training_job,
    draw_dataset,
    draw_features,
    draw_policy,
    format_cell,
    measure_seconds,
    register_section,
)

import sa_rl
from sa_rl import agents

MAX_CACHED_STATES = 10_000  # A model with more states does not fit in the CPU cache.
COLUMNS = [(16, 1), (16, 256), (100, 256), (500, 1), (500, 256), (100_000, 1), (100_000, 256)]
OFF_POLICY = (
    "ImportanceSampling",
    "QPiLambda",
    "TreeBackup",
    "Retrace",
    "QTrace",
    "VTrace",
    "OffPolicyTD",
)


def create_jax_jobs(
    label: str, n_states: int, n_steps: int, n_runs: int
) -> list[Callable[[], Any]]:
    """Return the JAX jobs with `vmap` over all runs, over four runs, and without `vmap`."""
    import jax_peer
    from jax_updates import PEERS

    name, settings = build_cases(n_states)[label]
    peer = PEERS[f"linear {name}" if "features" in settings else name]
    table = settings.get("features", np.ones((1, 1)))
    problem = jax_peer.build_problem(build_garnet(n_states), draw_policy(n_states), table)
    greedy = "behavior" in settings
    # On a large model only `vmap` hides memory latency.
    batches = (
        [0] if n_runs == 1 else [n_runs, 4] if n_states > MAX_CACHED_STATES else [n_runs, 4, 0]
    )
    return [
        jax_peer.create_training_job(problem, peer, greedy, n_runs, n_steps, batch_size)
        for batch_size in batches
    ]


def compare_with_jax(label: str, n_states: int, n_runs: int) -> Row:
    """Return the nanoseconds per step of sa_rl and of JAX, and the speedup."""
    name, settings = build_cases(n_states)[label]
    n_steps, is_large = 10_000_000 if n_runs == 1 else 200_000, n_states > MAX_CACHED_STATES
    jax_steps = n_steps if is_large else n_steps // 4  # On a small model, JAX has no setup cost.
    if name == "TDLambda" and n_states > 100:  # The JAX trace is dense: O(n_states) per step.
        jax_steps = max(BLOCK_SIZE, n_steps * 25 // n_states)
    job = create_training_job(
        getattr(agents, name), build_garnet(n_states), n_steps, n_runs=n_runs, **settings
    )
    with distribute_jobs(partial(create_jax_jobs, label, n_states, jax_steps), n_runs) as jax_jobs:
        duration, *jax_durations = measure_seconds(job, *jax_jobs, repeats=1 if is_large else 3)
    duration *= 1e9 / (n_runs * n_steps)
    jax_duration = min(jax_durations) * 1e9 / (n_runs * jax_steps)
    return duration, jax_duration, jax_duration / duration


@register_section("headline", "Q-learning | sa_rl, ns | JAX, ns | Times as fast")
def benchmark_headline() -> Iterator[Row]:
    import jax_peer

    parallel = compare_with_jax("QLearning", 100, 256)
    yield "256 runs", *parallel
    yield "1 run", *compare_with_jax("QLearning", 100, 1)
    job = jax_peer.create_conventional_job(build_garnet(100), 256, 40_000)
    jax_duration = measure_seconds(job)[0] * 1e9 / (256 * 40_000)
    yield "256 runs, JAX as usually written", parallel[0], jax_duration, jax_duration / parallel[0]


def build_cases(n_states: int) -> dict[str, tuple[str, dict[str, Any]]]:
    """Return the agent name and settings of each row of the table, by label."""
    greedy, stepsize = {"behavior": GREEDY}, sa_rl.Polynomial(20, 200, 1)
    small_features, large_features = (
        {"features": draw_features(n_states, size), "stepsize": stepsize} for size in (16, 128)
    )
    return {
        "QLearning": ("QLearning", {}),
        "QLearning, ε-greedy": ("QLearning", greedy),
        "DoubleQLearning": ("DoubleQLearning", {}),
        "SARSA, ε-greedy": ("SARSA", greedy),
        "ExpectedSARSA, ε-greedy": ("ExpectedSARSA", greedy),
        "NStepTD, n = 4": ("NStepTD", {"n": 4}),
        "TDLambda": ("TDLambda", {}),
        **{name: (name, {"policy": draw_policy(n_states)}) for name in OFF_POLICY},
        "Linear TD, 16 features": ("NStepTD", small_features),
        "Linear TD, 128 features": ("NStepTD", large_features),
        "Linear QLearning, 16 features": ("QLearning", small_features),
    }


@register_section(
    "peers", " | ".join(["States × runs", *(f"{states:,} × {runs}" for states, runs in COLUMNS)])
)
def benchmark_peers() -> Iterator[Row]:
    def measure_cell(label: str, n_states: int, n_runs: int) -> str:
        duration, _, ratio = compare_with_jax(label, n_states, n_runs)
        return f"{format_cell(ratio)}× ({format_cell(duration)})"

    for label in build_cases(16):
        yield label, *(measure_cell(label, *column) for column in COLUMNS)


def create_jax_replay_jobs(n_states: int, epochs: int, n_runs: int) -> list[Callable[[], Any]]:
    import jax_peer
    from jax_updates import PEERS

    problem = jax_peer.build_problem(build_garnet(n_states), draw_policy(n_states), np.ones((1, 1)))
    return [jax_peer.create_replay_job(problem, PEERS["QLearning"], draw_dataset(n_states), epochs)]


@register_section("recorded", "States | Epochs | sa_rl, ns | JAX, ns | Times as fast")
def benchmark_datasets() -> Iterator[Row]:
    def measure_row(n_states: int, epochs: int) -> Row:
        def train_agent() -> None:
            agents.QLearning(mdp, gamma=GAMMA).learn_from(dataset, epochs=epochs)

        mdp, dataset = build_garnet(n_states), draw_dataset(n_states)
        with distribute_jobs(partial(create_jax_replay_jobs, n_states, epochs), 1) as jax_jobs:
            duration, jax_duration = (
                np.array(measure_seconds(train_agent, *jax_jobs)) * 1e9 / (epochs * len(dataset))
            )
        return f"{n_states:,}", epochs, duration, jax_duration, jax_duration / duration

    for n_states in 16, 500, 100_000:
        yield from (measure_row(n_states, epochs) for epochs in (1, 20))


def create_federation(env: Any, **settings: Any) -> agents.Agent:
    return sa_rl.Federated(agents.QLearning(env, **settings), 8, sync_every=1000)


def adapt_average_reward_agent(agent_class: Any) -> Callable[..., agents.Agent]:
    return lambda env, gamma, **settings: agent_class(env, **settings)


@register_section("others", "Agent, 1 run | States | ns per step | Compared with | Times its cost")
def benchmark_other_agents() -> Iterator[Row]:
    def measure_row(
        name: str, agent_class: Any, n_states: int = 100, n_agents: int = 1, **settings: Any
    ) -> Row:
        base = settings.pop("base", agents.QLearning)
        mdp, n_steps = build_garnet(n_states), 8_000_000
        job = create_training_job(agent_class, mdp, n_steps // n_agents, **settings)
        duration, baseline_duration = measure_seconds(job, create_training_job(base, mdp, n_steps))
        label = "Q-learning" if base is agents.QLearning else "TD(0)"
        return name, f"{n_states:,}", duration * 1e9 / n_steps, label, duration / baseline_duration

    yield measure_row("Federated, 8 agents, averaging every 1,000", create_federation, n_agents=8)
    contamination = {"uncertainty": sa_rl.Contamination(0.1)}
    for n_states in 16, 500, 100_000:
        yield measure_row(
            "RobustQLearning, contamination", agents.RobustQLearning, n_states, **contamination
        )
    yield measure_row("TDLambda", agents.TDLambda, 100_000, base=agents.NStepTD)
    for name in "GTD2", "TDC":
        yield measure_row(name, getattr(agents, name), policy=draw_policy(100))
    yield measure_row("NaturalActorCritic", agents.NaturalActorCritic)
    for name in "RobustTD", "RobustPolicyMirrorDescent":
        yield measure_row(f"{name}, contamination", getattr(agents, name), **contamination)
    yield measure_row(
        "RobustAverageTD", adapt_average_reward_agent(agents.RobustAverageTD), **contamination
    )
    for name in "SynchronousQLearning", "RVIQLearning", "AverageTDLambda":
        yield measure_row(name, adapt_average_reward_agent(getattr(agents, name)))
    yield measure_row("QLearning, softmax", agents.QLearning, behavior=sa_rl.Softmax(10))
    for sampling in "iid", "synchronous":
        yield measure_row(f"QLearning, {sampling}", agents.QLearning, sampling=sampling)
