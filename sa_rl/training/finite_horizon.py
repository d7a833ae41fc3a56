"""Raise a model's time limit to the agent's horizon, so that every period is sampled."""

import warnings
from dataclasses import replace

from sa_rl.envs.adapters.environment import Environment
from sa_rl.training.algorithm import Task


def extend_time_limit(tasks: list[Task]) -> list[Task]:
    """Return `tasks` on a model whose time limit, if it has one, is at least their horizon."""
    model, horizon = tasks[0].model, tasks[0].horizon
    if model is None or horizon is None or (model.time_limit or horizon) >= horizon:
        return tasks
    extended_model = replace(model, time_limit=horizon)
    extended_tasks = {task: replace(task, model=extended_model) for task in dict.fromkeys(tasks)}
    return [extended_tasks[task] for task in tasks]


def warn_of_short_episodes(environment: Environment, horizon: int | None) -> None:
    """Warn if the time limit of a live environment may hide states that `horizon` steps reach."""
    if horizon is None or not environment.is_live:
        return
    time_limit = environment.time_limit
    if time_limit is not None and time_limit < horizon:
        warnings.warn(
            f"{environment.name} truncates episodes after {time_limit:,} steps, got "
            f"horizon={horizon}. The values cover all {horizon:,} periods, but are wrong if a "
            "state can be reached only after the time limit, because it is never sampled. Raise "
            "max_episode_steps to the horizon.",
            stacklevel=3,
        )
