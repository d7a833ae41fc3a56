"""Save agents, models and an experiment with the installed release, as test fixtures.

Usage: python tests/released/write_fixtures.py tests/released/VERSION

Run it once for each release, and never regenerate an earlier release's directory. Beside each
agent it records what the agent reported when it was saved, and its weights after it was loaded
and trained for `RESUME_STEP_COUNT` further steps.
"""

import json
import shutil
import sys
from pathlib import Path

import gymnasium
import numpy as np

import sa_rl
from sa_rl import agents

SAVED_STEP_COUNT, RESUME_STEP_COUNT = 1237, 763
COMMON = {"gamma": 0.9, "n_runs": 2, "seed": 0}
AVERAGE = {"n_runs": 2, "seed": 0}


def build_pump():
    """Build a model whose trajectory is absorbed in the state "broken"."""
    outcomes = {
        ("good", "run"): [(0.9, "good", 5.0), (0.1, "worn", 5.0)],
        ("worn", "run"): [(1.0, "broken", 8.0)],
        ("worn", "repair"): [(1.0, "good", -3.0)],
        ("broken", "run"): [(1.0, "broken", -1.0)],
    }
    return sa_rl.FiniteMDP.from_function(
        lambda state, action: outcomes.get((state, action)), "good", ["run", "repair"]
    )


def build_dataset():
    """Build 300 transitions on 4 states, in which action 2 is never taken."""
    random = np.random.default_rng(0)
    states = random.integers(4, size=301)
    actions, rewards = random.integers(2, size=300), -random.random(300).round(1)
    return sa_rl.Transitions(states[:-1], actions, rewards, states[1:], random.random(300) < 0.1)


def build_agents():
    """Build one untrained agent for each kind of saved state, by name."""
    garnet = sa_rl.envs.garnet(6, 3, 3, seed=1)
    random = np.random.default_rng(0)
    policy, *behaviors = random.dirichlet(np.full(3, 2.0), (3, 6))
    features = random.normal(size=(6, 3))
    contamination, variation = sa_rl.Contamination(0.1), sa_rl.TotalVariation(0.1)
    return {
        "registered-id": agents.QLearning(
            "FrozenLake-v1", behavior=sa_rl.EpsilonGreedy(0.5), **COMMON
        ),
        "undiscounted": agents.QLearning("FrozenLake-v1", initial=1.0, **COMMON | {"gamma": 1}),
        "transient-states": agents.QLearning(build_pump(), **COMMON),
        "presample-buffer": agents.QLearning(sa_rl.envs.garnet(260, 4, 4, seed=1), **COMMON),
        "polyak": agents.QLearning(garnet, polyak=True, stepsize=0.1, **COMMON),
        "synchronous": agents.QLearning(garnet, sampling="synchronous", **COMMON),
        "target-network": agents.QLearning(garnet, features=features, target_every=100, **COMMON),
        "double-q": agents.DoubleQLearning(garnet, **COMMON),
        "sarsa": agents.SARSA(garnet, **COMMON),
        "iid-window": agents.NStepTD(garnet, n=3, sampling="iid", **COMMON),
        "trace": agents.TDLambda(garnet, **COMMON),
        "sparse-trace": agents.TDLambda(sa_rl.envs.garnet(260, 1, 2, seed=1), **COMMON),
        "window": agents.Retrace(garnet, policy=policy, **COMMON),
        "v-trace": agents.VTrace(garnet, policy=policy, **COMMON),
        "gradient-td": agents.TDC(garnet, policy=policy, features=features, **COMMON),
        "actor-critic": agents.NaturalActorCritic(garnet, **COMMON),
        "contamination": agents.RobustQLearning(garnet, uncertainty=contamination, **COMMON),
        "multilevel": agents.RobustTD(garnet, uncertainty=variation, sampling="iid", **COMMON),
        "mirror-descent": agents.RobustPolicyMirrorDescent(
            garnet, uncertainty=contamination, **COMMON
        ),
        "rvi": agents.RVIQLearning(garnet, **AVERAGE),
        "average-trace": agents.AverageTDLambda(garnet, **AVERAGE),
        "federation": sa_rl.Federated(
            agents.QLearning(garnet, **COMMON), behaviors=behaviors, averaging="importance"
        ),
        "live": agents.QLearning("Blackjack-v1", reward_range=(-1, 1), **COMMON | {"n_runs": 1}),
        "tile-coding": agents.SARSA("MountainCar-v0", features=sa_rl.TileCoding(2, 4), **COMMON),
        "dataset": agents.QLearning(sa_rl.envs.SpacesOnly(4, 3), reward_range=(-1, 0), **COMMON),
    }


def describe_agent(agent):
    """Return what a user can read from `agent`, as JSON values."""
    try:
        certified_error = agent.certify().error
    except sa_rl.NotApplicable:
        certified_error = None
    return {
        "class": type(agent).__name__,
        "settings": agent.settings(),
        "num_timesteps": agent.num_timesteps,
        "episodes": agent.episodes.tolist(),
        "history_steps": agent.history["step"].tolist(),
        "certified_error": certified_error,
    }


def write_agents(output_directory):
    descriptions, weights = {}, {}
    for name, agent in build_agents().items():
        path = output_directory / "agents" / f"{name}.npz"
        if name == "dataset":
            agent.learn_from(build_dataset(), epochs=1).save(path)
            resumed = agents.Agent.load(path, env=sa_rl.envs.SpacesOnly(4, 3))
        else:
            agent.learn(SAVED_STEP_COUNT).save(path)
            resumed = agents.Agent.load(path).learn(RESUME_STEP_COUNT)
        descriptions[name] = describe_agent(agent)
        weights |= {f"{name}/saved": agent.all_weights, f"{name}/resumed": resumed.all_weights}
    (output_directory / "agents.json").write_text(json.dumps(descriptions, indent=1) + "\n")
    np.savez_compressed(output_directory / "weights.npz", **weights)


def write_models(output_directory):
    lake = sa_rl.FiniteMDP.from_env(gymnasium.make("FrozenLake-v1"))
    for name, model in {"pump": build_pump(), "lake": lake}.items():
        for suffix in ("npz", "csv"):
            model.save(output_directory / "models" / f"{name}.{suffix}")


def write_experiment(output_directory):
    comparison = sa_rl.compare(
        {"TD": {"agent": "NStepTD", "grid": {"n": [1, 3]}}},
        total_timesteps=1000,
        environments=["FrozenLake-v1"],
        tensorboard_log=output_directory / "scratch",
        **COMMON,
    )
    ignored = shutil.ignore_patterns("figures", "events.*", "*.lock", ".lock")
    shutil.copytree(comparison.folder, output_directory / "experiment", ignore=ignored)
    shutil.rmtree(output_directory / "scratch")


if __name__ == "__main__":
    for write in write_models, write_agents, write_experiment:
        write(Path(sys.argv[1]))
