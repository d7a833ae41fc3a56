"""The constants of tabular updates of the form x_i ← (1 − α)x_i + α · target."""

from sa_rl._util.types import Floats
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.operators.base import ChainOperator
from sa_rl.sa.operator import NotApplicable, Successors, Visits


def build_visit_constants(
    operator: ChainOperator,
    gap: float,
    window: int,
    variance: Floats,
    size: Floats,
    successors: Successors | None = None,
) -> Visits:
    """Return the constants of the visit bound, given each entry's noise `variance` and `size`."""
    if gap <= 1e-13:
        raise NotApplicable(
            "The visit bound requires a target that contracts on every sample, but its Lipschitz "
            f"constant is {1 - gap:.3g}. One-step methods, n-step TD and Tree-Backup have a "
            "constant below 1 when gamma < 1."
        )
    chain, covered_entries = operator.chain, operator.covered_entries
    hitting_times = chain.compute_hitting_times(covered_entries, operator.per_pair)
    # Only the windows of one trajectory overlap.
    window = window if chain.sampling == SamplingMode.TRAJECTORY else 1
    return Visits(
        float(gap),
        window,
        variance[covered_entries],
        size[covered_entries],
        *hitting_times,
        successors,
    )


def compute_invariant_interval(
    operator: ChainOperator, start: Floats, has_extra_discount: bool = False
) -> tuple[float, float] | None:
    """Return an interval that contains `start` and every possible value, or None if unknown.

    With `has_extra_discount`, it also contains the values under any smaller discount factor.
    """
    if operator.value_range is None:
        return None
    try:
        operator.require_coverage()
    except NotApplicable:
        return None
    endpoints = [*operator.value_range, float(start.min()), float(start.max())]
    if has_extra_discount:
        endpoints += operator.mdp.reward_range
    return min(endpoints), max(endpoints)
