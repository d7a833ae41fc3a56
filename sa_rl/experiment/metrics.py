"""Per-run metrics, and the selection of the metric on which algorithms are compared."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sa_rl._util.types import Floats
from sa_rl.agents.agent import Agent
from sa_rl.mdp.planning import evaluate
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa.operator import NotApplicable
from sa_rl.tracking import tags
from sa_rl.tracking.history import Row, summarize_errors, summarize_values
from sa_rl.training.algorithm import Algorithm

type Measure = Callable[[Agent], ArrayLike]
"""A function that returns one number for each run of an agent."""

STATE_ERROR = "error/state_values"
METRIC_TITLES = {
    tags.TRUE_ERROR: "error to the true values",
    tags.ERROR: "error to the fixed point",
    STATE_ERROR: "error of the state values",
    tags.RETURN: "exact return of the policy",
    tags.CERTIFICATE: "certified error",
    tags.EPISODE_RETURN: "return of training episodes",
}
METRIC_REQUIREMENTS = {
    tags.TRUE_ERROR: "a model, and an agent of sa_rl or DQN",
    tags.ERROR: "a model, and an algorithm with an operator",
    STATE_ERROR: "a model, and a discounted agent that evaluates a policy",
    tags.RETURN: "a model, and an agent that looks for the best policy",
    tags.CERTIFICATE: "a discounted, finite problem with a model, reward_range or value_range",
    tags.EPISODE_RETURN: 'sampling = "trajectory"',
}
DEFAULT_METRICS = (tags.TRUE_ERROR, tags.ERROR, tags.EPISODE_RETURN)
"""These metrics are cheap, so they are recorded whenever they are available."""


@dataclass(frozen=True)
class MetricProfile:
    """The metrics that are available for a learner, and the values that it estimates."""

    metrics: frozenset[str]
    kind: str
    target: tuple[Any, ...]
    """The discount with any horizon, the policy and the uncertainty set."""

    def add_metrics(self, metrics: Iterable[str]) -> MetricProfile:
        return replace(self, metrics=self.metrics.union(metrics))


def build_metric_profile(agent: Agent) -> MetricProfile:
    algorithm, policy = agent.algorithm, agent.task.policy
    has_model, is_discounted = agent.model is not None, agent.gamma is not None
    has_operator = has_model and type(algorithm).operator is not Algorithm.operator
    uncertainty = getattr(algorithm, "uncertainty", None)
    availability = {
        tags.TRUE_ERROR: has_model,
        tags.ERROR: has_operator,
        STATE_ERROR: has_model and is_discounted and policy is not None,
        tags.RETURN: has_model and policy is None,
        tags.CERTIFICATE: _can_certify(agent),
        tags.EPISODE_RETURN: agent.task.sampling == SamplingMode.TRAJECTORY,
    }
    policy_kind = "optimal" if policy is None else "a policy's"
    kind = f"{policy_kind} {'action' if algorithm.estimates_action_values else 'state'} values"
    digest = None if policy is None else hashlib.sha256(policy.round(12).tobytes()).hexdigest()
    objective = agent.gamma if agent.horizon is None else (agent.gamma, agent.horizon)
    target = objective, digest, uncertainty and repr(uncertainty)
    return MetricProfile(
        frozenset(tag for tag, is_available in availability.items() if is_available), kind, target
    )


def _can_certify(agent: Agent) -> bool:
    try:
        agent.analysis.require_own_certificate()
    except NotApplicable:
        return False
    return True


def select_shared_metric(profiles: Sequence[MetricProfile]) -> str | None:
    """Return the most informative metric that all `profiles` have, or None."""
    shared_metrics = frozenset.intersection(*(item.metrics for item in profiles))
    preferred = [tags.TRUE_ERROR] if len({item.kind for item in profiles}) == 1 else []
    ranking = *preferred, STATE_ERROR, tags.RETURN, tags.TRUE_ERROR, tags.CERTIFICATE
    return next((tag for tag in (*ranking, tags.EPISODE_RETURN) if tag in shared_metrics), None)


def summarize_runs(tag: str, values: Floats) -> Row:
    """Return the summary of `values` over runs that TensorBoard shows, ignoring NaN values."""
    valid_values = values[~np.isnan(values)]
    summarize = summarize_errors if tags.is_error_scale(tag) else summarize_values
    return summarize(tag, valid_values) if len(valid_values) else {}


class MetricRecorder:
    """A callback that records `metrics` and the `custom` measures for each run of `agent`."""

    def __init__(self, agent: Agent, metrics: Sequence[str], custom: Mapping[str, Measure]) -> None:
        self._agent, self._custom = agent, custom
        self._columns: dict[str, list[Floats]] = {tag: [] for tag in (*metrics, *custom)}
        self._episode_totals = np.zeros((2, agent.n_runs))
        self.steps: list[int] = []
        self.unavailable: dict[str, str] = {}
        """The reason, by tag, for each metric that raised `NotApplicable`."""

    def __call__(self, agent: Agent) -> None:
        # Storing these bound methods on `self` would retain the agent in a reference cycle.
        measures: dict[str, Measure] = {
            tags.TRUE_ERROR: lambda agent: agent.errors(to="true"),
            tags.ERROR: Agent.errors,
            STATE_ERROR: self._compute_state_errors,
            tags.RETURN: lambda agent: agent.monitor.collector.compute_policy_returns(agent.n_runs),
            tags.CERTIFICATE: _compute_certified_errors,
            tags.EPISODE_RETURN: self._compute_episode_returns,
            **self._custom,
        }
        for tag, column in list(self._columns.items()):
            try:
                column.append(self._validate_values(tag, measures[tag](agent)))
            except NotApplicable as error:
                self.unavailable[tag] = str(error)
                del self._columns[tag]
        self.steps.append(agent.num_timesteps)

    def _validate_values(self, tag: str, values: ArrayLike) -> Floats:
        runs = np.array(values, dtype=np.float64)
        if tag in self._custom and runs.shape != (self._agent.n_runs,):
            raise ValueError(
                f"The measure {tag!r} must return one number for each of the "
                f"{self._agent.n_runs} runs, got shape {runs.shape}."
            )
        return runs

    @property
    def curves(self) -> dict[str, Floats]:
        """Each metric as an array of shape (runs, steps). Metrics that are all NaN are omitted."""
        tables = {tag: np.array(columns).T for tag, columns in self._columns.items()}
        return {tag: table for tag, table in tables.items() if not np.isnan(table).all()}

    @cached_property
    def _true_state_values(self) -> Floats:
        agent = self._agent
        uncertainty = getattr(agent.algorithm, "uncertainty", None)
        return evaluate(agent.model, agent.task.policy, agent.task.gamma, uncertainty=uncertainty).v

    def _compute_state_errors(self, agent: Agent) -> Floats:
        values, task = agent.all_values, agent.task
        if agent.algorithm.estimates_action_values:
            values = (np.where(task.legal, values, 0.0) * task.policy).sum(axis=-1)
        pairs = [item.chain.find_required_pairs(task.policy) for item in agent.resolved.tasks]
        return np.abs(values - self._true_state_values)[:, np.any(pairs, axis=(0, 2))].max(axis=1)

    def _compute_episode_returns(self, agent: Agent) -> Floats:
        totals = np.array([agent.episode_return_sum, agent.episodes])
        (reward, count), self._episode_totals = totals - self._episode_totals, totals
        return np.where(count > 0, reward / np.maximum(count, 1), np.nan)


def _compute_certified_errors(agent: Agent) -> list[float]:
    runs = range(agent.config.certified_runs)
    return [agent.certify(tags.DELTA, run=run).error for run in runs]
