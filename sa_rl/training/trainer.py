"""Train the runs of an agent: the driver loop, with adjustments, monitoring and callbacks."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from sa_rl.engine.loop.chunking import ChunkSizer
from sa_rl.engine.loop.learners import DivergenceError
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.training.adjustments import advance_with_adjustments, find_next_grid_step
from sa_rl.training.loop import LoopObserver, StopCondition, StopReason, run_loop
from sa_rl.training.resolution import ResolvedConfig
from sa_rl.training.run_state import RunState, SampleOrigin
from sa_rl.training.runners.base import Runner
from sa_rl.training.tasks import create_coverage_error


class TrainingMonitor(Protocol):
    """What the trainer requires of a monitor."""

    def schedule_steps(self, start: int, end: int | None, log_at: ArrayLike | None) -> list[int]:
        """Return the step counts after `start` at which to call `record_step`."""

    def start_training(self) -> None:
        """Open the logs and start the training clock, before the first step of `run_until`."""

    def record_step(self) -> None:
        """Record the metrics at the current step count."""

    def add_note(self, text: str) -> None:
        """Add `text` to the report."""

    def finish_training(self) -> None:
        """Stop the training clock and flush the logs, even if training raised an exception."""


class Callback:
    """A user's callback, as the trainer calls it."""

    def start_training(self, step_count: int | None) -> None:
        """Prepare for `step_count` further steps; None if that number is not known in advance."""

    def get_next_step(self, now: int) -> int | None:
        """Return the first step count after `now` at which training must pause, or None."""
        return None

    def on_pause(self, is_logged: bool) -> bool:
        """Run between chunks; `is_logged` marks a logged step. Return False to stop training."""
        return True

    def finish_training(self) -> None:
        """Notify the callback that training ended without an exception."""


class _LogObserver(LoopObserver):
    def __init__(self, monitor: TrainingMonitor, log_steps: list[int]) -> None:
        self._monitor, self._steps = monitor, iter(log_steps)
        self._next_step = next(self._steps, None)
        self.is_logged = False

    def get_next_step(self, now: int) -> int | None:
        return self._next_step

    def on_pause(self, now: int) -> bool:
        self.is_logged = self._next_step is not None and now >= self._next_step
        if self.is_logged:
            self._monitor.record_step()
            self._next_step = next(self._steps, None)
        return True


class _CallbackObserver(LoopObserver):
    def __init__(self, callbacks: Sequence[Callback], log: _LogObserver) -> None:
        self._callbacks, self._log = callbacks, log

    def get_next_step(self, now: int) -> int | None:
        steps = (callback.get_next_step(now) for callback in self._callbacks)
        return min((step for step in steps if step is not None), default=None)

    def on_pause(self, now: int) -> bool:
        # Every callback runs, even after an earlier one has returned False.
        results = [callback.on_pause(self._log.is_logged) for callback in self._callbacks]
        return all(results)


class Trainer:
    """Advances a run state through a runner, and records what invalidates its bounds."""

    def __init__(
        self, resolved: ResolvedConfig, run_state: RunState, monitor: TrainingMonitor
    ) -> None:
        self._resolved, self._state, self._monitor = resolved, run_state, monitor
        self._chunk_sizers: dict[type, ChunkSizer] = {}
        self._lock = threading.Lock()

    @contextmanager
    def lock_state(self) -> Iterator[None]:
        """Hold exclusive access to the run state, or raise RuntimeError if another call has it."""
        if not self._lock.acquire(blocking=False):
            raise RuntimeError(
                f"{self._resolved.config.name} is already learning, in another thread or in the "
                "call that runs this callback. Wait for that call, or use one agent per thread."
            )
        try:
            yield
        finally:
            self._lock.release()

    def validate_episode_limit(self, has_step_limit: bool) -> None:
        """Raise ValueError if there are no episodes, or if one might make `learn` run forever."""
        config, task = self._resolved.config, self._resolved.tasks[0]
        if config.sampling != SamplingMode.TRAJECTORY or config.federation.n_agents > 1:
            raise ValueError(
                f'episodes= requires one agent with sampling="trajectory", got sampling='
                f'"{config.sampling}" and n_agents={config.federation.n_agents}. Use '
                "total_timesteps."
            )
        if has_step_limit or task.model is None or task.model.time_limit is not None:
            return
        from sa_rl.mdp.planning import evaluate

        unit_reward_model = replace(task.model, reward=np.ones_like(task.model.reward))
        if evaluate(unit_reward_model, task.chain.behavior, 1.0).start_value == np.inf:
            raise ValueError(
                f"An episode of {self._resolved.environment.name} might never end under this "
                "behavior. Pass total_timesteps, or give the environment a time limit."
            )

    def validate_online_learning(self, is_new_runner: bool) -> None:
        """Raise an exception if the runs cannot learn online, as when a pair is not covered."""
        resolved = self._resolved
        self._state.check_divergence()
        if resolved.uncovered_pair is not None:
            raise create_coverage_error(resolved.uncovered_pair)
        resolved.environment.validate_table_unchanged()
        if is_new_runner and resolved.config.has_unbounded_sum:
            from sa_rl.training.undiscounted import validate_model_values

            validate_model_values(resolved)

    def validate_learned_values(self, start_step: int) -> None:
        """Raise ValueError if the samples imply infinite values, checking once per grid point."""
        has_passed_grid_point = self._state.step_count >= find_next_grid_step(start_step)
        if self._resolved.config.has_unbounded_sum and has_passed_grid_point:
            from sa_rl.training.undiscounted import validate_observed_values

            validate_observed_values(self._resolved, self._state.counts)

    def run_until(
        self,
        runner: Runner,
        condition: StopCondition,
        callbacks: Sequence[Callback] = (),
        log_at: ArrayLike | None = None,
        show_progress: bool | None = None,
        threads: int | None = None,
    ) -> StopReason:
        """Advance all runs through `runner` until `condition` holds or a callback returns False.

        Args:
            runner: Supplies the samples and applies the update.
            condition: The stopping criteria.
            callbacks: Called after each chunk of steps.
            log_at: The step counts at which to log; None for the monitor's schedule.
            show_progress: Whether to show a progress bar. None shows one on a terminal.
            threads: The maximum number of threads.

        Returns:
            The criterion that stopped training.

        Raises:
            DivergenceError: If a run diverges.
        """
        state, monitor, planned_count = self._state, self._monitor, condition.planned_step_count
        if condition.is_data_dependent:
            state.validity.record_data_dependent_stop()
        end = None if planned_count is None else state.step_count + planned_count
        log = _LogObserver(monitor, monitor.schedule_steps(state.step_count, end, log_at))
        monitor.start_training()
        try:
            for callback in callbacks:
                callback.start_training(planned_count)
            reason = run_loop(
                partial(self._advance_runs, runner, threads),
                lambda: state.step_count,
                condition,
                [log, _CallbackObserver(callbacks, log)],
                chunk_sizer=self._chunk_sizers.setdefault(
                    type(runner), ChunkSizer(runner.min_chunk_size)
                ),
                name=self._resolved.config.name,
                show_progress=show_progress,
            )
            if reason is StopReason.CALLBACK:
                state.validity.record_data_dependent_stop()
            for callback in callbacks:
                callback.finish_training()
            return reason
        except DivergenceError as error:
            monitor.add_note(str(error))
            raise
        except KeyboardInterrupt:
            monitor.add_note(f"Interrupted at step {state.step_count:,}.")
            raise
        finally:
            monitor.finish_training()

    def _advance_runs(self, runner: Runner, threads: int | None, step_count: int) -> None:
        state = self._state
        try:
            adjustments = () if runner.overwrites_values else state.get_active_adjustments()
            advance = partial(runner.advance, threads=threads)
            advance_with_adjustments(advance, state.learners, adjustments, step_count)
        except BaseException:
            if state.origin == SampleOrigin.LIVE and state.step_count:
                state.validity.record_restart()
            if np.ptp(state.learners.steps):  # Some runs are behind the reported step count.
                state.validity.record_data_dependent_stop()
            raise
        state.check_divergence()
