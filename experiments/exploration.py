"""Print the table of docs/exploration.md: the loss of the policies learned with default settings.

Run `python experiments/exploration.py [NAME ...]`.
"""

import sys
from functools import partial

import numpy as np
from exploration_problems import (
    TablelessEnv,
    build_lead_time_inventory,
    build_queue,
    build_two_product_inventory,
)

import sa_rl
from sa_rl.agents import CertaintyEquivalence, QLearning
from sa_rl.envs import river_swim

RUN_COUNT = 3
# The function that builds each model, and its discount.
PROBLEMS = {
    "two-product inventory": (build_two_product_inventory, 0.9),
    "RiverSwim": (partial(river_swim, 25), 0.95),
    "lead-time inventory": (build_lead_time_inventory, 0.95),
    "queue": (build_queue, 0.99),
    "strong-current RiverSwim": (partial(river_swim, 25, 0.01, 1, 0.3, 0.15), 0.99),
}


def format_losses(model, gamma, agent):
    """Return the mean and the maximum over the runs of the start value lost, in percent."""
    optimum = sa_rl.solve(model, gamma).start_value
    values = np.array([sa_rl.evaluate(model, p, gamma).start_value for p in agent.all_policies])
    losses = np.maximum(100 * (optimum - values) / abs(optimum), 0)
    return f"{losses.mean():.2f}% ({losses.max():.2f}%)"


def print_losses(names):
    """Train with default settings on live environments, and with uniform actions on the models."""
    for name in names:
        build_model, gamma = PROBLEMS[name]
        model = build_model()
        settings = {"gamma": gamma, "n_runs": RUN_COUNT, "seed": 1}
        create_env = partial(TablelessEnv, model)
        agents = [
            CertaintyEquivalence(create_env, **settings).learn(200_000, log_at=[]),
            QLearning(create_env, **settings).learn(10**6, log_at=[]),
            QLearning(model, **settings).learn(10**6, log_at=[]),
        ]
        cells = [name, f"{model.n_states} × {model.n_actions}", str(gamma)]
        cells += [format_losses(model, gamma, agent) for agent in agents]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    print_losses(sys.argv[1:] or PROBLEMS)
