"""Our agents against Stable-Baselines3's DQN and PPO on Taxi-v4, in samples and in time.

It needs the sb3 extra. Configurations run one at a time on one core, so that their times compare.
"""

import warnings

import gymnasium as gym
import numpy as np
from reproduction import add_legend_entry, create_panels, run_experiment

import sa_rl
from sa_rl.agents import ExpectedSARSA, QLearning
from sa_rl.tracking import tags
from sa_rl.tracking.figures import COLORS

GAMMA, POINT_COUNT = 0.99, 40
RETURN_TOLERANCE = 1.0
"""A policy whose return is this close to the optimum counts as solving the task."""
BASELINES = {
    # Of three settings tried, this one, with no hidden layer, solved Taxi soonest.
    "DQN": {
        "agent": "DQN",
        "n_runs": 2,
        "policy_kwargs": {"net_arch": []},
        "learning_rate": 0.02,
        "batch_size": 128,
        "train_freq": 8,
        "target_update_interval": 250,
        "exploration_fraction": 0.3,
    },
    "PPO": {"agent": "PPO", "n_runs": 1},
}


def make_live_taxi():
    """Create Taxi with a wrapper that makes an agent call `step`, as the baselines do."""
    return gym.wrappers.RecordEpisodeStatistics(gym.make("Taxi-v4"))


def build_tabular_agents(n_runs):
    shared_settings = {
        "gamma": GAMMA,
        "behavior": sa_rl.EpsilonGreedy(0.1),
        "n_runs": n_runs,
        "seed": 0,
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is stepped live")
        agents = {
            "Q-learning": QLearning("Taxi-v4", threads=1, **shared_settings),
            "Expected SARSA": ExpectedSARSA("Taxi-v4", threads=1, **shared_settings),
            "Q-learning, calling step": QLearning(make_live_taxi, threads=1, **shared_settings),
        }
    for agent in agents.values():
        agent.variant().learn(100)  # Compilation is paid once, and is not training.
    return agents


def collect_data(total_timesteps=100_000, n_runs=4, baselines=BASELINES, point_count=POINT_COUNT):
    log_at = np.linspace(0, total_timesteps, point_count + 1)[1:].astype(int)
    options = {
        "total_timesteps": total_timesteps,
        "metric": tags.RETURN,
        "log_at": log_at,
        "jobs": 1,
    }
    results = {
        **sa_rl.compare(build_tabular_agents(n_runs), **options),
        **sa_rl.compare(baselines, environments="Taxi-v4", gamma=GAMMA, seed=0, **options),
    }
    return {
        "optimum": sa_rl.solve(sa_rl.FiniteMDP.from_env("Taxi-v4"), GAMMA).start_value,
        "learners": {
            label: {
                "samples": result.steps,
                "seconds": compute_seconds_per_run(result),
                "returns": result.runs(),
            }
            for label, result in results.items()
        },
    }


def compute_seconds_per_run(result):
    """Return the mean training time of a run, up to each measurement."""
    total_seconds = np.interp(result.steps, result.history[tags.STEP], result.history[tags.SECONDS])
    return total_seconds / len(result.runs())


def summarize_results(data):
    summary = {"optimal return": data["optimum"]}
    for label, learner in data["learners"].items():
        solved = learner["returns"] >= data["optimum"] - RETURN_TOLERANCE
        summary[f"minimum final return, {label}"] = learner["returns"][:, -1].min()
        summary[f"total seconds, {label}"] = learner["seconds"][-1]
        for unit in "samples", "seconds":
            costs = np.where(solved, learner[unit], np.inf).min(axis=1)
            summary[f"minimum {unit} to solve, {label}"] = costs.min()
            summary[f"maximum {unit} to solve, {label}"] = costs.max()
    return summary


def draw_figure(data):
    figure, (samples, time) = create_panels("in samples", "in time")
    for axes, unit, scale in (samples, "samples", 1000), (time, "seconds", 1):
        for (label, learner), color in zip(data["learners"].items(), COLORS, strict=False):
            axes.plot(learner[unit] / scale, learner["returns"].T, color=color, ls="-", lw=0.9)
            add_legend_entry(axes, label, color=color, ls="-")
        axes.axhline(data["optimum"], color="0.3", ls=":", lw=1, label="optimum")
        axes.set_ylim(-200, 20)
    samples.set(xlabel="thousands of samples", ylabel="exact return of the greedy policy")
    time.set(xscale="log", xlabel="training time of one run (s)")
    time.minorticks_off()
    entries = time.get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=3, fontsize=8, frameon=False)
    figure.set_figheight(3.8)
    return figure


if __name__ == "__main__":
    run_experiment("taxi", collect_data, summarize_results, draw_figure)
