"""Try to falsify the instance bound on small models where it is nearly tight.

For each agent and model, this prints the fraction of runs whose error exceeds the bound, which
must be at most delta, and the ratio of the bound to the quantile of the error that it bounds. It
exits with status 1 if a fraction exceeds delta. The small discount factor makes the remainder terms
small early, so that the bounds of the multi-step methods are tight too.

    python experiments/instance_coverage.py [run_count] [step_count]
"""

import sys
from collections.abc import Callable
from functools import partial

import numpy as np

import sa_rl
from sa_rl import agents

GAMMA = 0.2
DELTA = 0.5
_ACTION_COUNT = 4
_FEATURES = np.array([[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.6, 0.6, 0.0]])
_POLICY = np.array([0.28, 0.26, 0.24, 0.22])


def build_models() -> dict[str, sa_rl.FiniteMDP]:
    """Return models with three states, each of which stresses one part of the proof."""
    rng, shape = np.random.default_rng(0), (3, _ACTION_COUNT, 3)
    rewards, mixing = rng.normal(size=shape), rng.dirichlet(np.full(3, 4.0), shape[:2])

    def build_model(
        transitions: np.ndarray, rewards: np.ndarray, **options: int
    ) -> sa_rl.FiniteMDP:
        by_pair = transitions if transitions.ndim == 3 else transitions[:, None]
        arrays = (np.broadcast_to(array, shape).copy() for array in (by_pair, rewards))
        return sa_rl.FiniteMDP.from_arrays(*arrays, "sas", start=[1, 0, 0], **options)

    periodic = np.array([[0, 0.5, 0.5], [1, 0, 0], [1, 0, 0]])
    rare = np.array([[0.499, 0.5, 0.001], [0.3, 0.2, 0.5], [0.4, 0.3, 0.3]])
    rare_rewards = np.zeros(shape)
    rare_rewards[0, :, 2] = 100.0
    return {
        "periodic": build_model(periodic, rewards),
        "slowly mixing": build_model(0.9 * np.eye(3) + 0.1 / 3, rewards),
        "ties": build_model(mixing[:, 0], rewards[:, :1]),
        "rare large reward": build_model(rare, rare_rewards),
        "time limit": build_model(mixing, rewards, time_limit=5),
    }


AGENTS: dict[str, Callable[..., agents.Agent]] = {
    "TD(0)": agents.NStepTD,
    "Q-learning": agents.QLearning,
    "3-step TD": partial(agents.NStepTD, n=3),
    "TD(0.5)": partial(agents.TDLambda, lam=0.5),
    "2-step Retrace": partial(agents.Retrace, n=2, policy=np.tile(_POLICY, (3, 1))),
    "robust Q-learning": partial(agents.RobustQLearning, uncertainty=sa_rl.Contamination(0.2)),
    "linear TD(0)": partial(agents.NStepTD, features=_FEATURES),
    "federated TD(0)": lambda model, **options: agents.Federated(
        agents.NStepTD(model, **options), 2, sync_every=10
    ),
}


def main(run_count: int = 25, step_count: int = 3_000_000) -> int:
    """Print one line for each agent and model, and return the exit status."""
    max_failure_rate = 0.0
    for agent_name, create_agent in AGENTS.items():
        for seed, (model_name, model) in enumerate(build_models().items()):
            agent = create_agent(model, gamma=GAMMA, n_runs=run_count, certified_runs=0, seed=seed)
            errors = agent.learn(step_count, progress_bar=False).errors()
            bound = agent.bounds(step_count, DELTA)["instance"].value
            failure_rate, ratio = np.mean(errors > bound), bound / np.quantile(errors, 1 - DELTA)
            max_failure_rate = max(max_failure_rate, failure_rate)
            print(
                f"{agent_name:19}{model_name:19}failure rate {failure_rate:.3f}, ratio {ratio:.1f}",
                flush=True,
            )
    return int(max_failure_rate > DELTA)


if __name__ == "__main__":
    sys.exit(main(*(int(float(argument)) for argument in sys.argv[1:])))
