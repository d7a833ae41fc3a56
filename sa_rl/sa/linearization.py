"""The constants that the instance bound reads from an operator.

Each step opens a *return*: a weighted sum of the TD errors of that step and of later steps of the
same episode. The return is credited to the visited entry, along its features. Arrays are indexed
by the m entries, the S states or the d coordinates. docs/theory/instance.md defines each symbol.
"""

from dataclasses import dataclass

import numpy as np

from sa_rl._util.types import Floats, Ints


@dataclass(frozen=True, eq=False)
class ReturnConstants:
    """Bounds on one return, at the fixed point and as a function of the error.

    Attributes:
        window: n, the number of TD errors in a return, or None for an eligibility trace.
        decay: β. The TD error at lag l has a weight of at most β^l. It is 0 if n = 1.
        max_updates_per_step: B: n if the end of an episode completes several windows, else 1.
        path_lipschitz: L, the sup-norm Lipschitz constant of a sampled return.
        mean_lipschitz: L̂, that of its conditional mean given its first transition.
        innovation_lipschitz: L̃, that of the part of this mean that the transition affects.
        shift_lipschitz: L₁, the most that any of them changes when 1 is added to every value.
        max_size: N, the maximum absolute return at the fixed point.
        max_td_error: The maximum absolute TD error at the fixed point.
        td_deviations: σ_i, shape (m,). Bounds the root mean square of the TD errors at the fixed
            point that are credited to entry i.
        max_mean: u*, the maximum absolute mean return at the fixed point. It is 0 for a table.
    """

    window: int | None
    decay: float
    max_updates_per_step: int
    path_lipschitz: float
    mean_lipschitz: float
    innovation_lipschitz: float
    shift_lipschitz: float
    max_size: float
    max_td_error: float
    td_deviations: Floats
    max_mean: float

    def bound_change(self, lipschitz: float, error: float, spread: float) -> float:
        """Bound the change of a return, or of its conditional mean, from its value at x*.

        Args:
            lipschitz: The Lipschitz constant of that quantity.
            error: E, a bound on the sup norm of the error.
            spread: Z, a bound on half the span of the error.
        """
        return min(lipschitz * spread + self.shift_lipschitz * error, lipschitz * error)

    @property
    def total_weight(self) -> float:
        """The sum of `decay`^l over the lags l of a return."""
        return sum_powers(self.decay, self.window)

    @property
    def pending_count(self) -> float:
        """The number of returns that are open, each weighted by its unapplied fraction."""
        return self.decay / (1 - self.decay) if self.window is None else self.window - 1

    @property
    def pending_lipschitz(self) -> float:
        """The Lipschitz constant of a pending return's unapplied part, per unit memory weight."""
        if self.window is None:
            return self.decay * self.mean_lipschitz
        return self.path_lipschitz * (self.window > 1)

    @property
    def memory_weight(self) -> float:
        """The sum over lags l of the memory weight: 1 in a window, `decay`^(l/2) for a trace."""
        return 1 / (1 - self.decay**0.5) if self.window is None else self.window


@dataclass(frozen=True, eq=False)
class MixingConstants:
    """Bounds on the solutions of the sampling chain's Poisson equation.

    Attributes:
        state_frequencies: μ, shape (S,).
        entry_frequencies: D, shape (m,).
        entry_transitions: The probability of each next entry within an episode, shape (m, m).
        poisson_weights: K, shape (S, m). If the mean return of each entry i is at most u_i in
            absolute value, the Poisson solution at state s is at most Σ_i K[s, i] u_i.
        next_poisson_weights: K⁺, shape (m, m): the maximum of K over the states that can follow
            each entry.
        count_oscillations: G_i, shape (m,): the constant of entry i's visit count.
        oscillation: Θ, the same for every path functional with values in [0, 1] that the proof
            uses.
    """

    state_frequencies: Floats
    entry_frequencies: Floats
    entry_transitions: Floats
    poisson_weights: Floats
    next_poisson_weights: Floats
    count_oscillations: Floats
    oscillation: float

    @property
    def max_poisson_weight(self) -> float:
        """τ, the maximum row sum of `poisson_weights`."""
        return float(self.poisson_weights.sum(axis=1).max())


@dataclass(frozen=True, eq=False)
class Switching:
    """The maximum over actions and the minimum over states in a one-step tabular target.

    Attributes:
        discount: γ, the Lipschitz constant of every sampled target.
        discounted_transitions: γP̃, shape (m, S): the weight of each state's value in each
            entry's mean target, at the fixed point.
        contraction_gaps: 1 − the Lipschitz constant of each entry's mean target, shape (m,).
        value_weights: Shape (S, m): each state's value as a combination of entries, at the fixed
            point.
        entry_states: The state of each entry, shape (m,).
        action_gaps: V*(s) − Q*(s, a), shape (m,), or None if the target has no maximum.
        minimum_weight: The weight of the minimum state value in each target.
        state_gaps: V*(s) − min V*, shape (S + 1,). The last item stands for termination, and is
            infinite if no episode terminates.
    """

    discount: float
    discounted_transitions: Floats
    contraction_gaps: Floats
    value_weights: Floats
    entry_states: Ints
    action_gaps: Floats | None
    minimum_weight: float
    state_gaps: Floats


@dataclass(frozen=True, eq=False)
class Linearization:
    """An operator's Jacobian and noise at its fixed point, and bounds on the remainder terms.

    Attributes:
        jacobian: Ā, shape (d, d).
        noise_covariance: C, the long-run covariance of one agent's update, shape (d, d).
        features: Shape (m, d) with full column rank, or None for a table.
        returns: The constants of one return.
        mixing: The constants of the sampling chain.
        sensitivities: For a one-step table, shape (m, m): the most that entry i's mean return
            changes per unit change of entry j. Otherwise None.
        switching: The nonlinear part of the target, or None if the mean update is affine.
    """

    jacobian: Floats
    noise_covariance: Floats
    features: Floats | None
    returns: ReturnConstants
    mixing: MixingConstants
    sensitivities: Floats | None = None
    switching: Switching | None = None


def sum_powers(base: float, count: int | None) -> float:
    """Return the sum of `base`^l over 0 ≤ l < `count`, or over all l ≥ 0 if `count` is None."""
    return 1 / (1 - base) if count is None else float(np.sum(base ** np.arange(count)))
