"""The behavior policies must take every action that the evaluated policy takes."""

import numpy as np
import pytest
from toy_envs import Simulator

import sa_rl
from sa_rl.agents import Retrace


def get_behavior_probabilities(observation):
    return [0, 0.5, 0.5] if observation[1] > 0.01 else [1 / 3] * 3


def get_action_mask(observation):
    return np.greater(get_behavior_probabilities(observation), 0)


class PushLeft:
    def predict(self, observation):
        return 0


def index_observation(agent, speed):
    """Index an observation as a live step would, without compiling an update."""
    agent.resolved.indexer.create_observe_function(0, None)(np.array([-0.5, speed]), {}, False)


@pytest.mark.parametrize(
    "settings",
    [
        {"policy": [1, 0, 0]},
        {"policy": PushLeft()},
        {},
        {"action_mask": lambda observation: [1, 1, 0], "behavior": lambda x: np.eye(3)[1]},
    ],
)
def test_box_behavior_must_cover_the_policy_at_each_observation(settings):
    settings = {"behavior": get_behavior_probabilities, "features": lambda x: x} | settings
    agent = Retrace("MountainCar-v0", **settings)
    if "action_mask" not in settings:
        index_observation(agent, 0.0)
    with pytest.raises(ValueError, match=r"action 0 at the observation .*0\.02.*never does"):
        index_observation(agent, 0.02)


def test_box_coverage_ignores_illegal_actions_and_is_joint_for_one_step():
    def build_retrace(**settings):
        return Retrace("MountainCar-v0", features=lambda x: x, **settings)

    index_observation(
        build_retrace(behavior=get_behavior_probabilities, action_mask=get_action_mask), 0.02
    )
    index_observation(sa_rl.Federated(build_retrace(n=1), behaviors=np.eye(3).tolist()), 0.0)
    for n, behaviors in (1, np.eye(3)[:2]), (2, np.eye(3)):
        with pytest.raises(ValueError, match="never does"):
            index_observation(
                sa_rl.Federated(build_retrace(n=n), behaviors=behaviors.tolist()), 0.0
            )


def test_live_mask_coverage_ignores_illegal_actions():
    model, legal = sa_rl.envs.garnet(6, 2, 3, seed=0), np.array([[1, 1], [0, 1], [1, 0]] * 2, bool)
    behavior = legal * [0.25, 0.75] / (legal @ [[0.25], [0.75]])

    def build_retrace(masks):
        settings = {"gamma": 0.9, "stepsize": 0.1, "seed": 0}
        return Retrace(Simulator(model), behavior=behavior, action_mask=masks, **settings)

    array_agent, function_agent = build_retrace(legal), build_retrace(lambda state: legal[state])
    assert np.array_equal(function_agent.learn(2000).values, array_agent.learn(2000).values)
    behavior[3] = [0, 1]
    uncovered = build_retrace(lambda state: legal[state])
    for _ in range(2):
        with pytest.raises(ValueError, match=r"action 0 at the observation 3.*never does"):
            uncovered.learn(2000)


def test_one_step_federation_must_cover_the_policy_jointly(tmp_path):
    agent = Retrace(sa_rl.envs.garnet(6, 3, 3, seed=0), n=1, gamma=0.9)
    only = [np.full(6, action) for action in range(3)]
    assert sa_rl.Federated(agent, behaviors=only).learn(100).num_timesteps == 100
    sa_rl.Federated(agent, behaviors=only[:2]).save(tmp_path / "federation.npz")
    federation = sa_rl.Federated.load(
        tmp_path / "federation.npz"
    )  # Release 0.2.0 trained and saved such federations.
    with pytest.raises(ValueError, match=r"action 2.*never does"):
        federation.learn(100)
