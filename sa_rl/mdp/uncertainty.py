"""Uncertainty sets around the nominal transition distributions p(·|s, a), and their worst cases.

Each pair has a separate set. Only the next state is uncertain: a pair keeps its nominal mean
reward. Mass may move to any reachable state and, if episodes can terminate, to termination. These
are the destinations: the indices below S are states, and the index S is termination, with value 0.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from sa_rl._jit import compile_cached
from sa_rl._util.arrays import copy_read_only, view_read_only
from sa_rl._util.types import Bools, Floats, Ints
from sa_rl._util.validation import validate_range
from sa_rl.mdp import uncertainty_kernels as kernels
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.uncertainty_kernels import Atoms, Ball, compute_worst_case_mean, make_atoms

MAX_WASSERSTEIN_STATES = 2000
"""Wasserstein sets store an (S, S) cost table, and scan a row of it for every outcome."""


@dataclass(frozen=True)
class UncertaintySet:
    """The base class of the sets of distributions within `radius` of a nominal distribution."""

    radius: float

    worst_case_kernel: ClassVar[Callable[..., None]]
    """The kernel that finds the worst-case distribution."""
    keeps_support: ClassVar[bool] = False
    max_radius: ClassVar[float] = 1e300

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "radius", validate_range("radius", self.radius, 0, self.max_radius)
        )

    @property
    def leaves_support(self) -> bool:
        """Whether a distribution in the set can have an outcome outside the nominal support."""
        return self.radius > 0 and not self.keeps_support

    def build_ball(self, allowed_destinations: Bools, exits: Ints) -> Ball:
        """Return the kernel's parameters. `exits` holds the states in which episodes terminate."""
        return Ball(self.radius, np.empty((0, 0)))

    def worst_case(self, probability: ArrayLike, values: ArrayLike) -> tuple[float, Floats]:
        """Minimize the mean of `values` over the set around one distribution.

        Args:
            probability: The nominal distribution, as a vector.
            values: The value of each outcome, as a vector of the same length.

        Returns:
            The minimum mean, and a distribution that attains it.

        Raises:
            ValueError: If the shapes differ, a value is not finite, or `probability` is invalid.
        """
        nominal, outcome_values = (
            np.array(probability, dtype=np.float64),
            np.array(values, dtype=np.float64),
        )
        if (
            nominal.ndim != 1
            or nominal.shape != outcome_values.shape
            or not np.isfinite(outcome_values).all()
        ):
            raise ValueError(
                "probability and values must be finite vectors of the same length, got shapes "
                f"{nominal.shape} and {outcome_values.shape}."
            )
        if not ((nominal >= 0).all() and abs(nominal.sum() - 1) <= 1e-5):
            raise ValueError(
                "probability must be non-negative and sum to 1, got the minimum "
                f"{nominal.min(initial=np.inf):g} and the sum {nominal.sum():g}."
            )
        size = len(nominal)
        atoms = make_atoms(view_read_only(nominal / nominal.sum()), np.arange(size))
        ball = self.build_ball(np.arange(size + 1) < size, np.empty(0, dtype=np.int64))
        solve_pairs = _compile_solver(type(self).worst_case_kernel)
        offsets = view_read_only(np.array([0, size]))
        mean = solve_pairs(
            ball, atoms, offsets, np.append(outcome_values, 0), outcome_values.argmin()
        )
        distribution = np.bincount(atoms.target.ravel(), atoms.mass.ravel(), size)
        return float(mean[0]), distribution.astype(np.float64)


class Contamination(UncertaintySet):
    """The mixtures (1 − ε)p + εq of the nominal distribution p with any distribution q.

    Args:
        radius: The mixture weight ε.

    Raises:
        ValueError: If `radius` is outside [0, 1].
    """

    worst_case_kernel = staticmethod(kernels.solve_contamination_worst_case)
    max_radius = 1.0


class TotalVariation(UncertaintySet):
    """The distributions q with ½ Σ |q − p| ≤ radius, which may leave the support of the nominal p.

    Args:
        radius: The maximum total variation distance.

    Raises:
        ValueError: If `radius` is negative.
    """

    worst_case_kernel = staticmethod(kernels.solve_tv_worst_case)


class KullbackLeibler(UncertaintySet):
    """The distributions q with Σ q log(q/p) ≤ radius, where p is the nominal distribution.

    Args:
        radius: The maximum Kullback–Leibler divergence.

    Raises:
        ValueError: If `radius` is negative.
    """

    worst_case_kernel = staticmethod(kernels.solve_kl_worst_case)
    keeps_support = True


class ChiSquare(UncertaintySet):
    """The distributions q with Σ (q − p)²/p ≤ radius, where p is the nominal distribution.

    Args:
        radius: The maximum χ² divergence.

    Raises:
        ValueError: If `radius` is negative.
    """

    worst_case_kernel = staticmethod(kernels.solve_chi_square_worst_case)
    keeps_support = True


@dataclass(frozen=True, eq=False)
class Wasserstein(UncertaintySet):
    """The distributions within a Wasserstein distance of the nominal distribution.

    Args:
        radius: The maximum Wasserstein distance.
        distance: The (S, S) distances between states, by default |i − j|. The distance from a state
            to termination is that to the nearest state in which episodes terminate, unless an
            additional row and column specify it.
        order: The order of the Wasserstein distance, from 1 to 50.

    Raises:
        ValueError: If `radius` or `order` is out of range, or `distance` is not a square,
            non-negative table with a zero diagonal.
    """

    distance: Floats | None = field(default=None, repr=False)
    order: float = 1.0

    worst_case_kernel = staticmethod(kernels.solve_wasserstein_worst_case)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "order", validate_range("order", self.order, 1, 50))
        if self.distance is not None:
            table = copy_read_only(self.distance, np.float64)
            is_square = table.ndim == 2 and table.shape[0] == table.shape[1]
            if not (is_square and (table >= 0).all() and not table.diagonal().any()):
                raise ValueError(
                    "distance must be a square, non-negative table with a zero diagonal, got a "
                    f"table of shape {table.shape} that is not."
                )
            object.__setattr__(self, "distance", table)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Wasserstein)
            and (self.radius, self.order) == (other.radius, other.order)
            and np.array_equal(np.asarray(self.distance), np.asarray(other.distance))
        )

    def __hash__(self) -> int:
        return hash((self.radius, self.order))

    def build_ball(self, allowed_destinations: Bools, exits: Ints) -> Ball:
        size = len(allowed_destinations) - 1
        if size > MAX_WASSERSTEIN_STATES:
            raise ValueError(
                f"A Wasserstein set supports at most {MAX_WASSERSTEIN_STATES:,} states, got "
                f"{size:,}. The other uncertainty sets have no limit."
            )
        positions = np.arange(size, dtype=np.float64)
        state_distances = (
            np.abs(positions[:, None] - positions) if self.distance is None else self.distance
        )
        if len(state_distances) not in (size, size + 1):
            raise ValueError(
                f"distance has {len(state_distances)} rows, but there are {size} states."
            )
        distance = np.zeros((size + 1, size + 1))
        distance[: len(state_distances), : len(state_distances)] = state_distances
        if len(state_distances) == size and len(exits):
            # Termination and continuation are different outcomes, even in the same state.
            min_distance = (
                state_distances[state_distances > 0].min() if state_distances.any() else 1.0
            )
            distance[:size, size] = np.maximum(state_distances[:, exits].min(axis=1), min_distance)
            distance[size, :size] = np.maximum(state_distances[exits].min(axis=0), min_distance)
        cost = np.where(allowed_destinations, distance**self.order, np.inf)
        np.fill_diagonal(cost, 0.0)
        with np.errstate(over="ignore"):
            return Ball(float(np.float64(self.radius) ** self.order), cost)


def validate_uncertainty(uncertainty: object) -> UncertaintySet:
    """Return `uncertainty`, or raise a TypeError if it is not a concrete uncertainty set."""
    if not isinstance(uncertainty, UncertaintySet) or not hasattr(uncertainty, "worst_case_kernel"):
        raise TypeError(
            "uncertainty must be sa_rl.Contamination(ε), TotalVariation(radius), KullbackLeibler"
            f"(radius), ChiSquare(radius) or Wasserstein(radius), not {uncertainty!r}."
        )
    return uncertainty


def find_allowed_destinations(mdp: FiniteMDP) -> Bools:
    """Return the mask of the allowed destinations in `mdp`: S states, then termination."""
    return np.append(mdp.reachable, mdp.terminated.any())


def compute_worst_case_means(
    uncertainty: UncertaintySet,
    ball: Ball,
    probability: Floats,
    destination: Ints,
    offsets: Ints,
    values: Floats,
    allowed_destinations: Bools,
) -> tuple[Floats, Atoms]:
    """Return the minimum mean of `values` around each nominal distribution, and the minimizers."""
    worst_index = np.where(allowed_destinations, values, np.inf).argmin()
    atoms = make_atoms(view_read_only(probability), destination)
    solve_pairs = _compile_solver(type(uncertainty).worst_case_kernel)
    return solve_pairs(ball, atoms, view_read_only(offsets), values, worst_index), atoms


class Adversary:
    """The worst-case transition distributions of a model, as a function of state values."""

    def __init__(self, mdp: FiniteMDP, uncertainty: UncertaintySet) -> None:
        self.mdp = mdp
        self._uncertainty = validate_uncertainty(uncertainty)
        self._exits = np.unique(mdp.next_state[mdp.terminated])
        self.allowed_destinations = find_allowed_destinations(mdp)
        self.ball = uncertainty.build_ball(self.allowed_destinations, self._exits)
        self.destination = np.where(mdp.terminated, mdp.n_states, mdp.next_state)
        """The destination of each outcome."""

    def find_worst_case(self, values: Floats) -> tuple[Floats, Atoms]:
        """Return each pair's minimum mean of `values`, and the minimizing distributions."""
        return self.find_worst_case_around(
            self.mdp.probability, self.destination, self.mdp.offsets, values
        )

    def find_worst_case_around(
        self, probability: Floats, destination: Ints, offsets: Ints, values: Floats
    ) -> tuple[Floats, Atoms]:
        """Return the minimum means of `values`, and the minimizers, around other distributions.

        `probability`, `destination` and `offsets` give the nominal distributions in CSR format.
        """
        nominal, all_values = (probability, destination, offsets), np.append(values, 0.0)
        return compute_worst_case_means(
            self._uncertainty, self.ball, *nominal, all_values, self.allowed_destinations
        )

    def build_continuation(self, atoms: Atoms) -> Any:
        """Return the distributions in `atoms` as an (S·A, S) CSR matrix, without termination."""
        size = self.mdp.n_states
        has_mass = (atoms.mass > 0) & (atoms.target < size)
        offsets = self._compute_offsets(has_mass)
        rows = atoms.mass[has_mass], atoms.target[has_mass], offsets.astype(np.int32)
        return sparse.csr_array(rows, shape=(len(offsets) - 1, size))

    def build_model(self, atoms: Atoms) -> FiniteMDP:
        """Return the model whose transition distributions are those in `atoms`."""
        mdp = self.mdp
        has_mass = atoms.mass > 0
        offsets = self._compute_offsets(has_mass)
        source, target = np.nonzero(has_mass)[0], atoms.target[has_mass]
        terminated = target == mdp.n_states
        if terminated.any():
            exit_state = np.where(mdp.terminated, mdp.next_state, self._exits[0])
            target = np.where(terminated, exit_state[source], target)
        return replace(
            mdp,
            offsets=offsets,
            probability=atoms.mass[has_mass],
            next_state=target.astype(np.int32),
            reward=np.repeat(mdp.mean_reward, np.diff(offsets)),
            terminated=terminated,
        )

    def _compute_offsets(self, has_mass: Bools) -> Ints:
        return np.append(0, np.cumsum(has_mass))[2 * self.mdp.offsets]


@cache
def _compile_solver(solve_pair: Callable[..., None]) -> Callable[..., Floats]:
    """Compile a function that applies the kernel `solve_pair` to every pair."""

    def solve_pairs(
        ball: Ball, atoms: Atoms, offsets: Ints, values: Floats, worst_index: int
    ) -> Floats:
        means = np.zeros(len(offsets) - 1)
        for pair in range(len(means)):
            start, stop = offsets[pair], offsets[pair + 1]
            if stop > start:
                solve_pair(ball, atoms, start, stop, values, worst_index)
                means[pair] = compute_worst_case_mean(atoms, start, stop, values)
        return means

    return compile_cached(solve_pairs)
