"""The estimate, and the accessors through which an update reads and changes it.

An entry is the index of a state or of a state-action pair, whichever the algorithm estimates. The
accessors apply the features, the legal actions and the stepsize, so one update serves tables and
linear functions. Tests for None are resolved at compile time. Numba does so only for a function's
own arguments, which is why kernels take optional fields of the estimate as separate arguments.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._jit.intrinsics import StaticLength, decode_static_length, encode_static_length
from sa_rl._jit.registers import keep_in_registers
from sa_rl._jit.trees import share_array
from sa_rl._jit.vectors import (
    compute_dot_product,
    compute_row_maximum,
    is_contiguous_float64,
    slice_row,
)
from sa_rl._util.stored_keys import declare_stored_keys
from sa_rl._util.types import Floats, Ints
from sa_rl.engine.update.feature_rows import (
    DenseFeatures,
    SparseFeatures,
    add_direction,
    compute_feature_product,
    get_band,
)
from sa_rl.sa.stepsizes import Stepsize

UPDATES, LAST_ERROR = range(2)  # Indices into `EstimateState.clock`.
CREDIT, TIMED_CREDIT, SCALE = range(3)  # Indices into `Trace.totals`.
DIVERGENCE_THRESHOLD = 1e100
_MAX_DENSE_TRACE_SIZE = 256  # Up to here, a pass over all weights is faster than an active list.


@keep_in_registers(totals=3)
@declare_stored_keys(height="height", totals="totals", active="active")
class Trace(NamedTuple):
    """A lazy eligibility trace, which `sa_rl.engine.update.traces` defines and updates."""

    height: Floats
    totals: Floats
    active: Ints | None
    """The number of nonzero heights, followed by their indices. None for a dense trace."""


@keep_in_registers(clock=2)
@declare_stored_keys(
    read="read",
    write="write",
    clock="clock",
    stepsize="stepsize",
    visits="visits",
    trace="trace",
    lag="lag",
    recent="recent",
)
class EstimateState(NamedTuple):
    """One learner's weights and stepsize state. An update uses it only through the accessors.

    Attributes:
        read: The weights from which values are computed.
        write: The weights that updates change. It differs from `read` only in synchronous sweeps.
        clock: The update count, and the absolute error of the last update.
        clock_increment: The amount that an update adds to the count: 1, or 0 if it counts sweeps.
        stepsize: (a, h, z) of the stepsize a / (count + h)^z, with None for z = 1. An adaptive
            stepsize is an array, so that each learner has a copy.
        n_actions: The number of actions.
        static_action_count: `n_actions` as a compile-time constant.
        visits: The update count of each weight, for a per-visit stepsize.
        penalty: 0 for each legal pair and −inf for each illegal one.
        dense: The features, if they are dense.
        sparse: The features, if they are sparse.
        trace: The eligibility trace.
        lag: The sum of each weight's changes times the update count at each change. The Polyak
            average is weights − lag / count.
        recent: The update count of each weight since federated agents last averaged.
        in_place: True if `read` is `write`, else None.
    """

    read: Floats
    write: Floats
    clock: Floats
    clock_increment: float
    stepsize: tuple[float, float, float | None] | Floats
    n_actions: int
    static_action_count: StaticLength
    visits: Floats | None
    penalty: Floats | None
    dense: DenseFeatures | None
    sparse: SparseFeatures | None
    trace: Trace | None
    lag: Floats | None
    recent: Floats | None
    in_place: bool | None


def create_estimate(
    initial: Floats,
    stepsize: Stepsize,
    *,
    n_actions: int = 1,
    penalty: Floats | None = None,
    features: DenseFeatures | SparseFeatures | None = None,
    trace: bool = False,
    polyak: bool = False,
    sweeps: bool = False,
    count_recent: bool = False,
    adaptive_stepsize: bool = False,
) -> EstimateState:
    """Return an estimate with the weights `initial`, and the optional fields that the flags select.

    Dense features change every weight at each update, so their visit count is the update count.
    """
    weights = np.array(initial, dtype=np.float64).ravel()
    size = len(weights)
    dense = features if isinstance(features, DenseFeatures) else None
    counts_visits = not (stepsize.is_global or sweeps) and dense is None
    has_dense_trace = dense is not None or size <= _MAX_DENSE_TRACE_SIZE
    active = None if has_dense_trace else np.zeros(size + 2, np.uint32)
    a, h, z = stepsize.a, stepsize.h, stepsize.z
    return EstimateState(
        read=weights,
        write=weights.copy() if sweeps else weights,
        clock=np.zeros(2),
        clock_increment=0.0 if sweeps else 1.0,
        stepsize=np.array([a, h, z]) if adaptive_stepsize else (a, h, None if z == 1 else z),
        n_actions=n_actions,
        static_action_count=encode_static_length(n_actions),
        visits=np.zeros(size) if counts_visits else None,
        penalty=None if penalty is None else share_array(penalty.reshape(-1)),
        dense=dense,
        sparse=features if isinstance(features, SparseFeatures) else None,
        trace=Trace(np.zeros(size), np.array([0.0, 0.0, 1.0]), active) if trace else None,
        lag=np.zeros(size) if polyak else None,
        recent=np.zeros(size) if count_recent else None,
        in_place=None if sweeps else True,
    )


def companion(estimate: EstimateState) -> EstimateState:
    """Create a second estimate, to keep in the memory of an update.

    Args:
        estimate: The main estimate, whose features and stepsize the result uses.

    Returns:
        An estimate with zero weights and its own counts. Call `keep_time` before each `add` to it.
    """
    weights = np.zeros_like(estimate.read)
    return replace_weights(estimate, weights)._replace(
        clock=np.zeros(2), visits=None if estimate.visits is None else weights.copy()
    )


def replace_weights(estimate: EstimateState, weights: Floats) -> EstimateState:
    """Return an estimate that evaluates `weights` with the same features. Do not update it."""
    return estimate._replace(read=weights, write=weights, trace=None, lag=None, recent=None)


def compute_reported_weights(estimate: EstimateState) -> Floats:
    """Return the Polyak average if it is kept, else the last iterate, possibly as a view.

    `estimate` may belong to one learner or be stacked.
    """
    weights, lag, trace = estimate.read, estimate.lag, estimate.trace
    if trace is not None:
        weights = weights + trace.height * trace.totals[..., CREDIT, None]
    if lag is None:
        return weights
    if trace is not None:
        lag = lag + trace.height * trace.totals[..., TIMED_CREDIT, None]
    if estimate.clock_increment == 0:  # Exclude the incomplete sweep.
        lag = lag - (estimate.write - estimate.read) * estimate.clock[..., UPDATES, None]
    return weights - lag / np.maximum(estimate.clock[..., UPDATES, None], 1.0)


@kernel
def expose_aliasing(in_place: bool | None, estimate: EstimateState) -> EstimateState:
    """Return `estimate` in a form that shows the compiler whether `read` is `write`."""
    if in_place is None:
        return estimate
    return EstimateState(estimate.read, estimate.read, *estimate[2:])


@kernel
def keep_time(second: EstimateState, first: EstimateState) -> None:
    """Copy the update count, and thereby the global stepsize, to a companion estimate.

    Args:
        second: The result of `companion`, whose count the end of a sweep does not advance.
        first: The main estimate.
    """
    second.clock[UPDATES] = first.clock[UPDATES]


@kernel
def get_action_count(estimate: EstimateState) -> int:
    """Return the number of actions, in a form that lets the compiler unroll a loop over them.

    Args:
        estimate: The estimate.

    Returns:
        `estimate.n_actions`, which is a compile-time constant for up to 8 actions.
    """
    return decode_static_length(estimate.static_action_count, estimate.n_actions)


@kernel
def _compute_power(exponent: float | None, base: float) -> float:
    # The common exponents avoid `pow`, which takes longer than the rest of a step.
    if exponent is None:
        return base
    if exponent == 0.0:
        return 1.0
    if exponent == 0.5:
        return math.sqrt(base)
    if exponent == 0.75:
        return math.sqrt(base * math.sqrt(base))
    if exponent == 1.0:
        return base
    return math.pow(base, exponent)


@kernel
def compute_stepsize(schedule: tuple[float, float, float | None] | Floats, count: float) -> float:
    """Return a / (count + h)^z for `schedule` = (a, h, z)."""
    return schedule[0] / _compute_power(schedule[2], count + schedule[1])


@kernel
def compute_global_stepsize(visits: Floats | None, estimate: EstimateState) -> float:
    """Return the factor of the stepsize that all weights share, which is 1 if it is per-visit."""
    if visits is not None:
        return 1.0
    return compute_stepsize(estimate.stepsize, estimate.clock[UPDATES])


@kernel
def _count_visit(
    visits: Floats | None, recent: Floats | None, estimate: EstimateState, weight_index: Any
) -> float:
    """Count an update of the weight `weight_index`, and return its per-visit stepsize factor."""
    if recent is not None:
        recent[weight_index] += 1.0
    if visits is None:
        return 1.0
    count = visits[weight_index]
    visits[weight_index] = count + 1.0
    return compute_stepsize(estimate.stepsize, count)


@kernel
def _compute_value(trace: Trace | None, estimate: EstimateState, entry: Any) -> float:
    total = compute_feature_product(estimate.dense, estimate.sparse, estimate.read, entry)
    if trace is not None:
        total += trace.totals[CREDIT] * compute_feature_product(
            estimate.dense, estimate.sparse, trace.height, entry
        )
    return total


@kernel
def _compute_masked_value(penalty: Floats | None, estimate: EstimateState, pair: Any) -> float:
    total = _compute_value(estimate.trace, estimate, pair)
    if penalty is not None:
        total += penalty[pair]
    return total


@kernel
def value(estimate: EstimateState, entry: int) -> float:
    """Return the estimated value of a state or a state-action pair.

    Args:
        estimate: The estimate to read.
        entry: The index of a state, or of a pair if the algorithm estimates action values.

    Returns:
        The table entry, or the dot product of the weights and the entry's features.
    """
    return _compute_value(estimate.trace, estimate, np.uint64(entry))


@kernel
def legal_value(estimate: EstimateState, pair: int) -> float:
    """Return the estimated value of a state-action pair, with the action mask applied.

    Args:
        estimate: An estimate of action values.
        pair: The index `state * n_actions + action`.

    Returns:
        The value, or −inf if the action is illegal in that state.
    """
    return _compute_masked_value(estimate.penalty, estimate, np.uint64(pair))


@kernel
def _is_table(dense: Any, sparse: Any, trace: Any) -> bool:
    """Return whether the weights are the values, so that a state's values form one vector."""
    return dense is None and sparse is None and trace is None


@kernel
def _compute_table_maximum(penalty: Floats | None, table: Floats, start: int, count: int) -> float:
    if penalty is None:
        return compute_row_maximum(slice_row(table, start, count), None)
    return compute_row_maximum(slice_row(table, start, count), slice_row(penalty, start, count))


@kernel
def best(estimate: EstimateState, state: int) -> float:
    """Return the maximum action value of a state.

    Args:
        estimate: An estimate of action values.
        state: The index of a state that has a legal action.

    Returns:
        The maximum of Q(state, action) over the legal actions.
    """
    n_actions = get_action_count(estimate)
    first_pair = state * n_actions
    if _is_table(estimate.dense, estimate.sparse, estimate.trace):
        return _compute_table_maximum(estimate.penalty, estimate.read, first_pair, n_actions)
    maximum = legal_value(estimate, first_pair)
    for action in range(1, n_actions):
        candidate = legal_value(estimate, first_pair + action)
        maximum = candidate if candidate > maximum else maximum
    return maximum


@kernel
def expected(estimate: EstimateState, policy: Floats, state: int) -> float:
    """Return the expected action value of a state under a policy.

    Args:
        estimate: An estimate of action values.
        policy: Action probabilities of shape (n_states, n_actions).
        state: The index of the state.

    Returns:
        The sum over actions of policy[state, action] · Q(state, action).
    """
    n_actions = get_action_count(estimate)
    first_pair, total = state * n_actions, 0.0
    if _is_table(estimate.dense, estimate.sparse, estimate.trace) and is_contiguous_float64(policy):
        values = slice_row(estimate.read, first_pair, n_actions)
        return compute_dot_product(values, slice_row(policy, first_pair, n_actions))
    for action in range(n_actions):
        total += policy.flat[np.uint64(first_pair + action)] * value(estimate, first_pair + action)
    return total


@kernel
def add_to_weights(
    lag: Floats | None, estimate: EstimateState, direction: Any, amount: float
) -> None:
    """Add `amount` times `direction` to the weights, and update `lag`, which is `estimate.lag`."""
    add_direction(estimate.write, direction, amount)
    if lag is not None:
        add_direction(lag, direction, amount * estimate.clock[UPDATES])


def build_feature_kernel(apply_change: Callable[..., None]) -> Callable[..., None]:
    """Return a kernel that calls `apply_change` on an entry's band, or on each of its weights."""

    @kernel
    def apply_to_features(
        dense: DenseFeatures | None,
        sparse: SparseFeatures | None,
        estimate: EstimateState,
        entry: Any,
        amount: float,
    ) -> None:
        if dense is not None:
            apply_change(estimate.lag, estimate, get_band(dense, entry), amount)
        elif sparse is not None:
            for index in range(sparse.offsets[entry], sparse.offsets[entry + np.uint64(1)]):
                column, feature = sparse.columns[index], sparse.values[index]
                if feature != 0.0:
                    stepsize = _count_visit(estimate.visits, estimate.recent, estimate, column)
                    apply_change(estimate.lag, estimate, column, stepsize * amount * feature)
        else:
            stepsize = _count_visit(estimate.visits, estimate.recent, estimate, entry)
            apply_change(estimate.lag, estimate, entry, stepsize * amount)

    return apply_to_features


_add_features_to_weights = build_feature_kernel(add_to_weights)


@kernel
def end_update(estimate: EstimateState, error: float) -> None:
    """Advance the update count, and record `error`, from which the loop detects divergence."""
    estimate.clock[UPDATES] += estimate.clock_increment
    estimate.clock[LAST_ERROR] = abs(error)


@kernel
def has_diverged(estimate: EstimateState) -> bool:
    return not estimate.clock[LAST_ERROR] < DIVERGENCE_THRESHOLD


@kernel
def _fill_zeros(array: Floats | None) -> None:
    if array is not None:
        for index in range(len(array)):
            array[index] = 0.0


@kernel
def reset_estimate(estimate: EstimateState) -> None:
    """Set the weights of `estimate` to zero, and its stepsize to the initial value."""
    _fill_zeros(estimate.read)
    _fill_zeros(estimate.write)
    _fill_zeros(estimate.visits)
    estimate.clock[UPDATES] = 0.0


@kernel
def nudge(estimate: EstimateState, entry: int, error: float) -> None:
    """Change an entry as `add` does, without advancing the update count.

    If one update changes several entries, call this for all but the last, and `add` for the last.
    Calling `add` for each would make a global stepsize decay several times too fast.

    Args:
        estimate: The estimate to change.
        entry: The index of a state or a pair.
        error: The change before multiplication by the stepsize.
    """
    amount = error * compute_global_stepsize(estimate.visits, estimate)
    _add_features_to_weights(estimate.dense, estimate.sparse, estimate, np.uint64(entry), amount)


@kernel
def add(estimate: EstimateState, entry: int, error: float) -> None:
    """Add stepsize × `error` × the features of `entry` to the weights, and count one update.

    Args:
        estimate: The estimate to change.
        entry: The index of a state or a pair.
        error: The change before multiplication by the stepsize, such as a TD error.
    """
    nudge(estimate, entry, error)
    end_update(estimate, error)
