"""`estimate_policy_value`: the value of a policy, from a dataset or from an environment."""

from typing import Any

from sa_rl._util.validation import DEFAULT_GAMMA, validate_integer
from sa_rl.envs.adapters.environment import open_environment
from sa_rl.offline.assessment import Objective, assess_policies
from sa_rl.offline.dataset import index_dataset, is_dataset
from sa_rl.offline.result import PolicyValueEstimate
from sa_rl.offline.rollouts import estimate_from_rollouts

_DEFAULT_TOTAL_TIMESTEPS = 100_000


def estimate_policy_value(
    source: Any,
    policy: Any,
    *,
    baseline: Any = None,
    gamma: float | None = None,
    value_range: tuple[float, float] | None = None,
    reward_range: tuple[float, float] | None = None,
    delta: float = 0.05,
    start: Any = None,
    total_timesteps: int | None = None,
    horizon: int | None = None,
    seed: int | None = 0,
    **env_options: Any,
) -> PolicyValueEstimate:
    """Estimate the expected discounted return of a policy from the start distribution.

    As in `evaluate`, only termination ends a return. A truncated episode would have continued.

    Args:
        source: A `Transitions`, a DataFrame, or anything that an agent accepts as its environment.
        policy: A policy that was not fitted to these data: an (S, A) array of probabilities, an
            (S,) array of actions, a function of the state, an agent or a solution. With a dataset
            it may also be a dict, a DataFrame, a `PolicyTable` or the path of a CSV file.
        baseline: A second policy. The result is then the value of `policy` minus its value.
        gamma: The discount, in [0, 1]. The default is 0.99, or 1 with a `horizon`.
        value_range: The bounds on the discounted return of every trajectory from every state. The
            proven bounds are infinite without this or `reward_range`.
        reward_range: The bounds on every reward. The default is that of an environment's model.
        delta: The failure probability of the bounds, and one minus the interval's coverage.
        start: For a dataset, the start distribution: a state, a dict of probabilities or an array.
            The default is the distribution of the first states of the episodes.
        total_timesteps: For an environment, the maximum number of steps of both policies together.
            The default is 100,000.
        horizon: For an environment, the number of steps whose rewards are summed.
        seed: The seed of the rollouts. The policy and the baseline get the same episode seeds.
        **env_options: `action_mask`, `reset_options`, and arguments for the constructor.

    Returns:
        The estimate, an approximate interval and proven bounds. Print it for a summary.

    Raises:
        TypeError: If a policy has an unsupported type, or an argument does not apply to `source`.
        ValueError: If a policy does not fit the data, or the data contradict a declared range.
    """
    if policy is None:
        raise TypeError("policy must be an array, a function, a table or an agent, got None.")
    if gamma is None:
        gamma = DEFAULT_GAMMA if horizon is None else 1.0
    policies = {"policy": policy} | ({} if baseline is None else {"baseline": baseline})
    if is_dataset(source):
        options = {"total_timesteps": total_timesteps, "horizon": horizon, **env_options}
        if names := [name for name, option in options.items() if option is not None]:
            raise TypeError(f"estimate_policy_value does not take {names[0]}= with a dataset.")
        dataset, tables = index_dataset(source, **policies)
        start = None if start is None else dataset.read_start(start)
        objective = Objective(gamma, value_range, reward_range, start, delta)
        objective.validate_dataset(dataset)
        return assess_policies(dataset, tables, objective)
    if start is not None:
        raise TypeError("start= applies to a dataset. For an environment, pass reset_options=.")
    objective = Objective(gamma, value_range, reward_range, None, delta)
    if total_timesteps is None:
        total_timesteps = _DEFAULT_TOTAL_TIMESTEPS
    return estimate_from_rollouts(
        open_environment(source, **env_options),
        policies,
        objective,
        validate_integer("total_timesteps", total_timesteps),
        None if horizon is None else validate_integer("horizon", horizon),
        seed,
    )
