"""Kernels that find the distribution of minimum mean in each type of uncertainty set.

Solvers and learning algorithms share these kernels. A destination is a state index, or S for
termination. Each kernel reads the nominal distribution from the atoms `start:stop`, and writes the
destinations of each atom's mass. `values` is indexed by destination, and `worst_index` is the
allowed destination of minimum value.
"""

import math
from typing import NamedTuple

import numpy as np

from sa_rl._jit import kernel
from sa_rl._util.stored_keys import declare_stored_keys
from sa_rl._util.types import Floats, Ints


class Ball(NamedTuple):
    """The parameters of an uncertainty set, in the form that a kernel takes."""

    radius: float
    cost: Floats
    """The cost of moving unit mass between two destinations. Only Wasserstein sets fill it."""


@declare_stored_keys(probability="probability", destination="place", mass="mass", target="target")
class Atoms(NamedTuple):
    """Nominal outcomes, and buffers for their worst-case redistribution."""

    probability: Floats
    destination: Ints
    mass: Floats
    """The masses of each atom's two parts, of shape (n, 2). No worst case needs more parts."""
    target: Ints
    """The destinations of the two parts, of shape (n, 2)."""


def make_atoms(probability: Floats, destination: Ints) -> Atoms:
    """Return the `Atoms` of `probability` and `destination`, with zeroed output buffers."""
    shape = len(destination), 2
    return Atoms(
        probability, destination.astype(np.int32), np.zeros(shape), np.zeros(shape, np.int32)
    )


@kernel
def compute_worst_case_mean(atoms: Atoms, start: int, stop: int, values: Floats) -> float:
    """Return the mean of `values` under the distribution that a kernel wrote to `atoms`."""
    total = 0.0
    for i in range(start, stop):
        for part in range(2):
            total += atoms.mass[i, part] * values[atoms.target[i, part]]
    return total


@kernel
def _assign_mass(
    atoms: Atoms, i: int, retained_mass: float, moved_mass: float, target: int
) -> None:
    atoms.mass[i, 0], atoms.target[i, 0] = retained_mass, atoms.destination[i]
    atoms.mass[i, 1], atoms.target[i, 1] = moved_mass, target


@kernel
def _compute_support_range(
    atoms: Atoms, start: int, stop: int, values: Floats
) -> tuple[float, float]:
    low, high = np.inf, -np.inf
    for i in range(start, stop):
        if atoms.probability[i] > 0:
            low, high = (
                min(low, values[atoms.destination[i]]),
                max(high, values[atoms.destination[i]]),
            )
    return low, high


@kernel
def solve_contamination_worst_case(
    ball: Ball, atoms: Atoms, start: int, stop: int, values: Floats, worst_index: int
) -> None:
    """Move the fraction `ball.radius` of each atom's mass to `worst_index`."""
    for i in range(start, stop):
        mass = atoms.probability[i]
        _assign_mass(atoms, i, (1 - ball.radius) * mass, ball.radius * mass, worst_index)


@kernel
def solve_tv_worst_case(
    ball: Ball, atoms: Atoms, start: int, stop: int, values: Floats, worst_index: int
) -> None:
    """Move the highest-valued outcomes, up to a total mass of `ball.radius`, to `worst_index`."""
    threshold, high = _compute_support_range(atoms, start, stop, values)
    budget = ball.radius
    # Bisect for the minimum value that has a mass of at most `radius` above it.
    while threshold < high:
        middle = (threshold + high) / 2 if (threshold + high) / 2 < high else threshold
        mass_above, next_up, next_down = 0.0, high, threshold
        for i in range(start, stop):
            value = values[atoms.destination[i]]
            if value > middle:
                mass_above, next_up = mass_above + atoms.probability[i], min(next_up, value)
            else:
                next_down = max(next_down, value)
        if mass_above > ball.radius:
            threshold = next_up
        else:
            high, budget = next_down, ball.radius - mass_above
    for i in range(start, stop):
        value, mass, moved_mass = values[atoms.destination[i]], atoms.probability[i], 0.0
        if value > values[worst_index] and value > threshold:
            moved_mass = mass
        elif value > values[worst_index] and value == threshold:
            moved_mass = min(mass, budget)
            budget -= moved_mass
        _assign_mass(atoms, i, mass - moved_mass, moved_mass, worst_index)


@kernel
def solve_kl_worst_case(
    ball: Ball, atoms: Atoms, start: int, stop: int, values: Floats, worst_index: int
) -> None:
    """Write to `atoms` the distribution in the KL `ball` that minimizes the mean of `values`.

    It is proportional to probability * exp(−β * value). A bracketed Newton iteration finds β.
    """
    low, high = _compute_support_range(atoms, start, stop, values)
    mass_at_minimum = 0.0
    for i in range(start, stop):
        _assign_mass(atoms, i, atoms.probability[i], 0.0, atoms.destination[i])
        mass_at_minimum += atoms.probability[i] * (values[atoms.destination[i]] == low)
    if ball.radius == 0 or not low < high:
        return
    total = mass_at_minimum
    if ball.radius >= -math.log(mass_at_minimum):
        for i in range(start, stop):
            atoms.mass[i, 0] *= values[atoms.destination[i]] == low
    else:
        # A distribution on [0, 1] has variance at most 1/4, which bounds the root from below.
        beta = beta_low = math.sqrt(8 * ball.radius)
        beta_high = np.inf
        for _ in range(400):
            total, removed_mass, first_moment, second_moment = 0.0, 0.0, 0.0, 0.0
            for i in range(start, stop):
                x = max(values[atoms.destination[i]] - low, 0.0) / (high - low)
                loss = -math.expm1(-beta * x) if beta * x < 0.5 else 1.0
                factor = 1 - loss if beta * x < 0.5 else math.exp(-beta * x)
                weight = atoms.mass[i, 0] = atoms.probability[i] * factor
                removed_mass += atoms.probability[i] * (loss if beta * x < 0.5 else 1 - factor)
                total, first_moment, second_moment = (
                    total + weight,
                    first_moment + weight * x,
                    second_moment + weight * x * x,
                )
            mean = first_moment / total
            log_total = math.log1p(-removed_mass) if removed_mass < 0.5 else math.log(total)
            excess = -beta * mean - log_total - ball.radius
            # The mean changes by −1/β per unit of divergence, and q must also lie in the ball.
            if abs(excess) <= min(2e-15 * beta, 1e-10) or beta_high - beta_low <= 1e-15 * beta_low:
                break
            beta_low, beta_high = (beta_low, beta) if excess > 0 else (beta, beta_high)
            beta -= excess / (beta * (second_moment / total - mean * mean))
            if not beta_low < beta < min(beta_high, 16 * beta_low):
                beta = math.sqrt(beta_low * min(beta_high, 64 * beta_low))
    for i in range(start, stop):
        atoms.mass[i, 0] /= total


@kernel
def _compute_mass_and_mean(
    atoms: Atoms, start: int, stop: int, values: Floats, origin: float
) -> tuple[float, float]:
    """Return the retained mass of `atoms`, and its mean of `values` relative to `origin`."""
    mass, total = 0.0, 0.0
    for i in range(start, stop):
        mass += atoms.mass[i, 0]
        total += atoms.mass[i, 0] * (values[atoms.destination[i]] - origin)
    return mass, total / mass


@kernel
def solve_chi_square_worst_case(
    ball: Ball, atoms: Atoms, start: int, stop: int, values: Floats, worst_index: int
) -> None:
    """Write to `atoms` the distribution in the χ² `ball` that minimizes the mean of `values`.

    It is proportional to probability * max(η − value, 0). The threshold η is found by solving
    without the sign constraint and dropping the atoms of negative mass.
    """
    low = _compute_support_range(atoms, start, stop, values)[0]
    for i in range(start, stop):
        _assign_mass(atoms, i, atoms.probability[i], 0.0, atoms.destination[i])
    dropped_mass, has_dropped = 0.0, True
    while has_dropped:
        # The mean is stored as `center + mean`, since a steep slope would amplify the rounding
        # error of a single number.
        center = low + _compute_mass_and_mean(atoms, start, stop, values, low)[1]
        (retained_mass, mean), variance = (
            _compute_mass_and_mean(atoms, start, stop, values, center),
            0.0,
        )
        for i in range(start, stop):
            variance += (
                atoms.mass[i, 0]
                * (values[atoms.destination[i]] - center - mean) ** 2
                / retained_mass
            )
        slack = max(ball.radius * retained_mass - dropped_mass, 0.0)
        slope = math.sqrt(slack) / math.sqrt(variance) if variance > 0 else 0.0
        has_dropped = False
        for i in range(start, stop):
            if atoms.mass[i, 0] > 0 and slope * (values[atoms.destination[i]] - center - mean) > 1:
                dropped_mass += atoms.mass[i, 0]
                atoms.mass[i, 0], has_dropped = 0.0, True
    for i in range(start, stop):
        atoms.mass[i, 0] *= (
            1 - slope * (values[atoms.destination[i]] - center - mean)
        ) / retained_mass


@kernel
def _find_best_move(ball: Ball, atoms: Atoms, i: int, values: Floats) -> None:
    """Store in part 1 of atom `i` the move with maximum value decrease per cost, and that rate."""
    cost, source = ball.cost[atoms.destination[i]], atoms.target[i, 0]
    max_rate, target = 0.0, source
    if atoms.probability[i] > 0:
        for candidate in range(len(cost)):
            decrease, extra_cost = (
                values[source] - values[candidate],
                max(cost[candidate] - cost[source], 0.0),
            )
            if decrease > 0 and decrease > max_rate * extra_cost:
                max_rate, target = decrease / extra_cost if extra_cost > 0 else np.inf, candidate
    atoms.mass[i, 1], atoms.target[i, 1] = max_rate, target


@kernel
def solve_wasserstein_worst_case(
    ball: Ball, atoms: Atoms, start: int, stop: int, values: Floats, worst_index: int
) -> None:
    """Write to `atoms` the distribution in the Wasserstein `ball` with minimum mean `values`.

    This is a fractional knapsack problem over the convex hulls of each atom's (cost, value).
    """
    for i in range(start, stop):
        _assign_mass(atoms, i, atoms.probability[i], 0.0, atoms.destination[i])
        _find_best_move(ball, atoms, i, values)
    budget, best_atom, moved_mass = ball.radius, start, 0.0
    while stop > start:
        for i in range(start, stop):
            best_atom = i if atoms.mass[i, 1] > atoms.mass[best_atom, 1] else best_atom
        if atoms.mass[best_atom, 1] == 0:
            break
        cost = ball.cost[atoms.destination[best_atom]]
        extra_cost = max(cost[atoms.target[best_atom, 1]] - cost[atoms.target[best_atom, 0]], 0.0)
        if extra_cost * atoms.probability[best_atom] > budget:
            moved_mass = min(budget / extra_cost, atoms.probability[best_atom])
            break
        budget -= extra_cost * atoms.probability[best_atom]
        atoms.target[best_atom, 0] = atoms.target[best_atom, 1]
        _find_best_move(ball, atoms, best_atom, values)
    for i in range(start, stop):
        atoms.mass[i, 1] = moved_mass if i == best_atom else 0.0
        atoms.mass[i, 0] -= atoms.mass[i, 1]
