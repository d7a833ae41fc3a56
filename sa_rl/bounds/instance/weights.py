"""The stationary means of the path functionals, as weights on the entries (Lemmas 5 and 7)."""

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.bounds.instance.schedule import Schedule
from sa_rl.sa.linearization import Linearization, sum_powers


def compute_overlap(linearization: Linearization) -> Floats:
    """Return the matrix Γ of `linearization` that bounds the second moment of a response b.

    bᵀΓb bounds the stationary mean of (Σ_l β^l b at lag l)², where β is the decay per lag.
    """
    returns, mixing = linearization.returns, linearization.mixing
    powers = _sum_matrix_powers(returns.decay * mixing.entry_transitions, returns.window)
    scale = sum_powers(returns.decay**2, returns.window)
    return scale * mixing.entry_frequencies[:, None] * (2 * powers - np.eye(len(powers)))


def compute_bias_weights(
    linearization: Linearization,
    schedule: Schedule,
    drift_profile: Floats,
    reach: float,
    sync_period: int,
) -> Floats:
    """Return the weights that turn a bound b on the response into the drifts of `BinTable`.

    Args:
        linearization: The operator's constants.
        schedule: Provides the stepsize gains and the deviation profile.
        drift_profile: χ, the relative size of each entry's mean return.
        reach: The maximum change of any value per unit of reference stepsize and of return.
        sync_period: The steps between two averages of a federation, or 0 for one agent.

    Returns:
        One row each for `mass`, `deviation_mass`, `delay_mass`, `coupling_mass` and
        `coupling_peak`.
    """
    returns, mixing = linearization.returns, linearization.mixing
    frequencies, transitions = mixing.entry_frequencies, mixing.entry_transitions
    exposure = mixing.next_poisson_weights.T + frequencies[:, None]
    if sync_period:
        pending = returns.pending_count * returns.path_lipschitz / returns.mean_lipschitz
        at_average = mixing.poisson_weights.max(axis=0) + pending
        exposure += 2 * (sync_period * frequencies + at_average)[:, None]

    delays = returns.memory_weight * frequencies
    if linearization.sensitivities is not None:
        coupling = exposure * linearization.sensitivities * schedule.gains
        coupling_means, coupling_peaks = coupling @ frequencies, coupling.max(axis=1)
    else:
        # Item j is the stationary mean of 1{the step visits j} times the gain of its updates.
        max_gain = returns.max_updates_per_step * reach
        step_gains = max_gain * frequencies
        if linearization.features is None:
            opened = schedule.gains * frequencies
            step_gains = np.minimum(step_gains, _propagate_gains(linearization, opened))
            if returns.window is not None:
                later = opened @ _sum_matrix_powers(transitions, returns.window) - opened
                delays = np.minimum(delays, later / max_gain)
        coupling_means = returns.mean_lipschitz * exposure @ step_gains
        coupling_peaks = returns.mean_lipschitz * max_gain * exposure.max(axis=1)
        coupling_peaks *= 2 if returns.window is None else 1  # Lemma 2 gives 2Θ for a trace.
    deviations = frequencies * schedule.deviation_profile * drift_profile
    return np.array([frequencies, deviations, delays, coupling_means, coupling_peaks])


def _propagate_gains(linearization: Linearization, opened: Floats) -> Floats:
    """Carry the gains of `opened` returns to the entries visited when those returns are applied."""
    returns, transitions = linearization.returns, linearization.mixing.entry_transitions
    if returns.window is None:
        return (
            (1 - returns.decay)
            * opened
            @ _sum_matrix_powers(returns.decay**0.5 * transitions, None)
        )
    if returns.max_updates_per_step > 1:
        return opened @ _sum_matrix_powers(transitions, returns.window)
    return opened @ np.linalg.matrix_power(transitions, returns.window - 1)


def _sum_matrix_powers(matrix: Floats, count: int | None) -> Floats:
    """Return the sum of `matrix`^l over 0 ≤ l < `count`, or over all l ≥ 0 if `count` is None."""
    identity = np.eye(len(matrix))
    if count is None:
        return np.linalg.inv(identity - matrix)
    total, power = identity, matrix
    for bit in f"{count:b}"[1:]:
        total, power = total + power @ total, power @ power
        if bit == "1":
            total, power = total + power, power @ matrix
    return total
