"""Callbacks that record a history like that of an agent for a Stable-Baselines3 model."""

import time
import warnings
from typing import Any

from numpy.typing import ArrayLike

from sa_rl.analysis.skipping import skip_if_unavailable
from sa_rl.sb3.library import import_stable_baselines3
from sa_rl.sb3.metrics import ExactMetrics
from sa_rl.tracking import tags
from sa_rl.tracking.history import History, Row, build_history, build_log_steps, validate_log_at
from sa_rl.tracking.summaries import compute_chart_points

BaseCallback: Any = import_stable_baselines3().common.callbacks.BaseCallback


class HistoryCallback(BaseCallback):
    """Records episode returns and time at the steps `log_at`, by default a geometric sequence."""

    def __init__(self, log_at: ArrayLike | None = None) -> None:
        super().__init__()
        self._log_at = build_log_steps(0, 10**15) if log_at is None else validate_log_at(log_at)
        self._rows: dict[int, Row] = {}
        self._pending_steps: list[int] = []
        self._returns: list[float] = []
        self._episode_count, self._seconds, self._resume_time = 0, 0.0, 0.0

    @property
    def history(self) -> History:
        return build_history(self._rows)

    def _on_training_start(self) -> None:
        if self._rows and self.num_timesteps < max(self._rows):
            # The step count was reset, so this is another run.
            self._rows, self._returns, self._episode_count, self._seconds = {}, [], 0, 0.0
        self._pending_steps = [
            step for step in reversed(self._log_at) if step >= self.num_timesteps
        ]
        self._resume_time = time.perf_counter()

    def _on_step(self) -> bool:
        # The network has been trained on the previous steps, but not yet on this one.
        trained_steps = self.num_timesteps - self.training_env.num_envs
        if self._pending_steps and self._pending_steps[-1] <= trained_steps:
            self._pending_steps = [step for step in self._pending_steps if step > trained_steps]
            self._record_row(trained_steps)
        self._returns += [
            info["episode"]["r"] for info in self.locals["infos"] if "episode" in info
        ]
        return True

    def _on_training_end(self) -> None:
        self._record_row(self.model.num_timesteps)

    def _record_row(self, step: int) -> None:
        if step in self._rows:
            return
        elapsed, last_step = time.perf_counter() - self._resume_time, max(self._rows, default=0)
        self._seconds += elapsed
        self._episode_count += len(self._returns)
        row = {tags.SECONDS: self._seconds, tags.SPEED: (step - last_step) / elapsed}
        if self._episode_count:
            row[tags.EPISODES] = self._episode_count
        if self._returns:
            row[tags.EPISODE_RETURN] = sum(self._returns) / len(self._returns)
        self._rows[step], self._returns = row | self._compute_metrics(step), []
        self._resume_time = time.perf_counter()

    def _compute_metrics(self, step: int) -> Row:
        return {}


class ExactMetricsCallback(HistoryCallback):
    """Logs a model's exact policy return, and a DQN's distance to Q*, through the model's logger.

    Args:
        env: Anything that an agent accepts as its environment. The default is the first training
            environment. An instance is copied, and never reset or stepped.
        log_at: The step counts at which to measure, instead of a geometric sequence.

    Attributes:
        history: The recorded metrics, by tag.

    Raises:
        ValueError: When training starts, if the environment has no model or cannot be read.
    """

    def __init__(self, env: Any = None, log_at: ArrayLike | None = None) -> None:
        super().__init__(log_at)
        self._env = env

    def _init_callback(self) -> None:
        env = self._env
        if env is None:
            if type(self.training_env).__name__ != "DummyVecEnv":
                raise ValueError(
                    f"The MDP cannot be read from a {type(self.training_env).__name__}. "
                    "Pass it as ExactMetricsCallback(env)."
                )
            env = self.training_env.envs[0]
        self._metrics = ExactMetrics(self.model, env)

    def _compute_metrics(self, step: int) -> Row:
        row: Row = {}
        reasons: dict[str, str] = {}
        with skip_if_unavailable("exact metrics", reasons):
            row = self._metrics()
        for reason in reasons.values():
            warnings.warn(f"Exact metrics were skipped. {reason}", stacklevel=1)
        for tag, value in row.items():
            for name, number in compute_chart_points(tag, value).items():
                self.logger.record(name, number, exclude=None if name == tag else "stdout")
        if row:
            self.logger.dump(step)
        return row
