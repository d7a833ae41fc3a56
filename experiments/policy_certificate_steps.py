"""Count the steps until a live agent certifies a suboptimality below 10% of the optimum.

Each model is hidden behind a `SimulatorEnv`, so the agent knows only the two declared ranges.
Run `python experiments/policy_certificate_steps.py [NAME ...]`.
"""

import sys
import time

import numpy as np
from exploration_problems import build_two_product_inventory
from gymnasium.spaces import Discrete
from gymnasium.wrappers import TimeLimit

import sa_rl
from sa_rl.agents import CertaintyEquivalence

MAX_STEPS = 3 * 10**8


def step(state, action, rng, params):
    action_count, offsets, probability, next_state, reward, terminated, _ = params
    pair = state * action_count + action
    outcome, remainder = offsets[pair], rng.random()
    while outcome + 1 < offsets[pair + 1] and remainder >= probability[outcome]:
        remainder -= probability[outcome]
        outcome += 1
    return next_state[outcome], reward[outcome], terminated[outcome]


def reset(rng, params):
    return np.searchsorted(params[6], rng.random(), side="right")


def hide_model(model, time_limit):
    """Return a simulator of `model` that has no transition table."""
    columns = model.offsets, model.probability, model.next_state, model.reward, model.terminated
    params = model.n_actions, *columns, np.cumsum(model.start)[:-1]
    spaces = Discrete(model.n_states), Discrete(model.n_actions)
    return TimeLimit(sa_rl.envs.SimulatorEnv(step, reset, *spaces, params), time_limit)


def load_model(name):
    return lambda: sa_rl.FiniteMDP.from_env(name)


def build_river(state_count):
    return lambda: sa_rl.envs.river_swim(state_count, small_reward=0.05, large_reward=1.0)


# The model, the time limit and the settings of each problem.
PROBLEMS = {
    "FrozenLake-v1": (load_model("FrozenLake-v1"), 100, {"gamma": 0.99, "value_range": (0, 1)}),
    "FrozenLake-horizon": (
        load_model("FrozenLake-v1"),
        100,
        {"gamma": 1, "horizon": 100, "value_range": (0, 1)},
    ),
    "FrozenLake8x8-v1": (
        load_model("FrozenLake8x8-v1"),
        200,
        {"gamma": 0.99, "value_range": (0, 1)},
    ),
    "Taxi-v4": (load_model("Taxi-v4"), 200, {"gamma": 0.95, "value_range": (-200, 20)}),
    "RiverSwim-20": (build_river(20), 100, {"gamma": 0.9, "continuing": True}),
    "RiverSwim-25": (build_river(25), 500, {"gamma": 0.99, "continuing": True}),
    "inventory": (build_two_product_inventory, 50, {"gamma": 0.9, "continuing": True}),
}


def measure_steps(name):
    build_model, time_limit, settings = PROBLEMS[name]
    model, planning = (
        build_model(),
        {"gamma": settings["gamma"], "horizon": settings.get("horizon")},
    )
    optimum = sa_rl.solve(model, **planning).start_value
    env, start_time = hide_model(model, time_limit), time.process_time()
    agent = CertaintyEquivalence(env, reward_range=model.reward_range, seed=0, **settings)
    certificate = agent.learn(MAX_STEPS, until_suboptimality=0.1 * optimum).certify_policy()
    value = sa_rl.evaluate(model, certificate.policy, **planning).start_value
    print(
        f"{name}: {agent.num_timesteps:.2g} steps, {time.process_time() - start_time:.0f} s; "
        f"lower bound {certificate.value_lower_bound:.4g}, value {value:.4g}, optimum "
        f"{optimum:.4g}, upper bound {certificate.optimal_value_upper_bound:.4g}, suboptimality "
        f"bound {certificate.suboptimality_bound:.3g}",
        flush=True,
    )


if __name__ == "__main__":
    for problem_name in sys.argv[1:] or PROBLEMS:
        measure_steps(problem_name)
