"""Train DQN, A2C or PPO on an environment, and return a history like that of an agent."""

import os
import random
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.validation import DEFAULT_GAMMA, validate_choice, validate_integer, validate_range
from sa_rl.envs.adapters.environment import Environment, open_environment
from sa_rl.sb3.environments import has_action_masks, training_env
from sa_rl.sb3.library import import_stable_baselines3
from sa_rl.tracking import tags
from sa_rl.tracking.directories import new_run_directory
from sa_rl.tracking.history import (
    History,
    Row,
    build_history,
    build_log_steps,
    convert_to_rows,
    summarize_errors,
    summarize_values,
    validate_log_at,
)

BASELINES = ("DQN", "A2C", "PPO")

_GLOBAL_RNG_LOCK = threading.Lock()


def baseline_runs(
    algorithm: str,
    env: Any,
    total_timesteps: int,
    *,
    gamma: float = DEFAULT_GAMMA,
    n_runs: int = 1,
    seed: int = 0,
    log_at: ArrayLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    stop: threading.Event | None = None,
    tensorboard_log: str | os.PathLike[str] | None = None,
    **model_kwargs: Any,
) -> list[History]:
    """Train a baseline `n_runs` times in sequence, and return the history of each run.

    Args:
        algorithm: "DQN", "A2C" or "PPO".
        env: Anything that an agent accepts as its environment.
        total_timesteps: The number of steps in each run. Every history ends at this step.
        gamma: The discount factor.
        n_runs: The number of independent runs.
        seed: The seed, which determines every metric except the timings.
        log_at: The steps at which to record metrics. The default is a geometric sequence.
        env_kwargs: `action_mask`, `reset_options`, or arguments of the environment's constructor.
        stop: An event that another thread may set to stop training early.
        tensorboard_log: The parent of one directory for each run, which is written when it ends.
        **model_kwargs: Arguments for the constructor of the Stable-Baselines3 model.

    Returns:
        One history for each run.

    Raises:
        ValueError: If an argument is invalid, or the environment has illegal actions.
        ModuleNotFoundError: If Stable-Baselines3 is not installed.
    """
    total = validate_integer("total_timesteps", total_timesteps)
    steps = build_log_steps(0, total) if log_at is None else validate_log_at(log_at)
    steps = [*(step for step in steps if step < total), total]
    settings = model_kwargs | {"gamma": validate_range("gamma", gamma, 0, 1)}
    entropy = np.random.SeedSequence(validate_integer("seed", seed, 0, 2**128))
    seeds = entropy.generate_state(validate_integer("n_runs", n_runs)).tolist()
    environment = open_environment(env, **(env_kwargs or {}))
    stop = stop or threading.Event()
    histories = []
    for run_seed in seeds:
        run_settings = settings | {"seed": run_seed}
        with _reserve_run_directory(tensorboard_log, algorithm) as directory:
            histories.append(_train_run(algorithm, environment, steps, run_settings, stop))
        _write_history(directory, histories[-1], algorithm, environment, run_settings)
    return histories


def check_baseline(algorithm: str, env: Any, **model_kwargs: Any) -> None:
    """Construct `algorithm` on `env` without training, so that invalid arguments raise early."""
    with _open_model(algorithm, open_environment(env), model_kwargs):
        pass


def train_baseline(
    algorithm: str,
    env: Any,
    total_timesteps: int,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    tensorboard_log: str | os.PathLike[str] | None = None,
    **options: Any,
) -> History:
    """Train a baseline, and return one history with bands over the runs, like an agent's.

    Args:
        algorithm: One of `BASELINES`.
        env: Anything that an agent accepts as its environment.
        total_timesteps: The number of steps in each run.
        env_kwargs: `action_mask`, `reset_options`, or arguments of the environment's constructor.
        tensorboard_log: The parent of the directory `ALGORITHM_N`, to which the history is written
            after training.
        **options: The other arguments of `baseline_runs`.

    Returns:
        The metrics at each logged step, summarized over the runs.

    Raises:
        ValueError: If an argument is invalid, or the environment has illegal actions.
        ModuleNotFoundError: If Stable-Baselines3 is not installed.
    """
    environment = open_environment(env, **(env_kwargs or {}))
    with _reserve_run_directory(tensorboard_log, algorithm) as directory:
        history = summarize_runs(baseline_runs(algorithm, environment, total_timesteps, **options))
    settings = {key: value for key, value in options.items() if key not in ("log_at", "stop")}
    defaults = {"gamma": DEFAULT_GAMMA, "n_runs": 1, "seed": 0}
    _write_history(directory, history, algorithm, environment, defaults | settings)
    return history


def summarize_runs(histories: Sequence[History]) -> History:
    """Summarize `histories` over the runs, at the steps that every run reached."""
    runs = [convert_to_rows(history) for history in histories]
    steps = set(runs[0]).intersection(*runs)
    return build_history({step: _combine_rows([run[step] for run in runs]) for step in steps})


@contextmanager
def _reserve_run_directory(
    parent: str | os.PathLike[str] | None, algorithm: str
) -> Iterator[Path | None]:
    """Create the run directory of `algorithm` before training, so an unwritable `parent` fails."""
    validate_choice("algorithm", algorithm, BASELINES)
    directory = None if parent is None else new_run_directory(parent, algorithm)
    try:
        yield directory
    except BaseException:
        if directory is not None:
            directory.rmdir()
        raise


def _write_history(
    directory: Path | None,
    history: History,
    algorithm: str,
    environment: Environment,
    settings: Mapping[str, Any],
) -> None:
    if directory is None:
        return
    from sa_rl.tracking.run_log import write_run  # TensorBoard is slow to import.

    hparams = {"algorithm": algorithm, "environment": environment.name, **settings}
    title = f"{algorithm} on {environment.name}"
    write_run(directory, history, hparams=hparams, title=title, norm="sup")


def _combine_rows(rows: list[Row]) -> Row:
    summary: Row = {}
    for tag in set().union(*rows):
        values = np.array([row[tag] for row in rows if tag in row])
        if tag == tags.TRUE_ERROR:
            summary |= summarize_errors(tag, values)
        elif tag == tags.RETURN:
            summary |= summarize_values(tag, values)
        elif tag == tags.SECONDS:
            summary[tag] = float(values.sum())
        elif tag == tags.EPISODES:
            summary[tag] = float(values.sum()) / len(rows)
        else:
            summary[tag] = float(values.mean())
    return summary


def _train_run(
    algorithm: str,
    environment: Environment,
    steps: list[int],
    settings: dict[str, Any],
    stop: threading.Event,
) -> History:
    with _open_model(algorithm, environment, settings) as model:
        from stable_baselines3.common.callbacks import ConvertCallback

        from sa_rl.sb3.callback import ExactMetricsCallback, HistoryCallback

        has_model = environment.model is not None
        recorder = ExactMetricsCallback(environment, steps) if has_model else HistoryCallback(steps)
        # Without this, the model completes its rollout and learns from more steps than requested.
        stop_callback = ConvertCallback(
            lambda *_: model.num_timesteps <= steps[-1] and not stop.is_set()
        )
        model.learn(steps[-1], [recorder, stop_callback])
    return build_history(
        {k: row for k, row in convert_to_rows(recorder.history).items() if k <= steps[-1]}
    )


@contextmanager
def _open_model(
    algorithm: str, environment: Environment, settings: dict[str, Any]
) -> Iterator[Any]:
    """Yield a new model of `algorithm` on `environment`, constructed with `settings`.

    The global random number generators are locked while it is in use, and restored afterwards.
    """
    validate_choice("algorithm", algorithm, BASELINES)
    if has_action_masks(environment):
        raise ValueError(
            f"Some actions of {environment.name} are illegal in some states, and DQN, A2C and PPO "
            "take no action masks. Give those actions an outcome, such as a penalty. If step() "
            "already accepts every action, set the environment option action_mask=False."
        )
    library = import_stable_baselines3()
    import torch
    from stable_baselines3.common.logger import HumanOutputFormat, Logger

    settings = {"policy": "MlpPolicy", "device": "cpu"} | settings
    with _GLOBAL_RNG_LOCK, torch.random.fork_rng(devices=[]), ExitStack() as stack:
        thread_count = torch.get_num_threads()
        python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
        torch.set_num_threads(1)  # Makes rounding independent of the number of cores.
        try:
            instance = training_env(environment)
            stack.callback(environment.close_instances, [instance])
            model = getattr(library, algorithm)(env=instance, **settings)
            # The default logger creates a temporary directory and never removes it.
            model.set_logger(Logger(None, [HumanOutputFormat(sys.stdout)] if model.verbose else []))
            yield model
        finally:
            torch.set_num_threads(thread_count)
            random.setstate(python_state)
            np.random.set_state(numpy_state)  # noqa: NPY002
