"""Resolve a configuration on an environment into tasks, rules, a stepsize and an estimate."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from sa_rl._util.types import Bools, Floats
from sa_rl.engine.sources.observations import ObservationIndexer
from sa_rl.engine.sources.presample import create_presample_buffer
from sa_rl.engine.update.estimate import EstimateState
from sa_rl.engine.update.exploration import AdaptiveBehavior
from sa_rl.envs.adapters.environment import Environment, open_environment
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.policies import Optimistic
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa.operator import Operator
from sa_rl.sa.stepsizes import Polynomial, Stepsize
from sa_rl.training.algorithm import Algorithm, Rule, Task
from sa_rl.training.config import AgentConfig, FederationConfig
from sa_rl.training.finite_horizon import extend_time_limit
from sa_rl.training.representation import Representation, adapt_environment, build_representation
from sa_rl.training.restarts import add_restart_limit
from sa_rl.training.stepsize.default import derive_default_stepsize, uses_effective_horizon
from sa_rl.training.tasks import build_tasks, validate_coverage, validate_stackable_rules


@dataclass(frozen=True, eq=False)
class ResolvedConfig:
    """The immutable part of an agent: its configuration, resolved on its environment.

    Attributes:
        config: The configuration that was resolved.
        opened_environment: The environment as opened, for a variant with other features.
        environment: The environment as this agent uses it.
        representation: The table or the features.
        tasks: The task of each agent of the federation; a single task without one.
        rules: The sampled update of each agent.
        restart_limit: The time limit that the agent imposes on an environment that has none.
        uncovered_pair: The name of a pair that the policy takes and no federated behavior does.
            Such a federation cannot learn, but it can be constructed, so that a saved one loads.
        initial: The flat initial weights.
        stepsize: The stepsize; the initial one if `has_adaptive_stepsize`.
        has_adaptive_stepsize: Whether each run derives its stepsize from its samples.
        estimate: The initial estimate of one learner.
        presample_buffer: The initial buffer of outcomes that are drawn in advance, if one is used.
    """

    config: AgentConfig
    opened_environment: Environment
    environment: Environment
    representation: Representation
    tasks: list[Task]
    rules: list[Rule]
    restart_limit: int | None
    uncovered_pair: str | None
    initial: Floats
    stepsize: Stepsize
    has_adaptive_stepsize: bool
    estimate: EstimateState
    presample_buffer: np.ndarray | None

    @property
    def algorithm(self) -> Algorithm:
        """The algorithm of `config`."""
        return self.config.algorithm

    @property
    def indexer(self) -> ObservationIndexer:
        """The mapping from observations to rows of the tables."""
        return self.representation.indexer

    @property
    def has_optimal_total_values(self) -> bool:
        """Whether the agent learns a table of optimal action values at gamma = 1."""
        return (
            self.config.has_unbounded_sum
            and self.config.features is None
            and self.algorithm.maximizes
        )

    @property
    def needs_counts_of_every_run(self) -> bool:
        """Whether an adjustment reads each run's transition counts."""
        if self.algorithm.is_model_based or isinstance(self.tasks[0].exploration, Optimistic):
            return True
        return self.has_adaptive_stepsize or (
            self.environment.model is None and self.has_optimal_total_values
        )

    @property
    def steps_per_update(self) -> int:
        """The steps that one update consumes. It is 1 on a trajectory, where windows overlap."""
        if self.config.sampling == SamplingMode.TRAJECTORY:
            return 1
        if self.config.sampling == SamplingMode.IID:
            return self.algorithm.window
        return self.algorithm.window * int(self.get_swept_entries(self.tasks[0]).sum())

    @cached_property
    def operator(self) -> Operator:
        """The mean operator of the agent, or of the federation. It requires a model."""
        algorithm, tasks, federation = self.algorithm, self.tasks, self.config.federation
        # The mean of finite-horizon operators has the same root, and no bound reads more.
        if federation.n_agents == 1 or self.config.horizon is not None:
            return algorithm.operator(tasks[0])
        from sa_rl.operators.federated import build_federated_operator

        return build_federated_operator(
            [task.chain for task in tasks],
            lambda chain: algorithm.operator(tasks[0].replace_chain(chain)),
            federation.sync_every or 1,
            federation.averaging,
        )

    def has_default_stepsize(self) -> bool:
        """Return whether the stepsize equals the default one, as that of a loaded agent can."""
        if self.config.stepsize is None:
            return True
        config = replace(self.config, stepsize=None)
        return self.stepsize == _resolve_stepsize(
            config, self.representation, self.tasks, self.initial
        )

    def get_swept_entries(self, task: Task) -> Bools:
        """Return the mask of the entries that a synchronous sweep of `task` updates."""
        return (
            task.chain.visited_pairs
            if self.algorithm.estimates_action_values
            else task.chain.visited_states
        )

    def list_behaviors(self) -> list[AdaptiveBehavior]:
        """Return the behavior policy of each agent of the federation, as kernels."""
        pairs = zip(self.tasks, self.rules, strict=True)
        return [rule.explorer or task.explorer for task, rule in pairs]

    def select_agent(self, index: int) -> ResolvedConfig:
        """Return the configuration of the federated agent at `index`, without the other agents."""
        envs, rows = self.config.federation.envs, slice(index, index + 1)
        config = replace(self.config, federation=FederationConfig(envs=envs and envs[rows]))
        return replace(self, config=config, tasks=self.tasks[rows], rules=self.rules[rows])


def resolve_config(config: AgentConfig, environment: Environment) -> ResolvedConfig:
    """Derive everything that learning needs from `config` and `environment`.

    Args:
        config: The result of `create_config`.
        environment: The result of `open_environment`.

    Returns:
        The resolved configuration.

    Raises:
        ValueError: If a setting does not fit the environment.
    """
    algorithm, opened_environment = config.algorithm, environment
    environment = adapt_environment(environment, config.features)
    _validate_environment(config, environment)
    representation = build_representation(config, environment)
    tasks = build_tasks(config, representation)
    uncovered_pair = validate_coverage(config, representation.indexer, tasks)
    tasks, restart_limit = add_restart_limit(config, environment, tasks)
    tasks = extend_time_limit(tasks)
    restart_limit = restart_limit and max(restart_limit, config.horizon or 0)
    initial = representation.build_initial_weights(config)
    stepsize = _resolve_stepsize(config, representation, tasks, initial)
    is_adaptive = (
        config.stepsize is None
        and environment.model is None
        and stepsize.counts_visits
        and uses_effective_horizon(algorithm, tasks[0])
    )
    estimate = representation.build_estimate(config, initial, stepsize, is_adaptive)
    rules = {task: algorithm.rule(task, estimate) for task in dict.fromkeys(tasks)}
    validate_stackable_rules(config, representation.indexer, rules)
    return ResolvedConfig(
        config=config,
        opened_environment=opened_environment,
        environment=environment,
        representation=representation,
        tasks=tasks,
        rules=[rules[task] for task in tasks],
        restart_limit=restart_limit,
        uncovered_pair=uncovered_pair,
        initial=initial,
        stepsize=stepsize,
        has_adaptive_stepsize=is_adaptive,
        estimate=estimate,
        presample_buffer=_create_presample_buffer(environment, tasks[0], rules[tasks[0]]),
    )


def reopen_environment(
    environment: Environment, config: AgentConfig, changed_keys: Collection[str]
) -> Environment:
    """Return `environment` for the variant `config`. Masks and reset options change its model."""
    if "action_mask" not in changed_keys and "reset_options" not in changed_keys:
        return environment
    if config.federation.envs is not None:
        raise ValueError(
            "With envs, set action_mask and reset_options on the federated agent. "
            f"A variant cannot change them, got changes to {sorted(changed_keys)}."
        )
    if "reset_options" not in changed_keys:
        return environment.reopen(config.action_mask)
    reopened = open_environment(
        environment.source, action_mask=config.action_mask, reset_options=config.reset_options
    )
    return replace(reopened, name=environment.name)


def validate_reward_range(declared: tuple[float, float] | None, model: FiniteMDP | None) -> None:
    """Raise ValueError if `model` has a reward outside the `declared` range."""
    if declared is None or model is None:
        return
    min_reward, max_reward = model.reward_range
    if min_reward < declared[0] or max_reward > declared[1]:
        raise ValueError(
            f"reward_range is {declared}, but the model's rewards span {model.reward_range}. "
            "Pass a range that contains them, or omit reward_range to use the model's."
        )


def _validate_environment(config: AgentConfig, environment: Environment) -> None:
    model = environment.model
    if config.features is None:
        environment.require_observations()
    if config.sampling != SamplingMode.TRAJECTORY and environment.is_live:
        raise ValueError(
            f'sampling="{config.sampling}" draws from a model, but {environment.name} is '
            f'stepped live, because {environment.live_reason}. Use "trajectory", or pass a '
            "FiniteMDP."
        )
    if model is None:
        return
    if config.has_unbounded_sum and not model.terminated.any():
        raise ValueError(
            f"With gamma=1 the values of {environment.name} are undefined, because no episode "
            "terminates. Use gamma < 1, horizon= or an average-reward agent."
        )
    if config.continuing and model.terminated.any():
        raise ValueError(
            f"continuing is True, but episodes of {environment.name} terminate. Omit continuing."
        )
    validate_reward_range(config.reward_range, model)


def _resolve_stepsize(
    config: AgentConfig, representation: Representation, tasks: list[Task], initial: Floats
) -> Stepsize:
    algorithm, federation, is_linear = config.algorithm, config.federation, tasks[0].linear
    has_several_behaviors = federation.behaviors is not None and federation.n_agents > 1
    must_be_global = has_several_behaviors and (
        is_linear or algorithm.has_behavior_dependent_fixed_point
    )
    if config.stepsize is not None:
        if must_be_global and not config.stepsize.is_global:
            raise ValueError(
                f"Each behavior gives {config.name} a different fixed point, so per-visit "
                f"stepsizes would change the federation's, got stepsize={config.stepsize}. Use a "
                "number or Polynomial."
            )
        return config.stepsize
    tabular = derive_default_stepsize(algorithm, tasks, None if must_be_global else initial)
    if algorithm.has_matrix_gain or not (is_linear or must_be_global):
        return tabular
    norm = representation.compute_squared_feature_norm(config.sampling) if is_linear else 1.0
    # The rate is unknown, so the decay is slow, and begins after about h updates of each weight.
    h = tabular.h * representation.weight_count
    return Polynomial(float(tabular(0)) / (2 * norm) * h**0.75, h, 0.75)


def _create_presample_buffer(environment: Environment, task: Task, rule: Rule) -> np.ndarray | None:
    model = environment.model
    if model is None or environment.is_live or task.sampling != SamplingMode.TRAJECTORY:
        return None
    if task.linear:  # With features, a run's memory must not grow with the number of states.
        return None
    return create_presample_buffer(model, rule.explorer is not None or task.behavior is None)
