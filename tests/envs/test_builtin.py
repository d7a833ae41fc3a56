"""The built-in MDPs, `MDPEnv` and rendering."""

import tracemalloc
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from sa_rl import FiniteMDP, check_mdp, envs, evaluate, solve
from sa_rl.envs.adapters.environment import open_environment
from sa_rl.envs.registration import NAMES

IDS = [f"sa_rl.envs:sa_rl/{name}-v0" for name in NAMES]


@pytest.mark.parametrize("env_id", IDS)
def test_builtin_environment_passes_env_checkers(env_id):
    from stable_baselines3.common.env_checker import check_env as check_for_sb3

    check_env(gym.make(env_id).unwrapped)
    check_for_sb3(gym.make(env_id))
    assert not open_environment(env_id).is_live
    assert check_mdp(env_id, steps=1500).ok


def test_render_marks_the_current_state():
    frames = []
    for mode in "ansi", "rgb_array":
        env = gym.make("sa_rl/Gridworld-v0", layout="#S.\n..G", render_mode=mode)
        env.reset()
        env.step(1)
        frames.append(env.render())
    assert frames[0] == "#S@\n..G\nstate (0, 2)\n"
    assert frames[1][16, 80].tolist() != frames[1][48, 16].tolist() == frames[1][2, 80].tolist()


def test_mdp_env_truncates_and_rejects_illegal_actions():
    env = envs.MDPEnv(FiniteMDP.from_outcomes(0, 1, 1, 0, 1, time_limit=2))
    assert env.reset()[1]["action_mask"].tolist() == [0, 1]
    assert [env.step(1)[3] for _ in range(2)] == [False, True]
    with pytest.raises(ValueError, match="not legal"):
        env.step(0)


@pytest.mark.parametrize(("n_states", "branching"), [(8, 2), (5, 3)])
def test_garnet_successors_are_uniform_subsets(n_states, branching):
    from scipy.special import comb
    from scipy.stats import chisquare

    mdp = envs.garnet(n_states, 2000, branching, seed=1)
    counts = Counter(map(frozenset, mdp.next_state.reshape(-1, branching).tolist()))
    assert set(map(len, counts)) == {branching}
    assert len(counts) == comb(n_states, branching)
    assert chisquare(list(counts.values())).pvalue > 1e-3
    assert mdp.continuation.sum(axis=1) == pytest.approx(1)
    assert np.array_equal(mdp.reward, envs.garnet(n_states, 2000, branching, seed=1).reward)


def test_garnet_peak_memory_is_close_to_its_size():
    tracemalloc.start()
    mdp = envs.garnet(50_000, 4, 5)
    retained_bytes, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 21 * len(mdp.reward) < retained_bytes <= peak_bytes < 1.2 * retained_bytes


def test_garnet_above_the_size_limit_raises_value_error():
    with pytest.raises(ValueError, match="features="):
        envs.garnet(10**10, 4, 5)


@pytest.mark.parametrize(
    ("build_mdp", "gamma", "expected"),
    [
        (envs.forest, 0.9, [26.244, 29.484, 33.484]),
        (envs.river_swim, 0.9, [1530.963998]),
        (envs.machine_replacement, 0.9, [-5.338297]),
        (envs.random_walk, 1, np.arange(-9, 10) / 10),
        (envs.boyan_chain, 1, envs.boyan_features() @ [-24, -16, -8, 0]),
    ],
)
def test_optimal_values_match_reference_values(build_mdp, gamma, expected):
    assert solve(build_mdp(), gamma).v[: len(expected)] == pytest.approx(expected)


def test_sutton_barto_gridworld_matches_published_values():
    grid = envs.sutton_barto_gridworld()
    assert solve(grid, 0.9).v[:5].round(1).tolist() == [22.0, 24.4, 22.0, 19.4, 17.5]
    uniform = evaluate(grid, np.full((25, 4), 0.25), 0.9)
    assert uniform.v[:5].round(1).tolist() == [3.3, 8.8, 4.4, 5.3, 1.5]


def test_access_control_has_the_reference_gain():
    mdp, values = envs.access_control(), np.zeros(44)
    for _ in range(1000):
        values = (mdp.mean_reward + mdp.continuation @ (values - values[0])).reshape(44, 2).max(1)
    assert values[0] == pytest.approx(2.747642)


def test_expected_td_diverges_on_bairds_star():
    features, (target, _) = envs.baird_features(), envs.baird_policies()
    transitions = np.einsum(
        "sa,san->sn", target, envs.baird_star().continuation.toarray().reshape(7, 2, 7)
    )
    sweep = np.eye(8) + 0.01 / 7 * features.T @ (0.99 * transitions - np.eye(7)) @ features
    weights = np.linalg.matrix_power(sweep, 1000) @ [1, 1, 1, 1, 1, 1, 10, 1]
    assert weights[6:] == pytest.approx([6.850, 335.001], abs=1e-3)


def test_cliff_layout_matches_cliff_walking():
    layout = ["." * 12] * 3 + ["S" + "C" * 10 + "G"]
    model = envs.gridworld(layout, slip=2 / 3, step_reward=-1, rewards={"G": -1})
    reference_model = FiniteMDP.from_env("CliffWalkingSlippery-v1")
    assert solve(model, 0.99).v[:37] == pytest.approx(solve(reference_model, 0.99).v[:37])


@pytest.mark.parametrize(
    ("layout", "message"), [("S.\n.", "Row 2"), ("S?", "'\\?'"), ("#G", "start"), ("", "empty")]
)
def test_invalid_layout_raises_value_error(layout, message):
    with pytest.raises(ValueError, match=message):
        envs.gridworld(layout)
