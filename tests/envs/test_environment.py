"""Opening an environment: its table, masks and spaces, and `check_mdp` and `estimate_mdp`."""

import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.utils.env_checker import check_env

from sa_rl import FiniteMDP, check_mdp, envs, estimate_mdp, solve
from sa_rl.envs.adapters.environment import open_environment

EXAMPLES = Path(__file__).parents[2] / "envs"


class Ring(gym.Env):
    """Positions 1 to 4. By the table, action 0 stays and action 1 advances with probability 0.8."""

    def __init__(
        self, move_probability=0.8, move_reward=1.0, time_limit=None, mask=None, random_start=False
    ):
        self.observation_space, self.action_space = spaces.Discrete(4, start=1), spaces.Discrete(2)
        self.move_probability, self.move_reward, self.time_limit = (
            move_probability,
            move_reward,
            time_limit,
        )
        self.mask, self.random_start = mask, random_start
        self.P = {
            position: {
                0: [(1, position, 0, False)],
                1: [(0.8, position % 4 + 1, 1, False), (0.2, position, 0, False)],
            }
            for position in range(1, 5)
        }

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.step_count = (
            int(self.np_random.integers(1, 5)) if self.random_start else 2,
            0,
        )
        return self.position, self._build_info()

    def step(self, action):
        has_moved = action == 1 and self.np_random.random() < self.move_probability
        self.position, self.step_count = (
            self.position % 4 + 1 if has_moved else self.position,
            self.step_count + 1,
        )
        return (
            self.position,
            self.move_reward * has_moved,
            False,
            self.step_count == self.time_limit,
            self._build_info(),
        )

    def _build_info(self):
        return {"action_mask": self.mask(self.position)} if self.mask else {}


def get_position_mask(position):
    return np.array([position != 3, True], dtype=np.int8)


@pytest.mark.parametrize(
    ("env_id", "options", "value", "reachable_count", "time_limit"),
    [
        ("FrozenLake-v1", {}, 0.542026, 11, 100),
        ("FrozenLake8x8-v1", {}, 0.414640, 53, 200),
        ("CliffWalking-v1", {}, -12.247898, 37, None),
        ("CliffWalkingSlippery-v1", {"max_episode_steps": 9}, -46.352672, 37, 9),
        ("Taxi-v4", {}, 6.327464, 400, 200),
        ("Taxi-v4", {"is_rainy": True}, 2.247629, 400, 200),
    ],
)
def test_toy_text_tables_give_reference_values(env_id, options, value, reachable_count, time_limit):
    mdp = FiniteMDP.from_env(gym.make(env_id, **options))
    assert mdp.start @ solve(mdp, 0.99).v == pytest.approx(value, abs=1e-6)
    assert (mdp.reachable.sum(), mdp.time_limit, mdp.legal.all()) == (
        reachable_count,
        time_limit,
        True,
    )
    assert check_mdp(env_id, steps=2000, **options).ok


@pytest.mark.parametrize(
    ("create_env", "cause"),
    [
        (lambda: wrappers.TransformReward(gym.make("FrozenLake-v1"), abs), "TransformReward"),
        (lambda: wrappers.StickyAction(gym.make("FrozenLake-v1"), 0.5), "StickyAction"),
        (lambda: gym.make("Taxi-v4", fickle_passenger=True), "fickle_passenger"),
        (lambda: Ring(move_reward=2), "reward 2, which P does not list"),
        (lambda: Ring(move_probability=0.7), "P gives"),
        (lambda: Ring(mask=get_position_mask), "forbids action 0 in state 3"),
    ],
)
def test_table_that_disagrees_with_step_is_discarded(create_env, cause):
    environment = open_environment(create_env)
    assert (environment.model, environment.is_live, environment.has_unused_table) == (
        None,
        True,
        True,
    )
    with pytest.raises(ValueError, match=cause):
        FiniteMDP.from_env(create_env())


def test_recording_wrapper_steps_live_and_keeps_the_model():
    env = wrappers.RecordEpisodeStatistics(Ring(time_limit=5))
    environment = open_environment(env)
    assert "RecordEpisodeStatistics" in environment.live_reason
    assert environment.model.time_limit == 5
    assert env.episode_count == 0


def test_correct_custom_table_is_used_and_generator_is_restored():
    env = Ring()
    env.reset(seed=7)
    environment = open_environment(wrappers.TimeLimit(wrappers.TimeLimit(env, 9), 20))
    assert not environment.is_live
    assert (environment.model.start.tolist(), environment.model.time_limit) == ([0, 1, 0, 0], 9)
    assert list(environment.model.state_labels) == [1, 2, 3, 4]
    assert env.np_random.random() == np.random.default_rng(7).random()


def test_random_start_requires_a_declared_distribution():
    env = Ring(random_start=True)
    assert open_environment(env).model.estimated
    assert "initial_state_distrib" in open_environment(env).live_reason
    env.initial_state_distrib = [0.25] * 4
    assert not open_environment(env).is_live
    env.initial_state_distrib = {1: 0.7, 2: 0.1, 3: 0.1, 4: 0.1}
    assert "reset returned state" in open_environment(env).live_reason


def test_taxi_mask_is_ignored_unless_required():
    assert open_environment("Taxi-v4").read_mask is None
    assert open_environment("Taxi-v4", fickle_passenger=True).read_mask is None
    taxi = gym.make("Taxi-v4").unwrapped
    expected = [taxi.action_mask(state) for state in range(500)]
    assert np.array_equal(FiniteMDP.from_env(taxi, action_mask=True).legal, expected)


@pytest.mark.parametrize(
    "mask", [get_position_mask, [get_position_mask(position) for position in range(1, 5)]]
)
def test_action_mask_restricts_the_model_and_live_steps(mask):
    environment = open_environment(Ring, action_mask=mask)
    assert environment.model.legal[:, 0].tolist() == [True, True, False, True]
    assert environment.read_mask(None, 3, {}).tolist() == [False, True]


def test_action_mask_false_ignores_environment_masks():
    assert open_environment(Ring(mask=get_position_mask), action_mask=False).model.legal.all()


@pytest.mark.parametrize(
    ("env", "action_mask", "message"),
    [
        (Ring(), True, "action_mask=True, but"),
        (envs.forest(), lambda state: [state != 1] * 2, "no legal action in state 1"),
        (Ring(mask=lambda _: [1, 1, 1]), None, "each of the 2 actions"),
    ],
)
def test_invalid_action_mask_raises_value_error(env, action_mask, message):
    with pytest.raises(ValueError, match=message):
        open_environment(env, action_mask=action_mask)


def test_multi_discrete_masks_are_per_component():
    env = Ring(mask=lambda _: [1, 0, 0, 1, 1])
    env.P, env.action_space = None, spaces.MultiDiscrete([2, 3])
    assert open_environment(env).read_mask(env, *env.reset()).tolist() == [0, 1, 1, 0, 0, 0]


def test_autoreset_environment_raises_type_error():
    autoreset_env = wrappers.Autoreset(gym.make("FrozenLake-v1"))
    for env in lambda: gym.make_vec("FrozenLake-v1", 2), autoreset_env:
        with pytest.raises(TypeError, match="false transition"):
            open_environment(env)


def test_non_tabular_observations_require_features():
    large_env = Ring()
    large_env.observation_space = spaces.MultiDiscrete([1000] * 10)
    for env in large_env, "MountainCar-v0":
        with pytest.raises(ValueError, match="features="):
            open_environment(env).require_observations()


def test_continuous_action_space_raises_value_error():
    with pytest.raises(ValueError, match="finite action space"):
        open_environment("Pendulum-v1")


def test_tuple_observation_space_is_tabulated():
    assert open_environment("Blackjack-v1").observations.size == 32 * 11 * 2


def test_two_runs_on_one_instance_raise_value_error():
    env = gym.make("Blackjack-v1")
    assert open_environment(env).create_instances(1) == [env]
    for spec in env, lambda: env:
        with pytest.raises(ValueError, match="2 instances"):
            open_environment(spec).create_instances(2)


def test_pickled_environment_does_not_need_its_source_files(tmp_path):
    source, model = tmp_path / "queue.py", tmp_path / "forest.npz"
    source.write_bytes((EXAMPLES / "battery.py").read_bytes())
    envs.forest(7).save(model)
    environments = [open_environment(f"{source}:Battery", capacity=2), open_environment(model)]
    source.unlink()
    model.unlink()
    battery, forest = (
        environment.create_instances(2)[1]
        for environment in pickle.loads(pickle.dumps(environments))
    )
    assert (battery.capacity, forest.observation_space.n) == (2, 7)


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        ("FrozenLak-v1", {}, "FrozenLake"),
        ("FrozenLake-v1", {"is_slipery": False}, "Did you mean 'is_slippery'"),
        ("sa_rl/Garnet-v0", {"nstates": 4}, "Did you mean 'n_states'"),
        (f"{EXAMPLES}/battery.py:Batery", {}, "It has.*'Battery'"),
        (f"{EXAMPLES}/battery.py", {}, "Name the class"),
        (Ring(), {"moves": 1}, "already constructed"),
        (3, {}, "Expected a Gymnasium environment"),
    ],
)
def test_invalid_spec_raises_error_with_remedy(spec, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        open_environment(spec, **options)


@pytest.mark.parametrize(
    ("name", "is_simulator"), [("inventory.py:Inventory", 0), ("battery.py:Battery", 1)]
)
def test_example_environments_pass_checks(name, is_simulator):
    environment = open_environment(f"{EXAMPLES}/{name}")
    check_env(environment.create_instances(1)[0], skip_render_check=True)
    assert environment.is_live == is_simulator
    assert environment.read_mask is not None
    assert check_mdp(environment, steps=3000).ok


def test_check_mdp_reports_an_unlisted_reward():
    result = check_mdp(Ring(move_reward=2), steps=500)
    assert not result.ok
    assert "action 1 led to state 3 with reward 2" in str(result)


def test_check_mdp_lists_unreachable_and_unvisited_states():
    report = str(check_mdp(envs.gridworld("S.G#."), behavior=[0] * 4, steps=100))
    assert "1 state is unreachable from the start, whatever the policy: (0, 4)." in report
    assert "1 state is never visited by the behavior: (0, 1)." in report
    assert "3 legal actions are never taken by the behavior: 'right' in state (0, 0)" in report
    assert "may be unreachable: (0, 0, 0)" in str(check_mdp("Blackjack-v1", steps=300))


def test_estimate_mdp_recovers_the_model_and_marks_it_estimated():
    mdp = estimate_mdp(Ring(move_probability=0.5, time_limit=10), 20_000)
    assert mdp.estimated
    assert (mdp.time_limit, mdp.start.tolist()) == (10, [0, 1, 0, 0])
    assert solve(mdp, 0.9).v == pytest.approx([5] * 4, abs=0.2)


def test_estimate_mdp_warns_about_untried_pairs():
    with pytest.warns(UserWarning, match="never tried"):
        estimate_mdp("Taxi-v4", 100)


def test_estimate_mdp_accepts_a_policy_with_empty_terminal_rows():
    mdp = FiniteMDP.from_outcomes(0, 0, 1.0, 1, 2.0)
    estimate = estimate_mdp(mdp, 10, behavior=solve(mdp, 0.9))
    assert estimate.outcomes(0, 0) == [(1.0, 1, 2.0, True)]
