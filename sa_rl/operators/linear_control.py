"""Linear Q-learning without a target network: Ḡ(w) = ΦᵀD(R + γP max Φw − Φw).

This mean need not be stable. Between any two weight vectors, Ḡ changes by Ā_π = ΦᵀD(γP_π − I)Φ
times their difference, for some policy π. So Ḡ is dissipative, and has a unique root, if Ā_π is
dissipative for every deterministic policy.
"""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import eigh

from sa_rl._util.types import Floats, Ints
from sa_rl.mdp.chain import SamplingChain
from sa_rl.operators.base import MAX_ARRAY_SIZE, scale_rows
from sa_rl.operators.bellman import OneStepControl
from sa_rl.operators.norm_evaluators import QuadraticNormEvaluator, SampleConstants
from sa_rl.operators.stability import MAX_SPECTRAL_DIMENSION, Stability, compute_dissipation_rate
from sa_rl.sa import markov
from sa_rl.sa.norms import QuadraticNorm
from sa_rl.sa.operator import Drift, NotApplicable, Variance

_MAX_POLICY_COUNT = 4_096
_MAX_NEWTON_ITERATIONS = 100


class LinearControl(OneStepControl):
    """The base class of one-step control with features, in the coordinates of `basis`."""

    def __init__(self, chain: SamplingChain, gamma: float, features: Any) -> None:
        super().__init__(chain, gamma, features)

    @cached_property
    def reduced_features(self) -> Floats:
        """The feature matrix Φ in the coordinates of `basis`."""
        markov.require_size(self.dimension, MAX_SPECTRAL_DIMENSION, "linear control", "features")
        size = self.n_entries * self.dimension
        markov.require_size(size, MAX_ARRAY_SIZE, "linear control", "pairs × features")
        return self.design_matrix @ self.basis

    @cached_property
    def weighted_features(self) -> Floats:
        """DΦ, the features weighted by their visit frequencies."""
        return scale_rows(self.entry_frequencies, self.reduced_features)

    @cached_property
    def gram(self) -> Floats:
        """The Gram matrix ΦᵀDΦ of the features Φ under the visit frequencies D."""
        return self.weighted_features.T @ self.reduced_features

    @cached_property
    def next_value_weights(self) -> Floats:
        """γPᵀDΦ, the coefficients of the next states' values in the mean update."""
        return self.gamma * (self.mdp.continuation.T @ self.weighted_features)

    @property
    def euclidean_norm(self) -> QuadraticNorm:
        return QuadraticNorm(self.basis @ self.basis.T)

    def solve_least_squares(self, moments: Floats) -> Floats:
        """Return the least-squares weights for targets y, given `moments` = ΦᵀDy."""
        try:
            return np.linalg.solve(self.gram, moments).astype(np.float64, copy=False)
        except np.linalg.LinAlgError as error:
            raise NotApplicable(
                "The Gram matrix is singular, because a feature is nonzero too rarely."
            ) from error

    def compute_jacobian(self, weights: Floats) -> Floats:
        """Return the Jacobian of the mean at `weights`, in the coordinates of `basis`."""
        return self.next_value_weights.T @ self._compute_next_features(weights) - self.gram

    def _compute_next_features(self, weights: Floats) -> Floats:
        """Return the gradient of each state's value at `weights`."""
        return self.reduced_features[self._find_greedy_pairs(weights)]

    def _find_greedy_pairs(self, weights: Floats) -> Ints:
        legal = self.mdp.legal
        q = np.where(legal, (self.reduced_features @ weights).reshape(legal.shape), -np.inf)
        return np.arange(len(legal)) * self.mdp.n_actions + q.argmax(axis=1)

    def _compute_residual(self, weights: Floats) -> Floats:
        """Return the least-squares fit of the targets minus `weights`."""
        return self.solve_least_squares(self.mean(self.basis @ weights) @ self.basis)

    def run_newton_method(self, weights: Floats) -> Floats | None:
        """Return the root that Newton's method (policy iteration) finds from `weights`, or None."""
        visited_pieces = set()
        for _ in range(_MAX_NEWTON_ITERATIONS):
            change, values = (
                self.reduced_features @ self._compute_residual(weights),
                self.reduced_features @ weights,
            )
            scale = max(np.abs(values).max(), np.abs(self.mdp.mean_reward).max())
            if np.abs(change[self.covered_entries]).max() <= 1e-10 * scale:
                return weights
            jacobian = self.compute_jacobian(weights)
            if (piece := hash(jacobian.tobytes())) in visited_pieces:
                return None
            visited_pieces.add(piece)
            try:
                weights = weights - np.linalg.solve(
                    jacobian, self.mean(self.basis @ weights) @ self.basis
                )
            except np.linalg.LinAlgError:
                return None
        return None

    def run_fitted_iteration(self, damping: float) -> Floats | None:
        """Return the fixed point of damped least-squares fits that start from 0, or None."""
        weights = np.zeros(len(self.gram))
        cost = len(self.mdp.reward) + self.reduced_features.size + len(self.gram) ** 3 + 100_000
        iteration_count, divergence_threshold = 0, 1e12 * (1 + np.abs(self.mdp.mean_reward).max())
        while iteration_count * cost < 1e9:
            # The first batch halves the error of a contraction. Each later one doubles the total.
            for _ in range(
                count := max(iteration_count, int(1 / (damping * max(1 - self.gamma, 0.01))))
            ):
                weights = weights + damping * self._compute_residual(weights)
                if np.abs(self.reduced_features @ weights).max() > divergence_threshold:
                    return None
            iteration_count += count
            root = self.run_newton_method(weights)
            if root is not None and self._is_attractor(root, damping):
                return root
        return None

    def _is_attractor(self, root: Floats, damping: float) -> bool:
        factors = 1 + damping * np.linalg.eigvals(
            self.solve_least_squares(self.compute_jacobian(root))
        )
        return bool(np.abs(factors).max() < 1)

    def _get_constant_functions(self) -> dict[str, Callable[[], float]]:
        return super()._get_constant_functions() | {
            "stability_margin": lambda: self.stability.margin
        }

    @property
    @abstractmethod
    def stability(self) -> Stability:
        """The classification of the mean dynamics as stable or unstable."""


class LinearQOperator(LinearControl):
    """The operator of linear Q-learning without a target network."""

    def _compute_root_weights(self) -> Floats:
        root = self.run_newton_method(np.zeros(len(self.gram)))
        root = self.run_fitted_iteration(0.5) if root is None else root
        if root is None:
            raise NotApplicable(
                "No fixed point of linear Q-learning with stable=False was found, and none need "
                "exist. With stable=True the weights stay bounded."
            )
        return self.basis @ root

    @cached_property
    def _dissipation_rate(self) -> float:
        """A rate κ with eᵀḠ ≤ −κ eᵀe for every error e and its mean update Ḡ.

        It is the maximum such rate if the policies can be enumerated.
        """
        legal, gram = self.mdp.legal, self.gram
        states = np.flatnonzero(self.find_next_states(self.chain.visited_pairs))
        features = self.reduced_features.reshape(*legal.shape, -1)
        counts = legal[states].sum(axis=1)
        if np.log(counts).sum() <= math.log(min(_MAX_POLICY_COUNT, 1e9 / len(gram) ** 3)):
            choices = itertools.product(*(np.flatnonzero(legal[state]) for state in states))
            jacobians = (
                self.next_value_weights[states].T @ features[states, list(actions)]
                for actions in choices
            )
            return min(float(compute_dissipation_rate(jacobian - gram)) for jacobian in jacobians)
        # Otherwise 2ab ≤ ta² + b²/t, and a maximum of squares is at most their sum.
        next_state_frequencies = self.entry_frequencies @ self.mdp.continuation
        weights = self.gamma**2 * (next_state_frequencies[:, None] * legal).ravel()
        next_gram = self.reduced_features.T @ scale_rows(weights, self.reduced_features)
        ratio = math.sqrt(max(eigh(next_gram, gram, eigvals_only=True)[-1], 1e-30))
        return float(compute_dissipation_rate((ratio * gram + next_gram / ratio) / 2 - gram))

    @cached_property
    def stability(self) -> Stability:
        remedy = "With stable=True, which uses a target network, the weights stay bounded."
        if (rate := self._dissipation_rate) > 0:
            reason = (
                "Stable (dissipative): the mean update always points toward the fixed point, at "
            )
            return Stability("dissipative", rate, f"{reason}a rate of at least {rate:.3g}.")
        try:
            margin = float(
                -np.linalg.eigvals(self.compute_jacobian(self.root @ self.basis)).real.max()
            )
        except NotApplicable:
            reason = "Unstable (not proven): the mean update is not provably dissipative"
            return Stability("unstable", rate, f"{reason}, and no fixed point was found. {remedy}")
        if margin > 0:
            reason = "Locally stable: the fixed point attracts nearby weights, but the mean "
            reason += "update is not provably dissipative, so it may diverge from distant weights."
            return Stability("locally stable", margin, f"{reason} {remedy}")
        reason = f"Unstable: the fixed point that was found repels at the rate {-margin:.3g}."
        return Stability("unstable", margin, f"{reason} {remedy}")

    @cached_property
    def drifts(self) -> tuple[Drift, ...]:
        self.require_coverage()
        if not self.stability.stable:
            raise NotApplicable(self.stability.reason)
        norm, errors, legal = self.euclidean_norm, self.compute_td_errors(self.root), self.mdp.legal
        evaluator, rows = QuadraticNormEvaluator(self, norm), self.steps.rows
        max_feature_norms = (evaluator.feature_norms.reshape(legal.shape) * legal).max(axis=1)
        next_sensitivity = self.steps.maximize_by_pair(
            self.gamma * max_feature_norms[rows.next_state] * rows.continues
        )
        sensitivity = evaluator.feature_norms + next_sensitivity
        sample = SampleConstants.from_pair_bounds(
            self, evaluator, sensitivity, errors.compute_max_magnitude(1), errors.square
        )
        tau = self.poisson_constant
        drift = Drift(
            norm,
            self._dissipation_rate,
            sample.lipschitz,
            evaluator.bound_sum(self.entry_frequencies * sensitivity),
            sample.noise_size,
            tau,
            evaluator.error_scale,
            Variance(sample.noise, tau * sample.lipschitz, tau * sample.noise),
        )
        return (drift,)
