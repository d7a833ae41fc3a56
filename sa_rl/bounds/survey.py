"""The constants φ₀ to φ₃ of the classical bound for independent samples, and its regimes.

If α₀ ≤ φ₀, then E‖e_k‖² ≤ φ₁ Π_j (1 − φ₂α_j) + φ₃ Σ_i α_i² Π_{j>i} (1 − φ₂α_j).
"""

from numpy.typing import ArrayLike

from sa_rl.bounds.preconditions import get_usable_drifts, validate_start
from sa_rl.bounds.worst_case import compute_initial_distance
from sa_rl.sa.lyapunov import select_geometries
from sa_rl.sa.operator import Operator
from sa_rl.sa.stepsizes import Stepsize, convert_to_stepsize


def survey_constants(
    operator: Operator, stepsize: float | Stepsize, start: ArrayLike
) -> dict[str, float | str]:
    """Return the constants of the classical bound and the regime of `stepsize`.

    The constants use the norm of the first drift, and the Lyapunov function that admits the largest
    stepsize.

    Args:
        operator: The mean operator.
        stepsize: A constant stepsize or a schedule.
        start: The initial estimate, of shape (d,).

    Returns:
        The numbers "phi_0" to "phi_3", and under "regime" a description of the convergence rate.

    Raises:
        NotApplicable: If `operator` has no drift with a positive rate.
        ValueError: If `start` is not a finite vector of shape (d,).
    """
    drift, start_vector = get_usable_drifts(operator)[0], validate_start(start, operator.dimension)
    lower, upper, smoothness, rate, _ = max(
        select_geometries(drift, operator.dimension),
        key=lambda constants: constants.rate / (constants.smoothness * constants.upper),
    )
    max_stepsize = rate / (2 * smoothness * drift.lipschitz**2 * upper)
    noise = drift.noise_at_fixed_point
    if drift.variance and drift.poisson_constant == 0:
        noise = min(noise, drift.variance.noise)
    return {
        "phi_0": max_stepsize,
        "phi_1": compute_initial_distance(operator, drift, start_vector) ** 2 * upper / lower,
        "phi_2": rate,
        "phi_3": 2 * upper * smoothness * noise**2,
        "regime": _describe_regime(convert_to_stepsize(stepsize), max_stepsize, rate),
    }


def _describe_regime(stepsize: Stepsize, max_stepsize: float, rate: float) -> str:
    if not stepsize.is_global:
        return "none: the three regimes are for a stepsize that all entries share"
    exponent = stepsize.a * rate
    if stepsize.is_constant:
        regime = "constant: the bias decays geometrically, and a variance of order α remains"
    elif stepsize.z < 1:
        regime = f"polynomial: the mean square error is O(k^-{stepsize.z:.3g}) for every a"
    elif exponent > 1:
        regime = "linear, with a above 1/φ₂: the mean square error is O(1/k)"
    elif exponent == 1:
        regime = "linear, with a at 1/φ₂: the mean square error is O(log(k)/k)"
    else:
        regime = (
            f"linear, with a below 1/φ₂ = {1 / rate:.3g}: the mean square error is only shown "
            f"to be O(k^-{exponent:.3g})"
        )
    if stepsize(0) > max_stepsize:
        return f"{regime} (for stepsizes below φ₀; the first is {stepsize(0):.3g})"
    return regime
