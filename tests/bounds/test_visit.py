"""Unit tests of the visit bound's components, because a loose bound passes any simulation."""

import numpy as np
import pytest
from scipy import sparse
from scipy.signal import lfilter

from sa_rl.bounds.visit.bound import build_successor_links, build_worst_case_links
from sa_rl.bounds.visit.counts import (
    NoiseBound,
    StepsizeDecay,
    VisitTimes,
    compute_max_visits,
    compute_min_visits,
    compute_noise_bound,
    compute_residual_weight,
    compute_weight_bounds,
)
from sa_rl.bounds.visit.envelope import EntryConstants, compute_envelope
from sa_rl.sa.operator import Successors
from sa_rl.sa.stepsizes import PerVisit, convert_to_stepsize

STEPSIZES = [
    PerVisit(20, 20, 1),
    PerVisit(1, 1, 1),
    PerVisit(0.5, 3, 0.6),
    convert_to_stepsize(0.01),
]
GRID = np.array([0.0, 1000, 2000, 5000, 10000])
REFERENCE_VISIT_TIMES = VisitTimes(
    *np.array([[4.0], [2.0], [3.0], [8.0]]), np.log(2 * 25 / 0.1)
)  # b = 2h.


def compute_exact_weights(stepsize, count):
    """Return v(n) and w(n) for n = 0 to `count`."""
    v, w = [0.0], [0.0]
    for alpha in stepsize(np.arange(count)).tolist():
        v.append((1 - alpha) ** 2 * v[-1] + alpha**2)
        w.append(max((1 - alpha) * w[-1], alpha))
    return np.array(v), np.array(w)


def look_up_noise_bound(bound, counts):
    cell = np.searchsorted(bound.counts, counts, side="right") - 1
    return bound.deviation_factor[cell], bound.range_factor[cell]


def compute_union_bound(stepsize, window):
    """Return Bernstein's bound with a union over 10,000 counts, as in the reference values."""
    (v, w), iota = compute_exact_weights(stepsize, 10_000), window * np.log(4 * 10_000 / 0.1)
    terms = np.sqrt(2 * v * iota), w * iota / 3
    return NoiseBound(
        np.arange(10_001.0), *(np.maximum.accumulate(x[::-1])[::-1].copy() for x in terms)
    )


def test_visit_count_bounds_match_reference_values():
    assert [compute_min_visits(REFERENCE_VISIT_TIMES, 0, t) for t in GRID[1:]] == [
        236,
        525,
        1439,
        3008,
    ]
    assert [compute_max_visits(REFERENCE_VISIT_TIMES, 0, t) for t in GRID[1:]] == [
        686,
        1251,
        2880,
        5526,
    ]


@pytest.mark.parametrize(
    ("stepsize", "window", "expected"),
    [
        (PerVisit(4, 4, 1), 1, [1.28512, 0.935966, 0.605475, 0.411365]),
        (convert_to_stepsize(0.01), 2, [1.39090, 1.02657, 0.810932, 0.703061]),
    ],
)
def test_envelope_matches_reference_values(stepsize, window, expected):
    noise = compute_union_bound(stepsize, window)
    entries = EntryConstants(np.zeros(1, dtype=np.int64), *np.array([[0.5], [0.5], [2.0], [2.0]]))
    levels = compute_envelope(
        GRID,
        REFERENCE_VISIT_TIMES,
        StepsizeDecay.from_stepsize(stepsize),
        noise,
        noise,
        entries,
        build_worst_case_links(1, 0.5),
    )
    np.testing.assert_allclose(levels, [2, *expected], rtol=5e-6)


@pytest.mark.parametrize("stepsize", STEPSIZES, ids=str)
def test_residual_weight_is_a_tight_bound_on_the_product(stepsize):
    for first, visits in [(0, 0), (0, 5), (7, 300), (8000, 1000), (8192, 1), (50_000, 20_000)]:
        exact = np.prod(1 - stepsize(np.arange(first, first + visits)))
        bound = compute_residual_weight(
            StepsizeDecay.from_stepsize(stepsize), float(first), float(visits)
        )
        assert exact * (1 - 1e-10) <= bound <= 1.02 * exact + 1e-15


@pytest.mark.parametrize("stepsize", STEPSIZES, ids=str)
def test_weight_bounds_are_valid_and_tight(stepsize):
    edges = np.unique(np.ceil(np.geomspace(1, 100_000, 700)))
    bounds = compute_weight_bounds(StepsizeDecay.from_stepsize(stepsize), edges)
    for bound, exact in zip(bounds, compute_exact_weights(stepsize, 100_000), strict=True):
        maxima = np.maximum.reduceat(exact, edges.astype(int))[:-1]
        assert (bound >= maxima * (1 - 1e-10)).all() and (bound <= 1.02 * maxima).all()


@pytest.mark.parametrize(
    ("window", "probability", "max_ratio"), [(1, 0.5, 2), (1, 0.002, 4), (4, 0.5, 2.3)]
)
def test_noise_bound_holds_at_all_counts_simultaneously(window, probability, max_ratio):
    """In the worst case, noise terms `window` apart are independent and the others are copies."""
    rng, stepsize, count = np.random.default_rng(0), convert_to_stepsize(0.02), 4000
    noise = (
        np.repeat(rng.random((1000, count // window)) < probability, window, axis=1) - probability
    )
    average = lfilter([0.02], [1, -0.98], noise)
    deviation_factor, range_factor = look_up_noise_bound(
        compute_noise_bound(stepsize, count, window, np.log(1 / 0.5)), np.arange(1, count + 1)
    )
    max_ratios = (
        average
        / (
            np.sqrt(probability * (1 - probability)) * deviation_factor
            + (1 - probability) * range_factor
        )
    ).max(axis=1)
    assert np.mean(max_ratios > 1) <= 0.5
    assert np.median(max_ratios) > 1 / max_ratio


@pytest.mark.parametrize(
    "chain",
    [
        [[0.1, 0.9], [0.05, 0.95]],
        [[0.98, 0.02], [0.01, 0.99]],
        [[0, 0.3, 0.7, 0], [0, 0, 0, 1], [0, 0, 0, 1], [1, 0, 0, 0]],
    ],
    ids=["fast", "slow", "periodic"],
)
def test_visit_counts_lie_between_their_bounds(chain):
    chain, rng = np.array(chain, dtype=float), np.random.default_rng(0)
    target = 0 if len(chain) == 2 else 1
    stopped_chain = np.where(np.arange(len(chain)) == target, 0, chain)
    hitting_times = np.linalg.solve(np.eye(len(chain)) - stopped_chain, np.ones(len(chain)))
    max_hitting_time, mean = hitting_times.max(keepdims=True), hitting_times[[target]]
    visit_times = VisitTimes(
        max_hitting_time, mean, mean, 2 * max_hitting_time - mean, np.log(1 / 0.1)
    )
    state, visits, thresholds = (
        np.full(1000, hitting_times.argmax()),
        np.zeros(1000),
        chain.cumsum(axis=1),
    )
    for step in range(1, 4001):
        state = (rng.random((1000, 1)) > thresholds[state]).sum(axis=1)
        visits += state == target
        if step in (100, 1000, 4000):
            low, high = (
                compute_min_visits(visit_times, 0, step),
                compute_max_visits(visit_times, 0, step),
            )
            assert np.mean(visits < low) <= 0.1 and np.mean(visits > high) <= 0.1
    assert high - low < 10 * visits.std()


def test_envelope_converges_to_the_fixed_point_of_the_successor_errors():
    """With exact counts and no sampling deviation, the envelope solves E = R + βP max(E − gap)."""
    rng, state = np.random.default_rng(0), np.repeat(np.arange(4), 2)
    probability = rng.dirichlet(np.ones(5), 8)[:, :4]
    size, gap = rng.random(8), np.tile([0, 0.2], 4)
    links = build_successor_links(
        Successors(sparse.csr_array(probability), state, np.full(8, 0.1), 0.8, gap), 0.9
    )
    one, zero = np.ones(1), np.zeros(1)
    entries = EntryConstants(np.zeros(8, dtype=np.int64), size, size, np.ones(8), np.full(8, 10.0))
    noise, successor_noise = NoiseBound(zero, one, zero), NoiseBound(zero, zero, zero)
    decay = StepsizeDecay.from_stepsize(convert_to_stepsize(0.5))
    levels = compute_envelope(
        np.arange(900.0),
        VisitTimes(one, one, one, one, 1.0),
        decay,
        noise,
        successor_noise,
        entries,
        links,
    )
    expected = np.zeros(8)
    for _ in range(500):
        target_errors = 0.1 * expected.reshape(4, 2).sum(1) + 0.8 * (expected - gap).reshape(
            4, 2
        ).max(1)
        expected = size + 0.9 * probability @ target_errors
    assert expected.max() <= levels[-1] <= expected.max() * 1.001
