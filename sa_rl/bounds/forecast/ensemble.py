"""The particle ensemble of a forecast, which follows e ← e + Γ∘Ḡ(x* + e) + Gaussian noise.

Γ is the sum of each coordinate's stepsizes over the updates that one ensemble step represents.
"""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.bounds.forecast.transient_uncertainty import TransientUncertainty
from sa_rl.sa.norms import compute_error_norm
from sa_rl.sa.operator import NotApplicable, Operator
from sa_rl.sa.stepsizes import Stepsize

MAX_DIMENSION = 20_000

# Up to this dimension, all eigenvalues are computed.
_MAX_DENSE_DIMENSION = 300
# The fixed cost of one step, in units of coordinate updates.
_STEP_OVERHEAD = 4000
_NOISELESS, _PROBE, _NOISY = 0, 1, slice(2, None)


class ParticleEnsemble:
    """Error vectors that follow the diffusion limit of the recursion. Time counts updates.

    Two particles receive no noise. One tracks the remainder of the initial error. The other is a
    probe, whose decay measures how fast a perturbation vanishes.
    """

    def __init__(
        self, operator: Operator, stepsize: Stepsize, start: Floats, norm: str, averaged: bool
    ) -> None:
        size = operator.dimension
        if size > MAX_DIMENSION:
            raise NotApplicable(
                f"A forecast supports up to {MAX_DIMENSION:,} coordinates, got {size:,}."
            )
        self._operator, self._stepsize, self._norm = operator, stepsize, norm
        self._root, self._generator = operator.root, np.random.default_rng(0)
        # Subtracting this offset makes the root exact, and removes any drift in the null space of a
        # seminorm.
        self._offset = operator.mean(self._root)
        self._target = operator.compute_readout(self._root)
        self._visit_frequencies = np.ones(1) if stepsize.is_global else operator.frequencies
        # The scale includes the noise, because the root and the start may both be nearly 0.
        noise = 1e-3 * math.sqrt(np.abs(operator.noise_covariance).max())
        self._scale = float(max(np.abs(self._root).max(), np.abs(start).max(), noise)) or 1.0
        self._max_accurate_step, self._max_stable_step = self._compute_step_limits()
        self._draws = draw_gaussian_pool(operator.noise_covariance, self._generator)
        self.rounding_error = 1e-14 * self._scale
        """Errors below this value are indistinguishable from rounding errors."""
        # Under a/(k + h), each e-fold of time takes a/max_accurate_step steps, so a large a gets
        # fewer particles.
        coordinate_budget = (
            2000 if stepsize.z == 1 and stepsize.a > 1000 * self._max_accurate_step else 6400
        )
        pair_count = (
            int(np.clip(coordinate_budget // size, 6, 256))
            if self._draws.max() > self.rounding_error
            else 1
        )
        self._errors = np.tile(start - self._root, (2 + 2 * pair_count, 1))
        self.reset_probe()
        self._average = self._errors.copy() if averaged else None
        self._pending_noise = np.zeros_like(self._errors[_NOISY])
        self.time, self.work = 0.0, 0.0
        self._uncertainty = TransientUncertainty(
            float(self._compute_norms(self._errors[_NOISELESS], norm))
        )

    def get_stepsize(self) -> float:
        """Return the current stepsize of the least frequently visited entry."""
        return float(self._stepsize(self.time * self._visit_frequencies.min()))

    def is_unstable(self, time: float) -> bool:
        """Return whether the stepsize at `time` is too large for the mean dynamics to converge."""
        return self._compute_max_step(time) > self._max_stable_step

    def advance_particles(self) -> None:
        """Advance all particles by one Gaussian step, which represents many updates."""
        duration = min(
            max(0.05 * self.time, 0.25), self._max_accurate_step / self._compute_max_step(self.time)
        )
        alpha = self._stepsize((self.time + duration / 2) * self._visit_frequencies)
        self._errors += (alpha * duration) * self._compute_drift(self._errors)
        # Add half of each draw now and half at the next step (the Leimkuhler–Matthews scheme). An
        # Euler step of this length would inflate the stationary variance.
        noise = self._draw_noise()
        noise *= alpha * (math.sqrt(duration) / 2)
        self._pending_noise += noise
        self._errors[_NOISY] += self._pending_noise
        self._pending_noise = noise
        self.time += duration
        self.work += self._errors.size + _STEP_OVERHEAD
        if self._average is not None:
            self._average += (self._errors - self._average) * (duration / self.time)

    def measure_errors(self) -> tuple[float, float, Floats]:
        """Return the relative size of the transient, the error, and its uncertainty."""
        norms = self._compute_norms(self._errors, self._norm)
        error = compute_root_mean_square(norms[_NOISY])
        if not error < 1e12 * self._scale:
            raise NotApplicable(
                "The mean dynamics diverge from this start: the simulated error grew by a factor "
                "of 1e12. Use a smaller stepsize, or a start closer to the fixed point."
            )
        transient_fraction = float(norms[_NOISELESS]) / error if error else 0.0
        self._uncertainty.record_error(
            self.time, float(norms[_NOISELESS]), self._stepsize(self.time * self._visit_frequencies)
        )
        if self._average is None:
            return transient_fraction, error, self._uncertainty.current
        error = compute_root_mean_square(self._compute_norms(self._average[_NOISY], self._norm))
        return transient_fraction, error, self._uncertainty.time_average

    def measure_probe_decay(self) -> float:
        """Return the logarithm of the decay factor of the probe since its last reset."""
        size = self._compute_norms(self._errors[_PROBE], self._operator.error_norm)
        return math.log(self._probe_size / size) if size > 0 else math.inf

    def reset_probe(self) -> None:
        """Displace the probe mainly along the constant vector, which usually decays most slowly."""
        self._errors[_PROBE] = 1e-4 * self._scale * (1 + self._generator.random(len(self._root)))
        self._probe_size = float(
            self._compute_norms(self._errors[_PROBE], self._operator.error_norm)
        )

    def extrapolate_time(self, factor: float) -> None:
        """Multiply the time by `factor`, and rescale the stationary ensemble accordingly."""
        previous_stepsize = self.get_stepsize()
        self.time *= factor
        noise_scale = math.sqrt(self.get_stepsize() / previous_stepsize)
        self._errors[_NOISELESS] = 0.0
        self._errors[_NOISY] *= noise_scale
        self._pending_noise *= noise_scale
        self._uncertainty.extrapolate_time(factor)
        if self._average is not None:
            # Antithetic noise separates the average into the initial error's term, a bias and a
            # fluctuation.
            start, (plus, minus) = self._average[_NOISELESS], np.split(self._average[_NOISY], 2)
            center = start / factor + ((plus + minus) / 2 - start) * noise_scale
            fluctuation = (plus - minus) / (2 * math.sqrt(factor))
            self._average[_NOISY] = np.vstack([center + fluctuation, center - fluctuation])
            self._average[_NOISELESS] /= factor

    @cached_property
    def is_affine(self) -> bool:
        """Whether the mean update is affine, as tested along one random direction."""
        displacement = self._scale * np.random.default_rng(1).standard_normal(len(self._root))
        forward_drift, backward_drift = self._compute_drift(np.array([displacement, -displacement]))
        return bool(
            np.abs(forward_drift + backward_drift).max() <= 1e-6 * np.abs(forward_drift).max()
        )

    def _compute_max_step(self, time: float) -> float:
        return float(
            (self._stepsize(time * self._visit_frequencies) * self._visit_frequencies).max()
        )

    def _compute_drift(self, errors: Floats) -> Floats:
        return self._operator.mean(self._root + errors) - self._offset

    def _compute_norms(self, errors: Floats, norm: str) -> Floats:
        return compute_error_norm(
            self._operator.compute_readout(self._root + errors) - self._target, norm
        )

    def _draw_noise(self) -> Floats:
        count = len(self._pending_noise)
        if self._average is None:
            return self._draws[self._generator.integers(len(self._draws), size=count)]
        half = self._draws[self._generator.integers(len(self._draws), size=count // 2)]
        return np.vstack([half, -half])

    def _compute_step_limits(self) -> tuple[float, float]:
        """Return the maximum summed stepsize × visit frequency of an accurate and a stable step."""
        # Linearize near the root, because at the root Ḡ is not differentiable if actions tie.
        base_error = 1e-3 * self._scale * self._generator.standard_normal(len(self._root))
        base_drift, increment = self._compute_drift(base_error), 1e-7 * self._scale
        return _compute_euler_limits(
            lambda v: (
                (self._compute_drift(base_error + increment * v) - base_drift)
                / (increment * self._visit_frequencies)
            ),
            self._generator.standard_normal(len(base_error)),
        )


def _compute_euler_limits(
    jacobian: Callable[[Floats], Floats], direction: Floats
) -> tuple[float, float]:
    if len(direction) > _MAX_DENSE_DIMENSION:
        growth = []
        for _ in range(20):
            direction = jacobian(direction / np.linalg.norm(direction))
            growth.append(float(np.linalg.norm(direction)))
        return 1 / max(growth[10:]), 2 / min(growth[10:])
    eigenvalues = np.linalg.eigvals(jacobian(np.eye(len(direction))))
    radius = np.abs(eigenvalues).max()
    nonzero_eigenvalues = eigenvalues[np.abs(eigenvalues) > 1e-7 * radius]
    if not len(nonzero_eigenvalues) or nonzero_eigenvalues.real.max() >= 0:
        raise NotApplicable(
            "The mean dynamics do not pull toward the fixed point: their Jacobian is not Hurwitz."
        )
    rotation = (nonzero_eigenvalues.imag**2 / -nonzero_eigenvalues.real).max()
    max_accurate_step = 1 / max(radius, 8 * rotation, -20 * nonzero_eigenvalues.real.max())
    return float(max_accurate_step), float(
        (-2 * nonzero_eigenvalues.real / np.abs(nonzero_eigenvalues) ** 2).min()
    )


def draw_gaussian_pool(covariance: Floats, generator: np.random.Generator) -> Floats:
    """Return a pool of draws with mean 0 and `covariance`. Indexing it is faster than sampling."""
    row_count = int(np.clip(2**19 // len(covariance), 128, 8192))
    if covariance.ndim == 1:
        draws = generator.standard_normal((row_count, len(covariance)))
        draws *= np.sqrt(np.maximum(covariance, 0.0) / np.mean(draws**2, axis=0))
    else:
        from scipy.linalg.lapack import dpstrf

        # Pivoting handles the singular covariances of deterministic transitions.
        factor, pivots, rank, _ = dpstrf(covariance)
        factor = np.triu(factor[:rank])[:, np.argsort(pivots)]
        draws = generator.standard_normal((row_count, rank)) @ factor
    return np.vstack([draws, -draws])


def compute_root_mean_square(norms: Floats) -> float:
    return math.sqrt(norms @ norms / len(norms))
