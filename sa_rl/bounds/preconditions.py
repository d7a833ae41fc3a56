"""The preconditions, evaluation and stepsize search that the drift-based bounds share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.types import Floats
from sa_rl.bounds.advice import get_advice
from sa_rl.bounds.bound import Bound, validate_steps
from sa_rl.bounds.search import Suggestion, search_stepsize
from sa_rl.bounds.worst_case import (
    compute_informative_threshold,
    compute_rounding_floor,
    compute_trivial_error,
    compute_worst_case_error,
)
from sa_rl.sa.operator import Drift, NotApplicable, Operator
from sa_rl.sa.stepsizes import Polynomial, Stepsize


@dataclass(frozen=True, eq=False)
class DriftBound:
    """A drift-based bound for one operator and one initial estimate.

    Attributes:
        kind: The name of the bound in the registry.
        description: A sentence that states what the bound guarantees.
        operator: The mean operator.
        start: The initial estimate.
        delta: The failure probability, or None for a bound on the root mean square error.
        compute_error: Maps a stepsize and a flat array of update counts to the bound's values. It
            may raise `NotApplicable`.
        compute_stable_stepsizes: Returns, for each drift, a typical rate φ and a stepsize at which
            the noise terms cancel about half of that rate. It may raise `NotApplicable`.
    """

    kind: str
    description: str
    operator: Operator
    start: Floats
    delta: float | None
    compute_error: Callable[[Stepsize, Floats], Floats]
    compute_stable_stepsizes: Callable[[], list[tuple[float, float]]]

    def compute_bound(self, stepsize: Stepsize, steps: ArrayLike) -> Bound:
        """Return the bound after `steps`, marked inapplicable if a precondition fails."""
        step_counts, norm = validate_steps(steps), self.operator.error_norm
        updates = count_updates(self.operator, step_counts.ravel())
        try:
            stable_stepsize = max(alpha for _, alpha in self.compute_stable_stepsizes())
            if not stepsize.is_global:
                raise NotApplicable(
                    f"stepsize={stepsize} counts each entry's own visits, but this bound requires "
                    f"one stepsize for all entries: a number or a Polynomial. {self._get_advice()}"
                )
            with np.errstate(over="ignore"):
                worst_case_error = compute_worst_case_error(
                    self.operator, stepsize, updates, self.start
                )
                value = np.minimum(self.compute_error(stepsize, updates), worst_case_error)
        except NotApplicable as error:
            return Bound.from_failure(self.kind, str(error), step_counts, norm, self.delta)
        value = np.maximum(value, compute_rounding_floor(self.operator) * (updates > 0))
        baseline_error = np.minimum(
            worst_case_error, compute_trivial_error(self.operator, self.start)
        )
        threshold = compute_informative_threshold(self.operator, self.start, baseline_error)
        informative = value < threshold
        reason = self.description
        if step_counts.size and not informative[last_index := updates.argmax()]:
            cause = self._describe_cause(float(stepsize(updates[last_index])), stable_stepsize)
            reason += f" It is not informative after {step_counts.max():.3g} steps: {cause}."
            reason += f" {self._get_advice()}"
        value, informative = (
            value.reshape(step_counts.shape),
            informative.reshape(step_counts.shape),
        )
        bound = Bound.from_values(self.kind, value, informative, reason, norm, self.delta)
        return replace(bound, informative_threshold=threshold.reshape(step_counts.shape)[()])

    def suggest_stepsize(self, target: float) -> Suggestion | None:
        """Return the stepsize a/(k + h) that reaches `target` in the fewest steps, or None."""
        if not 0 < target < math.inf:
            raise ValueError(
                f"The target error must be positive and finite, got target={target!r}."
            )
        initial_stepsizes = [
            Polynomial(2 / rate, 2 / (rate * min(alpha, 0.9) * scale), 1.0)
            for scale in (1.0, 0.1, 0.003)
            for rate, alpha in self.compute_stable_stepsizes()
        ]
        if target < compute_rounding_floor(self.operator):
            return None

        def compute_error_at_steps(stepsize: Stepsize, steps: Floats) -> Floats:
            return self.compute_error(stepsize, count_updates(self.operator, steps))

        with np.errstate(over="ignore"):
            return search_stepsize(compute_error_at_steps, target, initial_stepsizes, 24)

    def _describe_cause(self, alpha: float, stable_stepsize: float) -> str:
        federation = self.operator.federation
        if alpha > 2 * stable_stepsize and federation and federation.sync_every > 1:
            return (
                f"the stepsize is then {alpha:.2g}, which is too large with an average every "
                f"{federation.sync_every} updates"
            )
        if alpha > 2 * stable_stepsize:
            return f"the stepsize is then {alpha:.2g}, at which the noise terms exceed the drift"
        if rounds := self.operator.rounds:
            return (
                f"each round of {rounds.length} updates leaves too large an error, of which "
                f"{rounds.approximation_error:.3g} is due to the features"
            )
        return "the term from the initial error, or from the noise at this stepsize, is too large"

    def _get_advice(self) -> str:
        baseline_error = compute_trivial_error(self.operator, self.start)
        return get_advice(
            self.operator, self.start, self.description, baseline_error, self.suggest_stepsize
        )


def count_updates(operator: Operator, steps: Floats) -> Floats:
    """Return the number of updates that `steps` steps complete.

    A fractional part denotes one further update that some runs have already made.
    """
    updates = np.floor(steps) / operator.samples_per_update
    return updates if operator.updates_early else np.floor(updates)


def get_usable_drifts(operator: Operator) -> list[Drift]:
    """Return the drifts of `operator` that have a positive rate and a finite Lipschitz constant."""
    drifts = [
        drift for drift in operator.drifts if drift.rate > 0 and math.isfinite(drift.lipschitz)
    ]
    if not drifts:
        raise NotApplicable(
            "The bound requires a drift with rate > 0 and a finite Lipschitz constant, but the "
            "operator states no such drift."
        )
    return drifts


def validate_start(start: ArrayLike, dimension: int | None = None) -> Floats:
    """Return `start` as a finite vector, and check its length if `dimension` is given."""
    start_vector = np.asarray(start, dtype=np.float64)
    if (
        start_vector.shape != (dimension or start_vector.size,)
        or not np.isfinite(start_vector).all()
    ):
        raise ValueError(
            "start must be a finite vector with one value for each coordinate of the operator, "
            f"got shape {start_vector.shape} with {np.count_nonzero(~np.isfinite(start_vector))} "
            f"non-finite values, for dimension={dimension}."
        )
    return start_vector
