import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize_scalar

from sa_rl.bounds.certificate.intervals import POLICY_DELTA_FRACTION, certify
from sa_rl.bounds.certificate.optimistic_values import compute_optimistic_means
from sa_rl.bounds.transition_counts import TransitionCounts
from sa_rl.mdp.names import Names
from sa_rl.sa.operator import NotApplicable


def compute_compiled_bound(x, p, max_target, radius):
    atoms = np.array([0, len(x)]), np.array(p), np.array(x)
    return compute_optimistic_means(*atoms, float(max_target), np.array([radius]))[0][0]


def compute_reference_bound(x, p, max_target, radius):
    def compute_objective(log_distance):
        nu = max_target + np.exp(log_distance)
        return nu - np.exp(np.dot(p, np.log(nu - np.array(x))) - radius)

    return minimize_scalar(compute_objective, bounds=(-28, 12), options={"xatol": 1e-7}).fun


class DenseMDP:
    """Dense arrays over (state, action, outcome), whose last outcome ends the episode."""

    def __init__(self, seed, n_states=3, n_actions=2, gamma=0.6, low=-0.5):
        self.rng, self.gamma, self.range = np.random.default_rng(seed), gamma, (low, 1.0)
        self.p = self.rng.dirichlet(np.ones(n_states + 1), (n_states, n_actions))
        self.r = self.rng.uniform(low, 1, self.p.shape)
        self.legal = np.ones((n_states, n_actions), dtype=bool)

    def compute_q(self, policy=None):
        q = np.zeros(self.legal.shape)
        for _ in range(400):
            v = q.max(axis=1) if policy is None else (policy * q).sum(axis=1)
            q = (self.p * (self.r + self.gamma * np.append(v, 0))).sum(axis=2)
        return q

    def build_counts(self, counts):
        n_states, n_actions = self.legal.shape
        pairs, outcomes = np.divmod(np.arange(self.p.size), n_states + 1)
        transition_counts = TransitionCounts(n_states, n_actions)
        transition_counts.add(
            pairs, outcomes % n_states, self.r.ravel(), outcomes == n_states, counts.ravel()
        )
        return transition_counts

    def certify_values(self, counts, values, delta=0.05, **keywords):
        options = {"legal": self.legal, "gamma": self.gamma, "reward_range": self.range}
        return certify(self.build_counts(counts), values, delta=delta, **options, **keywords)


def certify_single_pair(rewards, terminated, counts=None, **keywords):
    transition_counts = TransitionCounts(1, 1)
    zeros = np.zeros(len(rewards), dtype=int)
    transition_counts.add(zeros, zeros, rewards, terminated, counts)
    options = {"legal": [[True]], "gamma": 0.5, "reward_range": (0, 1), "delta": 0.05}
    return certify(transition_counts, [[0.4]], **options | keywords)


def test_certificate_matches_reference_values():
    radius = np.log(2 * 101 / 0.05) / 100
    assert compute_compiled_bound([2.0, 0.0], [0.3, 0.7], 2, radius) == pytest.approx(
        1.00189, abs=5e-6
    )
    assert -compute_compiled_bound([-1.0, 0.0], [0.3, 0.7], 0, radius) == pytest.approx(
        0.141141, abs=1e-6
    )
    certificate = certify_single_pair([1.0, 0.0], [False, True], [30, 70])
    assert certificate.lower[0, 0] == pytest.approx(0.151858, abs=1e-6)
    assert certificate.upper[0, 0] == pytest.approx(0.668346, abs=1e-6)
    assert certificate.error == pytest.approx(0.268346, abs=1e-6)
    assert certificate.informative
    radius = np.log(2 * 4 * 1001 / 0.05) / 1000
    assert compute_compiled_bound([0.4, 0.6], [0.5, 0.5], 0.7, radius) == pytest.approx(
        0.515389, abs=1e-6
    )


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.integers(0, 2**32), st.integers(1, 6), st.floats(-7, 1), st.sampled_from([0, 1e-9, 1, 50])
)
def test_bound_on_one_mean_is_the_minimum_over_nu(seed, atoms, log_radius, margin):
    rng = np.random.default_rng(seed)
    x, p = rng.normal(size=atoms), rng.dirichlet(np.full(atoms, 0.3))
    arguments = x, p, x.max() + margin, 10.0**log_radius
    assert compute_compiled_bound(*arguments) == pytest.approx(
        compute_reference_bound(*arguments), abs=1e-7
    )


@pytest.mark.parametrize(
    ("seed", "low", "control"), [(0, -0.5, True), (1, 0.2, True), (2, -1.0, False)]
)
def test_newton_method_matches_value_iteration(seed, low, control):
    problem = DenseMDP(seed, gamma=0.5, low=low)
    counts = problem.rng.multinomial([[400, 60], [9, 2000], [150, 150]], problem.p)
    policy = None if control else problem.rng.dirichlet([1, 1], 3)
    delta = 0.05 * (1 - POLICY_DELTA_FRACTION * control)
    certificate = problem.certify_values(counts, np.zeros((3, 2)), policy=policy)
    for sign, computed in ((1, certificate.upper), (-1, certificate.lower)):
        best = 1.0 if sign > 0 else -low
        q = np.full((3, 2), max(best, 2 * best))
        for _ in range(22):
            v = sign * (sign * q).max(axis=1) if control else (policy * q).sum(axis=1)
            for pair in np.ndindex(3, 2):
                x, n = sign * problem.r[pair] + 0.5 * np.append(v, 0), counts[pair].sum()
                max_target, radius = best + 0.5 * max(0, v.max()), np.log(12 * (n + 1) / delta) / n
                q[pair] = min(
                    q[pair], compute_reference_bound(x, counts[pair] / n, max_target, radius)
                )
        np.testing.assert_allclose(computed, sign * q, atol=2e-6)


def test_many_rewards_are_replaced_by_their_extremes():
    rewards = np.random.default_rng(0).uniform(0.2, 0.7, 500)
    certificate = certify_single_pair(rewards, np.ones(500, dtype=bool), gamma=0.0)
    radius, extremes = np.log(2 * 501 / 0.05) / 500, [rewards.min(), rewards.max()]
    fraction = (rewards.mean() - extremes[0]) / (extremes[1] - extremes[0])
    assert certificate.upper[0, 0] == pytest.approx(
        compute_reference_bound(extremes, [1 - fraction, fraction], 1, radius)
    )
    assert certificate.upper[0, 0] > compute_reference_bound(
        rewards, np.full(500, 1 / 500), 1, radius
    )


def test_rare_large_reward_is_covered_at_a_worst_case_stopping_time():
    """Each run stops at the count that maximizes the standardized error of its mean."""
    rng, probability, counts = np.random.default_rng(0), 0.01, np.arange(1, 3001)
    misses = naive_misses = 0
    for _ in range(1000):
        hits = np.cumsum(rng.random(3000) < probability)
        scores = np.abs(hits - probability * counts) / np.sqrt(probability * counts)
        stop = scores.argmax()
        observations = [hits[stop], counts[stop] - hits[stop]]
        result = certify_single_pair(
            [100.0, 0.0], [True, True], observations, gamma=0, reward_range=(0, 100), delta=0.3
        )
        misses += not result.lower[0, 0] <= 100 * probability <= result.upper[0, 0]
        naive_misses += scores[stop] > 1.04
    assert misses <= 300 < naive_misses


def test_loss_of_a_data_dependent_policy_is_covered():
    """With nearly tied actions, the greedy action has the largest sampling error."""
    problem = DenseMDP(0, n_states=2, n_actions=4, gamma=0.3)
    problem.r[:] = [1.0, -0.5, 0.25]
    problem.p[:] = 0.9 * problem.p[0, 0] + 0.1 * problem.p
    q = problem.compute_q()
    loss = {
        actions: (
            q.max(axis=1) - problem.compute_q(np.eye(4)[list(actions)])[[0, 1], actions]
        ).max()
        for actions in itertools.product(range(4), repeat=2)
    }
    misses = 0
    for _ in range(1000):
        counts = problem.rng.multinomial(200, problem.p)
        estimate = (counts * problem.r).sum(axis=2) / 200
        result = problem.certify_values(counts, estimate, delta=0.5)
        misses += not (
            (result.lower <= q).all()
            and (q <= result.upper).all()
            and loss[tuple(estimate.argmax(axis=1))] <= result.policy_loss < 1.2
            and (q == q.max(axis=1, keepdims=True))[result.optimal_actions].all()
        )
    assert misses <= 500


def test_large_sample_proves_the_optimal_policy():
    problem = DenseMDP(3, n_states=6, n_actions=3, gamma=0.9)
    q, counts = problem.compute_q(), problem.rng.multinomial(10**10, problem.p)
    optimal, pessimal = problem.certify_values(counts, q), problem.certify_values(counts, -q)
    assert optimal.target == "Q*" and optimal.error < 1e-3 and optimal.policy_loss == 0
    np.testing.assert_array_equal(optimal.optimal_actions, q == q.max(axis=1, keepdims=True))
    worst = problem.compute_q(np.eye(3)[q.argmin(axis=1)])[np.arange(6), q.argmin(axis=1)]
    loss = (q.max(axis=1) - worst).max()
    assert loss <= pessimal.policy_loss <= loss + 0.01
    assert (
        problem.certify_values(counts, np.zeros((6, 3))).policy_loss >= pessimal.policy_loss - 1e-6
    )


def test_intervals_contain_the_state_values_of_a_policy():
    problem = DenseMDP(4, gamma=0.99)
    policy = problem.rng.dirichlet([1, 1], 3)
    v = (policy * problem.compute_q(policy)).sum(axis=1)
    result = problem.certify_values(problem.rng.multinomial(10**8, problem.p), v, policy=policy)
    assert result.target == "V^π" and result.optimal_actions is None and result.policy_loss is None
    assert (result.lower <= v).all() and (v <= result.upper).all() and result.error < 0.01


def test_illegal_actions_and_unseen_states_get_default_intervals():
    transition_counts = TransitionCounts(2, 2)
    transition_counts.add([1], [0], [-1.0], [False], [10**6])
    legal, values = np.array([[False, True], [True, True]]), [[-np.inf, -10.0], [0.0, 0.0]]
    result = certify(
        transition_counts, values, legal=legal, gamma=0.9, reward_range=(-1, 0), delta=0.05
    )
    assert result.error < 0.01 and result.seen.tolist() == [True, False]
    assert result.lower[0, 0] == result.upper[0, 0] == -np.inf
    np.testing.assert_allclose([result.lower[1], result.upper[1]], [[-10, -10], [0, 0]])
    assert result.optimal_actions.tolist() == [[False, True], [False, False]]


def test_empty_data_or_nan_estimate_is_not_informative():
    empty = certify_single_pair([], [])
    assert empty.error == 1.6 and not empty.informative and "no more than" in repr(empty)
    problem = DenseMDP(0)
    nan_certificate = problem.certify_values(
        problem.rng.multinomial(99, problem.p), np.full((3, 2), np.nan)
    )
    assert nan_certificate.error == np.inf and not nan_certificate.informative


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"gamma": 1}, NotApplicable, "gamma < 1"),
        ({"reward_range": (0, 0.5)}, ValueError, "paid 1.0, outside"),
        (
            {"reward_range": (0, 0.5), "names": Names(["worn"].__getitem__, ["run"].__getitem__)},
            ValueError,
            "action run in state worn paid 1.0",
        ),
        ({"reward_range": (0, np.inf)}, ValueError, "two finite numbers"),
        ({"delta": 0}, ValueError, "delta"),
        ({"policy": np.array([[0.5]])}, ValueError, "distribution on the legal actions"),
        ({"legal": [True]}, ValueError, "legal must have shape"),
    ],
)
def test_invalid_arguments_raise(keywords, error, message):
    with pytest.raises(error, match=message):
        certify_single_pair([1.0], [False], **keywords)


def test_continuing_task_has_narrower_intervals():
    """With one state, the bounds on V are the bounds on the mean reward divided by 1 − γ."""
    observations = [1.0, 0.0], [False, False], [3000, 7000]
    radius = np.log(2 * 10_001 / 0.05) / 10_000
    certificate = certify_single_pair(*observations, gamma=0.99, continuing=True)
    assert certificate.upper[0, 0] == pytest.approx(
        100 * compute_reference_bound([1, 0], [0.3, 0.7], 1, radius)
    )
    assert certificate.lower[0, 0] == pytest.approx(
        -100 * compute_reference_bound([-1, 0], [0.3, 0.7], 0, radius)
    )
    assert certify_single_pair(*observations, gamma=0.99).lower[0, 0] < certificate.lower[0, 0] - 1
    with pytest.raises(ValueError, match="An episode terminated"):
        certify_single_pair([1.0], [True], continuing=True)
