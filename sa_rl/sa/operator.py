"""The operator interface of a recursion x ← x + α G(x, Y), which the bounds use.

Ḡ is the stationary mean of G, x* is its root, and e = x − x* is the error. An operator uses its own
coordinates: the reachable table entries, or the weights of a linear method. A member that the
operator cannot establish raises `NotApplicable`, with a reason that is written for the user.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl._util.validation import validate_integer
from sa_rl.sa.linearization import Linearization
from sa_rl.sa.norms import Norm, compute_error_norm
from sa_rl.sa.stepsizes import Stepsize, convert_to_stepsize


class NotApplicable(ValueError):
    """A precondition of a result fails. The message names it and says how to meet it."""


@dataclass(frozen=True)
class Variance:
    """The second-moment constants of the variance form, in the norm of the drift.

    Attributes:
        noise: σ, the maximum root mean square of ‖G(x*, Y)‖ over the initial states of Y.
        poisson_lipschitz: T, the Lipschitz constant of the Poisson solution g.
        poisson_noise: ν, an upper bound on the root mean square of ‖g(x*)‖.
    """

    noise: float
    poisson_lipschitz: float
    poisson_noise: float


@dataclass(frozen=True)
class BoundedNoise:
    """The bound ‖ξ‖ ≤ size + growth·‖e‖ on every sample of ξ = G(x, Y) − Ḡ(x).

    Attributes:
        size: The bound on the noise at the root.
        growth: The slope of the bound in ‖e‖. It is 0 for additive noise.
    """

    size: float
    growth: float = 0.0


@dataclass(frozen=True)
class SubGaussianNoise:
    """Sub-Gaussian bounds on the noise ξ = G(x, Y) − Ḡ(x), valid at every x.

    They are E exp⟨v, ξ⟩ ≤ exp(σ²‖v‖_*²/2) and E exp(t‖ξ‖²) ≤ (1 − 2tσ²)^(−c/2).

    Attributes:
        scale: σ.
        dimension: c. For Gaussian noise in the Euclidean norm, it is the number of coordinates.
    """

    scale: float
    dimension: float


@dataclass(frozen=True)
class Drift:
    """A norm in which the mean update reduces the error, and the update's constants in it.

    Attributes:
        norm: The norm ‖·‖.
        rate: In a sup norm, the contraction gap 1 − γ_c. In a quadratic norm with matrix P, the φ
            with eᵀPḠ ≤ −φ eᵀPe.
        lipschitz: Λ, such that ‖G(x, y) − G(x', y)‖ ≤ Λ‖x − x'‖ for every y.
        mean_lipschitz: Λ̄, such that ‖Ḡ(x)‖ ≤ Λ̄‖e‖.
        noise_at_fixed_point: N, such that ‖G(x*, y)‖ ≤ N for every y. It is infinite for unbounded
            noise.
        poisson_constant: τ, which is 0 for independent samples.
        error_scale: The error in `Operator.error_norm` is at most this factor times ‖e‖.
        variance: The second-moment constants, if they are known.
        noise: A noise bound for the tail bounds, if one is known beyond what Λ, Λ̄ and N imply.
    """

    norm: Norm
    rate: float
    lipschitz: float
    mean_lipschitz: float
    noise_at_fixed_point: float
    poisson_constant: float
    error_scale: float = 1.0
    variance: Variance | None = None
    noise: BoundedNoise | SubGaussianNoise | None = None


@dataclass(frozen=True, eq=False)
class Successors:
    """The states that a one-step target reads, from which the visit bound tracks each entry.

    The target of entry i reads state s with a probability that does not depend on the past. It then
    differs from its value at x* by at most β(Σ_j weight_j |e_j| + greedy · max_j (|e_j| − gap_j)),
    where j ranges over the entries of s.

    Attributes:
        probability: A sparse matrix of shape (d, state count). One minus the sum of a row is the
            probability of reading no state.
        state: The state of each entry, as a column index of `probability`.
        weight: The weight of each entry in the value of its state.
        greedy: The weight of the maximum. With the weights of one state, it sums to at most 1.
        gap: The difference between the maximum of x* in an entry's state and the entry itself.
    """

    probability: Any
    state: Ints
    weight: Floats
    greedy: float
    gap: Floats


@dataclass(frozen=True, eq=False)
class Visits:
    """The constants of a tabular update x_i ← (1 − α)x_i + αT(x, y). Arrays are indexed by entry.

    Attributes:
        target_gap: 1 − β, where |T(x, y) − T(x*, y)| ≤ β‖e‖_∞ for every y.
        window: m, the number of steps that one target spans.
        noise_variance: σ_i², an upper bound on the conditional variance of the noise T(x*, y) −
            x*_i, whose conditional mean is 0.
        noise_size: R_i, an upper bound on the absolute value of the noise.
        hitting_time: h_i, the maximum over states of the expected updates until the next visit.
        return_time_low: m_i⁻, the minimum expected number of updates between two visits.
        return_time_high: m_i⁺, the maximum expected number of updates between two visits.
        successors: The states that the target reads, if it is a one-step target.
    """

    target_gap: float
    window: int
    noise_variance: Floats
    noise_size: Floats
    hitting_time: Floats
    return_time_low: Floats
    return_time_high: Floats
    successors: Successors | None = None


@dataclass(frozen=True, eq=False)
class Rounds:
    """An outer contraction whose steps are each estimated by a round of updates from x = 0.

    The drifts of the operator then describe one round, uniformly over the possible targets.

    Attributes:
        length: K, the number of updates in a round.
        gap: 1 − γ, the contraction gap of the outer iteration.
        approximation_error: An upper bound on the error of an outer step whose round is solved
            exactly.
        start_distances: For each drift, an upper bound on the norm of a round's fixed point.
    """

    length: int
    gap: float
    approximation_error: float
    start_distances: tuple[float, ...]


@dataclass(frozen=True)
class Federation:
    """Independent agents that periodically average their iterates.

    The operator is the mean of the agents' operators. The rate of a drift refers to that mean, and
    its other constants hold for each agent at the root of the mean.

    Attributes:
        n_agents: The number of agents.
        sync_every: The maximum number of updates of one agent between two averages.
        disagreement: An upper bound on the sup norm of any agent's mean update at x*. It is 0 if
            the agents have the same root.
    """

    n_agents: int
    sync_every: int
    disagreement: float = 0.0


class Operator(ABC):
    """The mean dynamics of a stochastic approximation, and the constants of its noise.

    A subclass must define `dimension`, `root` and `mean`. The mean-square and tail bounds also
    require `drifts`, the visit bound requires `visits`, and the forecast requires
    `noise_covariance`.

    Attributes:
        error_norm: The default norm of the error: "sup", "span" or "rms".
        samples_per_update: The number of steps that one update consumes. It exceeds 1 for sweeps
            and independent windows.
        updates_early: Whether an update may precede its last step, as when a window ends early.
        update_lag: After k steps of a trajectory, the update count is in [k − `update_lag`, k].
        rounds: The outer contraction of a method with a restarted target network, or None.
        restart_every: The number of updates after which x becomes the target and is reset to 0.
        federation: The averaging of a federated method, or None.
        root_error: An upper bound on the distance from `root` to the exact root, in `error_norm`
            and in the norm of every drift.
    """

    error_norm: str = "sup"
    samples_per_update: int = 1
    updates_early: bool = False
    update_lag: int = 0
    rounds: Rounds | None = None
    restart_every: int | None = None
    federation: Federation | None = None
    root_error: float = 0.0

    @property
    @abstractmethod
    def dimension(self) -> int:
        """The number of coordinates, d."""

    @property
    @abstractmethod
    def root(self) -> Floats:
        """The root x* of the mean update, of shape (d,)."""

    @abstractmethod
    def mean(self, x: Floats) -> Floats:
        """Return the mean update Ḡ(x).

        Args:
            x: Points in the operator's coordinates, of shape (..., d).

        Returns:
            The mean update at each point, of shape (..., d).
        """

    def compute_round_mean(self, x: Floats, target: Floats) -> Floats:
        """Return the mean update at `x` for a fixed `target`, which only target networks use."""
        return self.mean(x)

    def compute_readout(self, x: Floats) -> Floats:
        """Map x of shape (..., d) to the values, of shape (..., m), whose error is measured."""
        return x

    def extract_coordinates(self, parameters: Floats) -> Floats:
        """Map a learner's flat `parameters` of shape (..., n) to x of shape (..., d)."""
        return parameters if self.entries is None else parameters[..., self.entries]

    @property
    def entries(self) -> Ints | None:
        """The indices of the coordinates in a learner's flat parameters, or None for all."""
        return None

    @property
    def fixed_point(self) -> Floats:
        """The fixed point, with the shape of the agent's `values`."""
        return self.root

    @property
    def true_readout(self) -> Floats:
        """The true values, in the shape of `compute_readout`.

        A biased fixed point differs from them.
        """
        return self.compute_readout(self.root)

    @property
    def unlearned_readouts(self) -> Bools | None:
        """A mask of the values that depend on weights that no sample determines, or None."""
        return None

    @property
    def limit_readout(self) -> Floats:
        """The values at the fixed point, with true values where no sample determines them."""
        values, is_unlearned = self.compute_readout(self.root), self.unlearned_readouts
        if is_unlearned is None:
            return values
        shift = (
            (values - self.true_readout)[~is_unlearned].mean() if self.error_norm == "span" else 0
        )
        return np.where(is_unlearned, self.true_readout + shift, values)

    @property
    def limit_bias(self) -> float:
        """The distance from the fixed point to the true values, in `error_norm`."""
        return float(
            compute_error_norm(self.compute_readout(self.root) - self.true_readout, self.error_norm)
        )

    @property
    def contraction_gap(self) -> float:
        """One minus the contraction factor of x + Ḡ(x), or the drift's rate if that is unknown."""
        return self.drifts[0].rate

    @cached_property
    def drifts(self) -> tuple[Drift, ...]:
        """The known drifts, of which there is at least one. A bound uses the best result."""
        raise NotApplicable(
            f"{type(self).__name__} states no drift: it does not define the property drifts."
        )

    @cached_property
    def visits(self) -> Visits:
        """The constants of the visit bound."""
        raise NotApplicable(
            "The update is not a tabular average of a target that contracts on every sample."
        )

    @cached_property
    def linearization(self) -> Linearization:
        """The constants of the instance bound."""
        raise NotApplicable(
            "The instance bound covers tabular Q-learning, contamination-robust learning and "
            f"discounted prediction. {type(self).__name__} defines no linearization."
        )

    @property
    def value_range(self) -> tuple[float, float] | None:
        """An interval that contains every true value, derived from the reward range, or None."""
        return None

    def box(self, start: Floats) -> tuple[float, float] | None:
        """Return an interval that no coordinate can leave from `start` while α ≤ 1, or None."""
        return None

    @property
    def frequencies(self) -> Floats:
        """The fraction of updates that visit each coordinate."""
        return np.ones(self.dimension)

    @cached_property
    def noise_covariance(self) -> Floats:
        """The long-run covariance of G(x*, Y), of shape (d, d), or (d,) if it is diagonal."""
        raise NotApplicable(f"{type(self).__name__} does not define the property noise_covariance.")

    @cached_property
    def advice_cache(self) -> dict[object, str]:
        """The stepsize advice of each bound, cached because computing it requires a search."""
        return {}

    def constants(self) -> dict[str, float]:
        """Return the available constants by name, for reports and logs."""
        return {}

    def iterate(self, x0: ArrayLike, stepsize: float | Stepsize, k: int) -> Floats:
        """Run the noiseless mean dynamics x ← x + αḠ(x).

        Args:
            x0: The initial point: a number, a table of values, or the weights of a linear method.
            stepsize: A constant stepsize or a schedule.
            k: The number of iterations.

        Returns:
            The final iterate, with the shape of `x0`. A number is first broadcast to the shape of
            the fixed point.

        Raises:
            ValueError: If `x0` has an invalid shape, or `k` is negative.
        """
        schedule, k = convert_to_stepsize(stepsize), validate_integer("k", k, 0)
        shape = (self.dimension,) if self.entries is None else self.fixed_point.shape
        result = np.array(np.broadcast_to(x0, shape) if np.ndim(x0) == 0 else x0, float, order="C")
        flat = result.reshape(-1)
        has_all_entries = self.entries is not None and flat.size > self.entries.max()
        if not (has_all_entries or flat.size == self.dimension):
            raise ValueError(f"x0 must be a number or have the shape {shape}, got {result.shape}.")
        indices = slice(None) if flat.size == self.dimension else self.entries
        x, visit_frequencies = flat[indices], 1.0 if schedule.is_global else self.frequencies
        for update in range(k):
            x = x + schedule(update * visit_frequencies) * self.mean(x)
        flat[indices] = x
        return result
