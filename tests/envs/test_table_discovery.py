"""A transition table is used only where it describes `step` and `reset`."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.toy_text import BlackjackEnv, FrozenLakeEnv
from gymnasium.spaces import Discrete

import sa_rl
from sa_rl import FiniteMDP
from sa_rl.agents import QLearning
from sa_rl.envs import MDPEnv
from sa_rl.envs.adapters.discovery import TableRules
from sa_rl.envs.adapters.environment import open_environment


def scale_reward(result):
    observation, reward, *rest = result
    return observation, 20 * reward, *rest


class ScaledLake(FrozenLakeEnv):
    def step(self, action):
        return scale_reward(super().step(action))


class Corridor(gym.Env):
    """Moves right from `start`, and pays 1 on reaching `goal`. Both are reset options."""

    observation_space, action_space = Discrete(5), Discrete(1)

    def __init__(self):
        self.initial_state_distrib = np.eye(5)[0]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = options.pop("start"), options.pop("goal")
        self.P = {s: {0: [(1.0, *self.compute_outcome(s))]} for s in range(self.goal)}
        return self.state, {}

    def compute_outcome(self, state):
        return state + 1, float(state + 1 == self.goal), state + 1 == self.goal

    def step(self, action):
        self.state, reward, terminated = self.compute_outcome(self.state)
        return self.state, reward, terminated, False, {}


class Coin(gym.Env):
    """Starts in state 1 with probability 0.75, and pays the state. It has no table."""

    observation_space, action_space = Discrete(2), Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.random() < 0.75)
        return self.state, {}

    def step(self, action):
        return self.state, float(self.state), True, False, {}


def create_coin_table(scale=1.0):
    return {state: {0: [(1.0, state, scale * state, True)]} for state in range(2)}


def create_large_lake(env_class=FrozenLakeEnv):
    """Random steps almost never reach this goal, so the spot check misses its reward."""
    return env_class(map_name="8x8", is_slippery=False)


def patch_step(env):
    original = env.step
    env.step = functools.wraps(original)(lambda action: scale_reward(original(action)))
    return env


def wrap_with_inner_table(env):
    wrapper = gym.wrappers.TransformReward(env, lambda reward: 20 * reward)
    wrapper.P = env.unwrapped.P
    return wrapper


@pytest.mark.parametrize(
    "create_env",
    [
        lambda: create_large_lake(ScaledLake),
        lambda: patch_step(create_large_lake()),
        lambda: patch_step(gym.wrappers.TimeLimit(create_large_lake(), 100)),
        lambda: wrap_with_inner_table(create_large_lake()),
    ],
)
def test_replaced_step_discards_inherited_table(create_env):
    environment = open_environment(create_env())
    assert environment.model is None
    assert environment.is_live
    assert not environment.samples_from_table


def test_step_patched_on_stock_class_discards_table(monkeypatch):
    original = FrozenLakeEnv.step
    patched = functools.wraps(original)(lambda env, action: scale_reward(original(env, action)))
    monkeypatch.setattr(FrozenLakeEnv, "step", patched)
    assert open_environment(create_large_lake()).model is None


def test_overridden_step_of_user_class_keeps_only_a_redefined_table():
    class TabularCoin(Coin):
        def __init__(self):
            self.P, self.isd = create_coin_table(), [0.25, 0.75]

    class Inheriting(TabularCoin):
        def step(self, action):
            return super().step(action)

    class Redefining(TabularCoin):
        def __init__(self):
            super().__init__()
            self.P = create_coin_table(20)

        def step(self, action):
            return scale_reward(super().step(action))

    assert "Inheriting.step" in open_environment(Inheriting).live_reason
    assert open_environment(Redefining).samples_from_table
    assert sa_rl.solve(Redefining, 0.9).start_value == pytest.approx(15)


def test_agent_learns_reward_of_overridden_step():
    with pytest.warns(UserWarning, match="ScaledLake.step"):
        agent = QLearning(ScaledLake(desc=["SG"], is_slippery=False), gamma=0.9, seed=0)
    assert agent.learn(2000).values[0, 2] == pytest.approx(20, abs=0.1)


def test_agent_saved_under_legacy_table_rules_resumes_on_its_model(tmp_path):
    env = create_large_lake(ScaledLake)
    agent = QLearning(open_environment(env, table_rules=TableRules(legacy=True)), gamma=0.9, seed=0)
    agent.learn(100).save(tmp_path / "agent.npz")
    loaded = QLearning.load(tmp_path / "agent.npz", env=env)
    assert loaded.environment.samples_from_table
    np.testing.assert_array_equal(loaded.learn(10**5).values, agent.learn(10**5).values)


def test_overridden_reset_is_stepped_live_from_its_start_state():
    class LateStart(FrozenLakeEnv):
        def reset(self, **kwargs):
            super().reset(**kwargs)
            self.s = 14
            return 14, {}

    environment = open_environment(LateStart(is_slippery=False))
    assert "LateStart.reset" in environment.live_reason
    assert sa_rl.solve(environment, 0.9).start_value == pytest.approx(1)


def test_samples_from_table_is_false_for_a_model():
    assert open_environment("FrozenLake-v1").samples_from_table
    assert not open_environment(FiniteMDP.from_env("FrozenLake-v1")).samples_from_table
    assert not open_environment(MDPEnv(sa_rl.envs.forest())).samples_from_table


def test_table_edited_after_discovery_raises_value_error():
    env = gym.make("FrozenLake-v1")
    agent = QLearning(env, gamma=0.9, seed=0).learn(10)
    env.unwrapped.P[14][2] = [(1.0, 15, 20.0, True)]
    with pytest.raises(ValueError, match="modified after its table P was read: in state 14"):
        agent.learn(10)


def test_step_patched_after_discovery_raises_value_error():
    env = create_large_lake()
    environment = open_environment(env)
    patch_step(env)
    with pytest.raises(ValueError, match="step assigned to the FrozenLakeEnv instance"):
        environment.validate_table_unchanged()


def test_table_and_isd_on_wrapper_give_exact_model():
    wrapper = gym.wrappers.TransformReward(Coin(), lambda reward: 2 * reward)
    wrapper.P, wrapper.isd = create_coin_table(2), np.array([0.25, 0.75])
    environment = open_environment(gym.wrappers.TimeLimit(wrapper, 7))
    assert environment.samples_from_table
    assert environment.model.time_limit == 7
    assert sa_rl.solve(environment, 0.9).start_value == pytest.approx(1.5)
    wrapper.P = create_coin_table(3)
    assert "disagrees with step" in open_environment(wrapper).live_reason


def test_table_on_neutral_wrapper_does_not_replace_the_table_that_step_reads():
    env = gym.make("FrozenLake-v1")
    env.P = FrozenLakeEnv(is_slippery=False).P
    assert sa_rl.solve(env, 0.99).start_value == pytest.approx(0.542026, abs=1e-6)


def test_bare_table_has_reference_value():
    table = FrozenLakeEnv().P
    assert sa_rl.solve(table, 0.99).v[0] == pytest.approx(0.542026, abs=1e-6)
    model = FiniteMDP.from_env(table, start=0, time_limit=100)
    assert sa_rl.solve(model, 0.99).start_value == pytest.approx(0.542026, abs=1e-6)
    assert QLearning(table, gamma=0.9).source == "model"


def test_bare_table_keeps_labels():
    table = {"low": {"wait": [(1.0, "high", 0, False)]}, "high": {"sell": [(1.0, "end", 2, True)]}}
    model = FiniteMDP.from_env(table, start="low")
    assert list(model.state_labels) == ["low", "high", "end"]
    assert sa_rl.solve(model, 0.5).start_value == pytest.approx(1)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({}, {}, "no outcomes"),
        ({"id": 3}, {}, r"P\[state\]\[action\] lists"),
        ({0: {0: [(1.0, 0, 0.0)]}}, {}, r"P\[state\]\[action\] lists"),
        (create_coin_table(), {"start": 5}, "start names the state 5"),
    ],
)
def test_invalid_bare_table_raises_value_error(table, options, message):
    with pytest.raises(ValueError, match=message):
        FiniteMDP.from_env(table, **options)


def test_reset_options_determine_start_and_table():
    options = {"start": 1, "goal": 4}
    for action_mask in None, False:
        model = FiniteMDP.from_env(Corridor, action_mask=action_mask, reset_options=options)
        assert sa_rl.solve(model, 0.5).start_value == pytest.approx(0.25)
    assert sa_rl.check_mdp(Corridor, steps=200, reset_options=options).ok
    estimate = sa_rl.estimate_mdp(Corridor, 200, reset_options=options)
    assert sa_rl.solve(estimate, 0.5).start_value == pytest.approx(0.25)
    assert options == {"start": 1, "goal": 4}


def test_reset_options_apply_to_every_instance_after_reopening():
    environment = open_environment(Corridor, reset_options={"start": 2, "goal": 3})
    for env in open_environment(environment, action_mask=False).create_instances(2):
        assert [env.reset()[0], env.reset(seed=1)[0]] == [2, 2]
    with pytest.raises(TypeError, match="reset_options must be"):
        open_environment(Corridor, reset_options=[2, 3])


@pytest.mark.parametrize(
    ("env_id", "options", "remedy"),
    [
        ("Blackjack-v1", {}, "sab=False"),
        ("Blackjack-v1", {"sab": False, "natural": True}, "natural=False"),
        ("Blackjack-v1", {"sab": False}, None),
        ("Taxi-v4", {"fickle_passenger": True}, "fickle_passenger=False"),
        ("Taxi-v4", {}, None),
    ],
)
def test_hidden_state_reason_names_the_option(env_id, options, remedy):
    reason = open_environment(env_id, **options).hidden_state_reason
    assert reason is None if remedy is None else remedy in reason


@pytest.mark.parametrize("options", [{"sab": True}, {"natural": True}, {}])
def test_hidden_state_reason_matches_blackjack_rewards(options):
    env, rewards = BlackjackEnv(**options), set()
    for hand in [1, 10], [1, 5, 5]:  # Both are observed as 21 with a usable ace.
        total_reward = 0
        for dealer_hand in [10, 10], [10, 5, 6]:
            env.reset(seed=0)
            env.player, env.dealer = list(hand), dealer_hand
            total_reward += env.step(0)[1]
        rewards.add(total_reward)
    assert (len(rewards) > 1) == (open_environment(env).hidden_state_reason is not None)


def test_legacy_gym_objects_raise_type_error_with_remedy():
    legacy_class = type("MyEnv", (type("Env", (), {"__module__": "gym.core"}),), {})
    for spec in legacy_class, legacy_class():
        with pytest.raises(TypeError, match=r"legacy gym package.*shimmy"):
            open_environment(spec)
    env = Coin()
    env.action_space = type("Discrete", (), {"__module__": "gym.spaces.discrete"})()
    with pytest.raises(TypeError, match=r"legacy gym package.*gymnasium\.spaces"):
        open_environment(env)
