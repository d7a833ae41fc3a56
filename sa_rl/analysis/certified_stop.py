"""The stopping criteria `until_certified` and `until_suboptimality` of `learn`."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

from sa_rl._util.validation import validate_range
from sa_rl.analysis.certification import require_attainable_error
from sa_rl.analysis.errors import Analysis
from sa_rl.sa.operator import NotApplicable


@dataclass(frozen=True)
class CertifiedTarget:
    """A threshold that a certified quantity must reach in every certified run.

    Attributes:
        keyword: The argument of `learn`.
        quantity: The name of the quantity.
        threshold: The argument's value.
        run_count: The number of certified runs.
        measure: Returns the quantity for a run, and advice on reducing it or None.
    """

    keyword: str
    quantity: str
    threshold: float
    run_count: int
    measure: Callable[[int], tuple[float, str | None]]

    def is_reached(self) -> bool:
        """Return whether every certified run has reached the threshold."""
        return all(self.measure(run)[0] <= self.threshold for run in range(self.run_count))

    def describe_shortfall(self) -> str:
        """Return a phrase with the maximum of the quantity over the runs, and the threshold."""
        value, advice = max(map(self.measure, range(self.run_count)), key=lambda each: each[0])
        text = (
            f"a certified {self.quantity} of {value:.4g}, above {self.keyword}={self.threshold:g}."
        )
        return f"{text} {advice}" if advice else text


def warn_of_missed_targets(targets: list[CertifiedTarget], step_count: int) -> None:
    """Warn the caller of `learn` if there are `targets`, and none is reached."""
    if targets and not any(target.is_reached() for target in targets):
        shortfall = targets[-1].describe_shortfall()
        warnings.warn(f"Learning stopped at step {step_count:,} with {shortfall}", stacklevel=3)


def build_certified_targets(
    analysis: Analysis,
    max_error: float | None,
    max_suboptimality: float | None,
    delta: float,
    has_step_limit: bool,
) -> list[CertifiedTarget]:
    """Validate `until_certified` and `until_suboptimality`, and return those that are given.

    Raises:
        NotApplicable: If there is no certificate, or learning might never stop.
        ValueError: If an argument is out of range.
    """

    def measure_error(run: int) -> tuple[float, str | None]:
        return analysis.compute_certificate(delta, run).error, None

    def measure_suboptimality(run: int) -> tuple[float, str | None]:
        certificate = analysis.compute_policy_certificate(delta, run)
        return certificate.suboptimality_bound, certificate.advice

    resolved, targets = analysis.resolved, []
    for keyword, quantity, value, measure in (
        ("until_certified", "error", max_error, measure_error),
        ("until_suboptimality", "suboptimality", max_suboptimality, measure_suboptimality),
    ):
        if value is None:
            continue
        threshold = validate_range(keyword, value, 0, math.inf, exclusive=True)
        measure(0)  # An invalid setting raises before training.
        if resolved.config.has_unbounded_sum and not has_step_limit:
            raise NotApplicable(
                f"At gamma=1, {keyword} requires total_timesteps or horizon=, because a loop of "
                "zero reward can keep the certificate from converging."
            )
        run_count = resolved.config.certified_runs
        targets.append(CertifiedTarget(keyword, quantity, threshold, run_count, measure))
    # A dataset may cover entries that the behavior policy does not.
    is_unlimited = not (has_step_limit or analysis.run_state.validity.has_learned_from_dataset)
    if max_error is not None and max_suboptimality is None and is_unlimited:
        require_attainable_error(resolved, analysis.compute_certificate(delta), max_error)
    return targets
