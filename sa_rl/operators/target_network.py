"""Linear Q-learning with a target network and truncation.

A round holds the target fixed and regresses on it, which is linear stochastic approximation with
Ā = −ΦᵀDΦ for any target. The rounds then iterate Q ← Proj H(clip Q), where H is the Bellman
operator. `mean` is the update whose target is the current weights, so it vanishes at that
iteration's fixed points.
"""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.types import Floats
from sa_rl.mdp.chain import SamplingChain
from sa_rl.operators.base import MAX_ARRAY_SIZE
from sa_rl.operators.linear_control import LinearControl
from sa_rl.operators.norm_evaluators import (
    QuadraticNormEvaluator,
    SampleConstants,
    compute_spectral_norm,
)
from sa_rl.operators.stability import Stability, compute_dissipation_rate
from sa_rl.sa import markov
from sa_rl.sa.operator import Drift, NotApplicable, Rounds
from sa_rl.sa.stepsizes import Stepsize, convert_to_stepsize


class TargetNetworkOperator(LinearControl):
    """The operator of linear Q-learning with a target network.

    The target network is copied every `period` updates, and with `restart` each round starts from
    0. The drift describes one round, uniformly over the clipped targets.
    """

    def __init__(
        self,
        chain: SamplingChain,
        gamma: float,
        features: Any,
        clip: tuple[float, float],
        period: int,
        restart: bool = True,
    ) -> None:
        super().__init__(chain, gamma, features)
        self.clip, self.period, self.restart = clip, period, restart
        self.restart_every = period if restart else None

    def state_values(self, q: Floats) -> Floats:
        return q.max(axis=-1).clip(*self.clip)

    def _compute_next_features(self, weights: Floats) -> Floats:
        features = super()._compute_next_features(weights)
        values = features @ weights
        return features * ((self.clip[0] <= values) & (values <= self.clip[1]))[:, None]

    def _compute_root_weights(self) -> Floats:
        root = self.run_fitted_iteration(1.0)
        if root is None:
            raise NotApplicable(
                "Even if every round is solved exactly, the target network does not converge: "
                + (
                    "it cycles within clip."
                    if np.isfinite(self.clip).all()
                    else "pass a finite clip."
                )
            )
        return self.basis @ root

    def compute_round_mean(self, x: Floats, target: Floats) -> Floats:
        """Return the mean update of `x` under the `target` weights. Both have shape (..., d)."""
        correction = (x - target) @ self.basis @ self.gram @ self.basis.T
        return self.mean(target) - correction

    def iterate(self, x0: ArrayLike, stepsize: float | Stepsize, k: int) -> Floats:
        """Apply `k` mean updates in rounds. With `restart`, return the last round's result."""
        rule = convert_to_stepsize(stepsize)
        frequencies = 1.0 if rule.is_global else self.frequencies
        x = np.array(x0, dtype=np.float64)
        gram = self.basis @ self.gram @ self.basis.T
        for start in range(0, k - k % self.period if self.restart else k, self.period):
            offset = self.compute_round_mean(np.zeros_like(x), x)
            x, clock = (np.zeros_like(x), 0) if self.restart else (x, start)
            for update in range(clock, clock + min(self.period, k - start)):
                x = x + rule(update * frequencies) * (offset - gram @ x)
        return x

    @cached_property
    def stability(self) -> Stability:
        rate = float(compute_dissipation_rate(-self.gram))
        if np.isfinite(self.clip).all():
            reason = "Stable (dissipative): each round is a regression on a bounded target, which "
            return Stability("dissipative", rate, f"{reason}converges at the rate {rate:.3g}.")
        try:
            self.root  # noqa: B018
        except NotApplicable:
            reason = "Unstable: without clipping the targets do not converge. Pass a finite clip."
            return Stability("unstable", 0.0, reason)
        reason = "Locally stable: the targets converge from 0, but only a finite clip bounds them."
        return Stability("locally stable", rate, reason)

    @property
    def contraction_gap(self) -> float:
        """The gap of the outer iteration, apart from its approximation error."""
        return 1 - self.gamma

    @cached_property
    def _round_solution(self) -> tuple[Floats, Floats, float]:
        """(w₀, W, half-width of the clip), where a round converges to w₀ + W(V − midpoint)."""
        self.require_coverage()
        low, high = self.clip
        if self.gamma == 1 or not np.isfinite(high - low):
            raise NotApplicable(
                "The bound for a target network requires gamma < 1 and a finite clip, got "
                f"gamma={self.gamma} and clip={self.clip}."
            )
        if (unlearned := self.bootstrapped_entries & ~self.chain.visited_pairs).any():
            raise NotApplicable(
                "The optimal values depend on "
                f"{self.chain.format_entry(int(unlearned.argmax()), True)}, which is never visited "
                "in the long run. Use a behavior policy that visits it."
            )
        min_value, max_value = self.true_readout.min(), self.true_readout.max()
        if max(low - min_value, max_value - high) > 1e-12 * (high - low):
            raise NotApplicable(
                f"clip=({low:.4g}, {high:.4g}) cuts off optimal values, which range from "
                f"{min_value:.4g} to {max_value:.4g}. Widen clip, or omit it."
            )
        size = self.n_entries * self.mdp.n_states
        markov.require_size(size, MAX_ARRAY_SIZE, "a target network's bound", "pairs × states")
        slopes = self.solve_least_squares(self.next_value_weights.T)
        center = self.solve_least_squares(self.mdp.mean_reward @ self.weighted_features)
        return center + slopes.sum(axis=1) * (low + high) / 2, slopes, (high - low) / 2

    @cached_property
    def drifts(self) -> tuple[Drift, ...]:
        center, slopes, radius = self._round_solution
        norm, steps, rows = self.euclidean_norm, self.steps, self.steps.rows
        evaluator = QuadraticNormEvaluator(self, norm)
        midpoint = np.full(self.mdp.n_states, sum(self.clip) / 2)
        # A TD error at a round's solution is affine in the targets, which lie in a box.
        fitted_slopes = self.reduced_features @ slopes
        next_state_slopes = fitted_slopes[rows.pair, rows.next_state]
        spread = np.abs(fitted_slopes).sum(axis=1)[rows.pair]
        spread += np.abs(next_state_slopes - self.gamma * rows.continues) - np.abs(
            next_state_slopes
        )
        sizes = (
            np.abs(steps.compute_errors(self.reduced_features @ center, midpoint).per_row)
            + radius * spread
        )
        size = steps.maximize_by_pair(sizes)
        sample = SampleConstants.from_pair_bounds(
            self, evaluator, evaluator.feature_norms, size, steps.average_by_pair(sizes**2)
        )
        if not (rate := float(compute_dissipation_rate(-self.gram))) > 0:
            raise NotApplicable(
                "The features are too nearly dependent for a round to converge. Remove the "
                "columns of features that are nearly linearly dependent."
            )
        tau, scale = self.poisson_constant, evaluator.error_scale
        mean_lipschitz = compute_spectral_norm(self.gram)
        return (Drift(norm, rate, sample.lipschitz, mean_lipschitz, sample.noise_size, tau, scale),)

    @cached_property
    def rounds(self) -> Rounds | None:  # type: ignore[override]
        """The constants of the outer iteration, or None if `drifts` raises `NotApplicable`."""
        try:
            center, slopes, radius = self._round_solution
        except NotApplicable:
            return None
        covered_entries = self.covered_entries
        transition_matrix = self.gamma * self.mdp.continuation[covered_entries].toarray()
        targets = (
            self.mdp.mean_reward[covered_entries]
            + transition_matrix.sum(axis=1) * sum(self.clip) / 2
        )
        features = self.reduced_features[covered_entries]
        approximation_errors = np.abs(features @ center - targets)
        approximation_errors += radius * np.abs(features @ slopes - transition_matrix).sum(axis=1)
        max_gain = min(
            float(np.linalg.norm(np.abs(slopes).sum(axis=1))),
            compute_spectral_norm(slopes.T) * np.sqrt(slopes.any(axis=0).sum()),
        )
        distance = float(np.linalg.norm(center) + radius * max_gain)
        return Rounds(self.period, 1 - self.gamma, float(approximation_errors.max()), (distance,))
