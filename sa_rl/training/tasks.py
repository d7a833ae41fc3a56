"""Convert the `policy` and `behavior` settings to a task for each agent, and validate the tasks."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from sa_rl._jit.trees import share_array, walk_tree
from sa_rl._util.types import Bools, Floats
from sa_rl.engine.sources.observations import FeatureRingBuffer, ObservationIndexer
from sa_rl.envs.adapters.environment import Environment
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.policies import EpsilonGreedy, Optimistic, Softmax, build_policy_table
from sa_rl.mdp.predictors import make_predictor
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa.operator import NotApplicable
from sa_rl.sa.schedules import LinearSchedule, get_final_value
from sa_rl.training.algorithm import Rule, Task
from sa_rl.training.config import AgentConfig
from sa_rl.training.representation import Representation


def build_tasks(config: AgentConfig, representation: Representation) -> list[Task]:
    """Return a task for each agent. Agents with the same behavior policy share one.

    Raises:
        ValueError: If the algorithm cannot learn from a behavior policy.
    """
    indexer, federation = representation.indexer, config.federation
    is_encoded = isinstance(indexer, FeatureRingBuffer)

    def get_key(behavior: Any) -> Hashable:
        is_distribution = is_encoded and isinstance(behavior, list | tuple | np.ndarray)
        return tuple(np.ravel(behavior)) if is_distribution else id(behavior)

    policy = None if config.policy is None else _tabulate_policy(indexer, config.policy, "policy")
    behaviors = federation.behaviors or [config.behavior] * federation.n_agents
    tasks = {
        key: _build_task(config, representation, policy, behavior)
        for key, behavior in {get_key(each): each for each in behaviors}.items()
    }
    # On-policy agents evaluate their behavior policies, which must agree to be averaged. The
    # tables of a ring buffer are equal until their rows are filled in, so identity is compared.
    first_policy, *other_policies = (task.policy for task in tasks.values())
    is_equal: Any = np.may_share_memory if is_encoded else np.array_equal
    if first_policy is not None and not all(is_equal(first_policy, p) for p in other_policies):
        raise _create_off_policy_error(config)
    return [tasks[get_key(behavior)] for behavior in behaviors]


def _build_task(
    config: AgentConfig, representation: Representation, policy: Floats | None, behavior: Any
) -> Task:
    algorithm, indexer = config.algorithm, representation.indexer
    model = indexer.environment.model
    if behavior is None and policy is None:
        behavior = _get_default_behavior(config, model)
    exploration = behavior if isinstance(behavior, EpsilonGreedy | Softmax | Optimistic) else None
    table = None
    if isinstance(exploration, Optimistic) and isinstance(indexer, FeatureRingBuffer):
        raise ValueError(
            "behavior=Optimistic() counts the visits of each state, but the observations of "
            f"{indexer.environment.observation_space} are not tabulated. Use EpsilonGreedy."
        )
    if exploration is not None:
        _validate_exploration(config, exploration)
    elif behavior is not None:
        table = _tabulate_policy(indexer, behavior, "behavior")
    else:
        table = policy if algorithm.on_policy and policy is not None else indexer.uniform
    if policy is None and algorithm.prediction and (algorithm.on_policy or algorithm.control):
        policy = table
    elif policy is None and not algorithm.control:
        policy = indexer.uniform
    if algorithm.on_policy and table is not None and policy is not None and policy is not table:
        is_other_function = isinstance(indexer, FeatureRingBuffer) and behavior is not config.policy
        mask = _get_reachable_mask(model)
        if is_other_function or not np.allclose(policy * mask, table * mask, rtol=0, atol=1e-12):
            raise _create_off_policy_error(config)
    return Task(
        n_states=indexer.n_states,
        n_actions=indexer.environment.actions.size,
        gamma=1.0 if config.gamma is None else config.gamma,
        legal=share_array(indexer.legal),
        masks_unknown=indexer.read_mask is not None,
        policy=None if policy is None else share_array(policy),
        behavior=None if table is None else share_array(table),
        exploration=exploration,
        features=representation.feature_matrix,
        linear=config.features is not None,
        sampling=config.sampling,
        model=model,
        horizon=config.horizon,
        reward_range=config.reward_range or (None if model is None else model.reward_range),
        value_range=config.value_range,
        sync_every=config.federation.sync_every,
    )


def _get_default_behavior(config: AgentConfig, model: FiniteMDP | None) -> Any:
    """Return the default behavior policy in control: uniform if a bound needs a fixed chain."""
    is_optimistic = (
        config.explores_by_default
        and model is None
        and config.algorithm.supports_optimism
        and config.features is None
        and config.federation.sync_every is None
    )
    return config.algorithm.default_behavior or (Optimistic() if is_optimistic else None)


def _validate_optimism(config: AgentConfig) -> None:
    if config.policy is not None or not config.algorithm.supports_optimism:
        raise ValueError(
            "behavior=Optimistic() requires an off-policy agent that learns the optimal values, "
            f"such as QLearning or CertaintyEquivalence, got {config.name}. Use another behavior."
        )


def _tabulate_policy(indexer: ObservationIndexer, policy: Any, name: str) -> Floats:
    """Return `policy`, the setting `name`, as a table whose rows `indexer` updates."""
    environment = indexer.environment
    if isinstance(policy, EpsilonGreedy | Softmax | Optimistic):
        raise TypeError(f"{policy} depends on the estimate, so pass it as behavior=, not {name}=.")
    if isinstance(indexer, FeatureRingBuffer):
        table = indexer.create_policy_table(build_probability_function(policy, environment, name))
    else:
        record_omitted_states = partial(indexer.omitted_states.add_states, name)
        table = environment.build_policy_table(policy, indexer.legal, name, record_omitted_states)
        table = np.array(table, order="C")
    if indexer.read_mask is not None and hasattr(policy, "predict"):
        # An agent's policy table is used unchanged. Other models are called with each new mask.
        has_table = isinstance(getattr(policy, "policy", None), np.ndarray)
        if isinstance(indexer, FeatureRingBuffer) or not has_table:
            predictor = make_predictor(policy, environment.observation_space, environment.actions)
            indexer.predictors.append((table, predictor))
    indexer.policies.append((name, table))
    return table


def _validate_exploration(
    config: AgentConfig, exploration: EpsilonGreedy | Softmax | Optimistic
) -> None:
    algorithm = config.algorithm
    if isinstance(exploration, Optimistic):
        _validate_optimism(config)
    is_prediction = config.policy is not None or not algorithm.control
    if algorithm.on_policy and is_prediction:
        raise _create_off_policy_error(config)
    if not algorithm.estimates_action_values:
        raise ValueError(
            f"behavior={exploration} requires action values, but {config.name} learns state "
            "values. Pass a fixed behavior."
        )
    if config.sampling != SamplingMode.TRAJECTORY:
        raise ValueError(
            f'behavior={exploration} acts along a trajectory, got sampling="{config.sampling}". '
            'Use sampling="trajectory".'
        )
    is_scheduled = any(isinstance(value, LinearSchedule) for value in vars(exploration).values())
    if is_scheduled and (algorithm.is_model_based or getattr(algorithm, "restart", False)):
        cause = "applies no updates" if algorithm.is_model_based else "resets it with restart=True"
        raise ValueError(
            f"The schedule in behavior={exploration} follows the update count, but {config.name} "
            f"{cause}. Use a constant epsilon or temperature."
        )
    is_greedy = isinstance(exploration, EpsilonGreedy) and get_final_value(exploration.epsilon) == 0
    if is_prediction and is_greedy:
        raise ValueError(
            "With epsilon=0 the behavior may never take the policy's actions. Use epsilon > 0. "
            f"Got behavior={exploration}."
        )


def validate_coverage(
    config: AgentConfig, indexer: ObservationIndexer, tasks: list[Task]
) -> str | None:
    """Validate that the behavior policies take every action that the evaluated policy takes.

    Rows that are not yet known are validated by `indexer` when they are observed.

    Returns:
        The name of a pair that no agent of a one-step federation takes, or None.

    Raises:
        NotApplicable: If a behavior policy that must cover the policy by itself does not.
    """
    algorithm, environment, policy = config.algorithm, indexer.environment, tasks[0].policy
    behaviors = [task.behavior for task in dict.fromkeys(tasks) if task.behavior is not None]
    if policy is None or not behaviors:
        return None
    # One-step methods on action values need no ratio, so a federation can cover pairs jointly.
    is_joint = (
        config.federation.n_agents > 1
        and algorithm.estimates_action_values
        and algorithm.window == 1
    )
    for group in [behaviors] if is_joint else [[each] for each in behaviors]:
        if any(np.may_share_memory(*pair) for pair in product(group, (policy, indexer.uniform))):
            continue
        if _is_filled_lazily(indexer, policy):
            indexer.checks.append(partial(_validate_row_coverage, environment, policy, group))
            continue
        is_uncovered = (policy > 0) & (sum(group) == 0) & _get_reachable_mask(environment.model)
        if is_uncovered.any():
            pair_name = environment.names.format_pair(*np.argwhere(is_uncovered)[0])
            if is_joint:
                return pair_name
            raise create_coverage_error(pair_name)
    return None


def validate_stackable_rules(
    config: AgentConfig, indexer: ObservationIndexer, rules: Mapping[Task, Rule]
) -> None:
    """Raise ValueError if a rule reads a behavior table whose later rows it would not receive.

    The tables in which federated agents differ are copied when the learners are created.
    """
    for task, rule in rules.items():
        table: Any = task.behavior
        if table is None or all(np.may_share_memory(table, other.behavior) for other in rules):
            continue
        is_read = any(leaf is table for _, leaf in walk_tree((rule.params, rule.memory)))
        if is_read and _is_filled_lazily(indexer, table):
            raise ValueError(
                f"{config.name} reads each agent's behavior as a table, which on "
                f"{indexer.environment.name} is filled in only as states are observed. Give all "
                "agents the same behavior, or use an agent such as Retrace or VTrace."
            )


def _is_filled_lazily(indexer: ObservationIndexer, table: Floats) -> bool:
    depends_on_masks = indexer.read_mask is not None and np.may_share_memory(table, indexer.uniform)
    return isinstance(indexer, FeatureRingBuffer) or bool(indexer.predictors) or depends_on_masks


def _get_reachable_mask(model: FiniteMDP | None) -> Bools | bool:
    return True if model is None else model.reachable[:, None]


def _validate_row_coverage(
    environment: Environment, policy: Floats, behaviors: list[Floats], row: int, observation: Any
) -> None:
    # For one row, lists are several times faster than arrays.
    rows = (table[row].tolist() for table in (policy, *behaviors))
    for action, (probability, *behavior_probabilities) in enumerate(zip(*rows, strict=True)):
        if probability and not any(behavior_probabilities):
            action_name = environment.names.format_action(action)
            raise create_coverage_error(f"{action_name} at the observation {observation}")


def create_coverage_error(pair_name: str) -> NotApplicable:
    """Return the error for `pair_name`, which the policy takes and no behavior policy does."""
    return NotApplicable(
        f"The policy takes {pair_name}, but the behavior never does, so no sample can evaluate "
        "it. Use a behavior that covers the policy."
    )


def _create_off_policy_error(config: AgentConfig) -> ValueError:
    return ValueError(
        f"{config.name} is on-policy, so behavior must equal the policy that it evaluates. Omit "
        "behavior=, or use an off-policy agent such as Retrace or VTrace."
    )


def build_probability_function(
    policy: Any, environment: Environment, name: str
) -> Callable[[Any], Floats]:
    """Return the setting `name` as a function from an observation to action probabilities."""
    actions = environment.actions
    legal = np.ones((1, actions.size), bool)
    if hasattr(policy, "predict"):
        one_hot = np.eye(actions.size)
        predict_index = make_predictor(policy, environment.observation_space, actions)
        return lambda observation: one_hot[predict_index(observation, legal[0])]

    def validate_probabilities(probabilities: Any) -> Floats:
        if np.shape(probabilities) != (actions.size,):
            raise ValueError(
                f"On {environment.observation_space}, {name} must be {actions.size} probabilities, "
                "a function from an observation to those, or a model with predict, got shape "
                f"{np.shape(probabilities)}."
            )
        return build_policy_table(np.asarray(probabilities, float)[None], legal, name=name)[0]

    if callable(policy):
        return lambda observation: validate_probabilities(policy(observation))
    distribution = validate_probabilities(policy)
    return lambda observation: distribution
