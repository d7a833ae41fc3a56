"""The empirical distributions, and the maximum means that are consistent with them.

For a state-action pair with n samples of X = r + γV(s'), all at most B, the mean of X is at most

    U(V) = min over ν ≥ B of  ν − exp(mean log(ν − X) − ι/n).

U is the maximum mean of a distribution within Kullback–Leibler divergence ι/n of the empirical one.
The upper bounds of a certificate are therefore the values of an optimistic MDP.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sa_rl._jit import compile_cached, kernel
from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.bounds.transition_counts import TransitionCounts


@dataclass(frozen=True, eq=False)
class EmpiricalDistributions:
    """The empirical outcome distribution of each sampled state-action pair, as a list of atoms.

    Attributes:
        pairs: The indices of the sampled pairs.
        counts: The sample count of each pair.
        offsets: The atoms of `pairs[i]` have the indices `offsets[i]:offsets[i + 1]`.
        probability: The probability of each atom.
        reward: The reward of each atom.
        successor: The next state of each atom, or the number of states for a termination.
        second_atoms: The index of the second atom of each row that has several rewards.
    """

    pairs: Ints
    counts: Floats
    offsets: Ints
    probability: Floats
    reward: Floats
    successor: Ints
    second_atoms: Ints

    @classmethod
    def from_counts(cls, transition_counts: TransitionCounts) -> EmpiricalDistributions:
        """Build the distributions from `transition_counts`.

        A row with several rewards becomes two atoms, at its minimum and maximum reward, with the
        same mean.
        """
        rows = transition_counts.to_arrays()
        min_reward, max_reward, counts = rows["least"], rows["greatest"], rows["counts"]
        mixed_rows = np.flatnonzero(max_reward > min_reward)
        max_reward_mass = (
            rows["reward_sum"][mixed_rows] - counts[mixed_rows] * min_reward[mixed_rows]
        )
        max_reward_mass = np.clip(
            max_reward_mass / (max_reward[mixed_rows] - min_reward[mixed_rows]),
            0,
            counts[mixed_rows],
        )
        first_rows = np.flatnonzero(np.diff(rows["pairs"], prepend=-1))
        pairs, totals = (
            rows["pairs"][first_rows],
            np.add.reduceat(counts, first_rows).astype(np.float64),
        )
        offsets = np.append(first_rows, len(counts))
        offsets += np.searchsorted(mixed_rows, offsets)
        mass, successor = counts.astype(np.float64), rows["next_states"]
        mass[mixed_rows] -= max_reward_mass
        successor[rows["terminated"]] = transition_counts.n_states
        # The second atom of each mixed row is inserted directly after its first.
        mass = np.insert(mass, mixed_rows + 1, max_reward_mass)
        reward = np.insert(min_reward, mixed_rows + 1, max_reward[mixed_rows])
        successor = np.insert(successor, mixed_rows + 1, successor[mixed_rows])
        mass /= np.repeat(totals, np.diff(offsets))
        second_atoms = mixed_rows + 1 + np.arange(len(mixed_rows))
        return cls(pairs, totals, offsets, mass, reward, successor, second_atoms)

    @property
    def has_mixed_rewards(self) -> Bools:
        """A mask of the pairs with different observed rewards for the same successor."""
        return np.diff(np.searchsorted(self.second_atoms, self.offsets)) > 0

    @property
    def successor_counts(self) -> Floats:
        """The sample count of each row at its first atom, and 0 at its second."""
        counts = self.probability * self.expand_to_atoms(self.counts)
        counts[self.second_atoms - 1] += counts[self.second_atoms]
        counts[self.second_atoms] = 0.0
        return np.rint(counts, out=counts)

    def expand_to_atoms(self, pair_values: NDArray) -> NDArray:
        """Return each pair's entry of `pair_values` once for each of its atoms."""
        return np.repeat(pair_values, np.diff(self.offsets))

    def negate_rewards(self) -> EmpiricalDistributions:
        """Return a copy with negated rewards, whose upper bounds are the negated lower bounds."""
        return replace(self, reward=-self.reward)


@kernel
def _compute_optimistic_mean(
    x: Floats, p: Floats, max_target: float, radius: float, tilted_probability: Floats
) -> float:
    """Return the maximum mean within the KL `radius` of the probabilities `p` of the atoms `x`.

    No atom exceeds `max_target`. The maximizing distribution is written to `tilted_probability`.
    The search variable is 1/(ν − mean) for the dual variable ν, which avoids cancellation at a
    small `radius`.
    """
    mean, variance = 0.0, 0.0
    for j in range(len(x)):
        mean += p[j] * x[j]
    for j in range(len(x)):
        variance += p[j] * (x[j] - mean) ** 2
    if max_target <= mean:
        for j in range(len(x)):
            tilted_probability[j] = p[j]
        return max_target
    # Stay strictly inside ν > B, because log(ν − X) is infinite at ν = X = B.
    max_u = (1 - 1e-12) / (max_target - mean)
    u = min(max_u, math.sqrt(2 * radius / variance)) if variance > 0 else max_u
    low, high = 0.0, math.inf
    for iteration in range(60):
        logarithm, first_moment, second_moment = 0.0, 0.0, 0.0
        for j in range(len(x)):
            shift = u * (mean - x[j])
            ratio = shift / (1 + shift)
            logarithm += p[j] * math.log1p(shift)
            first_moment += p[j] * ratio
            second_moment += p[j] * ratio * ratio
        # The excess increases with u, and is 0 at the optimal ν.
        excess = logarithm + math.log1p(-first_moment) - radius
        if abs(excess) <= 1e-7 * radius or (u == max_u and excess < 0) or iteration == 59:
            break
        low, high = (u, high) if excess < 0 else (low, u)
        u = min(
            max_u,
            u
            - excess
            * u
            * (1 - first_moment)
            / max(second_moment - first_moment * first_moment, 1e-300),
        )
        if not low < u < high:
            u = (low + min(high, max_u)) / 2
    normalizer = min(math.exp(logarithm - radius), 1 / (1 - first_moment))
    for j in range(len(x)):
        tilted_probability[j] = normalizer * p[j] / (1 + u * (mean - x[j]))
    return min(max_target, mean - math.expm1(logarithm - radius) / u)


@compile_cached
def compute_optimistic_means(
    offsets: Ints, probability: Floats, targets: Floats, max_target: float, radius: Floats
) -> tuple[Floats, Floats]:
    """Return each pair's maximum mean of `targets` within the KL `radius` of `probability`.

    The maximizing distributions are returned too. `offsets` indexes each pair's first atom, and
    `max_target` bounds the target of an unobserved outcome.
    """
    means, tilted_probability = np.empty(len(radius)), np.empty(len(targets))
    for i in range(len(radius)):
        a, b = offsets[i], offsets[i + 1]
        means[i] = _compute_optimistic_mean(
            targets[a:b], probability[a:b], max_target, radius[i], tilted_probability[a:b]
        )
    return means, tilted_probability
