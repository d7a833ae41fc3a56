"""How fast two runs on the same samples approach each other under a one-step target (Lemma 9)."""

import math

from sa_rl.bounds.instance.problem import Problem


def compute_coupling_factor(problem: Problem, first_step: float, step: float) -> float:
    """Bound the sup-norm distance of two runs at `step`, relative to that at `first_step`.

    Args:
        problem: The constants of a method with a `Switching`.
        first_step: A step for which `problem.allows_step` holds.
        step: A later step.
    """
    factor = 1.0
    while first_step < step:
        end_step = max(2 * first_step, 32.0)
        duration = problem.schedule.compute_time(min(step, end_step))
        duration -= problem.schedule.compute_time(first_step)
        overshoot, rate = _compute_epoch_decay(problem, first_step, end_step)
        factor *= min(overshoot * math.exp(-rate * duration), 1.0)
        first_step = end_step
    return factor


def _compute_epoch_decay(
    problem: Problem, first_step: float, end_step: float
) -> tuple[float, float]:
    """Return C and λ such that two runs' distance decays as C·exp(−λt) in the time t.

    The constants hold from `first_step` to `end_step`.
    """
    schedule, mixing = problem.schedule, problem.linearization.mixing
    assert problem.linearization.switching is not None
    gamma, period = problem.linearization.switching.discount, problem.sync_period
    bounds, iota = schedule.get_bounds(first_step), problem.window_iota + math.log(end_step)
    burst = bounds.reference * float((schedule.gains * mixing.count_oscillations).max())
    slack = min(math.sqrt(burst * iota), 0.5)
    round_weight = period * (1 + bounds.deviation) * bounds.reference * problem.response.reach
    visit_rate = float((schedule.gains * mixing.entry_frequencies).min()) * (1 - slack)
    visit_rate *= max(1 - bounds.deviation, 0.0) * max(1 - round_weight / 2, 0.0)
    deficit = burst * (1 + iota / slack) + (2 * period + 1) * bounds.reference * visit_rate
    overshoot = 1 / (gamma + (1 - gamma) * max(math.exp(-deficit), 1e-300))
    return overshoot, visit_rate * (1 - gamma) * math.exp(-deficit) * overshoot
