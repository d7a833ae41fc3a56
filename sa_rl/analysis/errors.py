"""The error analysis of an agent: its operator, errors, bounds, forecast and certificate."""

import dataclasses
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.types import Floats
from sa_rl._util.validation import validate_choice, validate_delta
from sa_rl.analysis import certification
from sa_rl.bounds.best import BestBound, select_best_bound
from sa_rl.bounds.bound import Bound, validate_steps
from sa_rl.bounds.registry import BoundInputs, BoundsUnavailable, compute_bounds
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa.norms import compute_error_norm
from sa_rl.sa.operator import NotApplicable, Operator
from sa_rl.training.estimate_reader import ALL_RUNS, EstimateReader
from sa_rl.training.resolution import ResolvedConfig
from sa_rl.training.run_state import RunState
from sa_rl.training.validity import DATA_DEPENDENT_STOP_REASON

if TYPE_CHECKING:
    from sa_rl.bounds.certificate import Certificate, PolicyCertificate
    from sa_rl.bounds.forecast import Forecast

_ESTIMATED_MODEL_PREFIX = "On the estimated model, which need not be the real environment"
_TABULAR_BATCH_ENTRIES = 2**17  # Keeps the temporary arrays in the cache.
_LINEAR_BATCH_ENTRIES = 2**22  # Lets many runs share one pass over the features.


class Analysis:
    """Computes errors and bounds from a configuration and a run state, on first use.

    Attributes:
        resolved: The configuration.
        run_state: The state of the runs.
        reader: Reads the values from `run_state`.
    """

    def __init__(self, resolved: ResolvedConfig, run_state: RunState) -> None:
        self.resolved, self.run_state = resolved, run_state
        self.reader = EstimateReader(resolved, run_state)
        self._forecasts: dict[str | None, Forecast] = {}
        self._forecast_lock = threading.Lock()

    @cached_property
    def operator(self) -> Operator:
        """The mean operator of the agent, or of the federation."""
        if self.resolved.environment.model is None:
            raise NotApplicable(self.qualify_advice(self._describe_missing_model()))
        return self.resolved.operator

    @cached_property
    def _true_value_operator(self) -> Operator:
        """The operator, or else one that holds only the true values of the model."""
        task, algorithm = self.resolved.tasks[0], self.resolved.algorithm
        try:
            return self.operator
        except NotApplicable:
            if task.model is None:
                raise
        from sa_rl.operators.finite_horizon import FiniteHorizonOperator
        from sa_rl.operators.true_values import TrueValues

        if task.horizon is not None:
            return FiniteHorizonOperator(task.chain, task.gamma, task.horizon)
        return TrueValues(
            task.chain,
            self.resolved.config.gamma,
            algorithm.estimates_action_values,
            task.features,
            task.policy,
            getattr(algorithm, "uncertainty", None),
        )

    @property
    def norm(self) -> str:
        """The default norm of the errors. Reading it does not build the operator."""
        if "operator" in vars(self):
            return self.operator.error_norm
        return "sup" if self.resolved.algorithm.discounted else "span"

    @property
    def start(self) -> Floats:
        """The initial estimate, in the operator's coordinates."""
        return self.operator.extract_coordinates(self.resolved.initial)

    @property
    def is_robust(self) -> bool:
        """Whether the algorithm learns worst-case values over an uncertainty set."""
        return certification.is_robust(self.resolved.algorithm)

    def get_forecast_unavailable_reason(self) -> str | None:
        """Return why there is no forecast, or None."""
        reason = self._find_forecast_obstacle()
        return reason and self.qualify_advice(reason)

    def get_bound_unavailable_reason(self) -> str | None:
        """Return why no a-priori bound applies at any step count, or None."""
        reason = self._find_forecast_obstacle()
        if reason is None and self.resolved.config.polyak:
            reason = (
                "The bounds cover the last iterate, and a Polyak average runs on a second time "
                "scale. They require polyak=False; certify() does not."
            )
        reason = reason or self.resolved.algorithm.get_bound_unavailable_reason(
            self.resolved.tasks[0]
        )
        return reason and self.qualify_advice(reason)

    def get_stop_reason(self) -> str | None:
        """Return why no a-priori bound applies at the current step count in particular, or None."""
        has_stopped = self.run_state.validity.has_data_dependent_stop
        return self.qualify_advice(DATA_DEPENDENT_STOP_REASON) if has_stopped else None

    def qualify_advice(self, reason: str) -> str:
        """Extend a `reason` that recommends the certificate, if this agent cannot have one."""
        obstacle = certification.get_certificate_unavailable_reason(self.resolved)
        if obstacle and ("certify()" in reason or "certificate" in reason):
            return f"{reason} This agent has no certificate, however. {obstacle}"
        return reason

    def _find_forecast_obstacle(self) -> str | None:
        task = self.resolved.tasks[0]
        if self.resolved.environment.model is None:
            return self._describe_missing_model()
        if task.horizon is not None:
            return (
                "The a-priori bounds and the forecast require an infinite horizon, got "
                f"horizon={task.horizon}. Use errors(), or a certificate."
            )
        if task.exploration is not None:
            return (
                f"The behavior {task.exploration} depends on the estimate, so the samples form no "
                "fixed Markov chain. Use a fixed behavior, or certify(), which allows any."
            )
        if self.resolved.environment.is_live and (env_count := self.resolved.config.n_envs) > 1:
            return (
                f"With n_envs={env_count} the samples alternate between several environments, and "
                "the model's sampling chain is a single trajectory. Use n_envs=1, or certify()."
            )
        mismatch_reason = self.run_state.validity.model_mismatch_reason
        return mismatch_reason or self.resolved.algorithm.get_forecast_unavailable_reason(task)

    def _describe_missing_model(self) -> str:
        environment = self.resolved.environment
        return (
            f"There is no model of {environment.name}, because {environment.live_reason}. A "
            "certificate needs none; for errors, bounds and forecasts, see sa_rl.estimate_mdp."
        )

    def compute_errors(self, norm: str | None, to: str, weights: Floats | None = None) -> Floats:
        """Return each run's error: of `weights`, or by default of the current weights."""
        is_to_truth = validate_choice("to", to, ["fixed_point", "true"]) == "true"
        operator = self._true_value_operator if is_to_truth else self.operator
        weights = self.reader.get_weights(ALL_RUNS) if weights is None else weights
        target = operator.true_readout if is_to_truth else operator.limit_readout
        is_linear = self.resolved.tasks[0].linear
        entry_count = _LINEAR_BATCH_ENTRIES if is_linear else _TABULAR_BATCH_ENTRIES
        size = max(1, entry_count // max(len(target), weights.shape[1]))
        batches = (weights[index : index + size] for index in range(0, len(weights), size))
        errors = (
            operator.compute_readout(operator.extract_coordinates(batch)) - target
            for batch in batches
        )
        return np.concatenate(
            [compute_error_norm(error, norm or operator.error_norm) for error in errors]
        )

    def compute_fixed_point_bias(self) -> float:
        """Return the distance from the fixed point to the true values; 0 within rounding error."""
        bias, true_values = self.operator.limit_bias, self.operator.true_readout
        return bias if bias > 1e-9 * np.abs(true_values).max(initial=0.0) else 0.0

    def compute_bounds(
        self, steps: ArrayLike | None, delta: float, all_times: bool = False
    ) -> dict[str, Bound]:
        """Evaluate the registered bounds after `steps`, or for these runs now if it is None."""
        resolved, is_current_step = self.resolved, steps is None
        steps = validate_steps(self.run_state.step_count if steps is None else steps)
        delta = validate_delta(delta)
        try:
            reason = self.get_bound_unavailable_reason()
            if reason := reason or (is_current_step and self.get_stop_reason()) or None:
                raise NotApplicable(reason)
            is_synchronous = resolved.config.sampling == SamplingMode.SYNCHRONOUS
            projector = self.run_state.projector
            projection = projector.projection if projector else None
            inputs = BoundInputs(
                self.operator, resolved.stepsize, self.start, is_synchronous, projection
            )
        except NotApplicable as error:
            return compute_bounds(BoundsUnavailable(str(error), self.norm), steps, delta)
        bounds, model = (
            compute_bounds(inputs, steps, delta, all_times=all_times),
            resolved.environment.model,
        )
        if model is None or not model.estimated:
            return bounds
        return {
            name: dataclasses.replace(bound, reason=f"{_ESTIMATED_MODEL_PREFIX}: {bound.reason}")
            for name, bound in bounds.items()
        }

    def select_best_bound(self, bounds: dict[str, Bound], delta: float) -> BestBound:
        """Return the smallest of `bounds`, which `compute_bounds` returned for `delta`."""
        best, model = select_best_bound(bounds, delta), self.resolved.environment.model
        if not best.applies or model is None or not model.estimated:
            return best
        return dataclasses.replace(best, reason=f"{_ESTIMATED_MODEL_PREFIX}: {best.reason}")

    def compute_forecast(self, steps: ArrayLike, norm: str | None) -> float | Floats:
        """Return the forecast after `steps`, and warn if a distant start makes it unreliable."""
        with self._lock_forecast(norm) as forecast:
            value, caveat = (
                forecast(steps),
                forecast.starts_far and forecast.get_start_caveat(steps),
            )
        if caveat:
            remedy = "Use a nearer initial or more steps, or see which bounds apply in report()."
            warnings.warn(f"{caveat} {remedy}", stacklevel=3)
        return value

    def compute_forecast_with_caveat(self, steps: Sequence[int]) -> tuple[Floats, str | None]:
        """Return the forecast, and why it is inaccurate at the last of `steps` if it is."""
        with self._lock_forecast(None) as forecast:
            return np.asarray(forecast(steps)), forecast.get_caveat(steps[-1])

    @contextmanager
    def _lock_forecast(self, norm: str | None) -> Iterator[Forecast]:
        from sa_rl.bounds.forecast import Forecast

        if reason := self.get_forecast_unavailable_reason():
            raise NotApplicable(reason)
        with self._forecast_lock:  # The logger's background thread also computes forecasts.
            if norm not in self._forecasts:
                stepsize, polyak = self.resolved.stepsize, self.resolved.config.polyak
                self._forecasts[norm] = Forecast(self.operator, stepsize, self.start, norm, polyak)
            yield self._forecasts[norm]

    def compute_certificate(self, delta: float, run: int = 0, **ranges: Any) -> Certificate:
        """Return the certificate of `run`. `Agent.certify` documents the parameters."""
        assumptions = certification.build_assumptions(self.resolved, self.run_state, **ranges)
        return certification.certify_run(
            self.resolved, self.run_state, self.reader, assumptions, delta, run
        )

    def compute_policy_certificate(
        self, delta: float, run: int = 0, policy: Any = None, start: Any = None, **ranges: Any
    ) -> PolicyCertificate:
        """Return the result of `Agent.certify_policy`, which documents the parameters."""
        assumptions = certification.build_assumptions(self.resolved, self.run_state, **ranges)
        return certification.certify_run_policy(
            self.resolved, self.run_state, self.reader, assumptions, delta, run, policy, start
        )

    def require_own_certificate(self) -> None:
        """Raise `NotApplicable` unless the agent's settings suffice for a certificate."""
        certification.build_assumptions(self.resolved, self.run_state)
