"""The agent: an algorithm, an environment and the state of many independent runs."""

from __future__ import annotations  # Or `inspect.signature` needs the names imported for typing.

import dataclasses
import os
import threading
import warnings
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.validation import validate_integer
from sa_rl.agents.callbacks import adapt_callbacks
from sa_rl.agents.results import AgentResults
from sa_rl.analysis.certified_stop import (
    CertifiedTarget,
    build_certified_targets,
    warn_of_missed_targets,
)
from sa_rl.envs.adapters.environment import Environment, open_environment
from sa_rl.sa.stepsizes import Stepsize
from sa_rl.training.algorithm import Algorithm
from sa_rl.training.algorithm import Rule as Rule  # Exported by `sa_rl.agents`.
from sa_rl.training.algorithm import Task as Task
from sa_rl.training.config import SETTING_NAMES, AgentConfig, create_config, format_unknown_setting
from sa_rl.training.finite_horizon import warn_of_short_episodes
from sa_rl.training.loop import StopCondition, StopReason
from sa_rl.training.resolution import reopen_environment, resolve_config
from sa_rl.training.runners.base import Runner
from sa_rl.training.runners.dataset import DatasetRunner
from sa_rl.training.runners.environment import create_environment_runner
from sa_rl.training.runners.simulator import get_python_reason
from sa_rl.training.trainer import Trainer

if TYPE_CHECKING:
    from sa_rl.mdp.transitions import Transitions

_MAX_CERTIFICATION_STEPS = 10**10


class Agent(AgentResults):
    """Runs `algorithm` on `env`, in `n_runs` independent runs.

    Args:
        env: A Gymnasium environment, a function that creates one, an id, a `FiniteMDP`, or a
            Gymnasium vector environment.
        algorithm: The algorithm. A named agent takes its algorithm's settings as keywords instead.
        gamma: The discount: by default 0.99, or 1 with `horizon`.
        horizon: The number of steps whose rewards count. `values` and `policy` then have a first
            axis of periods.
        policy: The policy to evaluate: (S, A) probabilities, (S,) actions, or an object with
            `predict`. Uniform by default.
        behavior: The behavior policy: such a policy, `EpsilonGreedy`, `Softmax` or `Optimistic`.
            By default `policy` for on-policy agents, `Optimistic()` for off-policy control on a
            table without a model, and otherwise uniform over the legal actions.
        stepsize: A number, `Polynomial` or `PerVisit`. Each algorithm has its own default.
        features: Makes the agent linear: a dense or sparse matrix with a row for each state or
            pair, a function of the observation, or an object such as `TileCoding`.
        sampling: "trajectory" (the default), or, with a model, "iid" or "synchronous".
        reward_range: The minimum and maximum reward. A certificate without a model requires it.
        value_range: The minimum and maximum discounted return of any trajectory from any state.
            It narrows certificates, allows them at gamma = 1, and can replace `reward_range`.
        continuing: Declares that no episode can terminate, which narrows such a certificate.
        initial: The initial values, or the initial weights of a linear agent.
        polyak: Whether to report the Polyak–Ruppert average of the iterates.
        n_runs: The number of independent runs.
        n_envs: The number of live environments that feed each run, each in a worker process.
        certified_runs: The number of runs that `certify` accepts.
        seed: Makes the results bitwise reproducible. By default it is drawn, as `agent.seed`.
        action_mask: True or False to use or ignore the environment's masks, or the masks: an (S, A)
            array or a function of the observation.
        reset_options: The `options` of every call of the environment's `reset`.
        tensorboard_log: The directory in which to create a TensorBoard run.
        name: The name in logs and reports.
        threads: The maximum number of threads; by default one for each core.

    Raises:
        TypeError: If a keyword is unknown, or a setting has the wrong type.
        ValueError: If a setting is out of range, or does not fit the algorithm or the environment.
    """

    algorithm_type: ClassVar[type[Algorithm] | None] = None

    def __init__(
        self,
        env: Any,
        algorithm: Algorithm | None = None,
        *,
        gamma: float | None = None,
        horizon: int | None = None,
        policy: Any = None,
        behavior: Any = None,
        stepsize: float | Stepsize | None = None,
        features: Any = None,
        sampling: str | None = None,
        reward_range: tuple[float, float] | None = None,
        value_range: tuple[float, float] | None = None,
        continuing: bool = False,
        initial: ArrayLike = 0.0,
        polyak: bool = False,
        n_runs: int = 1,
        n_envs: int = 1,
        certified_runs: int = 1,
        seed: int | None = None,
        action_mask: Any = None,
        reset_options: dict[str, Any] | None = None,
        tensorboard_log: str | os.PathLike[str] | None = None,
        name: str | None = None,
        threads: int | None = None,
        **settings: Any,
    ) -> None:
        arguments = locals()
        algorithm = self._create_algorithm(algorithm, settings)
        name = name or type(algorithm if type(self) is Agent else self).__name__
        config = create_config(name, algorithm, **{key: arguments[key] for key in SETTING_NAMES})
        environment = open_environment(
            env, action_mask=config.action_mask, reset_options=config.reset_options
        )
        self._initialize_components(config, environment, threads)
        warn_of_short_episodes(environment, config.horizon)
        if environment.has_unused_table:
            warnings.warn(
                f"{environment.name} is stepped live, about a thousand times slower than its model "
                f"could be sampled, because {environment.live_reason}.",
                stacklevel=2,
            )
        if reason := get_python_reason(self.resolved):
            message = f"{environment.name} is stepped in Python, which is slow, because {reason}."
            warnings.warn(message, stacklevel=2)

    @classmethod
    def from_config(
        cls, config: AgentConfig, environment: Environment, threads: int | None = None
    ) -> Self:
        """Create an untrained agent from the results of `create_config` and `open_environment`."""
        agent = cls.__new__(cls)  # Subclasses have other constructor signatures.
        agent._initialize_components(config, environment, threads)
        return agent

    def _initialize_components(
        self, config: AgentConfig, environment: Environment, threads: int | None
    ) -> None:
        """Build the components from `config` and `environment`, also when copying or loading."""
        self.threads = None if threads is None else validate_integer("threads", threads)
        AgentResults.__init__(self, resolve_config(config, environment))
        self._runner: Runner | None = None
        self._trainer = Trainer(self.resolved, self.run_state, self.monitor)

    @classmethod
    def _create_algorithm(cls, algorithm: Any, settings: dict[str, Any]) -> Algorithm:
        algorithm_type = cls.algorithm_type if algorithm is None else None
        keys = [each.name for each in dataclasses.fields(algorithm_type)] if algorithm_type else []
        for key in settings.keys() - keys:
            valid_keys = [*keys, *SETTING_NAMES, "name", "threads"]
            raise TypeError(format_unknown_setting(cls.__name__, key, valid_keys))
        algorithm = algorithm_type(**settings) if algorithm_type else algorithm
        if not isinstance(algorithm, cls.algorithm_type or Algorithm):
            expected = "keywords" if cls.algorithm_type else "an instance of an Algorithm"
            raise TypeError(f"After env, {cls.__name__} takes {expected}, got {algorithm!r}.")
        return algorithm

    def variant(self, **changes: Any) -> Self:
        """Create an untrained agent with this agent's environment and settings.

        Args:
            **changes: New values of settings, `name` or `threads`. If they include `initial` but
                not `seed`, the seed is derived from this agent's.

        Returns:
            The new agent.

        Raises:
            TypeError: If a keyword is not a setting.
            ValueError: If a new value is invalid.
        """
        threads = changes.pop("threads", self.threads)
        config = self.config.create_variant(changes)
        environment = reopen_environment(self.resolved.opened_environment, config, changes)
        agent = self.from_config(config, environment, threads)
        agent.run_state.dataset.labels = self.run_state.dataset.labels
        return agent

    def learn(
        self,
        total_timesteps: int | None = None,
        callback: Any = None,
        *,
        episodes: int | None = None,
        until_certified: float | None = None,
        until_suboptimality: float | None = None,
        delta: float = 0.05,
        log_at: ArrayLike | None = None,
        progress_bar: bool | None = None,
        stop: threading.Event | None = None,
    ) -> Self:
        """Continue learning in every run, until the first stopping criterion holds.

        Args:
            total_timesteps: The number of further steps in each run.
            callback: A function of the agent, which is called at each logged step and returns
                False to stop learning; a Stable-Baselines3 callback; or a list of those.
            episodes: The number of further episodes in each run.
            until_certified: Stop once `certify(delta).error` is at most this.
            until_suboptimality: Stop once `certify_policy(delta).suboptimality_bound` is at most
                this. The guarantee is for the policy in that certificate.
            delta: The failure probability for those two criteria.
            log_at: The step counts at which to log, in place of a geometric sequence.
            progress_bar: Whether to show a progress bar. By default it is shown on a terminal.
            stop: Another thread may set this event to stop learning.

        Returns:
            The agent.

        Raises:
            ValueError: If there is no attainable stopping criterion, or the values are infinite.
            DivergenceError: If a run diverges.
            RuntimeError: If the agent is already learning.
        """
        targets = build_certified_targets(
            self.analysis, until_certified, until_suboptimality, delta, total_timesteps is not None
        )
        condition = self._build_stop_condition(total_timesteps, episodes, targets)
        condition = dataclasses.replace(condition, stop_event=stop)
        callbacks, trainer = adapt_callbacks(self, callback), self._trainer
        with trainer.lock_state():
            trainer.validate_online_learning(is_new_runner=self._runner is None)
            self._runner, start_step = self._runner or self._create_runner(), self.num_timesteps
            self.run_state.start_online_learning(episodes, condition.step_count)
            reason = trainer.run_until(
                self._runner, condition, callbacks, log_at, progress_bar, self.threads
            )
        trainer.validate_learned_values(start_step)
        if reason is not StopReason.TARGET_REACHED:
            warn_of_missed_targets(targets, self.num_timesteps)
        return self

    def _build_stop_condition(
        self, steps: int | None, episodes: int | None, targets: list[CertifiedTarget]
    ) -> StopCondition:
        if steps is None and episodes is None and not targets:
            raise ValueError(
                "learn() requires total_timesteps, episodes, until_certified or "
                "until_suboptimality."
            )
        steps = None if steps is None else validate_integer("total_timesteps", steps, 0)
        condition = StopCondition(steps)
        if episodes is not None:
            validate_integer("episodes", episodes, 0)
            self._trainer.validate_episode_limit(has_step_limit=steps is not None)
            condition = StopCondition(steps, self.run_state.is_episode_limit_reached)
        if not targets:
            return condition
        return dataclasses.replace(
            condition,
            step_count=_MAX_CERTIFICATION_STEPS if steps is None else steps,
            is_target_reached=lambda: any(target.is_reached() for target in targets),
        )

    def _create_runner(self) -> Runner:
        return create_environment_runner(self.resolved, self.run_state)

    def learn_from(
        self,
        transitions: Transitions,
        callback: Any = None,
        *,
        epochs: int | None = None,
        accumulate: bool = False,
        log_at: ArrayLike | None = None,
        progress_bar: bool | None = None,
    ) -> Self:
        """Learn the values that the recorded `transitions` imply.

        Args:
            transitions: The dataset.
            callback: As in `learn`.
            epochs: Apply the agent's update to the rows, in order, exactly this many times. By
                default one pass is made, and the values are then iterated to convergence.
            accumulate: Declares that no row was in an earlier dataset, so that the values and the
                certificate use those datasets too. By default this one replaces them.
            log_at: As in `learn`.
            progress_bar: As in `learn`.

        Returns:
            The agent.

        Raises:
            ValueError: If the rows do not fit the environment or the agent.
        """
        self.run_state.check_divergence()
        runner = DatasetRunner(self.resolved, self.run_state, transitions, epochs, accumulate)
        condition, callbacks = StopCondition(runner.step_count), adapt_callbacks(self, callback)
        with self._trainer.lock_state():
            self._close_runner()
            with self.run_state.read_dataset():
                self._trainer.run_until(
                    runner, condition, callbacks, log_at, progress_bar, self.threads
                )
        return self

    def close(self) -> None:
        """Close the environment instances that the agent created, so that wrappers flush.

        An instance that the caller passed stays open. The agent remains usable: a later call of
        `learn` creates new instances, and starts a new episode.

        Raises:
            RuntimeError: If the agent is learning.
        """
        with self._trainer.lock_state():
            if self._runner is not None and self.environment.is_live and self.num_timesteps:
                self.run_state.validity.record_restart()
            self._close_runner()

    def _close_runner(self) -> None:
        runner, self._runner = self._runner, None
        if runner is not None:
            runner.close()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings, the run state and the history to a file, atomically.

        Args:
            path: The file. ".npz" is appended if it has no suffix.

        Raises:
            OSError: If the file cannot be written.
        """
        from sa_rl.agents.serialization.agent_file import save_agent

        save_agent(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], env: Any = None, **supplied: Any) -> Self:
        """Load a saved agent. No code in the file is run.

        Args:
            path: The file that `save` wrote.
            env: The environment. Required unless it was a registered id or a `FiniteMDP`.
            **supplied: Optionally `tensorboard_log` and `threads`. Also the code that a file
                cannot hold: a custom `algorithm`, and on a `Box` a function that was passed as
                `features`, `policy` or `behavior`.

        Returns:
            The agent, in the state in which it was saved.

        Raises:
            ValueError: If the file is damaged, holds another class of agent, or does not fit `env`.
        """
        from sa_rl.agents.serialization.agent_file import load_agent

        return load_agent(cls, path, env, supplied)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def __setattr__(self, name: str, value: Any) -> None:
        if "_trainer" in vars(self) and name in self.config.setting_names:
            attribute = "weights" if self.task.linear else "values"
            raise AttributeError(
                f"{name} cannot be assigned after construction. agent.variant({name}=..., "
                f"initial=agent.{attribute}) creates an agent that starts from this one's estimate."
            )
        super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """Support `pickle` and `copy`, which include the environment and any custom code."""
        from sa_rl.agents.serialization.snapshot import export_state, tabulate_config

        arguments = tabulate_config(self.resolved), self.environment, self.threads
        return self.from_config, arguments, export_state(self)

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, np.ndarray]]) -> None:
        from sa_rl.agents.serialization.snapshot import restore_state

        restore_state(self, *state)
