"""The base class of the operators on a sampled MDP: their entries, coordinates and root."""

import copy
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.mdp.chain import SamplingChain
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa import markov
from sa_rl.sa.operator import Drift, NotApplicable, Operator

MAX_ANALYSIS_SIZE = 2e7
"""The maximum of outcomes × actions for which an update's constants are computed."""
MAX_WEIGHT_COUNT = 3_000
"""The maximum number of features for which the fixed point of a linear method is computed."""
MAX_ARRAY_SIZE = 3e7
"""The maximum size of a dense array of entries × coordinates."""

_RANK_TOLERANCE = 1e-13


class ChainOperator(Operator):
    """The mean of an update of state values or action values on the samples of `chain`.

    An entry is a state, or a state-action pair. Without `features` the coordinates are the
    `covered_entries`, and every other entry counts as 0. With `features` the coordinates are the
    weights w, and the values are Φw.

    A subclass defines `mean`, `true_values` and `bootstrapped_entries`, and `drifts` for bounds.

    Args:
        chain: The chain of samples, which is `task.chain`.
        gamma: The discount factor.
        per_pair: Whether the entries are state-action pairs rather than states.
        features: A dense or sparse matrix with one row for each entry, or None for a table.

    Raises:
        ValueError: If `gamma` is outside [0, 1], or `features` has the wrong shape.
    """

    policy: Floats | None = None
    """The evaluated policy. None means control on pairs, and the behavior on states."""

    def __init__(
        self, chain: SamplingChain, gamma: float, per_pair: bool, features: Any = None
    ) -> None:
        self.chain, self.mdp, self.gamma, self.per_pair = chain, chain.mdp, float(gamma), per_pair
        self.n_entries = self.mdp.n_pairs if per_pair else self.mdp.n_states
        if not 0 <= self.gamma <= 1:
            raise ValueError(f"gamma must lie between 0 and 1, got gamma={gamma}.")
        if features is not None:
            convert = sparse.csr_array if sparse.issparse(features) else np.asarray
            features = convert(features, dtype=np.float64)
            if features.ndim != 2 or features.shape[0] != self.n_entries:
                raise ValueError(
                    f"features must be a matrix with {self.n_entries} rows, one for each "
                    f"{'pair' if per_pair else 'state'}, got shape {features.shape}."
                )
        self.features = features

    @property
    @abstractmethod
    def true_values(self) -> Floats:
        """The values that the algorithm is meant to estimate, for every entry."""

    @property
    def tabular_fixed_point(self) -> Floats:
        """The fixed point of the tabular algorithm, for every entry."""
        return self.true_values

    @property
    @abstractmethod
    def bootstrapped_entries(self) -> Bools:
        """A mask of the entries whose values appear in a target."""

    @cached_property
    def covered_entries(self) -> Ints:
        """The entries on which errors are measured: all that are reachable from the start."""
        if self.per_pair:
            return np.flatnonzero(self.chain.find_required_pairs(self.policy))
        policy = self.chain.behavior if self.policy is None else self.policy
        return np.flatnonzero(self.chain.find_required_pairs(policy).any(axis=1))

    @cached_property
    def learned_entries(self) -> Ints:
        """The covered entries that are updated infinitely often."""
        visited = self.chain.visited_pairs if self.per_pair else self.chain.visited_states
        return np.flatnonzero(visited)

    def copy_with_entries(self, covered_entries: Ints, learned_entries: Ints) -> Self:
        """Return a copy on the given entries, for a learner whose estimate is averaged."""
        result = copy.copy(self)
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), cached_property):
                del vars(result)[name]
        result.covered_entries, result.learned_entries = covered_entries, learned_entries
        return result

    @property
    def updates_early(self) -> bool:  # type: ignore[override]
        return self.chain.sampling == SamplingMode.IID and self.samples_per_update > 1

    @property
    def entries(self) -> Ints | None:
        return self.covered_entries if self.features is None else None

    @property
    def dimension(self) -> int:
        return len(self.covered_entries) if self.features is None else self.features.shape[1]

    @cached_property
    def design_matrix(self) -> Any:
        """Φ, which maps the coordinates to the value of every entry."""
        if self.features is not None:
            return self.features
        columns = np.arange(self.dimension)
        shape = (self.n_entries, self.dimension)
        return sparse.csr_array(
            (np.ones(self.dimension), (self.covered_entries, columns)), shape=shape
        )

    @cached_property
    def root(self) -> Floats:
        if self.features is not None:
            return self._compute_root_weights()
        return self._select_finite_values(self.tabular_fixed_point)

    def _compute_root_weights(self) -> Floats:
        raise NotApplicable(f"{type(self).__name__} does not support features.")

    def compute_readout(self, x: Floats) -> Floats:
        if self.features is None:
            return x
        values = self._covered_features @ x.reshape(-1, self.dimension).T
        return values.T.reshape(*x.shape[:-1], -1)

    @cached_property
    def unlearned_readouts(self) -> Bools | None:
        if self.features is None or len(self.learned_entries) == len(self.covered_entries):
            return None  # A tabular root holds the fixed point of every entry.
        unlearned = self._is_undetermined[self.covered_entries]
        return unlearned if unlearned.any() else None

    @cached_property
    def fixed_point(self) -> Floats:
        values = self.tabular_fixed_point if self.features is None else self.features @ self.root
        return self.reshape_values(values)

    def reshape_values(self, values: Floats) -> Floats:
        """Return the flat `values` in the shape of `agent.values`, with −inf for illegal pairs."""
        if not self.per_pair:
            return values
        return np.where(self.mdp.legal, values.reshape(self.mdp.legal.shape), -np.inf)

    @cached_property
    def true_readout(self) -> Floats:
        return self._select_finite_values(self.true_values)

    @cached_property
    def value_range(self) -> tuple[float, float] | None:
        if self.gamma < 1:
            endpoints = [reward / (1 - self.gamma) for reward in self.mdp.reward_range]
            if self.mdp.terminated.any():
                endpoints += self.mdp.reward_range
            return min(endpoints), max(endpoints)
        if self.mdp.reward[~self.mdp.terminated].any():
            return None
        return min(self.mdp.reward_range[0], 0.0), max(self.mdp.reward_range[1], 0.0)

    @cached_property
    def pair_entries(self) -> Ints:
        """The entry that a sample of each pair updates."""
        return np.arange(self.mdp.n_pairs) // (1 if self.per_pair else self.mdp.n_actions)

    @cached_property
    def pair_weights(self) -> Floats:
        """The mean number of samples of each pair that start an update."""
        if self.per_pair:
            return self.chain.pair_frequencies
        return (self.chain.state_frequencies[:, None] * self.chain.behavior).ravel()

    @property
    def entry_frequencies(self) -> Floats:
        """The diagonal of D: the mean number of visits to each entry per update."""
        return self.chain.pair_frequencies if self.per_pair else self.chain.state_frequencies

    @cached_property
    def frequencies(self) -> Floats:
        return self.entry_frequencies @ (self.design_matrix != 0)

    @cached_property
    def basis(self) -> Floats:
        """An orthonormal basis, in columns, of the subspace in which the coordinates change."""
        markov.require_size(self.dimension, MAX_WEIGHT_COUNT, "dense analysis", "coordinates")
        if self.features is None:
            return np.eye(self.dimension)
        is_complete = len(self.learned_entries) == len(self.covered_entries)
        learned_features = (
            self._covered_features if is_complete else self.features[self.learned_entries]
        )
        gram = densify_matrix(learned_features.T @ learned_features)
        # The rank must not depend on the units of each feature.
        norms = np.sqrt(gram.diagonal())
        if not norms.any():
            raise NotApplicable("features is 0 on every entry that the behavior policy visits.")
        scales = np.where(norms > 0, norms, 1.0)
        eigenvalues, eigenvectors = np.linalg.eigh(gram / np.outer(scales, scales))
        is_significant = eigenvalues > _RANK_TOLERANCE * eigenvalues[-1]
        if is_significant.all():
            return np.eye(self.dimension)
        return np.linalg.qr(norms[:, None] * eigenvectors[:, is_significant]).Q

    @cached_property
    def active_pairs(self) -> Bools:
        """A mask of the pairs whose samples affect a coordinate, directly or within a window."""
        if self.features is None:
            changes_coordinates = np.zeros(self.n_entries, dtype=bool)
            changes_coordinates[self.learned_entries] = True
        else:
            changes_coordinates = (
                self._squared_projected_norms > _RANK_TOLERANCE * self._squared_feature_norms
            )
        is_taken = self.chain.behavior > 0
        sources = (is_taken & changes_coordinates[self.pair_entries].reshape(is_taken.shape)).any(
            axis=1
        )
        states = markov.find_reachable_states(
            self.chain.transitions, sources & self.chain.reachable_states
        )
        return (is_taken & states[:, None]).ravel()

    def find_next_states(self, pairs: Bools) -> Bools:
        """Return a mask of the states that `pairs` can lead to without termination."""
        return (pairs @ self.mdp.continuation > 0) & (self.gamma > 0)

    def require_coverage(self) -> None:
        """Raise `NotApplicable` if a covered or bootstrapped entry is never learned."""
        markov.require_size(
            len(self.mdp.reward) * self.mdp.n_actions,
            MAX_ANALYSIS_SIZE,
            "an update's constants",
            "outcomes × actions",
        )
        required = self.bootstrapped_entries.copy()
        required[self.covered_entries] = True
        self.chain.require_visited_entries(required & self._is_undetermined, self.per_pair)

    @cached_property
    def _is_undetermined(self) -> Bools:
        """A mask of the entries that are not linear combinations of the learned entries."""
        undetermined = np.ones(self.n_entries, dtype=bool)
        if self.features is not None:
            undetermined = self._squared_projected_norms < (1 - 1e-9) * self._squared_feature_norms
        undetermined[self.learned_entries] = False
        return undetermined

    @property
    def leading_drift(self) -> Drift:
        """The first of `drifts`. Override it if that one can be computed separately."""
        return self.drifts[0]

    def constants(self) -> dict[str, float]:
        values: dict[str, float] = {}
        for name, compute in self._get_constant_functions().items():
            with suppress(NotApplicable):
                values[name] = float(compute())
        return values

    def _get_constant_functions(self) -> dict[str, Callable[[], float]]:
        constants: dict[str, Callable[[], float]] = {"limit_bias": lambda: self.limit_bias}
        if len(self.mdp.reward) * self.mdp.n_actions > MAX_ANALYSIS_SIZE:
            return constants
        return {
            "contraction_gap": lambda: self.contraction_gap,
            "lipschitz": lambda: self.leading_drift.lipschitz,
            "noise_at_fixed_point": lambda: self.leading_drift.noise_at_fixed_point,
            "poisson_constant": lambda: self.poisson_constant,
            "min_frequency": lambda: self.entry_frequencies[self.learned_entries].min(),
            "period": lambda: self.chain.period,
        } | constants

    @property
    def poisson_constant(self) -> float:
        """τ, the Poisson constant of the chain. A multi-step update adds to it."""
        return self.chain.poisson_constant

    def _select_finite_values(self, values: Floats) -> Floats:
        """Return `values` on the covered entries, or raise `NotApplicable` if one is infinite."""
        values = values[self.covered_entries]
        if not np.isfinite(values).all():
            entry = int(self.covered_entries[np.isfinite(values).argmin()])
            raise NotApplicable(
                f"At gamma=1 the value of {self.chain.format_entry(entry, self.per_pair)} is not "
                "finite, "
                "because its episodes may never terminate. Use gamma < 1, or an average-reward "
                "agent."
            )
        return values

    @cached_property
    def _covered_features(self) -> Any:
        is_complete = len(self.covered_entries) == self.n_entries
        return self.features if is_complete else self.features[self.covered_entries]

    @cached_property
    def _squared_feature_norms(self) -> Floats:
        return (self.features * self.features).sum(axis=1)

    @cached_property
    def _squared_projected_norms(self) -> Floats:
        """The squared norm of each entry's features after projection onto `basis`."""
        if self.basis.shape[1] == self.dimension:
            return self._squared_feature_norms
        return compute_row_norms(self.features, self.basis) ** 2


def densify_matrix(matrix: Any) -> Floats:
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


def scale_rows(factors: Floats, matrix: Any) -> Any:
    """Return diag(factors) @ matrix, for a vector or a dense or sparse matrix."""
    if sparse.issparse(matrix):
        return sparse.diags_array(factors) @ matrix
    return (factors * matrix.T).T


def compute_row_norms(left: Any, right: Floats) -> Floats:
    """Return the Euclidean norm of each row of left @ right, computed in blocks."""
    block_size = max(1, 2**20 // right.shape[1])
    blocks = (
        left[start : start + block_size] @ right for start in range(0, left.shape[0], block_size)
    )
    return np.concatenate([np.linalg.norm(block, axis=1) for block in blocks])
