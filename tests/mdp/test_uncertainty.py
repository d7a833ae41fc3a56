"""Each set's worst case, against a convex solver."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.special import rel_entr
from scipy.stats import wasserstein_distance

from sa_rl import ChiSquare, Contamination, KullbackLeibler, TotalVariation, Wasserstein

SET_TYPES = [Contamination, TotalVariation, KullbackLeibler, ChiSquare, Wasserstein]


def solve_convex_program(uncertainty, p, values):
    cp = pytest.importorskip("cvxpy")
    radius, size = uncertainty.radius, len(p)
    q = cp.Variable(size, nonneg=True)
    support = p > 0
    constraints = [cp.sum(q) == 1]
    if isinstance(uncertainty, Contamination):
        constraints += [q >= (1 - radius) * p]
    elif isinstance(uncertainty, TotalVariation):
        constraints += [cp.norm1(q - p) <= 2 * radius]
    elif isinstance(uncertainty, Wasserstein):
        plan = cp.Variable((size, size), nonneg=True)
        cost = cp.sum(cp.multiply(uncertainty.distance**uncertainty.order, plan))
        constraints += [
            cp.sum(plan, 1) == p,
            cp.sum(plan, 0) == q,
            cost <= radius**uncertainty.order,
        ]
    elif radius == 0:
        constraints += [q == p]  # The cones have no interior there.
    elif isinstance(uncertainty, KullbackLeibler):
        constraints += [q @ ~support == 0, cp.sum(cp.rel_entr(q[support], p[support])) <= radius]
    else:
        constraints += [
            q @ ~support == 0,
            cp.norm2((q - p)[support] / np.sqrt(p[support])) <= np.sqrt(radius),
        ]
    return cp.Problem(cp.Minimize(q @ values), constraints).solve(solver=cp.CLARABEL)


@pytest.mark.parametrize("set_type", SET_TYPES)
@pytest.mark.parametrize("radius", [0, 0.003, 0.1, 0.7, 500])
def test_worst_case_matches_cvxpy(set_type, radius):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        size = rng.integers(1, 9)
        p = rng.dirichlet(np.ones(size)) * (rng.random(size) < 0.7)
        p[rng.integers(size)] += 0.1
        p /= p.sum()
        values = rng.integers(3, size=size) if seed % 2 else rng.normal(size=size)
        if set_type is Wasserstein:
            points = rng.integers(4, size=(size, 2))
            distance = np.linalg.norm(points[:, None] - points, axis=-1)
            uncertainty = Wasserstein(radius, distance, order=1 + (seed % 3 == 0))
        else:
            uncertainty = set_type(min(radius, 1) if set_type is Contamination else radius)
        minimum, _ = uncertainty.worst_case(p, values)
        assert minimum == pytest.approx(solve_convex_program(uncertainty, p, values), abs=1e-6)


@pytest.mark.parametrize(("radius", "expected"), [(0, 2.3), (0.5, 1.1), (1, 1.0)])
def test_total_variation_worst_case_matches_the_closed_form(radius, expected):
    minimum, _ = TotalVariation(radius).worst_case([0.4, 0.3, 0.1, 0.2], [1, 2, 5, 4])
    assert minimum == pytest.approx(expected)


def compute_divergence(set_type, q, p):
    if set_type is Contamination:
        return (1 - q[p > 0] / p[p > 0]).max()
    if set_type is TotalVariation:
        return np.abs(q - p).sum() / 2
    if set_type is KullbackLeibler:
        return rel_entr(q, p).sum()
    if set_type is ChiSquare:
        return ((q - p)[p > 0] ** 2 / p[p > 0]).sum() if not q[p == 0].any() else np.inf
    return wasserstein_distance(np.arange(len(p)), np.arange(len(p)), q, p)


weights = st.sampled_from([0, 1e-14, 1e-6, 0.01, 1, 3])
numbers = st.sampled_from([-1e6, 0, 1e-12, 1, 1 + 2e-16, 1 + 1e-9, 2, 7])


@pytest.mark.parametrize("set_type", SET_TYPES)
@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.tuples(weights, numbers), min_size=1, max_size=7).filter(lambda x: x[0][0]),
    st.sampled_from([0, 1e-18, 1e-9, 0.01, 0.5, 1]),
)
@example(atoms=[(0.01, 2), (3, 1e-12), (0.01, 0)], radius=1)
@example(atoms=[(1e-14, -1e6), (1, 0), (1, 0)], radius=0.5)
def test_extreme_inputs_give_a_feasible_worst_case(set_type, atoms, radius):
    p, values = np.array(atoms, dtype=float).T
    p /= p.sum()
    minimum, q = set_type(radius).worst_case(p, values)
    tolerance = 1e-9 * np.abs(values).max()
    assert q.min() >= 0
    assert q.sum() == pytest.approx(1, abs=1e-9)
    assert minimum == pytest.approx(q @ values, abs=tolerance)
    assert minimum <= p @ values + tolerance
    assert compute_divergence(set_type, q, p) <= radius + 1e-7
    if set_type in (KullbackLeibler, ChiSquare) and minimum > values[p > 0].min() + tolerance:
        assert compute_divergence(set_type, q, p) == pytest.approx(radius, abs=1e-7)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Contamination(1.5), ValueError, r"radius must lie in \[0, 1\]"),
        (lambda: TotalVariation(-0.1), ValueError, "radius must lie in"),
        (lambda: ChiSquare(np.nan), ValueError, "radius must lie in"),
        (lambda: KullbackLeibler("0.1"), TypeError, "number"),
        (lambda: Wasserstein(1, np.ones((2, 2))), ValueError, "diagonal"),
        (lambda: Wasserstein(1, order=0.5), ValueError, "order"),
        (lambda: Wasserstein(1, 1 - np.eye(5)).worst_case([1, 0], [1, 2]), ValueError, "5 rows"),
        (lambda: Wasserstein(1).worst_case(np.eye(1, 2001)[0], [0] * 2001), ValueError, "2,000"),
        (lambda: ChiSquare(1).worst_case([0.5, 0.3], [1, 2]), ValueError, "sum to 1"),
    ],
)
def test_invalid_argument_raises_an_error(call, error, message):
    with pytest.raises(error, match=message):
        call()
