"""Measure, by value iteration, how fast a problem's errors decay and how noisy its targets are."""

from typing import NamedTuple

import numpy as np

from sa_rl._jit.tiers import compile_when_hot
from sa_rl._util.types import Floats, Ints
from sa_rl.mdp.policies import EpsilonGreedy, Softmax, build_uniform_policy
from sa_rl.sa.schedules import get_final_value
from sa_rl.training.algorithm import Algorithm, Task
from sa_rl.training.stepsize.transitions import TransitionTable

SWEEP_COUNTS = np.unique(np.round(1.07 ** np.arange(240)).astype(np.int64)) - 1
"""The numbers of sweeps, from 0 to about 1e7, at which a profile gives the bias."""

NOISE_FRACTIONS = np.geomspace(1e-3, 1.0, 10)
"""The ratios of an estimate's standard deviation to its target's, for `maximization_bias`."""

_MAX_SAMPLED_STATE_COUNT = 2000
_MAX_OUTCOME_READS = 10**7  # For each run of value iteration, so construction time is bounded.
_MIN_SWEEP_COUNT, _MAX_SWEEP_COUNT = 12, 20_000
_MIN_UNDISCOUNTED_SWEEP_COUNT = 1000
_TOLERANCE = 1e-5
_STALLED_RATE = 1 - 1e-9
_MIN_OVERESTIMATE = 0.01  # As a fraction of the largest absolute value.


class ErrorProfile(NamedTuple):
    """What determines the error of a one-step tabular method under any per-visit stepsize."""

    bias: Floats
    """The sup-norm error after the first visit and each of `SWEEP_COUNTS` further exact sweeps."""
    noise: float
    """The largest standard deviation of an entry's target at the fixed point."""
    maximization_bias: Floats
    """The mean over states of E max Q − max E Q, at each of `NOISE_FRACTIONS`."""
    persistence: float
    """The sum over sweeps of the fraction of an overestimate that remains."""
    value_range: float
    entry_count: int


class _Backup(NamedTuple):
    """V(s) = Σ_a policy·Q(s, a) + greedy_weight·max_a Q(s, a), with Q = reward + weight·V."""

    state_offsets: Ints
    pair_offsets: Ints
    next_state: Ints
    weight: Floats
    policy: Floats
    greedy_weight: float


def measure_error_profile(
    algorithm: Algorithm, task: Task, table: TransitionTable, initial: Floats
) -> ErrorProfile | None:
    """Measure the profile of `algorithm` on `table`, from the flat initial estimate `initial`.

    Returns:
        None if all values are zero, or if gamma = 1 and value iteration does not converge.
    """
    reward = np.add.reduceat(table.probability * table.reward, table.pair_offsets[:-1])
    backup = _build_backup(algorithm, task, table, reward)
    values, action_values, residuals, _ = _iterate_values(backup, reward)
    remainder = np.zeros_like(values)
    has_converged = residuals[-1] <= _TOLERANCE * residuals[0]
    if not has_converged:
        rate = _estimate_decay_rate(residuals, task.gamma)
        if rate > _STALLED_RATE:
            return None
        next_values = _iterate_values(backup, reward, values, sweep_count=1)[0]
        remainder = (next_values - values) / (1 - rate)
    deviations = _compute_deviations(algorithm, task, table, backup, values, action_values)
    noise = float(deviations.max())
    fixed_point = values + remainder
    scale = max(np.abs(fixed_point).max(), np.abs(action_values).max(), noise)
    if not 0 < scale < np.inf:
        return None
    if algorithm.estimates_action_values:
        initial_values = np.maximum.reduceat(initial[table.pairs], table.state_offsets[:-1])
    else:
        initial_values = initial[table.states]
    # Errors follow the same recursion as values, with the advantages as rewards. Noise causes
    # overestimates, which a maximum can retain in loops that the optimal policy never takes.
    advantages = action_values - np.repeat(values, np.diff(table.state_offsets))
    overestimate = np.full_like(values, max(noise, _MIN_OVERESTIMATE * scale))
    curves = []
    for start in initial_values - fixed_point, overestimate:
        errors = _iterate_values(backup, advantages, start)[3]
        if task.gamma == 1 and has_converged:
            # No stepsize removes what a loop of zero reward retains, so it must not count.
            errors = errors[: max(len(residuals), _MIN_UNDISCOUNTED_SWEEP_COUNT)]
            errors = np.maximum(errors - errors[-1], 0.0)
        curves.append(_extrapolate_errors(errors, task.gamma))
    entries = action_values if algorithm.estimates_action_values else values
    maximization_bias = np.zeros_like(NOISE_FRACTIONS)
    if algorithm.maximizes or (algorithm.estimates_action_values and 0 < backup.greedy_weight < 1):
        maximization_bias = _compute_maximization_bias(table, advantages, deviations)
    return ErrorProfile(
        bias=np.maximum(*curves),
        noise=noise,
        maximization_bias=backup.greedy_weight * maximization_bias,
        persistence=float(curves[1][:-1] @ np.diff(SWEEP_COUNTS) / overestimate[0]),
        value_range=float(np.ptp(entries) or scale),
        entry_count=len(entries),
    )


def _build_backup(
    algorithm: Algorithm, task: Task, table: TransitionTable, reward: Floats
) -> _Backup:
    weight = task.gamma * table.probability * table.continues
    offsets = table.state_offsets, table.pair_offsets
    greedy = _Backup(*offsets, table.next_state, weight, np.zeros_like(reward), 1.0)
    policy = algorithm.get_bootstrap_policy(task)
    if policy is None:
        return greedy
    if isinstance(policy, EpsilonGreedy):
        epsilon = get_final_value(policy.epsilon)
        probabilities = epsilon * build_uniform_policy(task.legal).take(table.pairs)
        return greedy._replace(policy=probabilities, greedy_weight=1.0 - epsilon)
    if isinstance(policy, Softmax):  # Approximated by the softmax of the optimal values.
        values, action_values, _, _ = _iterate_values(greedy, reward)
        sizes = np.diff(table.state_offsets)
        scores = np.exp(
            (action_values - np.repeat(values, sizes)) / get_final_value(policy.temperature)
        )
        totals = np.repeat(np.add.reduceat(scores, table.state_offsets[:-1]), sizes)
        return greedy._replace(policy=scores / totals, greedy_weight=0.0)
    return greedy._replace(policy=policy.take(table.pairs).astype(np.float64), greedy_weight=0.0)


def _compute_deviations(
    algorithm: Algorithm,
    task: Task,
    table: TransitionTable,
    backup: _Backup,
    values: Floats,
    action_values: Floats,
) -> Floats:
    """Return the standard deviation of each entry's target at the fixed point."""
    state_starts, pair_starts = table.state_offsets[:-1], table.pair_offsets[:-1]
    discount = task.gamma * table.continues
    targets = table.reward + discount * values[table.next_state]
    means = np.add.reduceat(table.probability * targets, pair_starts)
    squares = (targets - np.repeat(means, np.diff(table.pair_offsets))) ** 2 + table.reward_variance
    advantages = action_values - np.repeat(values, np.diff(table.state_offsets))
    action_variance = np.add.reduceat(backup.policy * advantages**2, state_starts)
    if algorithm.estimates_action_values and algorithm.on_policy:  # The next action is sampled too.
        squares += discount**2 * action_variance[table.next_state]
    variance = np.add.reduceat(table.probability * squares, pair_starts)
    if not algorithm.estimates_action_values:
        weights = backup.policy + backup.greedy_weight * (advantages >= 0)
        variance = np.add.reduceat(weights * variance, state_starts) + action_variance
    return np.sqrt(variance)


def _compute_maximization_bias(
    table: TransitionTable, advantages: Floats, deviations: Floats
) -> Floats:
    """Approximate the noise as Gumbel, for which the expected maximum is a log-sum-exp."""
    sizes = np.diff(table.state_offsets)
    is_sampled = np.arange(len(sizes)) % (len(sizes) // _MAX_SAMPLED_STATE_COUNT + 1) == 0
    pairs, sizes = np.repeat(is_sampled, sizes), sizes[is_sampled]
    starts = np.cumsum(sizes) - sizes
    advantages = advantages[pairs]
    advantages -= np.repeat(np.maximum.reduceat(advantages, starts), sizes)
    mean_deviations = np.add.reduceat(deviations[pairs], starts) / sizes
    scales = np.sqrt(6) / np.pi * NOISE_FRACTIONS[:, None] * mean_deviations
    scores = np.exp(advantages / np.repeat(np.maximum(scales, 1e-150), sizes, axis=1))
    return np.mean(scales * np.log(np.add.reduceat(scores, starts, axis=1)), axis=1)


def _estimate_decay_rate(errors: Floats, gamma: float) -> float:
    """Return the factor per sweep over the second half of `errors`, which is at most `gamma`."""
    lag = len(errors) // 2
    if errors[-1] == 0 or errors[-1 - lag] == 0 or lag == 0:
        return 0.0
    return min(float(errors[-1] / errors[-1 - lag]) ** (1 / lag), gamma)


def _extrapolate_errors(errors: Floats, gamma: float) -> Floats:
    """Return the errors at `SWEEP_COUNTS`, extended geometrically beyond the measured sweeps."""
    rate = _estimate_decay_rate(errors, gamma)
    if rate > _STALLED_RATE:  # A constant tail is the same under every stepsize.
        errors = np.maximum(errors - errors[-1], 0.0)
    measured = np.minimum(SWEEP_COUNTS, len(errors) - 1)
    with np.errstate(under="ignore"):
        return errors[measured] * rate ** (SWEEP_COUNTS - measured)


def _iterate_values(
    backup: _Backup, reward: Floats, start: Floats | None = None, sweep_count: int | None = None
) -> tuple[Floats, Floats, Floats, Floats]:
    """Return V, Q, and for each sweep the largest change of V and the largest |Q − reward|."""
    affordable_count = _MAX_OUTCOME_READS // len(backup.weight)
    count = sweep_count or min(max(affordable_count, _MIN_SWEEP_COUNT), _MAX_SWEEP_COUNT)
    values = np.zeros(len(backup.state_offsets) - 1) if start is None else start.copy()
    action_values, norms = np.empty_like(reward), np.zeros((2, count))
    arrays, start_index = (reward, values, values.copy(), action_values, norms), 0
    while True:  # The blocks grow, so that a problem that converges early needs no compilation.
        block = start_index, min(count, start_index + 8 + start_index // 2)
        start_index, has_converged = _run_sweeps(backup[:], *arrays, block)
        if has_converged or start_index == count:
            return values, action_values, norms[0, :start_index], norms[1, :start_index]


@compile_when_hot(lambda backup, *rest: len(backup[3]) * (rest[-1][1] - rest[-1][0]))
def _run_sweeps(
    backup: tuple[Ints, Ints, Ints, Floats, Floats, float],
    reward: Floats,
    values: Floats,
    previous: Floats,
    action_values: Floats,
    norms: Floats,
    block: tuple[int, int],
) -> tuple[int, bool]:
    """Run the sweeps of `range(*block)`. Return the next sweep's index, and whether to stop."""
    state_offsets, pair_offsets, next_state, weight, policy, greedy_weight = backup
    for sweep in range(block[0], block[1]):
        max_change = max_future = 0.0
        for state in range(len(values)):
            mean, maximum = 0.0, -np.inf
            for pair in range(state_offsets[state], state_offsets[state + 1]):
                future = 0.0
                for outcome in range(pair_offsets[pair], pair_offsets[pair + 1]):
                    future += weight[outcome] * previous[next_state[outcome]]
                action_values[pair] = reward[pair] + future
                mean += policy[pair] * action_values[pair]
                maximum = max(maximum, action_values[pair])
                max_future = max(max_future, abs(future))
            values[state] = mean + greedy_weight * maximum
            max_change = max(max_change, abs(values[state] - previous[state]))
        for state in range(len(values)):
            previous[state] = values[state]
        norms[0, sweep], norms[1, sweep] = max_change, max_future
        if max_change <= _TOLERANCE * norms[0, 0]:
            return sweep + 1, True
    return block[1], False
