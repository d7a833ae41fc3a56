"""The policy certificate, against exact planning and against the definitions in its proof."""

import itertools
import math

import numpy as np
import pytest
from scipy import integrate, optimize, special

import sa_rl
from sa_rl.bounds.certificate import Assumptions, bound_start_value, certify, certify_policy
from sa_rl.bounds.certificate.confidence_sets import build_polya_balls, compute_betting_radius
from sa_rl.bounds.transition_counts import TransitionCounts

FROZEN_LAKE = sa_rl.FiniteMDP.from_env("FrozenLake-v1")
ALL_ACTIONS = np.ones((16, 4), bool)


def sample_counts(model, sample_count, seed=0):
    """Return `sample_count` independent samples of each pair."""
    rng, counts = np.random.default_rng(seed), TransitionCounts(model.n_states, model.n_actions)
    drawn = [
        rng.multinomial(sample_count, model.probability[start:stop])
        for start, stop in itertools.pairwise(model.offsets)
        if stop > start
    ]
    outcomes = model.outcome_pair, model.next_state, model.reward, model.terminated
    counts.add(*outcomes, np.concatenate(drawn))
    return counts


def build_random_model(seed):
    """Return a model with terminations, and several rewards for one successor in some pairs."""
    rng, pairs = np.random.default_rng(seed), np.repeat(np.arange(8), 3)
    return sa_rl.FiniteMDP.from_outcomes(
        *np.divmod(pairs, 2),
        rng.dirichlet(np.full(3, 0.7), 8).ravel(),
        rng.integers(4, size=24),
        rng.uniform(-1, 1, 24),
        rng.random(24) < 0.15,
        start=rng.dirichlet(np.ones(4)),
    )


def assert_covers(certificate, model, gamma, **options):
    optimum = sa_rl.solve(model, gamma, **options).start_value
    value = sa_rl.evaluate(model, certificate.policy, gamma, **options).start_value
    assert certificate.value_lower_bound <= value
    assert optimum <= certificate.optimal_value_upper_bound
    assert optimum - value <= certificate.suboptimality_bound + 1e-12


@pytest.mark.parametrize("probability", [(0.5, 0.3, 0.2), (0.97, 0.02, 0.01), (1 / 3,) * 3])
def test_polya_ball_fails_with_probability_at_most_delta(probability):
    """The probability is exact: it sums over every outcome of 60 samples."""
    rows = np.array([(a, b, 60 - a - b) for a in range(61) for b in range(61 - a)], float)
    balls = build_polya_balls(rows.ravel(), 3 * np.arange(len(rows) + 1), 0.5)
    divergence = special.rel_entr(balls.center.reshape(-1, 3), probability).sum(axis=1)
    log_mass = special.gammaln(61) + (rows * np.log(probability) - special.gammaln(rows + 1)).sum(1)
    assert 0 < np.exp(log_mass[divergence > balls.radius]).sum() <= 0.5


def test_urn_martingale_exceeds_its_threshold_outside_the_ball():
    counts, delta = np.array([300.0, 0.0, 120.0, 1.0]), 0.01
    center, radius = build_polya_balls(counts, np.array([0, 4]), delta)
    candidates = np.random.default_rng(0).dirichlet(0.05 * counts + 0.5, 400)
    candidates = candidates[special.rel_entr(center, candidates).sum(axis=1) > radius]
    ratios = []
    for concentration, fraction in (1 / 64, 0.3), (8, 0.1), (64, 0.1):
        terms = [
            np.log(concentration + np.arange(count) / candidates[:, [outcome]]).sum(axis=1)
            for outcome, count in enumerate(counts)
        ]
        normalizer = np.log(concentration + np.arange(counts.sum())).sum()
        ratios.append(sum(terms) - normalizer + math.log(delta * fraction))
    assert len(candidates) > 100 and np.max(ratios, axis=0).min() >= 0


@pytest.mark.parametrize(("ones", "total"), [(1, 30), (500, 1000), (3, 10**5), (998, 1000)])
def test_betting_mixture_exceeds_its_threshold_at_the_radius(ones, total):
    delta, mean = 0.01, ones / total
    radius = compute_betting_radius(np.array([float(total)]), np.array([0, 2]), delta)[0]

    def compute_excess(p):
        return special.rel_entr([mean, 1 - mean], [p, 1 - p]).sum() - radius

    bound = optimize.brentq(compute_excess, mean, 1 - 1e-15)
    bets = np.concatenate([np.geomspace(1e-12, 0.01, 4000), np.linspace(0.0101, 1 - 1e-9, 20000)])
    log_wealth = ones * np.log1p(-bets) + (total - ones) * np.log1p(bets * bound / (1 - bound))
    mixture = integrate.trapezoid(np.exp(log_wealth) / (1e-8 + bets), bets) / math.log1p(1e8)
    assert mixture >= 2 / delta


@pytest.mark.parametrize("horizon", [None, 5])
@pytest.mark.parametrize("seed", range(6))
def test_bounds_contain_the_exact_values_and_converge(seed, horizon):
    model = build_random_model(seed)
    facts = {"legal": model.legal, "gamma": 0.9, "reward_range": (-1, 1), "horizon": horizon}
    assumptions, uniform = Assumptions(**facts), np.full((4, 2), 0.5)
    uniform_value = sa_rl.evaluate(model, uniform, 0.9, horizon=horizon).start_value
    exact = sa_rl.solve(model, 0.9, horizon=horizon).q
    for sample_count in 0, 1, 50, 10**4, 10**9:
        counts = sample_counts(model, sample_count, seed)
        starts = np.random.default_rng(seed).multinomial(sample_count, model.start)
        certificate = certify_policy(counts, assumptions, start_counts=starts)
        assert_covers(certificate, model, 0.9, horizon=horizon)
        given = certify_policy(counts, assumptions, start_counts=starts, policy=uniform)
        assert_covers(given, model, 0.9, horizon=horizon)
        intervals = certify(counts, exact, delta=0.05, **facts)
        assert ((intervals.lower <= exact) & (exact <= intervals.upper)).all()
        for is_fixed in True, False:
            lower, upper = bound_start_value(
                counts, assumptions, uniform, start_counts=starts, is_fixed=is_fixed
            )
            assert lower <= uniform_value <= upper
    assert max(certificate.suboptimality_bound, upper - lower, intervals.error) < 0.01


def test_proven_optimal_policy_loses_less_than_the_interval_width():
    model = build_random_model(0)
    assumptions = Assumptions(legal=model.legal, gamma=0.9, reward_range=(-1, 1))
    result = certify_policy(sample_counts(model, 10**7), assumptions, start_counts=[1, 0, 0, 0])
    assert result.suboptimality_bound < 1e-9
    assert result.optimal_value_upper_bound - result.value_lower_bound > 0.01


def test_unobserved_start_state_lowers_the_bound():
    counts = TransitionCounts(2, 1)
    counts.add([0], [0], [1.0], [True], [10**6])
    assumptions = Assumptions(legal=np.ones((2, 1), bool), gamma=0.5, value_range=(-100, 1))
    sampled = certify_policy(counts, assumptions, start_counts=[100, 0])
    # A start of probability 0.029 is missed by 100 episodes with probability above 0.05.
    assert -10 < sampled.value_lower_bound < 1 - 0.029 * 101
    assert certify_policy(counts, assumptions, start_distribution=[1, 0]).value_lower_bound > 0.99


def test_value_range_narrows_both_certificates():
    counts, exact = sample_counts(FROZEN_LAKE, 3000), sa_rl.solve(FROZEN_LAKE, 0.99).q
    widths = []
    for value_range in None, (0, 1):
        facts = {"gamma": 0.99, "reward_range": (0, 1), "value_range": value_range}
        intervals = certify(counts, exact, legal=ALL_ACTIONS, delta=0.05, **facts)
        assert ((intervals.lower <= exact) & (exact <= intervals.upper)).all()
        assumptions = Assumptions(legal=ALL_ACTIONS, **facts)
        result = certify_policy(counts, assumptions, start_distribution=FROZEN_LAKE.start)
        assert_covers(result, FROZEN_LAKE, 0.99)
        widths.append([intervals.error, result.suboptimality_bound])
    assert (np.array(widths[1]) < 0.8 * np.array(widths[0])).all()


def test_zero_reward_loop_requires_a_model_or_a_horizon():
    counts, start = sample_counts(FROZEN_LAKE, 10**6), FROZEN_LAKE.start

    def certify_undiscounted(**facts):
        assumptions = Assumptions(legal=ALL_ACTIONS, gamma=1, value_range=(0, 1), **facts)
        result = certify_policy(counts, assumptions, start_distribution=start)
        assert_covers(result, FROZEN_LAKE, 1, horizon=facts.get("horizon"))
        return result

    without_model = certify_undiscounted()
    assert without_model.optimal_value_upper_bound == 1 and "horizon=" in without_model.advice
    assert without_model.value_lower_bound > 0.8
    assert certify_undiscounted(model=FROZEN_LAKE).suboptimality_bound < 0.03
    finite = certify_undiscounted(horizon=100)
    assert 0.72 < finite.value_lower_bound < 0.7442 < finite.optimal_value_upper_bound < 0.77
    assert finite.policy.shape == (100, 16) and finite.advice is None


@pytest.mark.parametrize(
    ("gamma", "horizon", "max_return"), [(0.999, None, 1000), (1, 7, 7), (0.5, None, 2)]
)
@pytest.mark.parametrize("sign", [1, -1])
def test_observed_cycle_contradicts_a_narrow_value_range(gamma, horizon, max_return, sign):
    counts = TransitionCounts(2, 1)
    counts.add([0, 1], [1, 0], [sign, sign], [False, False])

    def certify_with_limit(limit):
        facts = {"gamma": gamma, "horizon": horizon, "value_range": sorted([0, sign * limit])}
        assumptions = Assumptions(legal=np.ones((2, 1), bool), **facts)
        return certify_policy(counts, assumptions, start_counts=[1, 0])

    assert certify_with_limit(max_return).suboptimality_bound <= max_return
    with pytest.raises(sa_rl.NotApplicable, match="outside the declared value_range"):
        certify_with_limit(0.999 * max_return)


@pytest.mark.parametrize(
    "uncertainty",
    [sa_rl.Contamination(0.2), sa_rl.KullbackLeibler(0.05), sa_rl.Wasserstein(0.1)],
    ids=repr,
)
def test_robust_bounds_contain_the_robust_values(uncertainty):
    model = build_random_model(1)
    facts = {"legal": model.legal, "gamma": 0.7, "reward_range": (-1, 1), "model": model}
    facts["uncertainty"] = uncertainty
    exact = sa_rl.solve(model, 0.7, uncertainty=uncertainty).q
    for sample_count in 0, 30, 10**4, 10**9:
        counts = sample_counts(model, sample_count)
        intervals = certify(counts, exact, delta=0.05, **facts)
        assert ((intervals.lower <= exact) & (exact <= intervals.upper)).all()
        result = certify_policy(counts, Assumptions(**facts), start_distribution=model.start)
        assert_covers(result, model, 0.7, uncertainty=uncertainty)
    assert intervals.error < 0.1 * np.abs(exact - sa_rl.solve(model, 0.7).q).max()
    assert (intervals.target, result.target) == ("the robust Q*", "the robust values")


@pytest.mark.parametrize(
    ("starts", "error", "message"),
    [
        ({}, TypeError, "exactly one"),
        ({"start_counts": [0.5] * 16}, ValueError, "16 non-negative integers"),
        ({"start_distribution": [1.0] * 16}, ValueError, "sum to 1"),
    ],
)
def test_invalid_start_raises(starts, error, message):
    assumptions = Assumptions(legal=ALL_ACTIONS, gamma=0.9, value_range=(0, 1))
    with pytest.raises(error, match=message):
        certify_policy(TransitionCounts(16, 4), assumptions, **starts)
