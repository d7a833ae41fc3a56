"""The operators of one-step control, whose target is r + γV(s') with V a function of Q(s', ·).

The mean update is Ḡ(Q) = D(R + γPV − Q). If V is non-expansive in Q, then Q + Ḡ(Q) is a contraction
in the sup norm.
"""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from sa_rl._util.types import Bools, Floats
from sa_rl.mdp.chain import SamplingChain
from sa_rl.mdp.planning import solve
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.operators.base import ChainOperator, scale_rows
from sa_rl.operators.covariance import compute_window_covariance
from sa_rl.operators.linearization.control import linearize_control
from sa_rl.operators.norm_evaluators import SampleConstants, SupNormEvaluator
from sa_rl.operators.steps import StepModel, TDErrors
from sa_rl.operators.visits import build_visit_constants, compute_invariant_interval
from sa_rl.sa.linearization import Linearization
from sa_rl.sa.norms import Norm, SupNorm
from sa_rl.sa.operator import Drift, NotApplicable, Successors, Variance, Visits

_MAX_SWEEP_COUNT = 1_000_000


class OneStepControl(ChainOperator):
    """The base class of one-step control, which defines the mean and the noise covariance."""

    def __init__(self, chain: SamplingChain, gamma: float, features: Any = None) -> None:
        super().__init__(chain, gamma, True, features)
        if chain.sampling == SamplingMode.SYNCHRONOUS:
            self.samples_per_update = len(self.learned_entries)

    def state_values(self, q: Floats) -> Floats:
        """Return the value of each state, by default the maximum over actions.

        Args:
            q: Action values of shape (..., A), with −inf for illegal actions.

        Returns:
            The state values, of shape (...).
        """
        return q.max(axis=-1)

    @cached_property
    def true_values(self) -> Floats:
        """The optimal action values Q*."""
        return solve(self.mdp, self.gamma).q.ravel()

    @cached_property
    def bootstrapped_entries(self) -> Bools:
        return (self.find_next_states(self.active_pairs)[:, None] & self.mdp.legal).ravel()

    def compute_next_values(self, values: Floats) -> Floats:
        """Return the (S, k) state values of k columns of `values`, with 0 in terminal states."""
        legal = self.mdp.legal
        has_action = legal.any(axis=1)
        q = values.T.reshape(-1, *legal.shape)
        if legal.all():
            return self.state_values(q).T
        result = np.zeros((len(legal), len(q)))
        result[has_action] = self.state_values(
            np.where(legal[has_action], q[:, has_action], -np.inf)
        ).T
        return result

    def compute_targets(self, values: Floats) -> Floats:
        """Return each pair's mean reward plus discounted next value, from columns of `values`."""
        next_values = self.mdp.continuation @ self.compute_next_values(values)
        return self.mdp.mean_reward[:, None] + self.gamma * next_values

    def mean(self, x: Floats) -> Floats:
        values = self.design_matrix @ x.reshape(-1, self.dimension).T
        updates = scale_rows(self.entry_frequencies, self.compute_targets(values) - values)
        return (self.design_matrix.T @ updates).T.reshape(x.shape)

    @cached_property
    def steps(self) -> StepModel:
        return StepModel(self)

    def compute_td_errors(self, x: Floats) -> TDErrors:
        """Return the TD error of every outcome at the coordinates `x`."""
        self.require_coverage()
        values = self.design_matrix @ x
        return self.steps.compute_errors(values, self.compute_next_values(values[:, None])[:, 0])

    @cached_property
    def noise_covariance(self) -> Floats:
        self.require_coverage()
        return compute_window_covariance(self, self.compute_td_errors(self.root), 1)


class BellmanOperator(OneStepControl):
    """The operator of tabular one-step control. Subclass it and override `state_values`.

    `state_values` must be non-expansive in the sup norm, and lie between the minimum and the
    maximum action value. `check_algorithm` tests both conditions. The fixed point and all constants
    are derived from that method.

    Args:
        chain: The chain of samples, which is `task.chain`.
        gamma: The discount factor.

    Raises:
        ValueError: If `gamma` is outside [0, 1].
    """

    def __init__(self, chain: SamplingChain, gamma: float) -> None:
        super().__init__(chain, gamma)

    @cached_property
    def tabular_fixed_point(self) -> Floats:
        """The fixed point, computed by value iteration to machine precision."""
        values = np.zeros((self.n_entries, 1))
        for _ in range(int(min(_MAX_SWEEP_COUNT, 5e9 / (len(self.mdp.reward) + 50_000)))):
            values, previous_values = self.compute_targets(values), values
            if np.abs(values - previous_values).max() <= 4e-16 * np.abs(values).max():
                return values[:, 0]
        raise NotApplicable(
            f"Value iteration did not converge for {type(self).__name__} at gamma={self.gamma}. "
            "Override tabular_fixed_point with an exact solver."
        )

    @cached_property
    def _discounts(self) -> Floats:
        """γ times the probability that the episode continues after each covered pair."""
        return self.gamma * self.mdp.continuation.sum(axis=1)[self.covered_entries]

    @cached_property
    def contraction_gap(self) -> float:
        self.require_coverage()
        gaps = (
            1 - self.gamma + self.gamma * self.chain.termination_probability[self.covered_entries]
        )
        if not gaps.min() > 0:
            raise NotApplicable(
                "At gamma=1 the update does not contract in the sup norm, because some pairs "
                "never terminate the episode. Use gamma < 1."
            )
        gap = float((self.frequencies * gaps).min())
        if not gap > 0:
            raise NotApplicable(
                "An entry is visited too rarely: its frequency rounds to 0 (minimum frequency "
                f"{self.frequencies.min():.3g}). Use a behavior policy that visits every entry "
                "more often."
            )
        return gap

    @cached_property
    def drifts(self) -> tuple[Drift, ...]:
        return (self.compute_drift(SupNorm(), self.contraction_gap),)

    def compute_drift(self, norm: Norm, rate: float, root: Floats | None = None) -> Drift:
        """Return the sup-norm constants around `root`, with a `rate` that the caller proves."""
        if not isinstance(norm, SupNorm):
            raise NotApplicable(
                f"One-step control contracts only in the sup norm, got {type(norm).__name__}."
            )
        chain, errors = self.chain, self.compute_td_errors(self.root if root is None else root)
        sensitivity = 1 + self.steps.maximize_by_pair(
            np.where(self.steps.rows.continues, self.gamma, 0.0)
        )
        sample = SampleConstants.from_pair_bounds(
            self,
            SupNormEvaluator(self),
            sensitivity,
            errors.compute_max_magnitude(1),
            errors.square,
        )
        peaks = (chain.deviation_peaks @ chain.behavior_matrix)[self.covered_entries]
        poisson_noise = 0.0
        mean_errors = np.abs(errors.mean[self.covered_entries])
        if mean_errors.max() > 1e-11 * sample.noise_size:
            poisson_noise = float((peaks * mean_errors).max())
            if chain.sampling == SamplingMode.SYNCHRONOUS:
                sample = replace(sample, noise=sample.noise_size)
        return Drift(
            norm,
            rate,
            sample.lipschitz,
            float((self.frequencies * (1 + self._discounts)).max()),
            sample.noise_size,
            chain.poisson_constant,
            variance=Variance(
                sample.noise, float((peaks * (1 + self._discounts)).max()), poisson_noise
            ),
        )

    @cached_property
    def visits(self) -> Visits:
        self.require_coverage()
        errors = self.compute_td_errors(self.root)
        gap = 1 - self.gamma * self.steps.rows.continues.any()
        return build_visit_constants(
            self, gap, 1, errors.square, errors.compute_max_magnitude(1), self._build_successors()
        )

    def _build_successors(self) -> Successors | None:
        return None

    def box(self, start: Floats) -> tuple[float, float] | None:
        return compute_invariant_interval(self, start)


class QLearningOperator(BellmanOperator):
    """The operator of Q-learning: V is the maximum over actions, and the fixed point is Q*."""

    @property
    def tabular_fixed_point(self) -> Floats:
        return self.true_values

    def _build_successors(self) -> Successors | None:
        return build_greedy_successors(self, 0.0)

    @cached_property
    def linearization(self) -> Linearization:
        return linearize_control(self, self.compute_td_errors(self.root))


def build_greedy_successors(operator: BellmanOperator, epsilon: float) -> Successors:
    """Return the successor structure of `operator` under an `epsilon`-greedy target."""
    mdp, covered_entries = operator.mdp, operator.covered_entries
    states = covered_entries // mdp.n_actions
    max_values = operator.fixed_point.max(axis=1)[states]
    weight = epsilon / mdp.legal.sum(axis=1)[states]
    return Successors(
        mdp.continuation[covered_entries], states, weight, 1 - epsilon, max_values - operator.root
    )
