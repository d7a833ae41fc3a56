"""`SimulatorEnv` in the compiled loop, against the exact model of the same inventory."""

import math
from itertools import product
from typing import NamedTuple

import numba
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.utils.env_checker import check_env
from scipy import stats

import sa_rl
from sa_rl._jit.generator import create_generator
from sa_rl.agents import QLearning
from sa_rl.engine.sources.simulator import convert_function
from sa_rl.envs import SimulatorEnv

SPACES = spaces.MultiDiscrete([5, 2], start=[0, 1]), spaces.Discrete(4, start=-1)


class Params(NamedTuple):
    prices: object = (0.0, 1.0, 2.0)
    capacity: int = 4
    exit_probability: float = 0.1


def limit_stock(stock, params):
    return max(0, min(stock, params.capacity))


def step(state, action, rng, params):
    stock = limit_stock(state[0] + action, params)
    sales = min(stock, int(rng.random() * 3))
    reward = sales * params.prices[state[1]] - 0.5 * action
    return (stock - sales, 3 - state[1]), reward, rng.random() < params.exit_probability


def reset(rng, params):
    return 0, 1 + (rng.random() < 0.25)


def make_env(prices=(0.0, 1.0, 2.0), time_limit=7, **changes):
    env = SimulatorEnv(step, reset, *SPACES, Params(list(prices), **changes))
    return wrappers.TimeLimit(env, time_limit)


def get_mask(observation):
    return [observation[0] + action in range(5) for action in range(-1, 3)]


def make_agent(env=None, **settings):
    settings |= {"gamma": 0.8, "seed": 0, "reward_range": (-1, 5), "action_mask": get_mask}
    return QLearning(env or make_env(), **settings)


def solve_inventory():
    rows = []
    for stock, season, action, demand in product(range(5), range(2), range(-1, 3), range(3)):
        if stock + action in range(5):
            sales = min(stock + action, demand)
            next_state = (stock + action - sales) * 2 + 1 - season
            outcome = next_state, sales * (season + 1) - 0.5 * action
            for terminated, probability in (False, 0.9 / 3), (True, 0.1 / 3):
                rows.append((stock * 2 + season, action + 1, probability, *outcome, terminated))
    return sa_rl.solve(sa_rl.FiniteMDP.from_outcomes(*zip(*rows, strict=True)), gamma=0.8)


def test_gymnasium_interface():
    check_env(make_env().unwrapped, skip_render_check=True)
    model = sa_rl.estimate_mdp(make_env(), 3000)
    assert (model.n_states, model.n_actions, model.time_limit) == (10, 4, 7)
    assert "Simulator" in str(sa_rl.check_mdp(make_env()))


def test_values_and_certificate_match_the_exact_model():
    agent, solution = make_agent().learn(300_000), solve_inventory()
    is_visited = np.isfinite(solution.q)
    assert np.isneginf(agent.values[~is_visited]).all()
    assert agent.values.max(axis=1)[:6] == pytest.approx(solution.v[:6], abs=0.15)
    counts = agent.run_state.counts
    assert counts.get_counts(0).samples == 300_000
    episode_count = agent.run_state.episode_counts[0]
    assert 300_000 / episode_count == pytest.approx((1 - 0.9**7) / 0.1, rel=0.01)
    assert counts.start_counts[0].sum() - episode_count in (0, 1)
    assert counts.start_counts[0][:2] / episode_count == pytest.approx([0.75, 0.25], abs=0.01)
    certificate, optimum = agent.certify_policy(), solution.v[:2] @ [0.75, 0.25]
    assert certificate.value_lower_bound <= optimum <= certificate.optimal_value_upper_bound


def test_results_do_not_depend_on_threads_splitting_or_saving(tmp_path):
    expected = make_agent(n_runs=2, threads=1).learn(3000)
    make_agent(n_runs=2, threads=2).learn(1).learn(1233).save(tmp_path / "agent")
    agent = QLearning.load(tmp_path / "agent", make_env(), action_mask=get_mask).learn(1766)
    assert np.array_equal(agent.all_values, expected.all_values)
    assert not np.array_equal(*agent.all_values)
    assert np.array_equal(*(each.run_state.counts.start_counts for each in (agent, expected)))


def test_default_exploration_restarts_a_simulator_without_time_limit():
    agent = make_agent(make_env(exit_probability=0.0).unwrapped).learn(1000)
    assert agent.run_state.episode_counts[0] == 1000 // agent.resolved.restart_limit > 0


def test_episode_limit():
    agent = make_agent(make_env(exit_probability=0.0)).learn(episodes=30)
    assert agent.num_timesteps == 210


@pytest.mark.parametrize(
    ("changes", "error_type", "message"),
    [
        ({"prices": (0.0, 1.0)}, IndexError, r"step\(state=\(\d, 2\), action=\d\) raised Index"),
        ({"prices": (0.0, math.nan, 1.0)}, ValueError, r"step\(.*returned the reward nan"),
    ],
)
def test_invalid_step_raises_and_stops_the_agent(changes, error_type, message):
    agent = make_agent(make_env(**changes))
    with pytest.raises(error_type, match=message):
        agent.learn(1000)
    with pytest.raises(RuntimeError, match="create a new agent"):
        agent.learn(1)


def test_invalid_state_raises_value_error():
    env = make_env(capacity=5)
    with pytest.raises(ValueError, match=r"returned the state \(5, \d\), which is outside"):
        QLearning(env, seed=0, action_mask=np.arange(40).reshape(10, 4) > 0).learn(5000)
    with pytest.raises(ValueError, match=r"returned the state \(5, \d\), which is outside"):
        sa_rl.estimate_mdp(env, 5000)
    with pytest.raises(ValueError, match=r"mask of state \d allows no action"):
        QLearning(make_env(), action_mask=lambda state: [state[0] < 2] * 4).learn(5000)


@pytest.mark.parametrize(
    ("function", "error_type", "message"),
    [
        (lambda s, a, rng, p: (s, vars(), False), TypeError, r"(?s)step.*not compile.*vars"),
        (lambda s, a, rng, p: (s / 2, 0.0, False), TypeError, "must return.*float64.*is an int"),
        (lambda s, a, rng, p: (s, np.random.rand(), False), ValueError, "np.random"),  # noqa: NPY002
    ],
)
def test_unsupported_function_is_named(function, error_type, message):
    env = SimulatorEnv(function, lambda rng, params: 0, spaces.Discrete(2), spaces.Discrete(4))
    with pytest.raises(error_type, match=message):
        QLearning(env).learn(1)


def test_unsupported_arguments_raise_type_error():
    with pytest.raises(TypeError, match="NamedTuple in place of a dict"):
        SimulatorEnv(step, reset, *SPACES, {"capacity": 4})
    with pytest.raises(TypeError, match=r"step must take \(state, action, rng, params\)"):
        SimulatorEnv(reset, step, *SPACES)
    with pytest.raises(TypeError, match="observation_space must be Discrete"):
        SimulatorEnv(step, reset, spaces.Box(0, 1, (2,)), SPACES[1])


def test_modifying_wrapper_warns_that_steps_run_in_python():
    with pytest.warns(UserWarning, match="wrapper TransformReward cannot be compiled"):
        make_agent(wrappers.TransformReward(make_env(), abs))


def test_helpers_of_other_modules_are_bounds_checked_and_never_stale():
    helpers, namespace = {"__name__": "helpers", "TABLE": np.arange(3)}, {"__name__": "model"}
    exec("def read(index): return TABLE[index]", helpers)
    namespace["read"] = numba.njit(helpers["read"])
    exec("def call(index): return read(index)", namespace)

    def call_compiled(index):
        kernel = convert_function(namespace["call"])
        return numba.njit(lambda index: kernel(index))(index)

    assert call_compiled(2) == 2
    helpers["TABLE"][2] = 5
    assert call_compiled(2) == 5
    with pytest.raises(IndexError):
        call_compiled(10**9)


def test_compiled_generator_has_numpy_distributions():
    @numba.njit
    def draw_samples(samples):
        for seed in range(len(samples)):
            rng = create_generator(np.uint64(seed))
            samples[seed, 0] = rng.choice((2, 0, 1), p=(0.5, 0.2, 0.3))
            samples[seed, 1] = rng.multinomial(2, (0.2, 0.3, 0.5))[1]
            samples[seed, 2] = rng.hypergeometric(3, 4, 2)

    draw_samples(samples := np.zeros((20_000, 3), int))
    values = np.arange(3)
    expected = (
        [0.2, 0.3, 0.5],
        stats.binom.pmf(values, 2, 0.3),
        stats.hypergeom.pmf(values, 7, 3, 2),
    )
    for column, probabilities in zip(samples.T, expected, strict=True):
        assert stats.chisquare(np.bincount(column), np.multiply(probabilities, 20_000))[1] > 1e-3
