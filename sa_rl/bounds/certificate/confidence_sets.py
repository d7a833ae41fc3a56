"""Kullback–Leibler balls that contain each pair's outcome distribution at all times.

A betting set bounds the mean of one function that is fixed before the data. A Pólya set contains
the distribution itself, so it bounds the mean of every function, such as the values of a policy
that was chosen from the same data. docs/theory/policy-certificate.md proves both.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from sa_rl._util.types import Floats, Ints

# The betting fraction has the density 1/(_MIN_BET + λ), up to normalization.
_MIN_BET = 1e-8
# Each concentration of the Pólya urn, with its fraction of δ. The first suits a single outcome.
_CONCENTRATIONS = ((1 / 64, 0.3), *((8.0**power, 0.1) for power in range(1, 8)))
# At this radius a ball contains every distribution, up to a probability below the rounding error.
_MAX_RADIUS = 50.0


class Balls(NamedTuple):
    """KL confidence sets: for each pair, the distributions p with KL(center‖p) ≤ radius.

    Attributes:
        center: The probability of each atom.
        radius: The radius of each pair.
    """

    center: Floats
    radius: Floats


def compute_betting_radius(counts: Floats, offsets: Ints, delta: float) -> Floats:
    """Return the KL radii at which a bound on a fixed mean fails with probability ≤ `delta`.

    Args:
        counts: The sample count of each pair.
        offsets: The index of each pair's first atom, and then the number of atoms.
        delta: The failure probability for one pair.
    """
    single_atom_threshold = math.log(2) - math.log(delta)
    log_factor = single_atom_threshold + np.log(
        math.log1p(1 / _MIN_BET) * (1 + _MIN_BET * (2 * counts + 1))
    )
    # The iterates decrease to the root of exp(ι) − 1 = ι exp(log_factor), so each is valid.
    threshold = 2 * log_factor
    for _ in range(4):
        threshold = np.logaddexp(0.0, log_factor + np.log(threshold))
    return np.where(np.diff(offsets) == 1, single_atom_threshold, threshold) / counts


def build_polya_balls(atom_counts: Floats, offsets: Ints, delta: float | Floats) -> Balls:
    """Return balls that each contain the true distribution, except with probability `delta`.

    Args:
        atom_counts: The sample count of each distinct outcome. Atoms with the count 0 are ignored.
        offsets: The index of each pair's first atom, and then the number of atoms.
        delta: The failure probability for each pair.
    """
    first_atoms, sizes = offsets[:-1], np.diff(offsets)
    totals = np.add.reduceat(atom_counts, first_atoms)
    frequency = atom_counts / np.repeat(totals, sizes)
    center, radius = frequency.copy(), np.full(len(totals), _MAX_RADIUS)
    frequency[atom_counts == 0] = 1.0  # Every term of such an atom is then 0.
    log_likelihood = np.add.reduceat(atom_counts * np.log(frequency), first_atoms)
    for concentration, delta_fraction in _CONCENTRATIONS:
        if concentration > max(1.0, totals.max(initial=0.0)):
            break
        prior = concentration * frequency
        log_ratio = special.gammaln(prior + atom_counts) - special.gammaln(prior)
        log_normalizer = special.gammaln(concentration + totals) - special.gammaln(concentration)
        log_martingale = np.add.reduceat(log_ratio, first_atoms) - log_normalizer - log_likelihood
        slope = atom_counts - prior * (special.psi(prior + atom_counts) - special.psi(prior))
        slope = np.where(atom_counts > 1, np.maximum(slope, 0.0), 0.0)
        total_slope = np.maximum(np.add.reduceat(slope, first_atoms), 1e-100)
        new_center = slope / np.repeat(total_slope, sizes)
        rounding_error = 1e-13 * (totals + concentration)
        threshold = rounding_error - np.log(delta) - math.log(delta_fraction) - log_martingale
        shift = np.add.reduceat(special.rel_entr(new_center, frequency), first_atoms)
        new_radius = threshold / total_slope + shift
        is_smaller = new_radius < radius
        np.copyto(radius, new_radius, where=is_smaller)
        np.copyto(center, new_center, where=np.repeat(is_smaller, sizes))
    return Balls(center, radius)
