"""The operator of a `Problem`: its mean, root and constants, computed from F and the noise."""

import math
from functools import cached_property

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.sa.compilation import CompiledMapping
from sa_rl.sa.noise import Gaussian, Independent, MarkovChain, Uniform
from sa_rl.sa.norms import QuadraticNorm, compute_error_norm
from sa_rl.sa.operator import BoundedNoise, Drift, NotApplicable, Operator, Variance
from sa_rl.sa.problem import Problem

_TOLERANCE = 1e-7
_COVARIANCE_PAIR_COUNT = 4096
_CHECK_POINT_COUNT = 48


class ProblemOperator(Operator):
    """The operator of `problem`. Its `resolved_norm` determines how errors are measured."""

    def __init__(self, problem: Problem, mapping: CompiledMapping) -> None:
        self.problem, self._mapping = problem, mapping
        self.error_norm = problem.resolved_norm.error_norm
        self._is_finite = isinstance(problem.noise, Independent | MarkovChain)

    @property
    def dimension(self) -> int:
        return self.problem.dimension

    @property
    def has_exact_mean(self) -> bool:
        return self._is_finite or self.problem.mean is not None

    def mean(self, x: Floats) -> Floats:
        if self.problem.mean is not None:
            return self.problem.mean(x) - x
        if self.has_exact_mean or self.problem.root is None:
            return self._average_directions(x)
        # Subtract the estimate at the root, so that the estimated mean has the exact root.
        return self._average_directions(x) - self._average_directions(self.root)

    def compute_readout(self, x: Floats) -> Floats:
        return self.problem.resolved_norm.project(x)

    def compute_residual(self, x: Floats) -> Floats:
        """Return the norm of E F(x, Y) − x."""
        return compute_error_norm(self.compute_readout(self.mean(x)), self.error_norm)

    @cached_property
    def root(self) -> Floats:
        problem, solution = self.problem, self.problem.root
        if solution is None:
            if problem.rate is None:
                raise NotApplicable(f"{problem.no_drift_reason} It states no root either.")
            if not self.has_exact_mean:
                raise NotApplicable(
                    "With continuous noise, Problem requires root or mean, got root=None and "
                    "mean=None."
                )
            from scipy.optimize import root  # SciPy is slow to import.

            solution = root(self._compute_root_equation, problem.start.copy(), tol=1e-14).x
        if self.has_exact_mean:
            probe = solution + np.linspace(1, 2, self.dimension)
            scale = np.abs(solution).max() + np.abs(self.mean(probe)).max()
            if not self.compute_residual(solution) <= _TOLERANCE * scale:
                raise NotApplicable(
                    f"The root {'given' if problem.root is not None else 'found'} is not one: the "
                    f"mean update at x={solution} has norm {self.compute_residual(solution):.3g}, "
                    "expected 0. Pass the exact root to Problem as root=."
                )
        return solution

    @cached_property
    def drifts(self) -> tuple[Drift, ...]:
        problem, norm, noise_bound = (
            self.problem,
            self.problem.resolved_norm.norm,
            self.problem.noise_bound,
        )
        if problem.rate is None or problem.lipschitz is None:
            raise NotApplicable(problem.no_drift_reason)
        rate, lipschitz = problem.rate, problem.lipschitz
        self._check_constants(rate, lipschitz)
        tau = 0.0
        if isinstance(problem.noise, MarkovChain):
            tau = float(np.abs(self._deviation).sum(axis=1).max())
            max_noise = float(norm(self._root_directions).max())
            poisson_noise = float(norm(self._deviation @ self._root_directions).max())
            variance = Variance(max_noise, tau * lipschitz, poisson_noise)
        elif isinstance(problem.noise, Independent):
            sizes = norm(self._root_directions)
            max_noise = float(sizes[problem.noise.distribution > 0].max())
            variance = Variance(math.sqrt(problem.noise.distribution @ sizes**2), 0.0, 0.0)
        elif isinstance(noise_bound, BoundedNoise):
            max_noise, variance = noise_bound.size, Variance(noise_bound.size, 0.0, 0.0)
        else:
            sigma = (
                noise_bound.scale * math.sqrt(noise_bound.dimension) if noise_bound else math.inf
            )
            max_noise, variance = math.inf, Variance(sigma, 0.0, 0.0)
        scale = problem.resolved_norm.error_scale
        return (
            Drift(norm, rate, lipschitz, lipschitz, max_noise, tau, scale, variance, noise_bound),
        )

    @property
    def root_error(self) -> float:  # type: ignore[override]
        """A bound on the distance from `root` to the exact root: its residual over the rate."""
        if not self.has_exact_mean:
            return 0.0
        (drift,) = self.drifts
        return float(drift.norm(self.mean(self.root))) / drift.rate * max(drift.error_scale, 1.0)

    @cached_property
    def noise_covariance(self) -> Floats:
        noise, root_directions = self.problem.noise, self._root_directions
        weights = (
            noise.distribution
            if self._is_finite
            else np.full(len(root_directions), 1 / len(root_directions))
        )
        root_directions = root_directions - weights @ root_directions
        covariance = (root_directions.T * weights) @ root_directions
        if isinstance(noise, MarkovChain):
            lagged_covariance = (root_directions.T * weights) @ (self._deviation @ root_directions)
            covariance = lagged_covariance + lagged_covariance.T - covariance
        return covariance

    def constants(self) -> dict[str, float]:
        try:
            (drift,) = self.drifts
        except NotApplicable:
            return {}
        names = "rate", "lipschitz", "noise_at_fixed_point", "poisson_constant"
        return {name: getattr(drift, name) for name in names if getattr(drift, name) < math.inf}

    def _compute_root_equation(self, x: Floats) -> Floats:
        """Return Ḡ(x), with its null-space component replaced so that the solution is unique."""
        displacement = x - self.problem.start
        null_component = displacement - self.compute_readout(displacement)
        return self.compute_readout(self.mean(x)) - null_component

    def _average_directions(self, x: Floats) -> Floats:
        noise, points = self.problem.noise, np.array(x, np.float64, order="C", ndmin=2)
        means = self._mapping.mean_directions(
            points.reshape(-1, self.dimension),
            noise.values,
            noise.distribution,
            self.problem.params,
        )
        return means.reshape(np.shape(x))

    @cached_property
    def _root_directions(self) -> Floats:
        """G(x*, y) for every noise value y, or for a sample if the noise is continuous."""
        noise = self.problem.noise
        is_continuous = isinstance(noise, Gaussian | Uniform)
        noise_values = noise.draw_samples(_COVARIANCE_PAIR_COUNT) if is_continuous else noise.values  # type: ignore[union-attr]
        point, unit_weight, params = np.array([self.root]), np.ones(1), self.problem.params
        compute_directions = self._mapping.mean_directions
        return np.concatenate(
            [
                compute_directions(point, noise_values[i : i + 1], unit_weight, params)
                for i in range(len(noise_values))
            ]
        )

    @cached_property
    def _deviation(self) -> Floats:
        from sa_rl.sa.markov import compute_deviation_matrix  # SciPy is slow to import.

        noise = self.problem.noise
        return compute_deviation_matrix(noise.transitions, noise.distribution)  # type: ignore[union-attr]

    def _check_constants(self, rate: float, lipschitz: float) -> None:
        """Raise `NotApplicable` if `rate` or `lipschitz` is violated at a random test point."""
        problem, norm, generator = (
            self.problem,
            self.problem.resolved_norm.norm,
            np.random.default_rng(0),
        )
        radius = np.abs(problem.start - self.root).max() + 1e-3 * np.abs(self.root).max() or 1.0
        sizes = radius * np.geomspace(0.01, 3, _CHECK_POINT_COUNT)[:, None]
        errors = sizes * generator.standard_normal((_CHECK_POINT_COUNT, self.dimension))
        noise_values = problem.noise.values[
            generator.integers(len(problem.noise.values), size=_CHECK_POINT_COUNT)
        ]
        directions = np.array(
            list(map(problem.compute_direction, self.root + errors, noise_values, strict=True))
        )
        root_directions = np.array([problem.compute_direction(self.root, y) for y in noise_values])
        max_slope = (norm(directions - root_directions) / norm(errors)).max()
        if not max_slope <= lipschitz * (1 + 1e-6):
            raise NotApplicable(
                f"The problem states lipschitz={lipschitz:.4g}, but F(x, y) − x has the slope "
                f"{max_slope:.4g} between two points. State a constant that holds everywhere."
            )
        if not self.has_exact_mean:
            return
        mean_directions = self.mean(self.root + errors) - self.mean(self.root)
        if isinstance(noise_bound := problem.noise_bound, BoundedNoise):
            excess = norm(directions - mean_directions) - (
                noise_bound.size + noise_bound.growth * norm(errors)
            ) * (1 + 1e-6)
            if excess.max() > _TOLERANCE * norm(directions).max():
                raise NotApplicable(
                    f"At one point the noise exceeds the stated noise_bound by {excess.max():.4g}, "
                    f"got noise_bound={noise_bound!r}. Pass a noise_bound that holds at every x."
                )
        if not isinstance(norm, QuadraticNorm):
            min_rate = (1 - norm(errors + mean_directions) / norm(errors)).min()
        else:
            min_rate = (
                -np.sum(errors @ norm.matrix * mean_directions, axis=-1) / norm(errors) ** 2
            ).min()
        if not min_rate >= rate * (1 - 1e-6):
            raise NotApplicable(
                f"The problem states rate={rate:.4g}, but at one point the mean update has the "
                f"rate {min_rate:.4g}. State a rate that holds everywhere."
            )
