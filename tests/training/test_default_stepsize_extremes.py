"""Default stepsizes converge with long traces, long windows and large features."""

import numpy as np
import pytest
from toy_envs import draw_random_policy

import sa_rl
from sa_rl import agents

MODELS = {
    "garnet": lambda: sa_rl.envs.garnet(50, 4, 3, seed=0),
    "lake": lambda: sa_rl.FiniteMDP.from_env("FrozenLake-v1"),
    "taxi": lambda: sa_rl.FiniteMDP.from_env("Taxi-v4"),
}


@pytest.mark.parametrize("gamma", [0.9, 0.99])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("agent_class", "settings", "steps", "max_error_fraction"),
    [
        (agents.TDLambda, {"lam": 0.99}, 3e6, 0.1),
        (agents.TDLambda, {"lam": 0.99, "features": "large"}, 3e6, 0.1),
        (agents.Retrace, {"n": 8}, 5e6, 0.1),
        (agents.ImportanceSampling, {"n": 8}, 2e7, 0.5),
    ],
)
def test_default_stepsize_removes_most_of_the_initial_error(
    agent_class, settings, steps, max_error_fraction, model, gamma
):
    mdp = MODELS[model]()
    if "features" in settings:
        features = 100 * np.random.default_rng(0).normal(size=(mdp.n_states, 4))
        features[:, 0] = 100
        settings = settings | {"features": features}
    agent = agent_class(mdp, gamma=gamma, policy=draw_random_policy(mdp), seed=0, **settings)
    initial_error = agent.errors("rms")[0]
    assert agent.learn(steps).errors("rms")[0] < max_error_fraction * initial_error
