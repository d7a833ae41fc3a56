"""Restart episodes where the behavior policy would otherwise leave some states permanently."""

import math
from dataclasses import replace

from sa_rl.envs.adapters.environment import Environment
from sa_rl.envs.adapters.vector import VectorEnvView
from sa_rl.mdp.chain import SamplingChain
from sa_rl.mdp.chain.restart_limit import choose_restart_limit
from sa_rl.mdp.policies import Optimistic
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.training.algorithm import Algorithm, Task
from sa_rl.training.config import AgentConfig

_HORIZONS_PER_EPISODE = 20
_STEPS_PER_STATE = 2


def add_restart_limit(
    config: AgentConfig, environment: Environment, tasks: list[Task]
) -> tuple[list[Task], int | None]:
    """Return `tasks` with a time limit on their model, and that limit; or `tasks` and None."""
    model, limit, distinct_tasks = tasks[0].model, config.restart_limit, list(dict.fromkeys(tasks))
    if limit == "auto" and isinstance(tasks[0].exploration, Optimistic):
        limit = _derive_exploration_limit(config, tasks[0]) or limit
    if model is None:
        can_restart = not (environment.time_limit or isinstance(environment.source, VectorEnvView))
        return tasks, limit if can_restart and limit != "auto" else None
    if model.time_limit is not None or config.sampling == SamplingMode.SYNCHRONOUS:
        return tasks, None
    if limit == "auto":
        limit = _derive_restart_limit(config.algorithm, distinct_tasks)
    if limit is None:
        return tasks, None
    limited_model = replace(model, time_limit=limit)
    limited_tasks = {task: replace(task, model=limited_model) for task in distinct_tasks}
    return [limited_tasks[task] for task in tasks], limited_model.time_limit


def _derive_exploration_limit(config: AgentConfig, task: Task) -> int | None:
    """Return an episode step limit that covers the effective horizon and reaches every state.

    A good policy can leave the start states permanently, although they determine its value.
    """
    horizon = min(config.horizon or math.inf, 1 / (1 - task.gamma) if task.gamma < 1 else math.inf)
    if horizon == math.inf:
        return None
    return max(round(_HORIZONS_PER_EPISODE * horizon), _STEPS_PER_STATE * task.n_states)


def _derive_restart_limit(algorithm: Algorithm, tasks: list[Task]) -> int | None:
    task = tasks[0]
    if not algorithm.discounted and task.linear:
        return None  # With features, only the stationary distribution gives an unbiased gain.
    # The tasks are copied so that they do not retain the transition matrices of their chains.
    chains = [replace(each).chain for each in tasks]
    limit = choose_restart_limit(chains, task.gamma if task.linear and task.gamma < 1 else 0.0)
    if limit is not None and not algorithm.discounted and task.policy is None:
        _validate_constant_gain(task.chain)
    return limit


def _validate_constant_gain(chain: SamplingChain) -> None:
    """Raise ValueError if the optimal gain depends on the state: relative values would diverge."""
    from sa_rl.mdp.average import solve_average
    from sa_rl.mdp.solvers.undiscounted import find_end_components

    transient_pairs = chain.mdp.legal & ~chain.visited_states[:, None]
    if find_end_components(chain.mdp.continuation, transient_pairs).any():
        solve_average(chain.mdp)
