"""The registry of a-priori error bounds.

To add a bound, write a subpackage of `sa_rl.bounds` and add one `BoundSpec` to `BOUNDS`. Agents,
`plan`, `sa.run`, reports, TensorBoard tags, figures and experiment tables all read this registry.
An entry names its functions by import path, so that importing this module loads no bound.
"""

import dataclasses
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from numpy.typing import ArrayLike

from sa_rl._util.types import Floats
from sa_rl.bounds.bound import Bound
from sa_rl.bounds.projection import Projection
from sa_rl.sa.stepsizes import PerVisit, Polynomial, Stepsize

if TYPE_CHECKING:
    from sa_rl.bounds.search import Suggestion
    from sa_rl.sa.operator import Operator


class BoundInputs(NamedTuple):
    """The recursion whose error is bounded.

    Attributes:
        operator: The mean operator and its constants.
        stepsize: The stepsize schedule.
        start: The initial estimate, in the operator's coordinates.
        is_synchronous: Whether each update is a sweep that visits every entry once.
        projection: The periodic projection that the agent applies, if any.
    """

    operator: Operator
    stepsize: Stepsize
    start: Floats
    is_synchronous: bool = False
    projection: Projection | None = None


class BoundsUnavailable(NamedTuple):
    """The reason why no bound applies to a run, and the norm in which its error is measured."""

    reason: str
    norm: str


@dataclass(frozen=True, kw_only=True)
class BoundSpec:
    """The registry entry of one bound.

    Attributes:
        name: The key in `bounds()`, the value of `Bound.kind`, and the suffix of the logged tag.
        title: The name in figure legends and in sentences.
        description: One sentence that states what the bound covers.
        is_high_probability: True if the bound holds for one run with probability 1 − δ, and False
            if it bounds the root mean square error.
        bound_function: The dotted import path of a function
            `(operator, stepsize, steps, delta, start) -> Bound`.
        suggestion_function: The path of a function `(operator, target, start=...)` that returns
            a `Suggestion` or None. A high-probability bound also receives the keyword `delta`.
        synchronous_stepsize_type: The class to which the stepsize is converted under synchronous
            sampling, where the global step count equals each entry's visit count.
        requires_mdp: Whether the bound uses the structure of an MDP. `sa.run` omits such bounds.
        supports_all_times: Whether the bound function accepts the keyword `all_times`.
        supports_projection: Whether the bound function accepts the keyword `projection`. Any other
            bound is infinite from the first projection on.
    """

    name: str
    title: str
    description: str
    is_high_probability: bool
    bound_function: str
    suggestion_function: str
    synchronous_stepsize_type: type[Stepsize] = Polynomial
    requires_mdp: bool = False
    supports_all_times: bool = False
    supports_projection: bool = False

    def compute_bound(
        self,
        inputs: BoundInputs | BoundsUnavailable,
        steps: ArrayLike,
        delta: float,
        *,
        all_times: bool = False,
    ) -> Bound:
        """Return this bound after `steps`. See `compute_bounds` for the parameters."""
        if isinstance(inputs, BoundsUnavailable):
            reported_delta = delta if self.is_high_probability else None
            return Bound.from_failure(self.name, inputs.reason, steps, inputs.norm, reported_delta)
        if all_times and self.is_high_probability and not self.supports_all_times:
            reason = f"The {self.title} holds at one step only. Use all_times=False."
            return Bound.from_failure(self.name, reason, steps, inputs.operator.error_norm, delta)
        stepsize = inputs.stepsize
        if inputs.is_synchronous:
            stepsize = self.synchronous_stepsize_type(*dataclasses.astuple(stepsize))
        options = {"all_times": all_times} if self.supports_all_times else {}
        function = resolve_name(self.bound_function)
        if self.supports_projection:
            function = partial(function, projection=inputs.projection)
        bound = function(inputs.operator, stepsize, steps, delta, inputs.start, **options)
        if inputs.projection is None or self.supports_projection:
            return bound
        return inputs.projection.restrict_bound(bound, steps)

    def suggest_stepsize(
        self, operator: Operator, target: float, delta: float, start: Floats
    ) -> Suggestion | None:
        """Search for the stepsize with which this bound reaches `target` in the fewest steps.

        Returns:
            The stepsize and its step count, or None if no candidate needs at most 1e18 steps.

        Raises:
            NotApplicable: If `operator` does not meet the preconditions of this bound.
        """
        options = {"delta": delta} if self.is_high_probability else {}
        return resolve_name(self.suggestion_function)(operator, target, start=start, **options)


BOUNDS: dict[str, BoundSpec] = {
    spec.name: spec
    for spec in (
        BoundSpec(
            name="lyapunov",
            title="mean-square bound",
            description="Bounds the root mean square error by the drift of a Lyapunov function.",
            is_high_probability=False,
            bound_function="sa_rl.bounds.mean_square.compute_mean_square_bound",
            suggestion_function="sa_rl.bounds.mean_square.lyapunov_suggestion",
        ),
        BoundSpec(
            name="tail",
            title="tail bound",
            description="Bounds the error of one run whose samples are independent.",
            is_high_probability=True,
            bound_function="sa_rl.bounds.tail.tail_bound",
            suggestion_function="sa_rl.bounds.tail.suggest_tail_stepsize",
            supports_all_times=True,
        ),
        BoundSpec(
            name="visit",
            title="visit bound",
            description="Bounds the error of one tabular run from the visit count of each entry.",
            is_high_probability=True,
            bound_function="sa_rl.bounds.visit.compute_visit_bound",
            suggestion_function="sa_rl.bounds.visit.suggest_visit_stepsize",
            supports_all_times=True,
            synchronous_stepsize_type=PerVisit,
            requires_mdp=True,
        ),
        BoundSpec(
            name="instance",
            title="instance bound",
            description="Bounds the error of one run from the Jacobian and the noise covariance.",
            is_high_probability=True,
            bound_function="sa_rl.bounds.instance.compute_instance_bound",
            suggestion_function="sa_rl.bounds.instance.suggest_instance_stepsize",
            requires_mdp=True,
            supports_all_times=True,
            supports_projection=True,
        ),
    )
}
"""The registered bounds by name, in the order in which they are reported."""


def compute_bounds(
    inputs: BoundInputs | BoundsUnavailable,
    steps: ArrayLike,
    delta: float,
    *,
    has_mdp: bool = True,
    all_times: bool = False,
) -> dict[str, Bound]:
    """Evaluate every registered bound, or mark every bound as inapplicable.

    Args:
        inputs: The recursion to bound, or the reason why no bound applies.
        steps: A step count, or an array of step counts.
        delta: The failure probability of the high-probability bounds.
        has_mdp: If False, omit the bounds that require an MDP.
        all_times: If True, each high-probability bound holds at all steps simultaneously, or is
            marked as inapplicable.

    Returns:
        The bounds by name, in the order of `BOUNDS`.

    Raises:
        ValueError: If a bound is evaluated and `steps`, `delta` or `inputs.start` is invalid.
    """
    return {
        name: spec.compute_bound(inputs, steps, delta, all_times=all_times)
        for name, spec in BOUNDS.items()
        if has_mdp or not spec.requires_mdp
    }
