"""Test an algorithm's operator against the updates that its kernel makes.

A loose bound passes any simulation, even if its constants are wrong, so each constant is tested
separately. A deterministic constant must hold for every sampled update, and a constant that
describes a mean must hold within five standard errors. Passing is evidence, not proof.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.analysis.checker_samples import (
    TINY_STEPSIZE,
    UpdateSamples,
    advance_agent,
    build_frozen_agent,
    copy_weights,
    sample_updates,
)
from sa_rl.analysis.protocol import AnalyzableAgent
from sa_rl.sa.norms import QuadraticNorm, compute_error_norm
from sa_rl.sa.operator import Drift, NotApplicable, Visits

MAX_COORDINATE_COUNT = 128

_RUN_COUNT, _UPDATE_COUNT = 256, 384
_UNCOMPILED_STEPS = 300
_Z_SCORE = 5.0


class CheckError(AssertionError):
    """An algorithm's update contradicts its operator. The message lists each contradiction."""


@dataclass
class CheckReport:
    """The result of `check_algorithm`.

    Attributes:
        passed: The names of the checks that passed.
        skipped: The reason for each check that could not be run, by name.
    """

    passed: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        skipped = (f"Not checked, {name}: {reason}" for name, reason in self.skipped.items())
        return "\n".join([f"Passed: {', '.join(self.passed)}.", *skipped])


def check_agents(agents: Iterable[AnalyzableAgent]) -> CheckReport:
    """Run every check on each of `agents`, and raise `CheckError` for the first that fails."""
    report = CheckReport()
    for agent in agents:
        if failures := _AgentChecker(agent, report).run_checks():
            heading = f"{agent.name} fails on {agent.resolved.environment.name}:"
            raise CheckError("\n- ".join([heading, *failures]))
    return report


class _AgentChecker:
    def __init__(self, agent: AnalyzableAgent, report: CheckReport) -> None:
        if agent.config.federation.n_agents > 1:
            raise ValueError(
                "check_algorithm() does not accept a federated agent. Check the agent that it "
                "wraps, which has the same update."
            )
        self.agent, self.report, self.operator = agent, report, agent.operator
        if self.operator.dimension > MAX_COORDINATE_COUNT:
            raise ValueError(
                f"check_algorithm() supports at most {MAX_COORDINATE_COUNT} coordinates, got "
                f"{self.operator.dimension:,}, because it needs many samples of each. Use a "
                "smaller problem."
            )
        self.failures: list[str] = []
        self.rng = np.random.default_rng(0)
        self.root = self.operator.root
        self.scale = max(np.abs(self.root).max(), *np.abs(agent.task.reward_range or 0)) or 1.0
        # The error in a sampled update from rounding and from the small drift of the estimate.
        self.tolerance = 1e-4 * self.scale

    def run_checks(self) -> list[str]:
        agent, operator = self.agent, self.operator
        signs = self.rng.choice([-1.0, 1.0], operator.dimension)
        points = [self.root + self.scale * signs, self.root - self.scale * signs]
        self._check_compilation(points[0])
        residual = np.abs(operator.mean(self.root)).max()
        self._check_at_most("root", "the mean update at the root", residual, 1e-7 * self.scale)
        if (
            reason := agent.algorithm.get_bound_unavailable_reason(agent.task)
            or self._get_adaptive_reason()
        ):
            self.report.skipped["mean and constants"] = reason
            return self.failures
        root_samples, *offset_samples = (
            sample_updates(
                build_frozen_agent(agent, operator, x, _RUN_COUNT, 0), operator, _UPDATE_COUNT
            )
            for x in (self.root, *points)
        )
        for samples in (root_samples, *offset_samples):
            self._check_mean(samples)
        if not np.array_equal(root_samples.x, self.root):
            self.report.skipped["constants"] = "`initial` cannot set the estimate to the root."
            return self.failures
        with self._skip_if_undefined("drifts"):
            for drift in operator.drifts:
                self._check_drift(drift)
                for samples in offset_samples:
                    self._check_sampled_constants(drift, root_samples, samples)
        with self._skip_if_undefined("visits"):
            for samples in offset_samples:
                self._check_visits(operator.visits, root_samples, samples)
        with self._skip_if_undefined("noise_covariance"):
            self._check_covariance(operator.noise_covariance, root_samples)
        for samples in offset_samples:
            self._check_box(samples)
        return self.failures

    def _get_adaptive_reason(self) -> str | None:
        if self.agent.task.exploration is None:
            return None
        return "behavior depends on the estimate. Pass a fixed one, such as a uniform table."

    @contextmanager
    def _skip_if_undefined(self, name: str) -> Iterator[None]:
        try:
            yield
        except NotApplicable as error:
            self.report.skipped[name] = str(error)

    def _check_at_most(self, name: str, quantity: str, actual: Any, maximum: Any) -> None:
        """Record the check `name` as passed if `actual <= maximum` everywhere, else as failed."""
        actual, maximum = (part.ravel() for part in np.broadcast_arrays(actual, maximum))
        if (actual <= maximum).all():
            if name not in self.report.passed:
                self.report.passed.append(name)
        elif not any(failure.startswith(f"{name}:") for failure in self.failures):
            worst_index = np.argmax(actual - maximum)
            self.failures.append(
                f"{name}: {quantity} is {actual[worst_index]:.4g}, but the operator allows at most "
                f"{maximum[worst_index]:.4g}."
            )

    def _check_compilation(self, x: Floats) -> None:
        uncompiled, compiled_agent = (
            build_frozen_agent(self.agent, self.operator, x, 1, 0) for _ in range(2)
        )
        try:
            advance_agent(uncompiled, _UNCOMPILED_STEPS, compiled=False)
        except Exception as error:
            raise CheckError(
                f"The update of {self.agent.name} raises {error!r} when run uncompiled. Compiled, "
                "an invalid index would corrupt memory or crash."
            ) from error
        if not np.isfinite(copy_weights(uncompiled)).all():
            raise CheckError(
                f"The update of {self.agent.name} gives values that are not finite. The weights "
                f"contain NaN or infinity after {_UNCOMPILED_STEPS} uncompiled steps."
            )
        advance_agent(compiled_agent, _UNCOMPILED_STEPS, compiled=True)
        difference = np.abs(copy_weights(uncompiled) - copy_weights(compiled_agent)) / TINY_STEPSIZE
        quantity = "the difference between the compiled and the uncompiled updates"
        self._check_at_most("update", quantity, difference, self.tolerance)

    def _check_mean(self, samples: UpdateSamples) -> None:
        actual, error = samples.estimate_mean(samples.updates)
        expected = self.operator.mean(samples.x)
        # The last term covers coordinates with too few updates to estimate a standard error.
        maximum = _Z_SCORE * error + self.tolerance + 0.005 * np.abs(expected).max()
        self._check_at_most(
            "mean", "the distance from the sampled mean", np.abs(actual - expected), maximum
        )

    def _check_drift(self, drift: Drift) -> None:
        """Check the constants of the mean operator on random and worst-case error directions."""
        operator, norm, size = self.operator, drift.norm, self.operator.dimension
        slope = operator.mean(self.root + self.scale * np.eye(size)).T / self.scale
        directions = [np.sign(np.eye(size) + slope), np.sign(slope), np.ones((1, size))]
        directions.append(self.rng.normal(size=(64, size)))
        if isinstance(norm, QuadraticNorm):
            inverse = np.linalg.pinv(norm.matrix, hermitian=True)
            weighted_slope = norm.matrix @ slope
            for form in (weighted_slope + weighted_slope.T, slope.T @ weighted_slope):
                directions.append(np.linalg.eig(inverse @ form).eigenvectors.real.T)
            directions.append(
                operator.compute_readout(inverse.astype(np.float64)).T[: 4 * MAX_COORDINATE_COUNT]
            )
        errors = np.concatenate(directions)
        errors = errors[norm(errors) > 1e-6 * norm(errors).max()]
        errors = self.scale * np.concatenate([errors, -errors, errors / 100])
        means, sizes = operator.mean(self.root + errors), norm(errors)
        if operator.rounds is not None:
            raise NotApplicable(
                "The constants describe one round, and the check cannot fix the target network."
            )
        if isinstance(norm, QuadraticNorm):
            rates = -np.sum((errors @ norm.matrix) * means, axis=1) / sizes**2
        else:
            rates = 1 - norm(errors + means) / sizes
        self._check_at_most("rate", "the stated rate", drift.rate, rates.min() * (1 + 1e-6) + 1e-11)
        actual = norm(means) / sizes
        self._check_at_most(
            "mean_lipschitz", "‖Ḡ(x)‖/‖e‖", actual, drift.mean_lipschitz * (1 + 1e-6)
        )
        value_errors = operator.compute_readout(self.root + errors) - operator.compute_readout(
            self.root
        )
        actual = compute_error_norm(value_errors, operator.error_norm) / sizes
        self._check_at_most(
            "error_scale", "the error over ‖e‖", actual, drift.error_scale * (1 + 1e-6)
        )

    def _check_sampled_constants(
        self, drift: Drift, root_samples: UpdateSamples, samples: UpdateSamples
    ) -> None:
        norm, counts = drift.norm, np.maximum(samples.counts, 1)
        distance = norm(samples.x - self.root)
        tolerance = self.tolerance * norm(np.eye(len(self.root))).sum()
        changes = (norm(samples.updates - root_samples.updates) / counts - tolerance) / distance
        self._check_at_most("lipschitz", "‖G(x, y) − G(x*, y)‖/‖e‖", changes, drift.lipschitz)
        noise = norm(root_samples.updates) / counts
        noise_bound = drift.noise_at_fixed_point
        self._check_at_most("noise_at_fixed_point", "‖G(x*, y)‖", noise - tolerance, noise_bound)
        if drift.variance is not None:
            square, error = root_samples.estimate_mean(noise**2 * counts)
            actual = np.sqrt(np.maximum(square - _Z_SCORE * error, 0.0)) - tolerance
            self._check_at_most(
                "variance", "the noise's root mean square", actual, drift.variance.noise
            )
        # The expected sum of G − Ḡ is a difference of two values of the Poisson solution.
        centered = samples.updates - samples.counts[..., None] * self.operator.mean(samples.x)
        sums = np.cumsum(centered[:64], axis=0)
        error = np.sqrt(
            (norm(sums - sums.mean(axis=1, keepdims=True)) ** 2).mean(axis=1) / _RUN_COUNT
        )
        excess = norm(sums.mean(axis=1)) - _Z_SCORE * error - 64 * tolerance
        actual = excess / (2 * (drift.lipschitz * distance + noise_bound))
        self._check_at_most(
            "poisson_constant", "a lower bound on τ", actual, drift.poisson_constant
        )

    def _check_visits(
        self, visits: Visits, root_samples: UpdateSamples, samples: UpdateSamples
    ) -> None:
        is_single, error = samples.counts == 1, samples.x - self.root
        changes = (samples.updates - root_samples.updates)[is_single]
        noise = root_samples.updates[is_single]
        is_updated = np.abs(changes) > self.tolerance
        max_target_error = np.abs(changes + error)[is_updated].max(initial=0.0)
        factor = (max_target_error - self.tolerance) / self.scale
        self._check_at_most("target_gap", "the target's factor β", factor, 1 - visits.target_gap)
        size = np.abs(noise).max(axis=0, initial=0.0) - self.tolerance
        self._check_at_most("noise_size", "the size of an entry's noise", size, visits.noise_size)
        frequencies = self.operator.frequencies
        square, standard_error = root_samples.estimate_mean(
            root_samples.updates**2 * is_single[..., None]
        )
        actual = (square - _Z_SCORE * standard_error - self.tolerance**2) / frequencies
        maximum = 1.001 * visits.noise_variance
        self._check_at_most("noise_variance", "the variance of an entry's noise", actual, maximum)
        low, high = visits.return_time_low * frequencies, visits.return_time_high * frequencies
        quantity = "the ratio by which a return-time bound contradicts 1/frequency"
        ratios = [low, 1 / high, visits.return_time_low / visits.hitting_time]
        self._check_at_most("return_time", quantity, ratios, 1 + 1e-6)

    def _check_covariance(self, covariance: Floats, root_samples: UpdateSamples) -> None:
        covariance = np.diag(covariance) if covariance.ndim == 1 else covariance
        variances, directions = np.linalg.eigh(covariance)
        squares = (root_samples.scaled_sums @ directions) ** 2
        # The taper is short, so every direction includes a fraction of the maximum variance.
        maximum = _Z_SCORE * np.sqrt(2 / _RUN_COUNT) * np.maximum(variances, squares.mean(axis=0))
        maximum += 0.02 * variances.max() + self.tolerance**2
        difference = np.abs(squares.mean(axis=0) - variances)
        self._check_at_most(
            "noise_covariance", "the distance from the sample covariance", difference, maximum
        )

    def _check_box(self, samples: UpdateSamples) -> None:
        if (box := self.operator.box(samples.x)) is not None:
            targets = samples.x + samples.updates[samples.counts == 1]
            excess = np.maximum(targets - box[1], box[0] - targets).max(initial=0.0)
            self._check_at_most(
                "box", "the distance by which a full step leaves the box", excess, self.tolerance
            )
