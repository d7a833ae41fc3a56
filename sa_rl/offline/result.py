"""`PolicyValueEstimate`: an estimate, an approximate interval and proven bounds."""

import math
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True, repr=False)
class PolicyValueEstimate:
    """The value of a policy from the start distribution, or its difference from a baseline's.

    Attributes:
        value: The point estimate.
        approximate_interval: An interval with a nominal coverage of 1 − `delta`. It relies on a
            normal approximation, and is not a guarantee.
        lower_bound: A proven lower bound, or −inf if no declared range implies one.
        upper_bound: A proven upper bound, or inf. Both hold with probability 1 − `delta`.
        standard_error: The estimated standard deviation of `value`.
        unsupported_probability: The discounted probability that the policy reaches a state-action
            pair with no data. With a baseline, it is the larger of the two probabilities.
        policy_value: The estimate for the policy alone.
        baseline_value: The estimate for the baseline alone, or None without one.
        gamma: The discount.
        delta: The failure probability.
        episode_count: The number of episodes.
        step_count: The number of transitions.
        notes: Messages that describe the limitations of the estimate.
    """

    value: float
    approximate_interval: tuple[float, float]
    lower_bound: float
    upper_bound: float
    standard_error: float
    unsupported_probability: float
    policy_value: float
    baseline_value: float | None
    gamma: float
    delta: float
    episode_count: int
    step_count: int
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes by name."""
        return asdict(self)

    def __repr__(self) -> str:
        level, (low, high) = f"{100 * (1 - self.delta):.10g}%", self.approximate_interval
        ratio = abs(self.value) / (high - low) if high > low else 0.0
        digits = min(3 + math.ceil(math.log10(ratio)), 10) if 10 < ratio < math.inf else 4
        title = f"Estimated value of the policy: {self.value:.{digits}g}"
        if self.baseline_value is not None:
            title = (
                f"Estimated difference from the baseline: {self.value:+.{digits}g} (policy "
                f"{self.policy_value:.{digits}g}, baseline {self.baseline_value:.{digits}g})"
            )
        approximate = f"[{low:.{digits}g}, {high:.{digits}g}]"
        proven = f"[{self.lower_bound:.{digits}g}, {self.upper_bound:.{digits}g}]"
        if math.isinf(self.lower_bound) or math.isinf(self.upper_bound):
            proven += "; finite bounds require value_range, the limits on any return"
        lines = [
            title,
            f"Approximate {level} interval (not a guarantee): {approximate}",
            f"Proven bounds, with probability {level}: {proven}",
            f"Data: {self.episode_count:,} episodes, {self.step_count:,} steps, gamma = "
            f"{self.gamma:.10g}; probability of leaving the data: "
            f"{self.unsupported_probability:.2%}",
        ]
        return "\n".join([*lines, *(f"Note: {note}" for note in self.notes)])
