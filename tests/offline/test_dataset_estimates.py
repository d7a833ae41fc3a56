"""Estimates and improvements from datasets, against closed forms and exact values."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest

import sa_rl
from sa_rl import Transitions, estimate_policy_value, improve_policy
from sa_rl.offline.dataset import index_dataset
from sa_rl.offline.returns import compute_weighted_excesses

RECOVERY = np.array([[0.3, 0.7], [0.8, 0.4]])
UNIFORM, BEST = np.full((2, 2), 0.5), np.array([1, 0])
UNIT = {"gamma": 1, "value_range": (0, 1)}


def sample_two_steps(episode_count, seed=0, propensities=False):
    """Return uniform episodes: state 0 continues with RECOVERY[0], and state 1 pays RECOVERY[1]."""
    rng = np.random.default_rng(seed)
    actions = rng.integers(2, size=(episode_count, 2))
    succeeds = rng.random((episode_count, 2)) < RECOVERY[[0, 1], actions]
    states = np.broadcast_to([0, 1], actions.shape)
    is_kept = (states == 0) | succeeds[:, :1]
    columns = states, actions, succeeds * states, np.ones_like(states), ~succeeds | (states == 1)
    return Transitions(
        *(column[is_kept] for column in columns),
        behavior_probabilities=np.full(is_kept.sum(), 0.5) if propensities else None,
    )


def test_estimate_and_standard_error_match_the_delta_method():
    dataset = sample_two_steps(20_000)
    first = ~dataset.terminated[(dataset.states == 0) & (dataset.actions == 1)]
    second = dataset.rewards[(dataset.states == 1) & (dataset.actions == 0)]
    variance = second.mean() ** 2 * first.var() / len(first)
    variance += first.mean() ** 2 * second.var() / len(second)
    estimate = estimate_policy_value(dataset, BEST, **UNIT)
    assert estimate.value == pytest.approx(first.mean() * second.mean())
    assert estimate.standard_error == pytest.approx(math.sqrt(variance), rel=1e-3)
    assert 0.5 < estimate.lower_bound < 0.56 < estimate.upper_bound < 0.62
    assert estimate.unsupported_probability == 0
    assert not estimate.notes


def test_approximate_interval_of_a_difference_covers_at_its_nominal_rate():
    intervals = [
        estimate_policy_value(
            sample_two_steps(300, seed), BEST, baseline=UNIFORM, gamma=0.9, delta=0.3
        ).approximate_interval
        for seed in range(150)
    ]
    assert 0.6 < np.mean([low < 0.9 * (0.56 - 0.3) < high for low, high in intervals]) < 0.8


def test_policy_compared_with_itself_has_no_uncertainty():
    policy = np.full((2, 3), 1 / 3)
    estimate = estimate_policy_value(sample_two_steps(100), policy, baseline=policy, gamma=1)
    assert estimate.approximate_interval == pytest.approx((0, 0), abs=1e-7)


def test_noisy_rewards_and_random_starts_give_the_standard_error_of_a_mean():
    rng = np.random.default_rng(0)
    states = rng.integers(4, size=5000)
    rewards = states + rng.normal(size=5000)
    dataset = Transitions(states, 0 * states, rewards, states, np.ones(5000, bool))
    estimate = estimate_policy_value(dataset, np.zeros(4))
    assert estimate.value == pytest.approx(rewards.mean())
    assert estimate.standard_error == pytest.approx(rewards.std() / math.sqrt(5000), rel=2e-3)
    assert (estimate.lower_bound, estimate.upper_bound) == (-math.inf, math.inf)
    assert "require value_range" in str(estimate)


def test_unlogged_action_widens_the_interval_and_is_named():
    policy = np.array([[0, 1, 0], [0.5, 0, 0.5]])
    estimate = estimate_policy_value(sample_two_steps(20_000), policy, **UNIT)
    assert estimate.unsupported_probability == pytest.approx(0.35, abs=0.01)
    assert estimate.approximate_interval == pytest.approx((0.28, 0.63), abs=0.02)
    assert estimate.lower_bound < 0.28 and estimate.upper_bound > 0.63
    assert "action 2 in state 1, which was never logged" in str(estimate)


def test_truncation_bootstraps():
    dataset = Transitions([0] * 500, [0] * 500, [1] * 500, [0] * 500, truncated=[0, 1] * 250)
    estimate = estimate_policy_value(dataset, [0], gamma=0.9, reward_range=(0, 1), start=0)
    assert estimate.value == pytest.approx(10)
    assert 5 < estimate.lower_bound <= 10 <= estimate.upper_bound + 1e-9


@pytest.mark.parametrize(
    ("loop_count", "reward", "expected_value", "expected_probability"),
    [(50, 0, 0, 0), (50, -1, -math.inf, 0), (1, -1, 1, 1)],
)
def test_undiscounted_loop(loop_count, reward, expected_value, expected_probability):
    actions = np.array([0] * loop_count + [1])
    dataset = Transitions(0 * actions, actions, np.where(actions, 2, reward), 0 * actions, actions)
    estimate = estimate_policy_value(dataset, [0], gamma=1)
    assert estimate.value == expected_value
    assert estimate.unsupported_probability == expected_probability
    assert "Estimated value" in str(estimate)


@pytest.mark.parametrize("last_row_terminates", [True, False])
def test_weighted_samples_bound_the_value_in_expectation(last_row_terminates):
    """The 8 action sequences are equally probable, so their mean is the exact expectation."""
    actions = np.array(list(itertools.product([0, 1], repeat=3))).ravel()
    steps = np.tile([0, 1, 2], 8)
    rewards = np.array([[1, -1], [-2, 0], [0, 3]])
    terminated = (steps == 2) & last_row_terminates
    columns = steps, actions, rewards[steps, actions], (steps + 1) % 3, terminated, steps == 2
    policy = np.array([[0.9, 0.1], [0.3, 0.7], [0.2, 0.8]])
    rows, _ = index_dataset(Transitions(*columns, np.full(24, 0.5)))
    value = 0.5 ** np.arange(3) @ (policy * rewards).sum(axis=1)
    for limit, sign in (-6, 1), (6, -1):
        samples = compute_weighted_excesses(rows, policy, 0.5, limit, sign)
        tail = 0 if last_row_terminates else 0.125 * limit
        assert samples.min() >= 0
        assert limit + sign * samples.mean() == pytest.approx(value + tail)


def test_propensities_narrow_the_bounds_where_counts_are_sparse():
    rng = np.random.default_rng(0)
    states, actions = rng.integers(100, size=1000), rng.integers(4, size=1000)
    columns = states, actions, rng.random(1000) < 0.5, states, np.ones(1000, bool), None
    policy = np.full((100, 4), 0.25)
    plain = estimate_policy_value(Transitions(*columns), policy, **UNIT)
    weighted = estimate_policy_value(Transitions(*columns, np.full(1000, 0.25)), policy, **UNIT)
    assert plain.lower_bound < 0.4 < weighted.lower_bound < 0.5 < weighted.upper_bound < 0.6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value_range": (0, 0.5)}, r"starts in row \d+ has a return of 1, outside value_range"),
        ({"reward_range": (0, 0.5)}, r"Row \d+ has 1 in the column reward"),
        ({"start": 7}, "state 7, which is not in the dataset"),
        ({"delta": 0}, "delta must lie"),
    ],
)
def test_invalid_option_raises_value_error(options, message):
    with pytest.raises(ValueError, match=message):
        estimate_policy_value(sample_two_steps(50), BEST, gamma=1, **options)


def test_improvement_finds_the_optimum_and_assesses_it_on_held_out_episodes():
    result = improve_policy(sample_two_steps(10_000, propensities=True), refit=False, **UNIT)
    assert result.policy == pytest.approx(np.eye(2)[BEST])
    assert result.baseline == pytest.approx(UNIFORM, abs=0.03)
    assert result.improvement.episode_count == 3000
    assert 0 < result.improvement.lower_bound < 0.26 < result.improvement.upper_bound
    assert result.assessed_policy == pytest.approx(result.policy)


def test_improvement_keeps_the_baseline_on_unlogged_pairs():
    baseline = np.array([[0.4, 0.4, 0.2]] * 3)
    policy = improve_policy(sample_two_steps(2000), baseline, gamma=1).policy
    assert policy == pytest.approx(np.array([[0, 0.8, 0.2], [0.8, 0, 0.2], [0.4, 0.4, 0.2]]))


def test_improvement_rarely_departs_when_all_actions_are_equal():
    rng, departure_count = np.random.default_rng(0), 0
    for _ in range(40):
        states, actions = rng.integers(10, size=400), rng.integers(4, size=400)
        dataset = Transitions(states, actions, rng.normal(size=400), states, np.ones(400, bool))
        departure_count += improve_policy(dataset, np.full((10, 4), 0.25)).changed_states.any()
    assert departure_count <= 4


def test_improvement_splits_a_single_trajectory():
    actions = np.random.default_rng(0).integers(2, size=1000)
    result = improve_policy(Transitions(0 * actions, actions, actions, 0 * actions), gamma=0.9)
    assert result.policy.tolist() == [[0, 1]]
    assert result.improvement.value == pytest.approx(5, abs=0.5)


def test_estimated_model_and_coverage_have_the_labels_of_the_dataset():
    dataset = Transitions(list("aaba"), list("xyxx"), [1, 0, 2, 3], list("abcc"), [0, 0, 1, 1])
    model = sa_rl.estimate_mdp(dataset)
    assert model.estimated and list(model.state_labels) == ["a", "b", "c"]
    assert sa_rl.solve(model, 0.5).start_value == pytest.approx(2 / 0.75)
    coverage = pd.DataFrame(sa_rl.tabulate_coverage(dataset, {"a": "y", "b": "y"}, gamma=0.5))
    assert coverage.set_index("state").loc["b"].tolist() == [1, 0, 1, 0.5, 1, 0]


def test_estimated_model_of_integer_ids_has_the_estimated_value():
    dataset = sample_two_steps(500)
    expected = estimate_policy_value(dataset, BEST, gamma=0.9).value
    solution = sa_rl.evaluate(sa_rl.estimate_mdp(dataset), BEST, 0.9)
    assert solution.start_value == pytest.approx(expected)
