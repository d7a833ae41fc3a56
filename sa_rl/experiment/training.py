"""Execution of one trial, locally or on a worker. It writes no files and returns plain data."""

import threading
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np

from sa_rl._util.source_hash import check_worker_build
from sa_rl.agents.agent import Agent
from sa_rl.analysis.value_table import build_logged_value_map
from sa_rl.bounds.best import BEST, BestBound
from sa_rl.engine.loop.learners import DivergenceError
from sa_rl.experiment.baselines import Baseline
from sa_rl.experiment.metrics import MetricRecorder, summarize_runs
from sa_rl.experiment.result import Result
from sa_rl.experiment.trials import Trial
from sa_rl.tracking import tags
from sa_rl.tracking.history import build_history, convert_to_rows

# Stable-Baselines3 draws from global generators, and two agents may hold one live environment.
_shared_state_lock = threading.Lock()
# Above this size, a certificate and a policy evaluation at every logged step dominate the run time.
_MAX_DETAILED_WEIGHT_COUNT = 5000


@dataclass
class TrialControl:
    """The state through which the caller monitors and stops the trials in this process."""

    threads: int | None = 1
    stop: threading.Event = field(default_factory=threading.Event)
    progress: dict[str, Callable[[], float]] = field(default_factory=dict)
    """A function that returns the completed fraction of each running trial, by label."""


def run_remote_trial(trial: Trial, client_build_id: str) -> Result:
    """Run `trial` on a worker. Raise RuntimeError if its build id is not `client_build_id`."""
    check_worker_build(client_build_id)
    return run_trial(trial, TrialControl())


def run_trial(trial: Trial, control: TrialControl) -> Result:
    """Run `trial`. An exception becomes a failed result, so that other trials continue."""
    try:
        with ExitStack() as stack:
            learner = trial.build_learner()
            if isinstance(learner, Baseline) or learner.source == "live":
                stack.enter_context(_shared_state_lock)
            stack.callback(trial.close_learner, learner)
            if isinstance(learner, Baseline):
                return _train_baseline(trial, learner, control)
            return _train_agent(trial, learner, control)
    except Exception as error:
        return build_failed_result(
            trial, f"{type(error).__name__}: {error}", traceback.format_exc()
        )
    finally:
        control.progress.pop(trial.label, None)


def build_failed_result(trial: Trial, cause: str, details: str = "") -> Result:
    return replace(_build_empty_result(trial), status="failed", message=cause, traceback=details)


def _build_empty_result(trial: Trial) -> Result:
    names = trial.label, trial.algorithm, trial.environment
    return Result(*names, trial.parameters, trial.resolved, trial.metric, trial.target)


def _train_baseline(trial: Trial, baseline: Baseline, control: TrialControl) -> Result:
    curves, history = baseline.learn(trial.steps, control.stop)
    return replace(
        _build_empty_result(trial), steps=np.array(trial.steps), curves=curves, history=history
    )


def _train_agent(trial: Trial, agent: Agent, control: TrialControl) -> Result:
    recorder = MetricRecorder(agent, trial.metrics, trial.load_custom_measures())
    result, step_count, previous_settings = (
        _build_empty_result(trial),
        trial.steps[-1],
        (agent.threads, agent.monitor.detailed),
    )
    agent.threads = agent.threads or control.threads
    agent.monitor.detailed |= agent.weights.size <= _MAX_DETAILED_WEIGHT_COUNT
    control.progress[trial.label] = lambda: agent.num_timesteps / step_count
    try:
        agent.learn(step_count, recorder, log_at=trial.steps, progress_bar=False, stop=control.stop)
    except DivergenceError as error:
        result = replace(result, status="diverged", message=str(error))
    finally:
        agent.threads, agent.monitor.detailed = previous_settings
    if control.stop.is_set():
        return build_failed_result(trial, "Interrupted.")

    curves, rows = recorder.curves, convert_to_rows(agent.history)
    for tag, runs in curves.items():
        if tag != tags.CERTIFICATE:  # Under that tag, TensorBoard shows the first run's.
            for step, values in zip(recorder.steps, runs.T, strict=True):
                rows[step] |= summarize_runs(tag, values)
    samples_per_step, value_map = trial.samples_per_step, build_logged_value_map(agent.analysis)
    return replace(
        result,
        message=result.message or recorder.unavailable.get(trial.metric, ""),
        steps=np.array(recorder.steps, dtype=np.int64) * samples_per_step,
        curves=curves,
        history=build_history({step * samples_per_step: row for step, row in rows.items()}),
        report_sections=agent.build_report().sections,
        error_norm=None if agent.model is None else agent.analysis.norm,
        value_map=value_map and value_map._replace(title=trial.label),
        bound=_find_smallest_bound(agent) if result.status == "finished" else None,
    )


def _find_smallest_bound(agent: Agent) -> tuple[str, float] | None:
    best = agent.monitor.get_a_priori_metrics().bounds.get(BEST)
    if not isinstance(best, BestBound) or not np.ravel(best.informative)[-1]:
        return None
    return str(np.ravel(best.source)[-1]), float(np.ravel(best.value)[-1])
