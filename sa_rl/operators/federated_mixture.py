"""The weighted mean of the operators of agents that have different behavior policies."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.mdp.chain import SamplingChain
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.operators.affine import AffineOperator, collect_applicable_drifts
from sa_rl.operators.base import ChainOperator
from sa_rl.operators.bellman import BellmanOperator
from sa_rl.operators.stability import (
    MAX_SPECTRAL_DIMENSION,
    analyze_affine_stability,
)
from sa_rl.sa import markov
from sa_rl.sa.norms import Norm, SupNorm
from sa_rl.sa.operator import Drift, NotApplicable, Operator, Variance

_TOLERANCE = 1e-11


class PooledChain(SamplingChain):
    """An i.i.d. chain with the mean frequencies and the joint coverage of several chains."""

    def __init__(self, chains: Sequence[SamplingChain], fractions: Floats) -> None:
        mdp = chains[0].mdp
        pairs = fractions @ np.array([chain.pair_frequencies for chain in chains])
        table = pairs.reshape(mdp.legal.shape)
        totals = table.sum(axis=1, keepdims=True)
        behavior = np.tensordot(fractions, [chain.behavior for chain in chains], 1)
        super().__init__(
            mdp, np.divide(table, totals, behavior, where=totals > 0), SamplingMode.IID
        )
        self.pair_frequencies = pairs
        self.state_frequencies = fractions @ np.array([chain.state_frequencies for chain in chains])
        self.visited_pairs = np.any([chain.visited_pairs for chain in chains], axis=0)
        self.visited_states = np.any([chain.visited_states for chain in chains], axis=0)
        self.reachable_pairs = np.any([chain.reachable_pairs for chain in chains], axis=0)
        self.reachable_states = np.any([chain.reachable_states for chain in chains], axis=0)


class MixtureOperator(Operator):
    """The mean of the agents' operators, weighted by `fractions`, on all covered entries.

    Its noise constants hold for every agent.
    """

    def __init__(
        self,
        chains: Sequence[SamplingChain],
        fractions: Floats,
        build_operator: Callable[[SamplingChain], Operator],
    ) -> None:
        operators: list[Any] = [build_operator(chain) for chain in chains]
        if not isinstance(operators[0], ChainOperator):
            raise NotApplicable(
                f"{type(operators[0]).__name__} supports a federation only if all agents have the "
                f"same behavior policy, but the {len(chains)} chains have different ones."
            )
        if len({operator.samples_per_update for operator in operators}) > 1:
            raise NotApplicable(
                "The sweeps of the agents differ in length, so their updates are not "
                'synchronized. Use sampling="trajectory" or "iid", or behaviors that reach the '
                "same entries."
            )
        covered_entries = np.unique(
            np.concatenate([operator.covered_entries for operator in operators])
        )
        learned_entries = np.unique(
            np.concatenate([operator.learned_entries for operator in operators])
        )
        self._members = [
            operator.copy_with_entries(covered_entries, learned_entries) for operator in operators
        ]
        self._fractions = fractions
        self._is_affine = isinstance(operators[0], AffineOperator)
        # A one-step mean depends on the chain through its frequencies alone, so they can be pooled.
        self._joint_operator: Any = (
            self._members[0] if self._is_affine else build_operator(PooledChain(chains, fractions))
        )
        self.error_norm, self.samples_per_update = (
            operators[0].error_norm,
            operators[0].samples_per_update,
        )
        self.update_lag, self.updates_early = operators[0].update_lag, operators[0].updates_early

    @property
    def dimension(self) -> int:
        return self._joint_operator.dimension

    @property
    def entries(self) -> Ints | None:
        return self._joint_operator.entries

    def mean(self, x: Floats) -> Floats:
        if not self._is_affine:
            return self._joint_operator.mean(x)
        if self._joint_operator.prefers_matrix:
            return x @ self._matrix.T + self._offset
        return self._average_members(lambda member: member.mean(x))

    def compute_readout(self, x: Floats) -> Floats:
        return self._joint_operator.compute_readout(x)

    @cached_property
    def root(self) -> Floats:
        if not self._is_affine or self._has_common_root:
            return self._joint_operator.root
        weights, _, rank, _ = np.linalg.lstsq(
            self._reduced_matrix, -self._offset @ self._joint_operator.basis
        )
        if rank < len(weights):
            raise NotApplicable(
                "The agents' mean update is singular, so its fixed point is not unique."
            )
        return self._joint_operator.basis @ weights

    @property
    def root_error(self) -> float:  # type: ignore[override]
        return self._joint_operator.root_error

    @cached_property
    def fixed_point(self) -> Floats:
        joint = self._joint_operator
        if not self._is_affine or self._has_common_root:
            return joint.fixed_point
        return joint.reshape_values(joint.design_matrix @ self.root)

    @property
    def true_readout(self) -> Floats:
        return self._joint_operator.true_readout

    @property
    def unlearned_readouts(self) -> Bools | None:
        return self._joint_operator.unlearned_readouts

    @property
    def value_range(self) -> tuple[float, float] | None:
        return self._joint_operator.value_range

    def box(self, start: Floats) -> tuple[float, float] | None:
        boxes = {member.box(start) for member in self._members}
        return boxes.pop() if len(boxes) == 1 else None

    @cached_property
    def frequencies(self) -> Floats:
        """The mean frequency of each coordinate over the agents that visit it."""
        visiting_fraction = self._average_members(lambda member: member.frequencies > 0)
        return self._average_members(lambda member: member.frequencies) / np.maximum(
            visiting_fraction, _TOLERANCE
        )

    @cached_property
    def disagreement(self) -> float:
        """The largest mean update of any one agent at the joint root."""
        return max(float(np.abs(member.mean(self.root)).max()) for member in self._members)

    @property
    def contraction_gap(self) -> float:
        return (
            next(self._generate_rates())[1]
            if self._is_affine
            else self._joint_operator.contraction_gap
        )

    @cached_property
    def drifts(self) -> tuple[Drift, ...]:
        if not isinstance(self._joint_operator, AffineOperator | BellmanOperator):
            raise NotApplicable(
                "The bound covers this algorithm only if all agents have the same behavior "
                "policy, but their behavior policies differ."
            )
        return collect_applicable_drifts(
            _combine_drifts(
                [member.compute_drift(norm, rate, self.root) for member in self._members]
            )
            for norm, rate in self._generate_rates()
        )

    @cached_property
    def noise_covariance(self) -> Floats:
        """The mean of the agents' covariances, each taken at the joint root."""
        covariances = []
        for member in self._members:
            shifted_member = member.copy_with_entries(
                member.covered_entries, member.learned_entries
            )
            shifted_member.root = self.root
            covariances.append(shifted_member.noise_covariance)
        if any(covariance.ndim == 2 for covariance in covariances):
            covariances = [
                covariance if covariance.ndim == 2 else np.diag(covariance)
                for covariance in covariances
            ]
        return np.tensordot(self._fractions, covariances, 1)

    def constants(self) -> dict[str, float]:
        constants = {}
        with suppress(NotApplicable):
            constants["limit_bias"] = self.limit_bias
            constants["contraction_gap"] = self.contraction_gap
            for name in ("lipschitz", "noise_at_fixed_point", "poisson_constant"):
                constants[name] = getattr(self.drifts[0], name)
        return constants

    def _average_members(self, get_quantity: Callable[[Any], Any]) -> Any:
        pairs = zip(self._fractions, self._members, strict=True)
        return sum(fraction * get_quantity(member) for fraction, member in pairs)

    @cached_property
    def _matrix(self) -> Floats:
        return self._average_members(lambda member: member.matrix)

    @cached_property
    def _offset(self) -> Floats:
        return self._average_members(lambda member: member.offset)

    @cached_property
    def _reduced_matrix(self) -> Floats:
        return self._joint_operator.basis.T @ self._matrix @ self._joint_operator.basis

    @cached_property
    def _has_common_root(self) -> bool:
        """Whether the root is independent of the behavior. Features or truncation prevent it."""
        if self._joint_operator.features is not None:
            return False
        root = self._joint_operator.root
        tolerance = _TOLERANCE * np.abs(root).max() * self.frequencies
        return bool(
            np.all(np.abs(self._average_members(lambda member: member.mean(root))) <= tolerance)
        )

    def _generate_rates(self) -> Iterator[tuple[Norm, float]]:
        """Yield (norm, rate) for each norm in which the mean update has a drift."""
        joint = self._joint_operator
        for member in self._members:
            member.require_coverage()
        if not self._is_affine:
            yield SupNorm(), joint.contraction_gap
            return
        if joint.features is None:
            gaps = 1 - np.abs(np.eye(self.dimension) + self._matrix).sum(axis=1) - 1e-14
            if gaps.min() > 0:
                yield SupNorm(), float(gaps.min())
        markov.require_size(
            self.dimension, MAX_SPECTRAL_DIMENSION, "its eigenvalues", "coordinates"
        )
        stability = analyze_affine_stability(self._reduced_matrix)
        yield from joint.compute_quadratic_rates(self._matrix, self._reduced_matrix, stability)


def _combine_drifts(drifts: Sequence[Drift]) -> Drift:
    """Return a drift whose constants are the maxima over `drifts`."""

    def maximize_fields(records: Sequence[Any], *names: str) -> dict[str, Any]:
        return {name: max(getattr(record, name) for record in records) for name in names}

    variances = [drift.variance for drift in drifts]
    field_names = (
        "lipschitz",
        "mean_lipschitz",
        "noise_at_fixed_point",
        "poisson_constant",
        "error_scale",
    )
    variance = Variance(**maximize_fields(variances, "noise", "poisson_lipschitz", "poisson_noise"))
    return Drift(
        drifts[0].norm, drifts[0].rate, variance=variance, **maximize_fields(drifts, *field_names)
    )
