"""The stability of affine mean dynamics dx/dt = Ā(x − x*), and their Lyapunov functions."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_continuous_lyapunov

from sa_rl._util.types import Floats
from sa_rl.sa.norms import QuadraticNorm

MAX_SPECTRAL_DIMENSION = 800
"""The maximum dimension for which eigenvalues and a quadratic Lyapunov function are computed."""

_TOLERANCE = 1e-14


@dataclass(frozen=True)
class Stability:
    """The stability of an algorithm's mean dynamics, which is known before training.

    Attributes:
        kind: "dissipative", "Hurwitz", "locally stable", "unstable" or "unknown".
        margin: The decay rate of the slowest mode near the fixed point. It is negative if a mode
            grows.
        reason: The explanation, which `str()` returns.
    """

    kind: str
    margin: float
    reason: str

    @property
    def stable(self) -> bool:
        """Whether the mean dynamics are proven to converge from every initial point."""
        return self.kind in ("dissipative", "Hurwitz")

    def __str__(self) -> str:
        return self.reason


def compute_dissipation_rate(matrix: Floats) -> Floats:
    """Return the largest κ with eᵀĀe ≤ −κ eᵀe for each matrix Ā, or 0 within rounding error."""
    eigenvalues = np.linalg.eigvalsh(matrix + np.swapaxes(matrix, -1, -2)) / 2
    is_zero = np.abs(eigenvalues[..., -1]) <= _TOLERANCE * np.abs(eigenvalues).max(axis=-1)
    return np.where(is_zero, 0.0, -eigenvalues[..., -1])


def analyze_affine_stability(matrix: Floats) -> Stability:
    eigenvalues = np.linalg.eigvals(matrix)
    margin = float(-eigenvalues.real.max())
    if abs(margin) <= _TOLERANCE * np.abs(eigenvalues).max():
        return Stability(
            "unknown",
            0.0,
            "Not provably stable: the mean update has an eigenvalue whose real part is 0 within "
            "rounding error. An entry may be rarely visited, features may be nearly dependent, "
            "or at gamma=1 episodes may not terminate.",
        )
    if margin < 0:
        return Stability(
            "unstable",
            margin,
            f"Unstable: the mean update has an eigenvalue with real part {-margin:.3g} > 0, so the "
            "estimate diverges at any stepsize. Use a behavior closer to the policy, a longer "
            "window, or GTD2 or TDC.",
        )
    if compute_dissipation_rate(matrix) > 0:
        return Stability(
            "dissipative",
            margin,
            "Stable (dissipative, and so Hurwitz): the mean update always points toward the "
            f"fixed point, and its slowest mode decays at the rate {margin:.3g}.",
        )
    return Stability(
        "Hurwitz",
        margin,
        "Stable (Hurwitz): the error can grow at first, but every mode of the mean update decays, "
        f"the slowest at the rate {margin:.3g}.",
    )


def build_quadratic_norms(matrix: Floats, basis: Floats) -> list[QuadraticNorm]:
    """Return norms in which the Hurwitz `matrix` Ā, given in `basis`, is dissipative.

    The first solves ĀᵀP + PĀ = −I, which gives slow modes a large weight. The second replaces I by
    (ĀᵀĀ)^½, which keeps P well conditioned and the norm of a sample small. It also shifts Ā by half
    its margin, which preserves the rate of the slowest mode.
    """
    identity = np.eye(len(matrix))
    _, singular_values, singular_vectors = np.linalg.svd(matrix)
    shifted = matrix - np.linalg.eigvals(matrix).real.max() / 2 * identity
    equations = [
        (matrix, identity),
        (shifted, (singular_vectors.T * singular_values) @ singular_vectors),
    ]
    norms = []
    for dynamics, decay in equations[: len(matrix)]:
        solution = solve_continuous_lyapunov(dynamics.T, -decay)
        solution = (solution + solution.T) / (2 * solution.diagonal().max())
        norms.append(QuadraticNorm(basis @ solution @ basis.T))
    return norms
