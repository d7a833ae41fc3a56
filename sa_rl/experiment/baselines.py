"""Stable-Baselines3's DQN, A2C and PPO as entries of a comparison."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sa_rl._util.types import Floats
from sa_rl._util.validation import DEFAULT_GAMMA, validate_integer, validate_range
from sa_rl.envs.adapters.environment import Environment
from sa_rl.experiment.metrics import MetricProfile
from sa_rl.experiment.settings_parser import get_parameter_names, validate_keys
from sa_rl.sb3 import baseline_runs, check_baseline, summarize_runs
from sa_rl.tracking import tags
from sa_rl.tracking.history import History, convert_to_rows

SHARED_WITH_BASELINES = ("gamma", "n_runs", "seed")
_RESERVED_KEYWORDS = {"env", "tensorboard_log", "_init_setup_model"}


class Baseline:
    """A Stable-Baselines3 algorithm whose runs are separate models, trained sequentially."""

    def __init__(self, name: str, environment: Environment, settings: Mapping[str, Any]) -> None:
        try:
            import stable_baselines3
        except ImportError:
            raise ValueError(
                f"{name} requires Stable-Baselines3. Install it with: pip install 'sa-rl[sb3]'"
            ) from None
        accepted_keys = (
            set(get_parameter_names(getattr(stable_baselines3, name)) or ()) - _RESERVED_KEYWORDS
        )
        validate_keys(name, settings, accepted_keys | set(SHARED_WITH_BASELINES))
        self.name, self.environment, self._options = name, environment, dict(settings)
        self._shared_settings: dict[str, Any] = {
            "gamma": validate_range("gamma", self._options.pop("gamma", DEFAULT_GAMMA), 0, 1),
            "n_runs": validate_integer("n_runs", self._options.pop("n_runs", 1)),
            "seed": validate_integer("seed", self._options.pop("seed"), 0),
        }

    @property
    def profile(self) -> MetricProfile:
        metrics = {tags.EPISODE_RETURN}
        if self.environment.model is not None:
            metrics |= {tags.RETURN, tags.TRUE_ERROR} if self.name == "DQN" else {tags.RETURN}
        return MetricProfile(
            frozenset(metrics),
            "optimal action values",
            (self._shared_settings["gamma"], None, None),
        )

    def settings(self) -> dict[str, Any]:
        options = {k: v if isinstance(v, int | float) else str(v) for k, v in self._options.items()}
        return {
            "algorithm": self.name,
            "environment": self.environment.name,
            **self._shared_settings,
            **options,
        }

    def validate_settings(self) -> None:
        """Build one model, so that Stable-Baselines3 raises an error for invalid settings."""
        check_baseline(self.name, self.environment, **self._options)

    def learn(
        self, steps: Sequence[int], stop: threading.Event
    ) -> tuple[dict[str, Floats], History]:
        """Train every run until the last of `steps`, or until the event `stop` is set.

        Return the per-run curves at `steps` and the history summarized over runs.
        """
        runs = baseline_runs(
            self.name,
            self.environment,
            steps[-1],
            log_at=steps,
            stop=stop,
            **self._shared_settings,
            **self._options,
        )
        rows = [convert_to_rows(run) for run in runs]
        curves = {
            tag: np.array([[run.get(step, {}).get(tag, np.nan) for step in steps] for run in rows])
            for tag in sorted(self.profile.metrics)
            if any(tag in run for run in runs)
        }
        return curves, summarize_runs(runs)
