"""Average-reward TD(λ) as an affine recursion in x = (w, g), the weights and the gain.

    Ḡ_w = ΦᵀD(I − λP)⁻¹(R − g + (P − I)Φw)        Ḡ_g = c(μᵀR − g)

Ḡ is invariant under adding any w for which Φw is constant. On the quotient by that subspace its
matrix is Hurwitz, so a Lyapunov equation there gives a quadratic seminorm.
"""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, sparse

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.mdp.average import evaluate_average
from sa_rl.mdp.chain import SamplingChain
from sa_rl.mdp.linear_solve import solve_linear
from sa_rl.mdp.solvers.policies import compute_policy_reward
from sa_rl.operators.base import densify_matrix
from sa_rl.sa.norms import QuadraticNorm
from sa_rl.sa.operator import Drift, NotApplicable, Operator, Variance
from sa_rl.sa.stepsizes import Stepsize

_MAX_WEIGHT_COUNT = 1000
_MAX_ARRAY_SIZE = 3 * 10**7  # Outcomes × weights.


class AverageTraceOperator(Operator):
    """The operator of average-reward TD(λ). The last coordinate is the gain, initially 0."""

    error_norm = "span"

    def __init__(self, chain: SamplingChain, lam: float, gain_rate: float, features: Any) -> None:
        self._chain, self._lam, self._gain_rate, self._features = chain, lam, gain_rate, features
        self._states = np.flatnonzero(chain.visited_states)
        self._is_covered = chain.reachable_pairs.any(axis=1)
        self._n_weights = chain.mdp.n_states if features is None else features.shape[1]

    @cached_property
    def entries(self) -> Ints:
        weights = self._is_covered if self._features is None else np.ones(self._n_weights)
        return np.append(np.flatnonzero(weights), self._n_weights)

    @property
    def dimension(self) -> int:
        return len(self.entries)

    def extract_coordinates(self, parameters: Floats) -> Floats:
        padding = np.zeros((*parameters.shape[:-1], self._n_weights + 1 - parameters.shape[-1]))
        return super().extract_coordinates(np.concatenate([parameters, padding], axis=-1))

    def iterate(self, x0: ArrayLike, stepsize: float | Stepsize, k: int) -> Floats:
        return super().iterate(np.append(x0, 0.0), stepsize, k)[:-1]

    def compute_readout(self, x: Floats) -> Floats:
        if self._features is None:
            return x[..., :-1]
        values = self._covered_phi @ x[..., :-1].reshape(-1, self._n_weights).T
        return values.T.reshape(*x.shape[:-1], -1)

    @cached_property
    def unlearned_readouts(self) -> Bools | None:
        if self._features is None or len(self._states) == self._is_covered.sum():
            return None
        differences, basis = densify_matrix(self._covered_phi) - self._phi[0], self._basis[:-1, :-1]
        residuals = np.linalg.norm(differences - differences @ basis @ basis.T, axis=1)
        return residuals > 1e-9 * _compute_max_norm(differences)

    @property
    def frequencies(self) -> Floats:
        if self._features is not None:
            return np.ones(self.dimension)
        return np.append(self._chain.state_frequencies[self._is_covered], 1.0)

    @cached_property
    def _solution(self) -> Any:
        return evaluate_average(self._chain.mdp, self._chain.behavior)

    @property
    def true_readout(self) -> Floats:
        return self._solution.bias[self._is_covered]

    @cached_property
    def root(self) -> Floats:
        if self._features is None:
            return np.append(self.true_readout, self._solution.gain)
        (matrix, offset), basis = self._affine_terms, self._basis
        return -basis @ np.linalg.solve(basis.T @ matrix @ basis, basis.T @ offset)

    @property
    def fixed_point(self) -> Floats:
        return self._solution.bias if self._features is None else self._features @ self.root[:-1]

    def mean(self, x: Floats) -> Floats:
        if self._features is None:
            self._require_coverage()
        matrix, offset = self._affine_terms
        return x @ matrix.T + offset

    @cached_property
    def drifts(self) -> tuple[Drift, ...]:
        self._require_coverage()
        basis, lam = self._basis, self._lam
        reduced = basis.T @ self._affine_terms[0] @ basis
        metric = linalg.solve_continuous_lyapunov(reduced.T, -np.eye(len(reduced)))
        eigenvalues, eigenvectors = np.linalg.eigh(metric)
        if not eigenvalues[0] > 1e-13 * eigenvalues[-1]:
            raise NotApplicable("The mean dynamics are too close to singular to prove a drift.")
        # These matrices map vectors and gradients to coordinates in which the norm is Euclidean.
        primal, dual = eigenvectors * np.sqrt(eigenvalues), eigenvectors / np.sqrt(eigenvalues)
        phi = np.column_stack([self._phi, np.zeros(len(self._phi))])
        update_vectors, value_gradients = phi @ basis @ primal, phi @ basis @ dual
        gain_vector, gain_gradient = self._gain_rate * basis[-1] @ primal, basis[-1] @ dual
        trace, gain_step = (
            _compute_max_norm(update_vectors) / (1 - lam),
            _compute_max_norm(gain_vector),
        )

        state, next_state, probability, centered_reward, error = self._outcomes
        lipschitz = trace * _compute_max_norm(
            value_gradients[next_state] - value_gradients[state] - gain_gradient
        )
        lipschitz += gain_step * _compute_max_norm(gain_gradient)
        size = trace * np.abs(error) + gain_step * np.abs(centered_reward)
        noise = float(np.sqrt(np.bincount(state, probability * size**2).max()))
        tau = self._chain.poisson_constant + lam / (1 - lam)
        drift = Drift(
            norm=QuadraticNorm(basis @ metric @ basis.T),
            rate=1 / (2 * eigenvalues[-1]),
            lipschitz=lipschitz,
            mean_lipschitz=float(np.linalg.norm(primal.T @ reduced @ dual, 2)),
            noise_at_fixed_point=float(size.max()),
            poisson_constant=tau,
            # Where all values are equal the scale is 0, which an infinite bound would make NaN.
            error_scale=2 * _compute_max_norm(value_gradients - value_gradients.mean(axis=0))
            or 1.0,
            variance=Variance(noise, tau * lipschitz, tau * noise),
        )
        return (drift,)

    def _require_coverage(self) -> None:
        self._chain.require_visited_entries(
            self._is_covered & ~self._chain.visited_states, per_pair=False
        )

    @cached_property
    def noise_covariance(self) -> Floats:
        """The covariance of the martingale increments that approximate the update at the root."""
        self._require_coverage()
        state, next_state, probability, centered_reward, error = self._outcomes
        phi, distribution, traces, transition = (
            self._phi,
            self._distribution,
            self._traces,
            self._transition,
        )
        outcome_matrix: Any = sparse.csr_array((probability, (state, np.arange(len(state)))))
        future_errors = solve_linear(self._lam * transition, outcome_matrix @ error)
        epsilon = error + self._lam * future_errors[next_state] - future_errors[state]
        future_updates = np.zeros((self._chain.mdp.n_states, phi.shape[1]))
        future_updates[self._states] = phi * future_errors[:, None]
        poisson = self._chain.solve_poisson_equation(future_updates)[self._states]
        bias = self.true_readout
        eta = np.column_stack(
            [
                poisson[next_state] - (transition @ poisson)[state],
                self._gain_rate * (centered_reward + bias[next_state] - bias[state]),
            ]
        )
        future_squares = solve_linear(self._lam**2 * transition, outcome_matrix @ epsilon**2)
        half_covariance = np.zeros((self.dimension, self.dimension))
        half_covariance[:-1, :-1] = (phi * future_squares[:, None]).T @ (
            traces - distribution[:, None] * phi / 2
        )
        half_covariance[:-1] += (traces[state] * (probability * epsilon)[:, None]).T @ eta
        return (
            half_covariance
            + half_covariance.T
            + (eta * (distribution[state] * probability)[:, None]).T @ eta
        )

    def constants(self) -> dict[str, float]:
        return {"gain": self._solution.gain}

    @cached_property
    def _distribution(self) -> Floats:
        return self._chain.state_frequencies[self._states]

    @cached_property
    def _transition(self) -> Any:
        return self._chain.transitions[self._states][:, self._states]

    @cached_property
    def _phi(self) -> Floats:
        width = self.dimension - 1
        if width > _MAX_WEIGHT_COUNT or width * len(self._chain.mdp.reward) > _MAX_ARRAY_SIZE:
            raise NotApplicable(
                f"The analysis of average-reward TD supports at most {_MAX_WEIGHT_COUNT:,} "
                f"weights and {_MAX_ARRAY_SIZE:,} weights × outcomes, got {width:,} weights."
            )
        if self._features is None:
            return np.eye(width)
        return densify_matrix(self._features[self._states])

    @cached_property
    def _covered_phi(self) -> Any:
        return self._features[np.flatnonzero(self._is_covered)]

    @cached_property
    def _traces(self) -> Floats:
        """The stationary mean of the eligibility trace times 1{state = s}, in row s."""
        if self._chain.mdp.time_limit is not None:
            raise NotApplicable(
                "The stability of average-reward TD requires samples from the stationary "
                f"distribution, but this run has time_limit={self._chain.mdp.time_limit}, which "
                "transient states can also cause. Use a model without a time limit that starts "
                "in recurrent states."
            )
        return solve_linear(self._lam * self._transition.T, self._distribution[:, None] * self._phi)

    @cached_property
    def _affine_terms(self) -> tuple[Floats, Floats]:
        traces, phi, rate = self._traces, self._phi, self._gain_rate
        reward = compute_policy_reward(self._chain.mdp, self._chain.behavior)[self._states]
        weights = traces.T @ np.column_stack([self._transition @ phi - phi, -np.ones(len(phi))])
        gain = np.append(np.zeros(phi.shape[1]), -rate)
        return np.vstack([weights, gain]), np.append(
            traces.T @ reward, rate * self._distribution @ reward
        )

    @cached_property
    def _basis(self) -> Floats:
        """An orthonormal basis of the gain and of the weights that do not just shift V."""
        return linalg.block_diag(linalg.orth((self._phi - self._phi[0]).T), np.eye(1))

    @cached_property
    def _outcomes(self) -> tuple[Ints, Ints, Floats, Floats, Floats]:
        """Each transition's state, next state, conditional probability, r − g*, and δ at x*."""
        mdp, visited = self._chain.mdp, self._chain.visited_states
        state = mdp.outcome_pair // mdp.n_actions
        probability = (
            mdp.probability * self._chain.behavior.ravel()[mdp.outcome_pair] * visited[state]
        )
        is_possible, rank = probability > 0, np.cumsum(visited) - 1
        state, next_state = rank[state[is_possible]], rank[mdp.next_state[is_possible]]
        centered_reward, values = (
            mdp.reward[is_possible] - self.root[-1],
            self.compute_readout(self.root),
        )
        return (
            state,
            next_state,
            probability[is_possible],
            centered_reward,
            centered_reward + values[next_state] - values[state],
        )


def _compute_max_norm(rows: Floats) -> float:
    return float(np.linalg.norm(rows, axis=-1).max())
