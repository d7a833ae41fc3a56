"""Bounds on the impulse response exp(Mt) of the mean dynamics, on bins of the lag t (Lemma 6).

A *row* is a linear functional of the error. The rows are the m values, the m values minus their
mean, and, under a maximum, each value minus that of its state's greedy action.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg

from sa_rl._util.types import Floats
from sa_rl.bounds.instance.schedule import Schedule
from sa_rl.bounds.instance.weights import compute_bias_weights, compute_overlap
from sa_rl.sa.linearization import Linearization
from sa_rl.sa.operator import NotApplicable

_BINS_PER_OCTAVE = 8
_MAX_BIN_COUNT = 400
_NEGLIGIBLE_RESPONSE = 1e-30


class BinTable(NamedTuple):
    """Arrays of shape (bins, rows), in terms of the bound b_i on a row's response to entry i.

    Attributes:
        variance: The integral over the bin of the variance that the noise at x* causes.
        peak: max b_i.
        slope: A bound on the derivative in t of the response to any entry.
        noise_peak: max b_i·N_i, where N_i bounds the conditional deviation of the noise at x*.
        mass: Σ D_i b_i.
        deviation_mass: Σ D_i η_i χ_i b_i, where χ is the profile of the mean returns.
        delay_mass: The stationary mean of the response to the open returns, times the relative
            gain of the entries that the step updates.
        direct_variance: The stationary mean of (Σ_l β^l b at lag l)².
        timing_variance: The stationary mean of (Σ_i K[s, i] b_i)².
        timing_peak: The maximum over s of Σ_i K[s, i] b_i.
        coupling_mass: The stationary mean over j of Σ_i b_i T[i, j].
        coupling_peak: A bound on its maximum over j.
    """

    variance: Floats
    peak: Floats
    slope: Floats
    noise_peak: Floats
    mass: Floats
    deviation_mass: Floats
    delay_mass: Floats
    direct_variance: Floats
    timing_variance: Floats
    timing_peak: Floats
    coupling_mass: Floats
    coupling_peak: Floats


class Response:
    """The response tables of one linearization under one schedule.

    Args:
        linearization: The operator's constants.
        schedule: Provides W and η.
        sync_period: The steps between two averages of a federation, or 0 for one agent.

    Attributes:
        matrix_norm: The sup norm of M = WĀ.
        margin: ζ. Each bin's bounds also hold this far outside the bin.
        reach: The maximum change of any value per unit of reference stepsize and of return.
        noise_deviations: N_i, shape (m,).
        edges: The lags that separate the bins, from 0.
        table: The bounds on each bin.

    Raises:
        NotApplicable: If exp(Mt) does not decay within the maximum number of bins.
    """

    def __init__(self, linearization: Linearization, schedule: Schedule, sync_period: int) -> None:
        self._linearization = linearization
        returns, mixing, features = (
            linearization.returns,
            linearization.mixing,
            linearization.features,
        )
        self.entry_count = len(mixing.entry_frequencies)
        self._gains = schedule.gains if features is None else np.ones(features.shape[1])
        self._matrix = self._gains[:, None] * linearization.jacobian
        self.matrix_norm = float(np.abs(self._matrix).sum(axis=1).max())
        self._first_width = 1 / (8 * self.matrix_norm)
        self.margin = self._first_width / 16
        self.reach = float(
            self._gains.max() if features is None else np.square(features).sum(axis=1).max()
        )
        self.noise_deviations = (
            returns.total_weight * (returns.td_deviations + returns.decay * returns.max_mean)
            + mixing.max_poisson_weight * returns.max_mean
        )
        self._covariance = linalg.solve_continuous_lyapunov(
            self._matrix, -np.outer(self._gains, self._gains) * linearization.noise_covariance
        )
        self._drift_weights, self._drift_profile = self._compute_drift_profile(schedule)
        self._tabulate(
            compute_bias_weights(
                linearization, schedule, self._drift_profile, self.reach, sync_period
            )
        )

    def bound_drift(self, rows: Floats) -> float:
        """Bound the mean update of a tabular fluctuation, given the bounds on its `rows`.

        The result is per unit of each entry's visit frequency times its drift profile.
        """
        values, centered = rows[: 2 * self.entry_count].reshape(2, -1)
        shift = self._linearization.returns.shift_lipschitz * values.max()
        return float(((self._drift_weights @ centered + shift) / self._drift_profile).max())

    def bound_transient(self, lag: float) -> Floats:
        """Bound exp(Mt)e for all t ≥ `lag` and all e whose values are at most 1.

        Returns:
            The bounds on the values, and on the values minus their mean.
        """
        index = int(np.searchsorted(self.edges, lag, side="right")) - 1
        if index >= len(self._later_norms):
            return np.zeros(2)
        rest = int(np.searchsorted(self.edges, lag - self.edges[index], side="right")) - 1
        product = self._edge_norms[index] * self._later_norms[rest, 0]
        return np.minimum(self._later_norms[index], product)

    def _apply_rows(self, matrix: Floats) -> Floats:
        """Return the product of all rows with a (d, ·) `matrix`."""
        features, switching = self._linearization.features, self._linearization.switching
        values = matrix if features is None else features @ matrix
        blocks = [values, values - values.mean(axis=0)]
        if switching is not None and switching.action_gaps is not None:
            greedy_entries = switching.value_weights.argmax(axis=1)[switching.entry_states]
            blocks.append(values - values[greedy_entries])
        return np.vstack(blocks)

    def _compute_drift_profile(self, schedule: Schedule) -> tuple[Floats, Floats]:
        """Return |Jacobian| / visit frequency, and the drift profile under `schedule`.

        Any positive profile is valid. This one follows the noise in the fluctuation's mean update.
        """
        linearization, entry_count = self._linearization, self.entry_count
        if linearization.switching is None:
            return np.zeros(0), np.ones(entry_count)
        weights = np.abs(linearization.jacobian) / linearization.mixing.entry_frequencies[:, None]
        centering = np.eye(entry_count) - 1 / entry_count
        deviations = np.sqrt(np.abs(np.diag(centering @ self._covariance @ centering)))
        profile = deviations / (deviations.max() or 1.0) + schedule.deviation_profile / 3
        return weights, weights @ profile + linearization.returns.shift_lipschitz * profile.max()

    def _iterate_bins(self) -> Iterator[tuple[float, Floats, Floats]]:
        """Yield each bin's width, exp(Mt) at its end, and a bound on |exp(Mu)| across its width."""
        width = self._first_width
        propagator, response = linalg.expm(width * self._matrix), np.eye(len(self._matrix))
        growth = linalg.expm((width + self.margin) * np.abs(self._matrix))
        for index in range(_MAX_BIN_COUNT):
            if index >= 2 * _BINS_PER_OCTAVE and index % _BINS_PER_OCTAVE == 0:
                growth = np.maximum(growth, np.abs(propagator) @ growth)
                width, propagator = 2 * width, propagator @ propagator
            response = response @ propagator
            yield width, response, growth
            if np.abs(response).sum(axis=1).max() < _NEGLIGIBLE_RESPONSE:
                return
        raise NotApplicable(
            "The slowest mode of the mean dynamics is more than 1e13 times slower than the fastest."
        )

    def _tabulate(self, weights: Floats) -> None:
        linearization, gains, entry_count = self._linearization, self._gains, self.entry_count
        mixing, features = linearization.mixing, linearization.features
        frequencies, overlap = mixing.entry_frequencies, compute_overlap(linearization)
        is_one_step = linearization.returns.window == 1
        left_inverse = None if features is None else np.linalg.pinv(features)
        matrix_squared = self._matrix @ self._matrix

        def compute_norms(rows: Floats, is_bound: bool = False) -> Floats:
            rows = rows[: 2 * entry_count]
            if left_inverse is not None:
                rows = rows @ (np.abs(left_inverse) if is_bound else left_inverse)
            return np.abs(rows).sum(axis=1).reshape(2, -1).max(axis=1)

        def evaluate_edge(response: Floats) -> tuple[Floats, Floats, Floats]:
            rows = self._apply_rows(response)
            by_entry = rows * gains if features is None else rows @ features.T
            variances = np.einsum("ij,ij->i", self._apply_rows(response @ self._covariance), rows)
            return by_entry, variances, compute_norms(rows)

        previous = np.eye(len(gains))
        start, start_variances, start_norms = evaluate_edge(previous)
        edges, columns, edge_norms, bin_norms = [0.0], [], [], []
        for width, response, growth in self._iterate_bins():
            end, end_variances, end_norms = evaluate_edge(response)
            curvature = np.abs(self._apply_rows(previous @ matrix_squared)) @ growth
            curvature_norms = compute_norms(curvature, is_bound=True)
            curvature = curvature * gains if features is None else curvature @ np.abs(features.T)
            secant = np.abs(end - start) / width
            bound = np.maximum(np.abs(start), np.abs(end))
            bound += self.margin * secant + width**2 / 8 * curvature
            timing = bound @ mixing.poisson_weights.T
            mass, deviation_mass, delay_mass, coupling_mass, coupling_peak = weights @ bound.T
            weighted = bound * frequencies if is_one_step else bound @ overlap
            columns.append(
                BinTable(
                    variance=np.maximum(start_variances - end_variances, 0.0),
                    peak=bound.max(axis=1),
                    slope=(secant + (width + self.margin) * curvature).max(axis=1),
                    noise_peak=(bound * self.noise_deviations).max(axis=1),
                    mass=mass,
                    deviation_mass=deviation_mass,
                    delay_mass=delay_mass,
                    direct_variance=np.einsum("ij,ij->i", weighted, bound),
                    timing_variance=timing**2 @ mixing.state_frequencies,
                    timing_peak=timing.max(axis=1),
                    coupling_mass=coupling_mass,
                    coupling_peak=coupling_peak,
                )
            )
            edges.append(edges[-1] + width)
            edge_norms.append(start_norms)
            bin_norms.append(np.maximum(start_norms, end_norms) + width**2 / 8 * curvature_norms)
            previous, start, start_variances, start_norms = response, end, end_variances, end_norms
        self.edges = np.array(edges)
        self.table = BinTable(*map(np.array, zip(*columns, strict=True)))
        self._edge_norms = np.array(edge_norms)
        self._later_norms = np.maximum.accumulate(bin_norms[::-1])[::-1]
