"""Training reaches known values, for each source of samples."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from toy_envs import (
    OneState,
    Shifted,
    Simulator,
    build_negative_reward_mdp,
    build_single_state_mdp,
    draw_random_policy,
)

import sa_rl
from sa_rl import agents
from sa_rl.agents import NStepTD, QLearning, Retrace, TDLambda

GARNET = sa_rl.envs.garnet(10, 4, 3, seed=1)


@pytest.mark.parametrize(
    ("name", "start_value", "steps"),
    [
        ("FrozenLake-v1", 0.542026, 2e8),
        ("CliffWalking-v1", -12.247898, 2e7),
        ("Taxi-v4", 6.327464, 3e7),
    ],
)
def test_default_q_learning_reaches_the_reference_values(name, start_value, steps):
    agent = QLearning(name, seed=0).learn(steps)
    assert agent.source == "model"
    assert agent.model.start @ agent.values.max(axis=1) == pytest.approx(start_value, abs=0.005)
    assert sa_rl.evaluate(agent.model, agent.policy, 0.99).start_value == pytest.approx(
        start_value, abs=1e-5
    )


def test_undiscounted_q_learning_finds_the_shortest_path():
    agent = QLearning("CliffWalking-v1", gamma=1, seed=0).learn(2e7)
    assert agent.values[36].max() == pytest.approx(-13, abs=1e-3)


@pytest.mark.parametrize("behavior", [None, sa_rl.EpsilonGreedy(0.5)])
def test_model_and_live_environment_agree_in_distribution(behavior):
    settings = {"gamma": 0.9, "seed": 0, "stepsize": 0.1, "behavior": behavior, "initial": 0.5}
    short = partial(gym.make, "FrozenLake-v1", max_episode_steps=6)
    model = QLearning(short, n_runs=2000, **settings).learn(1500)
    create_wrapped_env = lambda: gym.wrappers.RecordEpisodeStatistics(short())  # noqa: E731
    with pytest.warns(UserWarning, match="RecordEpisodeStatistics"):
        live = QLearning(create_wrapped_env, n_runs=60, **settings).learn(1500)
    assert (model.source, live.source) == ("model", "live")
    for sampled, stepped in [
        (model.all_values[:, :3], live.all_values[:, :3]),
        (model.episodes, live.episodes),
    ]:
        standard_error = sampled.std(axis=0) / np.sqrt(60)
        assert np.all(np.abs(sampled.mean(axis=0) - stepped.mean(axis=0)) < 4.5 * standard_error)


@pytest.mark.parametrize("agent_class", [QLearning, TDLambda, NStepTD])
def test_truncation_bootstraps_and_termination_does_not(agent_class):
    for env, expected in [
        (build_single_state_mdp(time_limit=10), 10),
        (gym.wrappers.TimeLimit(OneState(), 10), 10),
        (OneState(terminated=True, truncated=True), 1),
    ]:
        agent = agent_class(env, gamma=0.9, stepsize=0.1).learn(5000)
        assert agent.values.item() == pytest.approx(expected)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("behavior", [None, sa_rl.EpsilonGreedy(0.5)])
def test_no_illegal_action_is_taken_valued_or_predicted(live, behavior):
    env = Simulator(build_negative_reward_mdp()) if live else build_negative_reward_mdp()
    agent = QLearning(env, gamma=0.9, stepsize=0.5, behavior=behavior).learn(2000)
    np.testing.assert_allclose(agent.values, [[-np.inf, -10, -np.inf, -np.inf]])
    assert agent.predict(0)[0] == agent.policy[0] == 1


@pytest.mark.parametrize(
    ("space", "observations"),
    [
        (spaces.Discrete(3, start=-1), [-1, 0, 1]),
        (
            spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Discrete(2)]),
            [(-1, 1), (0, 0), (1, 1)],
        ),
        (spaces.MultiDiscrete([2, 3]), list(np.array([[1, 0], [0, 1], [1, 2]]))),
        (
            spaces.Dict(x=spaces.MultiBinary(2)),
            [{"x": x} for x in np.int8([[0, 1], [1, 0], [1, 1]])],
        ),
    ],
)
def test_predict_uses_the_environment_spaces(space, observations):
    agent = QLearning(Shifted(space, observations), gamma=0.5, seed=0).learn(2000)
    assert [agent.predict(observation)[0] for observation in observations] == [-1, 0, 1]
    assert agent.predict(observations)[0].tolist() == [-1, 0, 1]


def test_wrapped_environment_is_stepped_instead_of_its_table():
    env = gym.make("FrozenLake-v1", is_slippery=False)
    with pytest.warns(UserWarning, match="TransformReward"):
        agent = QLearning(gym.wrappers.TransformReward(env, lambda r: 5 * r), gamma=0.9, seed=0)
    assert agent.learn(40_000).values[0].max() == pytest.approx(5 * 0.9**5, abs=0.05)


def test_blackjack_learns_when_to_stick():
    agent = QLearning("Blackjack-v1", gamma=1, seed=0).learn(30_000)
    assert (agent.predict((20, 10, 0))[0], agent.predict((11, 10, 0))[0]) == (0, 1)


def test_until_certified_brackets_the_exact_values_without_a_model():
    mdp = sa_rl.envs.garnet(3, 4, 2, seed=2)
    agent = QLearning(Simulator(mdp), gamma=0.5, reward_range=(0, 1), seed=0)
    certificate, exact = agent.learn(until_certified=0.05).certify(), sa_rl.solve(mdp, 0.5).q
    assert agent.model is None
    assert np.abs(agent.values - exact).max() <= certificate.error <= 0.05
    assert np.all((certificate.lower <= exact) & (exact <= certificate.upper))


@pytest.mark.parametrize(
    ("agent_class", "settings", "expected"),
    [(NStepTD, {"n": 4}, 0.27), (TDLambda, {"lam": 0.8}, 0.26)],
)
def test_random_walk_errors_match_the_textbook(agent_class, settings, expected):
    walk = sa_rl.envs.random_walk(19)
    agent = agent_class(walk, gamma=1, stepsize=0.3, n_runs=500, seed=0, **settings)
    errors = [agent.learn(episodes=1).errors("rms") for _ in range(10)]
    assert agent.episodes.tolist() == [10] * 500
    assert np.mean(errors) == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize("critic", ["Retrace", "TDLambda"])
def test_actor_critic_finds_an_optimal_policy(critic):
    agent = agents.NaturalActorCritic(GARNET, gamma=0.9, critic=critic, seed=0).learn(3e6)
    best = sa_rl.solve(GARNET, 0.9).v
    assert np.max(best - sa_rl.evaluate(GARNET, agent.policy, 0.9).v) < 0.02
    assert "two time scales" in agent.bounds()["lyapunov"].reason


def test_double_q_learning_converges_without_the_upward_bias():
    # Four actions of mean 0 follow the start, so any optimism about the start is the maximum's.
    columns = [(0, a, 1, 1, 0, False) for a in range(4)]
    columns += [(1, a, 0.5, 0, r, True) for a in range(4) for r in (-1, 1)]
    mdp = sa_rl.FiniteMDP.from_outcomes(*zip(*columns, strict=True), start=0)
    single, double = (
        agent_class(mdp, gamma=0.9, stepsize=0.1, n_runs=500, seed=0)
        .learn(5000)
        .all_values[:, 0]
        .mean()
        for agent_class in (QLearning, agents.DoubleQLearning)
    )
    assert single > 0.15
    assert abs(double) < 0.02
    assert agents.DoubleQLearning(GARNET, gamma=0.9, seed=0).learn(2e6).errors()[0] < 0.03


def test_polyak_average_removes_the_noise_of_a_constant_stepsize():
    settings = {"gamma": 0.9, "stepsize": 0.05, "n_runs": 8, "seed": 0}
    last, averaged = (NStepTD(GARNET, polyak=p, **settings).learn(4e6) for p in (False, True))
    assert averaged.errors().mean() < last.errors().mean() / 5


def test_off_policy_prediction_allows_an_adaptive_behavior():
    policy = draw_random_policy(GARNET)
    agent = Retrace(GARNET, gamma=0.9, policy=policy, behavior=sa_rl.EpsilonGreedy(0.5), seed=0)
    exact = sa_rl.evaluate(GARNET, policy, 0.9).q
    assert np.abs(agent.learn(3e6).values - exact).max() < 0.03


def test_tile_coding_solves_mountain_car():
    features, behavior = sa_rl.TileCoding(), sa_rl.EpsilonGreedy(0.0)
    agent = agents.SARSA("MountainCar-v0", features=features, behavior=behavior, seed=0)
    agent.learn(60_000)
    env, steps, ended = gym.make("MountainCar-v0", max_episode_steps=400), 0, (False, False)
    observation, _ = env.reset(seed=0)
    while not any(ended):
        observation, _, *ended, _ = env.step(agent.predict(observation)[0])
        steps += 1
    assert steps < 200
    assert agent.value_of(np.tile(observation, (5, 1))).shape == (5, 3)


def test_feature_function_on_a_box_evaluates_a_policy():
    class Drift(gym.Env):
        """The observation is redrawn at each step, and paid as the reward."""

        observation_space, action_space = spaces.Box(0, 1, (1,), float), spaces.Discrete(1)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.x = self.np_random.random(1)
            return self.x, {}

        def step(self, action):
            reward = self.x[0]
            return self.reset()[0], reward, False, False, {}

    agent = NStepTD(Drift, gamma=0.5, features=lambda x: [1, x[0]], n_runs=2, seed=0).learn(20_000)
    np.testing.assert_allclose(agent.all_weights, [[0.5, 1]] * 2, atol=0.06)


def test_equivalent_feature_formats_give_equal_weights():
    from scipy import sparse

    groups = np.arange(10) // 2
    matrix = np.eye(5)[groups]
    forms = matrix, sparse.coo_matrix(matrix), lambda s: matrix[s], sa_rl.StateAggregation(5)
    weights = [NStepTD(GARNET, features=form, seed=0).learn(1000).weights for form in forms]
    assert all(np.array_equal(each, weights[0]) for each in weights)
    table = QLearning(GARNET, stepsize=0.1, seed=0).learn(1000)
    linear = QLearning(GARNET, stepsize=0.1, seed=0, features=np.eye(10), stable=False).learn(1000)
    np.testing.assert_allclose(linear.values, table.values, atol=1e-12)


def test_every_bound_but_the_instance_bound_applies_to_synchronous_sampling():
    agent = QLearning(GARNET, gamma=0.5, sampling="synchronous", n_runs=8, seed=0).learn(4e6)
    bounds = agent.bounds()
    assert 'sampling="trajectory"' in bounds.pop("instance").reason
    for bound in bounds.values():
        assert bound.applies
        assert agent.errors().max() < bound.value < 1
