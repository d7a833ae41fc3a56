"""The mean-square bound for the average of N agents.

docs/theory/federated.md gives the statement and the proof.
"""

import math

import numpy as np

from sa_rl._util.types import Floats
from sa_rl.bounds.blocks import build_blocks, split_update_counts
from sa_rl.bounds.mean_square.forms import (
    UpdateMoments,
    compute_variance_form,
    get_variance,
    stack_geometries,
)
from sa_rl.bounds.mean_square.recursion import solve_mean_square_recursion
from sa_rl.sa.lyapunov import select_geometries
from sa_rl.sa.norms import QuadraticNorm
from sa_rl.sa.operator import Drift, Federation
from sa_rl.sa.stepsizes import Stepsize

# The proof weights an update at distance W by ω^W, where ω = 1 + 1/(4W). This bounds ω^W.
_MAX_WINDOW_WEIGHT = math.exp(0.25)


def compute_staleness(federation: Federation, lag: int) -> int:
    """Return the maximum number of updates since the last average of `federation`, given `lag`."""
    return federation.sync_every - 1 + lag


def compute_federated_distance(
    federation: Federation,
    drift: Drift,
    dimension: int,
    lag: int,
    stepsize: Stepsize,
    updates: Floats,
    initial_distance: float,
) -> Floats:
    """Bound the root mean square of ‖e‖ for the average, after `updates` updates of each agent."""
    variance, lipschitz, agent_count = get_variance(drift), drift.lipschitz, federation.n_agents
    sigma, nu = variance.noise, variance.poisson_noise
    window = compute_staleness(federation, lag)
    slack = 1 - 9 * float(stepsize(0)) * lipschitz * window
    if slack <= 0 or not math.isfinite(sigma + nu):
        return np.full(updates.shape, np.inf)
    completed_updates, uncertain_updates = split_update_counts(updates, lag)
    blocks = build_blocks(stepsize, completed_updates)
    functions = select_geometries(drift, dimension, agent_count)

    martingale_norm = _compute_martingale_norm(federation, drift)
    if isinstance(drift.norm, QuadraticNorm):
        noise = smooth_noise = np.array(martingale_norm / math.sqrt(agent_count))
    else:
        p = stack_geometries(functions)[4]
        smooth_noise = martingale_norm * np.sqrt(np.minimum((p - 1) / agent_count, 1.0))
        noise = np.minimum(smooth_noise * dimension ** (1 / p), martingale_norm)

    # An agent's distance from the average is at most spread_scale·(spread_slope·ȳ + spread_offset),
    # where ȳ ≤ y + αν.
    spread_scale = (1 - 1 / agent_count) * stepsize(np.maximum(blocks.first_index - window, 0.0))
    update_count, excess = 2 * window + lag, _MAX_WINDOW_WEIGHT * (1 - slack) / slack
    accumulated_noise = update_count * sigma
    if not lag:
        accumulated_noise = min(
            accumulated_noise, 2 * _compute_round_noise(federation, drift, dimension)
        )
    spread_slope, spread_offset = (
        update_count * lipschitz * (1 + excess),
        update_count * excess * sigma + accumulated_noise,
    )
    shift = blocks.stepsize * nu
    bias_growth = lipschitz * spread_scale * spread_slope
    bias = (
        lipschitz * (spread_scale * (spread_slope * shift + spread_offset) + shift)
        + blocks.decay * nu
    )
    moments = UpdateMoments(
        lipschitz=lipschitz + bias_growth,
        noise=noise + bias,
        smooth_noise=smooth_noise + bias,
        poisson_lipschitz=variance.poisson_lipschitz,
        poisson_noise=0.0,
        bias_growth=bias_growth,
        bias=bias,
    )
    edge_distances = np.full(len(blocks.first_index) + 1, np.inf)
    edge_distances[0] = initial_distance + shift[0]
    form = compute_variance_form(functions, blocks, moments)
    distance = (
        np.sqrt(solve_mean_square_recursion(functions, blocks, form, edge_distances))
        + stepsize(completed_updates) * nu
    )
    lag_stepsize = uncertain_updates * stepsize(completed_updates) * _MAX_WINDOW_WEIGHT / slack
    return distance * (1 + lag_stepsize * lipschitz) + lag_stepsize * sigma


def _compute_martingale_norm(federation: Federation, drift: Drift) -> float:
    """Bound the root mean square of the martingale part of one agent's G(x*, Y)."""
    variance = get_variance(drift)
    if isinstance(drift.norm, QuadraticNorm):
        return variance.noise + variance.poisson_noise
    return variance.noise + 2 * variance.poisson_noise + federation.disagreement


def _compute_round_noise(federation: Federation, drift: Drift, dimension: int) -> float:
    """Bound the root mean square of the sum of one agent's G(x*, Y) between two averages."""
    if isinstance(drift.norm, QuadraticNorm):
        type_constant, norm_factor = 1.0, math.sqrt(abs(drift.norm.matrix).sum())
    else:
        p = max(2.0, 2 * math.log(dimension))
        type_constant, norm_factor = (p - 1) * dimension ** (2 / p), 1.0
    steps = federation.sync_every - 1
    martingale_term = math.sqrt(type_constant * steps) * _compute_martingale_norm(federation, drift)
    return (
        martingale_term
        + 2 * get_variance(drift).poisson_noise
        + steps * norm_factor * federation.disagreement
    )
