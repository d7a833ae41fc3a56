"""Trials: the validated, picklable configurations of an experiment."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from sa_rl._util.validation import format_suggestion
from sa_rl.agents.agent import Agent
from sa_rl.envs.adapters.environment import Environment, open_environment
from sa_rl.experiment import metrics as measures
from sa_rl.experiment.baselines import Baseline
from sa_rl.experiment.building import build_learner
from sa_rl.experiment.design import (
    Experiment,
    apply_grid_point,
    deduplicate_names,
    iterate_grid_points,
)
from sa_rl.experiment.inputs import InputFiles, is_code_reference
from sa_rl.experiment.metrics import Measure, MetricProfile, MetricRecorder
from sa_rl.mdp.model import FiniteMDP
from sa_rl.tracking import tags
from sa_rl.tracking.history import build_log_steps

_DEFAULT_SEED = 0


@dataclass(eq=False)
class EnvironmentSpec:
    """An environment and its options. Each process opens its own instance."""

    name: str
    env: Any
    options: dict[str, Any]
    parameters: dict[str, Any]
    inputs: InputFiles
    model_digest: str | None = None
    """Set when the client opens the environment. Every worker must find the same model."""

    @cached_property
    def environment(self) -> Environment:
        env = self.env
        if is_code_reference(env):
            env = self.inputs.get_member(env)
        elif isinstance(env, str | os.PathLike) and _is_file_path(Path(env)):
            env = self.inputs.resolve_path(env)
        environment = open_environment(env, **self.options)
        model_digest = _hash_model(environment.model)
        if self.model_digest not in (None, model_digest):
            raise ValueError(
                f"The model of {self.name} on this worker differs from the client's. If its "
                "constructor draws a random model, give it a fixed seed or map; otherwise install "
                "the same version of the environment on both."
            )
        self.model_digest = model_digest
        return replace(environment, name=self.name)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "environment"}


@dataclass(eq=False)
class Trial:
    """One algorithm with one choice of settings on one environment, including all of its runs."""

    algorithm: str
    environment: str
    parameters: dict[str, Any]
    """The configuration's value for each grid key."""
    agent: Any
    inputs: InputFiles
    environment_spec: EnvironmentSpec | None = None
    """None if `agent` is an `Agent` instance."""
    settings: dict[str, Any] = field(default_factory=dict)
    shared: dict[str, Any] = field(default_factory=dict)
    measures: dict[str, Any] = field(default_factory=dict)

    # `build_trials` fills in the rest.
    label: str = ""
    metric: str = ""
    metrics: tuple[str, ...] = ()
    steps: tuple[int, ...] = ()
    """The learner's step counts at which to measure."""
    samples_per_step: int = 1
    resolved: dict[str, Any] = field(default_factory=dict)
    """The settings with their defaults filled in."""
    target: str = ""

    def build_learner(self) -> Agent | Baseline:
        if self.environment_spec is None:
            return self.agent.variant(**self.settings) if self.settings else self.agent
        environment = self.environment_spec.environment
        return build_learner(self.agent, self.settings, self.shared, environment, self.inputs)

    def close_learner(self, learner: Agent | Baseline) -> None:
        """Close `learner`, unless it is an agent that the user passed in."""
        if isinstance(learner, Agent) and learner is not self.agent:
            learner.close()

    def load_custom_measures(self) -> dict[str, Measure]:
        functions = {
            tag: self.inputs.get_member(measure).load() if is_code_reference(measure) else measure
            for tag, measure in self.measures.items()
            if measure is not True
        }
        for tag, measure in functions.items():
            if not callable(measure) or tag in measures.METRIC_TITLES or tag == tags.STEP:
                raise ValueError(
                    f"measures[{tag!r}] is invalid, got {measure!r}. For a built-in metric, pass "
                    "true. For a new name, pass a function of the agent (file.py:function)."
                )
        return functions


def build_trials(experiment: Experiment, base: Path) -> list[Trial]:
    """Build and validate one trial for each configuration of `experiment`, before training.

    File names are resolved relative to the directory `base`.
    """
    _validate_metric_names(experiment)
    trials = list(_expand_trials(experiment, base))
    pairs = {(trial.algorithm, trial.environment) for trial in trials}
    environment_counts = Counter(algorithm for algorithm, _ in pairs)
    labels = [
        f"{trial.environment}/" * (environment_counts[trial.algorithm] > 1) + trial.algorithm
        for trial in trials
    ]
    labels = [
        f"{label}{_format_label_suffix(trial.parameters)}"
        for label, trial in zip(labels, trials, strict=True)
    ]
    groups: dict[str, dict[Trial, MetricProfile]] = {}
    for trial, label in zip(trials, deduplicate_names(labels), strict=True):
        trial.label = label
        with _add_error_context(f"algorithm {label!r}"):
            learner = trial.build_learner()
            try:
                profile = _prepare_trial(trial, learner, experiment)
            finally:
                trial.close_learner(learner)
        groups.setdefault(trial.environment, {})[trial] = profile
    for group in groups.values():
        _assign_metrics(group, experiment)
    return trials


def _validate_metric_names(experiment: Experiment) -> None:
    custom = [tag for tag, measure in experiment.measures.items() if measure is not True]
    known_tags = [*measures.METRIC_TITLES, *custom]
    for tag in (experiment.metric, *experiment.measures):
        if tag is not None and tag not in known_tags:
            raise ValueError(f"Unknown metric {tag!r}. {format_suggestion(tag, known_tags)}")


def _expand_trials(experiment: Experiment, base: Path) -> Iterator[Trial]:
    inputs = InputFiles(base)
    for file in experiment.include:
        inputs.resolve_path(file)
    if not experiment.environments:
        yield from _expand_agent_instances(experiment, inputs)
    for environment_name, environment_spec in _expand_environments(experiment, inputs):
        for name, entry in experiment.algorithms.items():
            if entry.environments is not None and environment_name not in entry.environments:
                continue
            if isinstance(entry.agent, Agent):
                raise ValueError(
                    f"{name!r} is an Agent instance, which already has an environment. Omit "
                    f"environments=, or pass the class {type(entry.agent).__name__} instead."
                )
            for point, labels in iterate_grid_points(experiment.grid | entry.grid):
                with _add_error_context(f"algorithm {name!r}"):
                    shared, overrides = _split_settings(experiment, entry.settings, point)
                parameters = environment_spec.parameters | labels
                files, custom = environment_spec.inputs.copy(), experiment.measures
                yield Trial(
                    name,
                    environment_spec.name,
                    parameters,
                    entry.agent,
                    files,
                    environment_spec,
                    overrides,
                    shared,
                    custom,
                )


def _split_settings(
    experiment: Experiment,
    settings: Mapping[str, Any],
    point: Mapping[str, Any],
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the shared settings of `experiment` and the algorithm's `settings` at `point`."""
    shared = {"seed": _DEFAULT_SEED} | experiment.shared_settings
    shared.pop(
        "reset_options", None
    )  # `_expand_environments` applies it when it opens the environment.
    merged = apply_grid_point(shared | dict(settings), point)
    overrides = {*settings, *(key.partition(".")[0] for key in point)}
    return (
        {key: value for key, value in merged.items() if key not in overrides},
        {key: value for key, value in merged.items() if key in overrides},
    )


def _expand_environments(
    experiment: Experiment, inputs: InputFiles
) -> Iterator[tuple[str, EnvironmentSpec]]:
    for name, entry in experiment.environments.items():
        reset_options = entry.reset_options
        if reset_options is None and "reset_options" not in entry.options:
            reset_options = experiment.defaults.get("reset_options")
        reset = {} if reset_options is None else {"reset_options": reset_options}
        for point, labels in iterate_grid_points(entry.grid):
            parameters = {f"env.{key}": value for key, value in labels.items()}
            label = f"{name}{_format_label_suffix(labels)}"
            with _add_error_context(f"environment {label!r}"):
                options = apply_grid_point(entry.options | reset, point)
                environment_spec = EnvironmentSpec(
                    label, entry.env, options, parameters, inputs.copy()
                )
                environment_spec.environment  # noqa: B018
            yield name, environment_spec


def _expand_agent_instances(experiment: Experiment, inputs: InputFiles) -> Iterator[Trial]:
    agent_ids = set()
    for name, entry in experiment.algorithms.items():
        agent = entry.agent
        if not isinstance(agent, Agent):
            raise TypeError(
                f"{name!r} must be an agent such as QLearning(env), got {agent!r}. To use a "
                'class or a name such as "DQN", also pass environments=.'
            )
        if agent.num_timesteps or id(agent) in agent_ids:
            raise ValueError(
                f"{name!r} is already trained or is given twice, so the sample counts would "
                "differ. Pass agent.variant(), which is an untrained copy."
            )
        agent_ids.add(id(agent))
        for point, labels in iterate_grid_points(experiment.grid | entry.grid):
            changes = experiment.shared_settings | entry.settings | point
            yield Trial(
                name,
                agent.environment.name,
                labels,
                agent,
                inputs.copy(),
                settings=changes,
                measures=experiment.measures,
            )


def _prepare_trial(
    trial: Trial, learner: Agent | Baseline, experiment: Experiment
) -> MetricProfile:
    custom = trial.load_custom_measures()
    if isinstance(learner, Baseline):
        learner.validate_settings()
        profile = learner.profile
    else:
        _validate_instances(learner)
        recorder = MetricRecorder(learner, (), custom)
        recorder(learner)
        profile = measures.build_metric_profile(learner).add_metrics(
            custom.keys() - recorder.unavailable
        )
        trial.samples_per_step = (
            1 if experiment.steps_per_agent else learner.config.federation.n_agents
        )
    total, samples_per_step = experiment.total_timesteps, trial.samples_per_step
    if total < samples_per_step:
        raise ValueError(
            f"total_timesteps must be at least n_agents={samples_per_step}, got {total}."
        )
    samples = [*experiment.log_at, total] if experiment.log_at else build_log_steps(0, total)
    trial.steps = tuple(sorted({count // samples_per_step for count in samples} - {0}))
    model = learner.environment.model
    trial.resolved = learner.settings() | ({"estimated": True} if model and model.estimated else {})
    # Agent instances may be on different models that have the same name.
    trial.target = repr((*profile.target, model and float(model.mean_reward.sum())))
    return profile


def _validate_instances(agent: Agent) -> None:
    """Raise an error before training if the runs of `agent` would share an environment instance."""
    federation, environment = agent.config.federation, agent.environment
    if environment.is_live and federation.envs is None and agent.n_runs * federation.n_agents > 1:
        environment.close_instances(environment.create_instances(2))


def _assign_metrics(group: Mapping[Trial, MetricProfile], experiment: Experiment) -> None:
    metric = experiment.metric or measures.select_shared_metric(list(group.values()))
    if metric is None:
        raise ValueError(
            f"The algorithms on {next(iter(group)).environment} share no metric. "
            "Compare them separately, or set metric to a custom measure."
        )
    requested_tags = dict.fromkeys([metric, *measures.DEFAULT_METRICS, *experiment.measures])
    for trial, profile in group.items():
        if metric not in profile.metrics:
            requirement = measures.METRIC_REQUIREMENTS.get(
                metric, "an sa_rl agent to which it applies"
            )
            raise ValueError(
                f"{trial.label!r} has no metric {metric!r}, which requires {requirement}."
            )
        trial.metric = metric
        trial.metrics = tuple(
            tag for tag in requested_tags if tag in profile.metrics & {*measures.METRIC_TITLES}
        )
        if tags.CERTIFICATE in trial.metrics and trial.environment_spec is not None:
            trial.shared.setdefault("certified_runs", trial.resolved["n_runs"])


def _hash_model(model: FiniteMDP | None) -> str:
    """Hash the transition table of `model`, rounding floats, whose last bits depend on the CPU."""
    if model is None:
        return ""
    arrays = [model.offsets, model.next_state, model.terminated, model.probability, model.reward]
    if not model.estimated:  # An estimated start distribution varies between processes.
        arrays.append(model.start)
    digest = hashlib.sha256(repr((model.n_states, model.n_actions, model.time_limit)).encode())
    for array in arrays:
        digest.update(array.astype("<f4" if array.dtype.kind == "f" else "<i8").tobytes())
    return digest.hexdigest()


def _is_file_path(path: Path) -> bool:
    # An id ends in a version, as in -v1, and `package.module:id` has a colon.
    return ":" not in path.name and path.suffix.lstrip(".").isalpha()


def _format_label_suffix(parameters: Mapping[str, Any]) -> str:
    overrides = {key: value for key, value in parameters.items() if not key.startswith("env.")}
    return "".join(
        f" {key.removeprefix('federation.')}={value}" for key, value in overrides.items()
    )


@contextmanager
def _add_error_context(location: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        prefix = "" if isinstance(error, ValueError | TypeError) else f"{type(error).__name__}: "
        raise ValueError(f"In the {location}: {prefix}{error}") from error
