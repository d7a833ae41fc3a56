"""Means, covariances and constants, compared with an explicit Markov chain on windows."""

from functools import cache

import numpy as np
import pytest
from chain_problems import (
    CHAIN_TYPES,
    build_problem,
    compute_distribution_and_deviation,
    draw_random_policy,
    enumerate_chain,
    enumerate_steps,
)

from sa_rl.mdp.chain import SamplingChain
from sa_rl.operators import (
    affine,
    build_trace_operator,
    pair_window_operator,
    state_window_operator,
)
from sa_rl.operators.soft_control import build_sarsa_operator
from sa_rl.sa.norms import QuadraticNorm

GAMMA = 0.8
POLICY, BEHAVIOR = (
    draw_random_policy(build_problem("continuing", n_states=2), seed) for seed in (1, 2)
)
RATIO = POLICY / BEHAVIOR
C, RHO = 0.9 * np.minimum(RATIO, 1), np.minimum(RATIO, 1.1)


@cache
def build_window_chain(chain_type, n):
    """Return the model, and the chain whose state is n steps and the position after them."""
    model = build_problem(chain_type, n_states=2)

    def extend_window(node):
        steps, position = node
        for probability, step, successor in enumerate_steps(model, BEHAVIOR, position):
            yield probability, ((*steps, step)[-n:], successor)

    nodes = [((), (0, 0))]
    for _ in range(n):
        nodes = list(
            dict.fromkeys(successor for node in nodes for _, successor in extend_window(node))
        )
    nodes, matrix = enumerate_chain(nodes, extend_window)
    return model, [steps for steps, _ in nodes], matrix, *compute_distribution_and_deviation(matrix)


def build_state_update(c, rho):
    def compute_update(steps, v):
        total, weight = 0.0, 1.0
        for s, a, reward, successor, terminated, last in steps:
            total += weight * rho[s, a] * (reward + GAMMA * v[successor] * (not terminated) - v[s])
            weight *= GAMMA * c[s, a] * (not last)
        return steps[0][0], total

    return compute_update


def compute_qtrace_update(steps, values):
    total, weight, q = 0.0, 1.0, values.reshape(2, 2)
    for index, (s, a, reward, successor, terminated, last) in enumerate(steps):
        weight *= C[s, a] if index else 1.0
        total += weight * (
            reward + GAMMA * (BEHAVIOR * RHO * q)[successor].sum() * (not terminated) - q[s, a]
        )
        weight *= GAMMA * (not last)
    return 2 * steps[0][0] + steps[0][1], total


def compute_sarsa_update(steps, values):
    (s, a, reward, successor, terminated, last), q = steps[0], values.reshape(2, 2)
    next_value = BEHAVIOR[successor] @ q[successor] if last else q[successor, steps[1][1]]
    return 2 * s + a, reward + GAMMA * next_value * (not terminated) - q[s, a]


ONES = np.ones((2, 2))
METHODS = {
    "td": (
        2,
        2,
        build_state_update(ONES, ONES),
        lambda chain, f: state_window_operator(chain, GAMMA, 2, f),
    ),
    "vtrace": (
        3,
        2,
        build_state_update(C, RHO),
        lambda chain, f: state_window_operator(chain, GAMMA, 3, f, policy=POLICY, c=C, rho=RHO),
    ),
    "qtrace": (
        3,
        4,
        compute_qtrace_update,
        lambda chain, f: pair_window_operator(chain, GAMMA, 3, POLICY, C, BEHAVIOR * RHO, f),
    ),
    "sarsa": (
        2,
        4,
        compute_sarsa_update,
        lambda chain, f: build_sarsa_operator(chain, GAMMA, BEHAVIOR, f, expected=False),
    ),
}


def build_features(size, linear):
    return np.random.default_rng(0).normal(size=(size, size // 2)) if linear else None


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("chain_type", CHAIN_TYPES)
@pytest.mark.parametrize("name", METHODS)
def test_window_constants_match_the_explicit_chain(name, chain_type, linear):
    n, size, compute_update, build_operator = METHODS[name]
    model, paths, matrix, distribution, deviation = build_window_chain(chain_type, n)
    features = build_features(size, linear)
    operator = build_operator(SamplingChain(model, BEHAVIOR), features)
    design = features if linear else np.eye(size)

    def compute_updates(x):
        entries, amounts = zip(*(compute_update(steps, design @ x) for steps in paths), strict=True)
        return design[list(entries)] * np.array(amounts)[:, None]

    noise, axes = compute_updates(operator.root), np.eye(operator.dimension)
    slopes = np.stack([compute_updates(operator.root + axis) - noise for axis in axes], axis=-1)
    np.testing.assert_allclose(distribution @ noise, 0, atol=1e-12)
    np.testing.assert_allclose(operator.matrix, np.tensordot(distribution, slopes, 1), atol=1e-12)

    half_covariance = (noise.T * distribution) @ (deviation @ noise - noise / 2)
    covariance = operator.noise_covariance
    np.testing.assert_allclose(
        np.diag(covariance) if covariance.ndim == 1 else covariance,
        half_covariance + half_covariance.T,
        atol=1e-10,
    )

    if not linear:
        gap = 1 - np.abs(axes + operator.matrix).sum(axis=1).max()
        assert operator.contraction_gap == pytest.approx(gap)
    # The Poisson solution, conditional on the last window.
    solution = matrix @ deviation
    for drift in operator.drifts:
        norm, variance = drift.norm, drift.variance
        lipschitz = compute_operator_norms(slopes, norm).max()
        assert lipschitz <= drift.lipschitz * (1 + 1e-9)
        if not model.time_limit:  # A time limit excludes some of the paths.
            assert drift.lipschitz == pytest.approx(lipschitz)
        assert norm(noise).max() <= drift.noise_at_fixed_point * (1 + 1e-9)
        assert drift.noise_at_fixed_point <= 1.3 * norm(noise).max()
        assert distribution @ norm(noise) ** 2 <= variance.noise**2 * (1 + 1e-9)
        poisson_slope = compute_operator_norms(np.tensordot(solution, slopes, 1), norm).max()
        assert (
            poisson_slope
            <= variance.poisson_lipschitz
            <= drift.poisson_constant * drift.lipschitz * (1 + 1e-9)
        )
        assert distribution @ norm(solution @ noise) ** 2 <= variance.poisson_noise**2


def compute_operator_norms(matrices, norm):
    if not isinstance(norm, QuadraticNorm):
        return np.abs(matrices).sum(axis=-1).max(axis=-1)
    factor = np.linalg.cholesky(norm.matrix).T
    return np.linalg.norm(factor @ matrices @ np.linalg.inv(factor), 2, axis=(-2, -1))


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("chain_type", CHAIN_TYPES)
def test_trace_operator_equals_a_long_window(chain_type, linear):
    model = build_problem(chain_type)
    chain, features = SamplingChain(model, draw_random_policy(model, 0)), build_features(4, linear)
    trace = build_trace_operator(chain, GAMMA, 0.6, features)
    window = state_window_operator(chain, GAMMA, 40, features, c=np.full((4, 2), 0.6))
    for name in ("matrix", "offset", "root", "noise_covariance"):
        np.testing.assert_allclose(getattr(trace, name), getattr(window, name), atol=1e-9)


@pytest.mark.parametrize("chain_type", CHAIN_TYPES)
def test_fallback_poisson_bound_is_at_least_the_exact_one(chain_type, monkeypatch):
    model = build_problem(chain_type)
    chain = SamplingChain(model, draw_random_policy(model, 0))
    exact = state_window_operator(chain, GAMMA, 1, build_features(4, True)).drifts[0].variance
    monkeypatch.setattr(affine, "_MAX_EXACT_WORK", 0)
    fallback = state_window_operator(chain, GAMMA, 1, build_features(4, True)).drifts[0].variance
    assert exact.poisson_lipschitz <= fallback.poisson_lipschitz * (1 + 1e-9)
    assert exact.poisson_noise <= fallback.poisson_noise * (1 + 1e-9)


@pytest.mark.parametrize("chain_type", CHAIN_TYPES)
@pytest.mark.parametrize("name", ["td", "vtrace", "qtrace"])
def test_fallback_lipschitz_bound_is_at_least_the_exact_one(name, chain_type, monkeypatch):
    chain, build_operator = (
        SamplingChain(build_problem(chain_type, n_states=2), BEHAVIOR),
        METHODS[name][3],
    )
    exact = build_operator(chain, None).drifts
    monkeypatch.setattr("sa_rl.operators.windows._MAX_PATH_STEPS", 0)
    for exact_drift, fallback in zip(exact, build_operator(chain, None).drifts, strict=True):
        assert exact_drift.lipschitz <= fallback.lipschitz * (1 + 1e-9)


def test_gaps_have_their_closed_forms_on_a_continuing_task():
    model = build_problem("continuing")
    policy, behavior = (draw_random_policy(model, seed) for seed in (1, 2))
    chain, c = SamplingChain(model, behavior), np.minimum(policy / behavior, 1)
    min_state_frequency, min_pair_frequency = (
        chain.state_frequencies.min(),
        chain.pair_frequencies.min(),
    )
    gap = state_window_operator(chain, GAMMA, 3).contraction_gap
    assert gap == pytest.approx(min_state_frequency * (1 - GAMMA**3))
    gap = build_trace_operator(chain, GAMMA, 0.5).contraction_gap
    assert gap == pytest.approx(min_state_frequency * (1 - GAMMA) / (1 - GAMMA * 0.5))
    min_trace_mean = (behavior * c).sum(axis=1).min()
    series = sum((GAMMA * min_trace_mean) ** index for index in range(3))
    retrace = pair_window_operator(chain, GAMMA, 3, policy, c, policy)
    assert retrace.contraction_gap >= min_pair_frequency * (1 - GAMMA) * series
    vtrace = state_window_operator(chain, GAMMA, 3, policy=policy, c=c, rho=c)
    assert vtrace.contraction_gap >= min_state_frequency * (1 - GAMMA) * min_trace_mean * series
