"""Small problems with exact solutions, for testing the drift-based bounds."""

import numpy as np

from sa_rl.sa.norms import QuadraticNorm
from sa_rl.sa.operator import Drift, Operator, Variance


class StubOperator(Operator):
    """An operator with root 0 and the constants that a test passes to it."""

    def __init__(self, *drifts, dimension=1, box=None, **attributes):
        self.drifts, self._dimension, self._box = drifts, dimension, box
        vars(self).update(attributes)

    @property
    def dimension(self):
        return self._dimension

    @property
    def root(self):
        return np.zeros(self._dimension)

    def mean(self, x):
        return -self.drifts[0].rate * x

    def box(self, start):
        return self._box


def build_scalar_drift(rate, lipschitz, noise_at_root, tau=0.0, **options):
    return Drift(QuadraticNorm(np.eye(1)), rate, lipschitz, rate, noise_at_root, tau, **options)


def build_scalar_chain_drift(transition, slope, offset):
    """Return the drift of G(x, y) = slope[y]·x + offset[y], and offsets centered so that x* = 0."""
    n = len(transition)
    distribution = np.linalg.lstsq(
        np.vstack([transition.T - np.eye(n), np.ones(n)]), np.eye(n + 1)[n]
    )[0]
    offset = offset - distribution @ offset
    deviation = np.linalg.inv(np.eye(n) - transition + distribution) - distribution
    size, tau = np.abs(offset).max(), np.abs(deviation).sum(axis=1).max()
    variance = Variance(size, np.abs(deviation @ slope).max(), np.abs(deviation @ offset).max())
    drift = build_scalar_drift(
        -distribution @ slope, np.abs(slope).max(), size, tau, variance=variance
    )
    return drift, offset


def compute_exact_second_moments(
    transition, matrices, offsets, stepsize, steps, start, get_averaging_matrix=None
):
    """Return E[x xᵀ] after 0 to `steps` updates x += α(matrices[y]x + offsets[y]), from y = 0.

    `get_averaging_matrix(k)` returns a matrix that multiplies x after k updates.
    """
    n, d = offsets.shape
    lifted = np.zeros((n, d + 1, d + 1))
    lifted[:, :d, :d], lifted[:, :d, d] = matrices, offsets
    moments = np.zeros((n, d + 1, d + 1))
    moments[0] = np.outer([*start, 1.0], [*start, 1.0])
    second_moments = [moments.sum(axis=0)[:d, :d]]
    for k in range(steps):
        step = np.eye(d + 1) + stepsize(k) * lifted
        if get_averaging_matrix:
            step[:, :d] = get_averaging_matrix(k + 1) @ step[:, :d]
        moments = np.einsum("yz,yij->zij", transition, step @ moments @ step.transpose(0, 2, 1))
        second_moments.append(moments.sum(axis=0)[:d, :d])
    return np.array(second_moments)
