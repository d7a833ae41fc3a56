"""`Environment`: the spaces, model and action masks of an environment in any supported form."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.utils.env_checker import data_equivalence

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl.envs.adapters.discovery import (
    DEFAULT_TABLE_RULES,
    SPOT_CHECK_STEPS,
    TableRules,
    discover_model,
    find_time_limit,
    get_probe_layer,
)
from sa_rl.envs.adapters.factories import is_legacy_gym_object, resolve_spec, validate_env
from sa_rl.envs.adapters.hidden_state import get_hidden_state_reason
from sa_rl.envs.adapters.masks import MaskReader
from sa_rl.envs.adapters.model_comparison import (
    create_mismatch_error,
    find_model_difference,
    validate_same_model,
)
from sa_rl.envs.adapters.probing import sample_rollouts
from sa_rl.envs.adapters.reset_options import apply_reset_options, validate_reset_options
from sa_rl.envs.adapters.simulators import find_simulator
from sa_rl.envs.adapters.spot_check import find_disagreements
from sa_rl.envs.mdp_env import MDPEnv
from sa_rl.envs.simulator import Simulator
from sa_rl.mdp.limits import TooLarge, validate_model_size
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.names import Names
from sa_rl.mdp.policies import build_policy_table, find_inactive_states
from sa_rl.mdp.spaces import NotFinite, SpaceIndex, index_space


@dataclass(frozen=True, eq=False, repr=False)
class Environment:
    """The description of an environment that agents use. Create it with `open_environment`.

    Attributes:
        name: The name for messages and reports.
        model: The dynamics of `step`, including masks and the time limit, or None if unknown.
        is_live: Whether samples must come from `step`, which is possible even with a model.
        live_reason: A clause that completes "it is stepped live because", or an empty string.
        has_unused_table: Whether it is stepped live although it has a table. Agents warn about
            this.
        observation_space: The Gymnasium observation space.
        action_space: The Gymnasium action space.
        observations: The index of the observations, or None if they cannot be tabulated.
        non_tabular_reason: The cause and the remedy if `observations` is None, else an empty
            string.
        actions: The index of the actions.
        read_mask: The reader of the legal actions, or None if every action is always legal.
        env_id: The Gymnasium id, if it is sufficient to rebuild the environment.
        source: The user's instance, or a factory of instances.
        reset_options: The `options` of every `reset`.
        hidden_state_reason: The state that the observation omits and the remedy, if known.
        model_from_table: Whether `model` was read from `P` rather than passed as a model.
        declared_model: The table as it was read, which is used to detect later edits.
        table_rules: The rules by which the table was read.
        time_limit: The step count at which a `TimeLimit` wrapper truncates episodes, or None.
        simulator: The functions of a `SimulatorEnv`, or None for any other environment.
        has_probed_start: Whether sampled resets estimated or checked `model.start`.
    """

    name: str
    model: FiniteMDP | None
    is_live: bool
    live_reason: str
    has_unused_table: bool
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    observations: SpaceIndex | None
    non_tabular_reason: str
    actions: SpaceIndex
    read_mask: MaskReader | None
    env_id: str | None
    source: gym.Env[Any, Any] | Callable[[], gym.Env[Any, Any]]
    reset_options: dict[str, Any] | None = None
    hidden_state_reason: str | None = None
    model_from_table: bool = False
    declared_model: FiniteMDP | None = None
    table_rules: TableRules = DEFAULT_TABLE_RULES
    time_limit: int | None = None
    simulator: Simulator | None = None
    has_probed_start: bool = False

    @property
    def samples_from_table(self) -> bool:
        """Whether samples are drawn from an environment's `P` instead of its `step`."""
        return self.model_from_table and not self.is_live

    def create_instances(self, count: int) -> list[gym.Env[Any, Any]]:
        """Return `count` separate instances: new ones, or the one that the user passed.

        Each resets with `reset_options`. Release them with `close_instances`.

        Raises:
            ValueError: If an instance differs from the model, or fewer than `count` are available.
        """
        source = self.source
        instances: list[gym.Env[Any, Any]] = []
        try:
            for _ in range(count):
                instances.append(source if isinstance(source, gym.Env) else validate_env(source()))
            if len({id(env.unwrapped) for env in instances}) < count:
                raise ValueError(
                    f"{count} live runs require {count} instances of {self.name}, but there is "
                    "only one, and copies of it could share a random generator. Pass its id, its "
                    "class, or a function that makes a new one at each call."
                )
            for env in instances:
                if env is source:
                    self.validate_table_unchanged()
                else:
                    self.validate_instance(env)
        except BaseException:
            self.close_instances(instances)
            raise
        return [apply_reset_options(env, self.reset_options) for env in instances]

    def close_instances(self, instances: Iterable[gym.Env[Any, Any]]) -> None:
        """Close `instances`, unless they are the instance that the user passed."""
        if not isinstance(self.source, gym.Env):
            with ExitStack() as stack:  # Closes the remaining instances if one close() raises.
                for env in instances:
                    stack.callback(env.close)

    @contextmanager
    def open_instance(self) -> Iterator[gym.Env[Any, Any]]:
        """Yield one environment to step, and close it afterwards if it was created here."""
        instances = self.create_instances(1)
        try:
            yield instances[0]
        finally:
            self.close_instances(instances)

    def reopen(self, action_mask: Any) -> Environment:
        """Describe the same MDP under another `action_mask`.

        Raises:
            ValueError: If the factory now gives another table.
        """
        reopened = open_environment(
            self.source,
            action_mask=action_mask,
            reset_options=self.reset_options,
            table_rules=self.table_rules,
        )
        if self.declared_model is not None and reopened.declared_model is not None:
            validate_same_model(self.declared_model, reopened.declared_model, self.name)
        model_from_table = reopened.model_from_table or self.model_from_table
        return replace(
            reopened,
            name=self.name,
            model_from_table=model_from_table and reopened.model is not None,
        )

    def replace_source(self, spec: Any) -> Environment:
        """Return this description with instances from `spec`, which must be the same MDP.

        Raises:
            ValueError: If the spaces or the model of `spec` differ from these.
        """
        _, env, factory, _ = resolve_spec(
            spec.source if isinstance(spec, Environment) else spec, {}
        )
        try:
            self.validate_instance(env)
        finally:
            if factory is not None:
                env.close()
        return replace(self, source=factory or env, env_id=None, declared_model=None)

    def validate_instance(self, env: gym.Env[Any, Any]) -> None:
        """Check that `env` has these spaces and this model. It may be reset and stepped.

        Tables are compared exactly. An instance without a usable table gets the spot check.

        Raises:
            ValueError: If `env` differs.
        """
        expected_spaces = self.observation_space, self.action_space
        if (env.observation_space, env.action_space) != expected_spaces:
            raise ValueError(
                f"{env} has other spaces than {self.name}, expected {expected_spaces}."
            )
        hidden_state_reason = get_hidden_state_reason(env)
        if hidden_state_reason and not self.hidden_state_reason:
            raise ValueError(f"{env} has hidden state, unlike {self.name}. {hidden_state_reason}")
        if difference := self._find_instance_difference(env):
            raise create_mismatch_error(self.name, difference)

    def _find_instance_difference(self, env: gym.Env[Any, Any]) -> str | None:
        model, observations, actions = self.model, self.observations, self.actions
        if model is None or observations is None:
            return None
        options, rules = self.reset_options, self.table_rules
        result = discover_model(
            env, observations, actions, model.legal, reset_options=options, rules=rules
        )
        if result.model is not None:
            return find_model_difference(model, result.model)
        probe_env = apply_reset_options(get_probe_layer(env), options)
        samples = sample_rollouts(
            probe_env, observations, actions, SPOT_CHECK_STEPS, weights=model.legal
        )
        return next(find_disagreements(model, samples), None)

    def validate_table_unchanged(self) -> None:
        """Check that the user's instance still has the table that was read. It is not stepped.

        Raises:
            ValueError: If its table was edited, or its `step` replaced, since it was opened.
        """
        env, rules = self.source, self.table_rules
        if self.declared_model is None or not isinstance(env, gym.Env):
            return
        change: str | None = rules.get_unusable_reason(env)
        if not change and (layer := rules.find_layer(env)) is not None:
            current_model, _ = rules.read_table(layer, self.require_observations(), self.actions)
            change = find_model_difference(self.declared_model, current_model)
        if change:
            raise ValueError(
                f"{self.name} was modified after its table P was read: {change}. Create a new "
                "agent on the modified environment, with initial=agent.values to keep the estimate."
            )

    def require_model(self) -> FiniteMDP:
        """Return `model`, or raise ValueError with the reason why there is none."""
        if self.model is None:
            remedy = self.non_tabular_reason or (
                "Learn from it directly, or estimate a model with sa_rl.estimate_mdp(env, steps)."
            )
            raise ValueError(f"{self.name} has no model, because {self.live_reason}. {remedy}")
        return self.model

    def require_observations(self) -> SpaceIndex:
        """Return `observations`, or raise ValueError with the reason why there is no index."""
        if self.observations is None:
            raise ValueError(self.non_tabular_reason)
        return self.observations

    @property
    def names(self) -> Names:
        """The names of states and actions for messages: the model's labels, or space elements."""
        if self.model is not None:
            return self.model.names
        states = int if self.observations is None else self.observations.get_element
        return Names(states, self.actions.get_element)

    def build_policy_table(
        self,
        policy: Any,
        legal: Bools,
        name: str = "policy",
        may_omit: Callable[[Ints], Bools] | None = None,
    ) -> Floats:
        """Return the validated (S, A) probabilities of `policy`, queried in this environment's
        spaces.

        The model determines the states in which `policy` may have no action. Without a model,
        `may_omit` does.
        """
        if self.model is not None:
            may_omit = partial(find_inactive_states, self.model)
        spaces = self.observations, self.actions
        return build_policy_table(policy, legal, *spaces, name, self.names, may_omit)

    def __repr__(self) -> str:
        description = f"stepped live because {self.live_reason}" if self.is_live else self.model
        return f"Environment({self.name}, {description})"


def open_environment(
    spec: Any,
    *,
    action_mask: Any = None,
    reset_options: Mapping[str, Any] | None = None,
    table_rules: TableRules | None = None,
    **make_kwargs: Any,
) -> Environment:
    """Describe an environment: its spaces, model and masks.

    A custom instance is reset, and stepped if it has a table. Its random generator is restored.

    Args:
        spec: An environment, a factory, an id, `module:id`, `file.py:Class`, a model file, a table
            `P` or a model.
        action_mask: None to use the environment's masks (except Taxi's, which is advisory), True
            to require them, False to ignore them, a function of the observation, or an (S, A)
            array.
        reset_options: The `options` of every `reset`.
        table_rules: The rules for reading the table. Only loading a saved agent changes them.
        **make_kwargs: Arguments for the constructor or the file reader.

    Returns:
        The description.

    Raises:
        TypeError: If `spec` is none of these forms, or does not follow Gymnasium's interface.
        ValueError: If the actions are not finite, or `action_mask` is invalid.
    """
    options = validate_reset_options(reset_options)
    if isinstance(spec, Environment):
        options = spec.reset_options if options is None else options
        if (
            table_rules is None
            and not make_kwargs
            and data_equivalence(options, spec.reset_options, exact=True)
        ):
            return spec if action_mask is None else spec.reopen(action_mask)
        spec, table_rules = spec.source, table_rules or spec.table_rules
    rules = table_rules or DEFAULT_TABLE_RULES
    name, env, factory, env_id = resolve_spec(spec, make_kwargs)
    try:
        observations, actions, non_tabular_reason = _index_spaces(env)
        discovery = discover_model(
            env, observations, actions, action_mask, reset_options=options, rules=rules
        )
        table_layer = rules.find_layer(env)
        return Environment(
            name=name,
            model=discovery.model,
            is_live=bool(discovery.live_reason),
            live_reason=discovery.live_reason,
            has_unused_table=bool(discovery.live_reason) and table_layer is not None,
            observation_space=env.observation_space,
            action_space=env.action_space,
            observations=observations,
            non_tabular_reason=non_tabular_reason,
            actions=actions,
            read_mask=discovery.read_mask,
            env_id=env_id if action_mask is None and options is None else None,
            source=factory or env,
            reset_options=options,
            hidden_state_reason=get_hidden_state_reason(env),
            model_from_table=discovery.model is not None and not isinstance(table_layer, MDPEnv),
            declared_model=discovery.declared_model,
            table_rules=rules,
            time_limit=find_time_limit(env),
            simulator=find_simulator(env, discovery.read_mask),
            has_probed_start=discovery.has_probed_start,
        )
    finally:
        if factory is not None:
            env.close()


def _index_spaces(env: gym.Env[Any, Any]) -> tuple[SpaceIndex | None, SpaceIndex, str]:
    """Return the observation index or None, the action index, and the reason for a None."""
    for name in "observation_space", "action_space":
        space = getattr(env, name, None)
        if not isinstance(space, gym.Space) and is_legacy_gym_object(space):
            raise TypeError(
                f"The {name} of {type(env.unwrapped).__name__} comes from the legacy gym package. "
                "Build it with gymnasium.spaces."
            )
        if not isinstance(space, gym.Space):
            raise TypeError(
                f"{type(env.unwrapped).__name__} must set {name} to a Gymnasium space, "
                f"got {space!r}."
            )
    try:
        actions = index_space(env.action_space)
    except (NotFinite, TooLarge) as error:
        raise ValueError(
            f"Agents require a finite action space. {error} Wrap the environment to reduce it, "
            "for instance in gymnasium.wrappers.DiscretizeAction."
        ) from None
    try:
        observations = index_space(env.observation_space)
        validate_model_size(observations.size, actions.size, remedy="")
    except (NotFinite, TooLarge) as error:
        remedy = "Pass features=, such as tile coding, to make the agent linear."
        return None, actions, f"The observations do not fit in a table. {error} {remedy}"
    return observations, actions, ""
