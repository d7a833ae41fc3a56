"""The tags under which metrics are logged, and their descriptions for TensorBoard."""

from sa_rl.bounds.best import BEST
from sa_rl.bounds.registry import BOUNDS

STEP = "step"
LOW, HIGH = "_low", "_high"
"""Suffixes for the edges of a band over runs."""

ERROR = "error/fixed_point"
TRUE_ERROR = "error/true"
BIAS = "error/bias"
VALUE_CHANGE = "error/value_change"
RESIDUAL = "error/residual"
BOUND = "bound/"
BEST_BOUND = BOUND + BEST
INFORMATIVE = "informative/"
"""The prefix of a column that is 1 where the bound of the same name is informative, else 0."""

FORECAST = "forecast/error"
CERTIFICATE = "certificate/error"
POLICY_LOSS = "certificate/policy_loss"
OPTIMAL_STATES = "certificate/optimal_states"
COVERED_STATES = "certificate/covered_states"
OPERATOR = "operator/"
RETURN = "policy/return"
OPTIMAL_RETURN = "policy/optimal_return"
EPISODE_RETURN = "rollout/ep_rew_mean"  # Stable-Baselines3's name, so that its runs share the chart
EPISODES = "rollout/episodes"
SECONDS = "time/train_seconds"
SPEED = "time/steps_per_second"

LOG10 = "log10/"
"""The prefix under which event files repeat errors and bounds as logarithms, for one chart."""

MAX_SCALAR = 3.4028234663852886e38
"""The largest 32-bit float. Event files omit values of greater magnitude."""

DELTA = 0.05
"""The failure probability of the logged high-probability bounds and certificates."""

_CONFIDENCE = f"with probability {1 - DELTA:.0%}"

DESCRIPTIONS = {
    ERROR: "Measured distance to the method's fixed point: root mean square over runs.",
    TRUE_ERROR: "Measured distance to the true values: root mean square over runs.",
    BIAS: "Distance from the method's fixed point to the true values.",
    VALUE_CHANGE: "Largest change of the first run's values since the previous logged step.",
    **{
        BOUND + name: f"Upper bound on one run's distance to the fixed point, {_CONFIDENCE}."
        if spec.is_high_probability
        else f"Upper bound on {ERROR}."
        for name, spec in BOUNDS.items()
    },
    BEST_BOUND: f"Smallest proven bound on one run's distance to the fixed point, {_CONFIDENCE}.",
    **{
        INFORMATIVE + name: f"1 where {BOUND + name} is below the initial and the worst-case error."
        for name in (*BOUNDS, BEST)
    },
    FORECAST: f"An estimate of {ERROR}, made without training. Not a guarantee.",
    CERTIFICATE: (
        f"Upper bound on the first run's distance to the true values, {_CONFIDENCE}. "
        f"It covers {COVERED_STATES} states."
    ),
    POLICY_LOSS: (
        f"Upper bound on the value lost by the first run's greedy policy, {_CONFIDENCE}. "
        f"It covers {COVERED_STATES} states."
    ),
    COVERED_STATES: (
        "Number of states that the certificate covers: every reachable state with a model, else "
        "only those acted in."
    ),
    OPTIMAL_STATES: "Number of states in which an action is proven optimal.",
    RETURN: "Exact expected discounted return of the agent's policy, from the start states.",
    OPTIMAL_RETURN: "Exact expected discounted return of an optimal policy.",
    EPISODE_RETURN: "Mean undiscounted return of the episodes ended since the last logged step.",
    EPISODES: "Training episodes ended so far, per run.",
    SECONDS: "Wall-clock time spent training, without the time spent measuring.",
    SPEED: "Steps per second over all runs, since the previous logged step.",
}


def get_informative_tag(tag: str) -> str | None:
    """Return the tag that marks where the bound `tag` is informative, or None for another tag."""
    return INFORMATIVE + tag.removeprefix(BOUND) if tag.startswith(BOUND) else None


def is_error_scale(tag: str) -> bool:
    """Return whether `tag` is an error or an error bound, which is plotted on a log axis."""
    return tag in (FORECAST, CERTIFICATE) or tag.startswith(("error/", BOUND))
