"""Each lemma of the instance bound, against an exact computation or a NumPy simulation."""

import itertools

import numpy as np
import pytest
from scipy import linalg

import sa_rl
from sa_rl.agents import NStepTD, QLearning, Retrace, TDLambda
from sa_rl.bounds.instance.bound import build_problem
from sa_rl.bounds.instance.concentration import (
    bound_martingale,
    bound_martingale_maximum,
    bound_path_sum,
)
from sa_rl.bounds.instance.coupling import compute_coupling_factor
from sa_rl.bounds.instance.envelope import Envelope
from sa_rl.bounds.instance.mean_path import Comparison, update_comparison

TRANSITIONS = np.array([[0.1, 0.8, 0.1], [0.2, 0.1, 0.7], [0.8, 0.1, 0.1]])
REWARDS = np.array([[0.0, 1.0, -2.0], [3.0, 0.0, 1.0], [0.0, -1.0, 4.0]])
GAMMA = 0.5


def build_chain(time_limit=None):
    """Return a three-state model with one action."""
    return sa_rl.FiniteMDP.from_arrays(
        TRANSITIONS[:, None], REWARDS[:, None], "sas", start=[1, 0, 0], time_limit=time_limit
    )


def sample_states(run_count, step_count):
    """Return trajectories of the chain, of shape (step_count + 1, run_count)."""
    uniforms = np.random.default_rng(0).random((step_count, run_count, 1))
    states, cumulative = np.zeros((step_count + 1, run_count), int), TRANSITIONS.cumsum(1)[:, :-1]
    for step in range(step_count):
        states[step + 1] = (uniforms[step] > cumulative[states[step]]).sum(axis=1)
    return states


def extend_envelope(problem, first_step, radius, step):
    envelope = Envelope(problem, first_step, radius)
    while envelope.end_step <= step:
        assert envelope.add_cell()
    return envelope


@pytest.mark.parametrize("delta", [0.5, 0.05])
def test_visit_counts_exceed_the_path_sum_bound_less_often_than_delta(delta):
    mixing = NStepTD(build_chain(), gamma=GAMMA).operator.linearization.mixing
    counts = (sample_states(4000, 300)[:-1, :, None] == np.arange(3)).sum(axis=0)
    oscillations, means = mixing.count_oscillations, 300 * mixing.entry_frequencies
    upper = bound_path_sum(means, oscillations, oscillations, -np.log(delta))
    assert (counts > upper).mean(axis=0).max() <= delta
    assert (counts < 2 * means - upper).mean(axis=0).max() <= delta


def test_maximum_of_martingales_spends_delta_on_the_rows_that_matter():
    variance, jumps = np.array([1.0, 1e-6, 0.0]), np.array([0.1, 0.0, 0.0])
    level = bound_martingale_maximum(np.zeros(3), variance, jumps, 0.05)
    single = bound_martingale(variance, jumps, np.log(2 / 0.05))[0]
    assert single <= level <= single * (1 + 1e-5)


@pytest.mark.parametrize(("agent_type", "settings"), [(NStepTD, {"n": 3}), (TDLambda, {})])
def test_poisson_weights_bound_the_solution_on_the_product_chain(agent_type, settings):
    time_limit, gamma = 5, 0.9
    linearization = agent_type(
        build_chain(time_limit), gamma=gamma, **settings
    ).operator.linearization
    product = np.kron(np.eye(time_limit, k=1), TRANSITIONS)
    product[-3:, 0] = 1.0
    frequencies = linalg.null_space(product.T - np.eye(15))[:, 0]
    frequencies /= frequencies.sum()
    deviation = np.linalg.inv(np.eye(15) - product + frequencies) - frequencies
    returns = linearization.returns
    carried = [
        np.linalg.matrix_power(returns.decay * TRANSITIONS, lag) for lag in range(time_limit)
    ]
    means = [
        sum(carried[: min(remaining, returns.window or time_limit)])
        @ (gamma * TRANSITIONS - np.eye(3))
        for remaining in range(time_limit, 0, -1)
    ]
    weighted = frequencies[:, None] * np.vstack(means)
    assert np.allclose(weighted.reshape(-1, 3, 3).sum(axis=0), linearization.jacobian)
    for state in range(3):
        solution = deviation @ (np.vstack(means) * (np.arange(15) % 3 == state)[:, None])
        # The constant of a Poisson solution is free, and the bound takes 0 at a restart.
        sizes = np.abs(solution - solution[0]).sum(axis=1).reshape(-1, 3).max(axis=0)
        assert (
            sizes <= returns.mean_lipschitz * linearization.mixing.poisson_weights[:, state]
        ).all()


def test_lipschitz_constants_bound_every_retrace_window():
    model, gamma = sa_rl.envs.garnet(2, 2, 2, seed=0), 0.9
    policy = np.array([[0.9, 0.1], [0.3, 0.7]])
    returns = Retrace(model, gamma=gamma, n=3, policy=policy).operator.linearization.returns
    coefficients, sizes = np.minimum(1, 2 * policy).ravel(), []
    for *pairs, last_state in itertools.product(range(4), range(4), range(4), range(2)):
        combination, weight = np.zeros((2, 2)), 1.0
        for lag, next_state in enumerate([pairs[1] // 2, pairs[2] // 2, last_state]):
            weight *= gamma * coefficients[pairs[lag]] if lag else 1.0
            assert weight <= returns.decay**lag * (1 + 1e-12)
            combination[next_state] += weight * gamma * policy[next_state]
            combination.flat[pairs[lag]] -= weight
        assert abs(combination.sum()) <= returns.shift_lipschitz * (1 + 1e-12)
        sizes.append(np.abs(combination).sum())
    assert returns.path_lipschitz / 1.5 < max(sizes) <= returns.path_lipschitz * (1 + 1e-12)


@pytest.mark.parametrize("features", [None, np.array([[1.0, 0.2], [-0.5, 1.0], [0.3, -2.0]])])
def test_response_tables_bound_the_matrix_exponential(features):
    operator = TDLambda(build_chain(), gamma=0.9, lam=0.3, features=features).operator
    response = build_problem(operator, sa_rl.Polynomial(1, 10, 0.75), 0.05).response
    matrix, design = operator.matrix, np.eye(3) if features is None else features
    rows = np.vstack([design, design - design.mean(axis=0)])
    for index, (near, far) in enumerate(itertools.pairwise(response.edges[:60])):
        for lag in np.linspace(near - response.margin, far + response.margin, 5):
            propagated = rows @ linalg.expm(lag * matrix)
            gains, slopes = np.abs(propagated @ design.T), np.abs(propagated @ matrix @ design.T)
            assert (gains.max(axis=1) <= response.table.peak[index]).all()
            assert (gains @ operator.entry_frequencies <= response.table.mass[index]).all()
            assert (slopes.max(axis=1) <= response.table.slope[index]).all()
            norms = (
                np.abs(propagated @ np.linalg.pinv(design)).sum(axis=1).reshape(2, 3).max(axis=1)
            )
            assert lag < 0 or (norms <= response.bound_transient(lag) * (1 + 1e-12)).all()


def test_leading_variance_matches_the_exact_second_moments():
    alpha, step_count = 1e-6, 2**22
    operator = NStepTD(build_chain(), gamma=GAMMA).operator
    # The moments E[(e, 1)(e, 1)ᵀ; state] follow a linear recursion.
    recursion, root = np.zeros((3, 16, 3, 16)), operator.root
    for state, next_state in itertools.product(range(3), repeat=2):
        update = np.eye(4)
        update[state, next_state] += alpha * GAMMA
        update[state, state] -= alpha
        td_error = REWARDS[state, next_state] + GAMMA * root[next_state] - root[state]
        update[state, 3] = alpha * td_error
        recursion[next_state, :, state] = TRANSITIONS[state, next_state] * np.kron(update, update)
    moments = np.linalg.matrix_power(recursion.reshape(48, 48), step_count)[:, 15]
    expected = np.sqrt(moments.reshape(3, 4, 4).sum(axis=0).diagonal()[:3])
    problem = build_problem(operator, sa_rl.Polynomial(alpha, 1, 0), 0.05)
    terms = extend_envelope(problem, 0.0, 0.0, step_count).compute_terms(step_count)
    assert (expected <= terms.leading_deviation[:3]).all()
    assert (terms.leading_deviation[:3] <= 1.03 * expected).all()


def test_each_remainder_term_bounds_its_simulated_value():
    first_step, step_count, run_count, radius = 8_000, 16_000, 100, 3.0
    stepsize, operator = sa_rl.PerVisit(4, 4, 1), NStepTD(build_chain(), gamma=GAMMA).operator
    problem = build_problem(operator, stepsize, 0.05)
    frequencies, root, jacobian = operator.frequencies, operator.root, operator.matrix
    times = np.array([problem.schedule.compute_time(k) for k in range(first_step, step_count + 1)])
    eigenvalues, vectors = np.linalg.eig(jacobian / frequencies[:, None])
    decays = np.exp(np.outer(times[-1] - times, eigenvalues))
    means = np.diff(decays, axis=0) / -eigenvalues / np.diff(times)[:, None]
    responses = ((vectors * means[:, None]) @ np.linalg.inv(vectors)).real
    deviation = np.linalg.inv(np.eye(3) - TRANSITIONS + frequencies) - frequencies

    states, runs = sample_states(run_count, step_count), np.arange(run_count)
    counts = (states[:first_step, :, None] == np.arange(3)).sum(axis=0)
    initial = radius * np.array([1.0, -1.0, 1.0])
    errors = np.tile(initial, (run_count, 1))
    leading, martingale, mismatch = np.zeros((3, run_count, 3))
    for index, step in enumerate(range(first_step, step_count)):
        state, next_state, alphas = states[step], states[step + 1], stepsize(counts)
        references, visit = (times[index + 1] - times[index]) / frequencies, np.eye(3)[state]
        noise = REWARDS[state, next_state] + GAMMA * root[next_state] - root[state]
        td_errors = noise + GAMMA * errors[runs, next_state] - errors[runs, state]
        drifts, update = errors @ jacobian.T, visit * td_errors[:, None]
        correction = (deviation[next_state] - deviation[state]) * drifts / frequencies
        leading += references * visit * noise[:, None] @ responses[index].T
        martingale += alphas * (update - drifts + correction) @ responses[index].T
        mismatch += (alphas - references) * drifts @ responses[index].T
        errors += alphas * update
        counts += visit.astype(int)
    transient = (vectors * decays[0] @ np.linalg.inv(vectors)).real @ initial
    bias = errors - transient - martingale - mismatch

    envelope = extend_envelope(problem, first_step, radius, step_count)
    terms = envelope.compute_terms(step_count)
    assert (leading.std(axis=0) <= 1.15 * terms.leading_deviation[:3]).all()
    assert ((martingale - leading).std(axis=0) <= terms.remainder_deviation[:3]).all()
    assert (np.abs(mismatch) <= terms.mismatch[:3]).all()
    assert (np.abs(bias) <= terms.bias[:3]).all()
    assert np.abs(errors).max() <= envelope.compute_bound(step_count)


def test_coupling_factor_bounds_the_distance_of_two_runs():
    first_step, step_count, stepsize = 3_000, 12_000, sa_rl.PerVisit(4, 4, 1)
    problem = build_problem(QLearning(build_chain(), gamma=GAMMA).operator, stepsize, 0.5)
    states, runs = sample_states(100, step_count), np.arange(100)
    counts = (states[:first_step, :, None] == np.arange(3)).sum(axis=0)
    distances = np.ones((100, 3))
    for state, next_state in itertools.pairwise(states[first_step:]):
        change = GAMMA * distances[runs, next_state] - distances[runs, state]
        distances[runs, state] += stepsize(counts[runs, state]) * change
        counts[runs, state] += 1
    assert distances.max() <= compute_coupling_factor(problem, first_step, step_count) < 0.5


@pytest.mark.parametrize("contamination", [0.0, 0.3])
def test_comparison_bounds_the_shift_that_a_fixed_perturbation_causes(contamination):
    model = sa_rl.envs.garnet(4, 3, 2, seed=0)
    uncertainty = sa_rl.Contamination(contamination)
    operator = sa_rl.agents.RobustQLearning(model, gamma=0.8, uncertainty=uncertainty).operator
    linearization, rng = operator.linearization, np.random.default_rng(0)
    rows = np.concatenate([np.full(12, 0.4), np.full(24, 0.8)])
    comparison = update_comparison(
        linearization.switching, Comparison(np.zeros(12)), rows, np.ones(12)
    )
    perturbations, shifts = rng.choice([-0.4, 0.4], (2000, 12)), np.zeros((2000, 12))
    for _ in range(100):
        drifts = operator.mean(operator.root + perturbations + shifts)
        shifts += (drifts - perturbations @ linearization.jacobian.T) / operator.frequencies
    assert (shifts <= comparison.upper + 1e-9).all()
    assert (shifts >= -comparison.lower - 1e-9).all()
    assert shifts.max() > 0.5 * comparison.upper.max()
