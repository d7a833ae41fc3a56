"""Find an environment's model and action masks, and verify them against its `step`."""

import inspect
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym

from sa_rl.envs.adapters import masks, tables
from sa_rl.envs.adapters.factories import list_wrappers
from sa_rl.envs.adapters.model_comparison import find_model_difference
from sa_rl.envs.adapters.probing import preserve_generator, sample_rollouts
from sa_rl.envs.adapters.reset_options import apply_reset_options
from sa_rl.envs.adapters.spot_check import find_disagreements, find_start_disagreements
from sa_rl.envs.mdp_env import MDPEnv
from sa_rl.mdp.gym_tables import NotATable
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.spaces import SpaceIndex

SPOT_CHECK_STEPS = 4000


@dataclass(frozen=True)
class Discovery:
    """The result of `discover_model`.

    Attributes:
        model: The verified model, or None.
        read_mask: The reader of the legal actions, or None if every action is always legal.
        live_reason: The reason why the model cannot replace `step`, or an empty string.
        disagreements: Every difference between the table and the behavior of `step`.
        declared_model: The table before masks, time limits and an estimated start are applied.
        has_probed_start: Whether sampled resets estimated or checked the start distribution.
    """

    model: FiniteMDP | None
    read_mask: masks.MaskReader | None
    live_reason: str = ""
    disagreements: list[str] = field(default_factory=list)
    declared_model: FiniteMDP | None = None
    has_probed_start: bool = False


@dataclass(frozen=True)
class TableRules:
    """The rules that determine which transition table is read, and when it is trusted."""

    legacy: bool = False
    """Use the rules of versions up to 0.3.0, on which an agent that they saved depends: only the
    innermost `P`, no `isd`, and only the spot check for an overridden `step` or `reset`."""

    def find_layer(self, env: gym.Env[Any, Any]) -> gym.Env[Any, Any] | None:
        """Return the wrapper or environment whose table applies to `env`, or None."""
        return tables.find_table_layer(env.unwrapped if self.legacy else env)

    def find_override(
        self, env: gym.Env[Any, Any], layer: gym.Env[Any, Any], method_name: str
    ) -> str | None:
        """Return a phrase for the code that replaces `method_name`, or None."""
        return None if self.legacy else tables.find_override(env, layer, method_name)

    def is_stock(self, env: gym.Env[Any, Any], layer: gym.Env[Any, Any]) -> bool:
        """Return whether `env` is known to follow the table of `layer`, without a spot check."""
        if self.legacy:
            modules = (getattr(method, "__module__", "") for method in (layer.step, layer.reset))
            return all(module.startswith(tables.STOCK_MODULES) for module in modules)
        return get_probe_layer(env) is layer and tables.has_stock_methods(layer)

    def read_table(
        self, layer: gym.Env[Any, Any], observations: SpaceIndex, actions: SpaceIndex
    ) -> tuple[FiniteMDP, bool]:
        """Return the declared model, and whether it includes a start distribution."""
        start_attributes = tables.START_ATTRIBUTES[: 1 if self.legacy else None]
        return tables.read_table(layer, observations, actions, start_attributes)

    def get_unusable_reason(self, env: gym.Env[Any, Any]) -> str:
        """Return why the table cannot be used whatever it contains, or an empty string."""
        layer = self.find_layer(env)
        if layer is None:
            return "it has no transition table P"
        covered_wrappers = list_wrappers(layer)
        for wrapper in tables.list_modifying_wrappers(env):
            if wrapper not in covered_wrappers:
                return f"its table P does not account for the wrapper {type(wrapper).__name__}"
        if getattr(env.unwrapped, "fickle_passenger", False):
            return "its table P ignores the option fickle_passenger=True"
        if override := self.find_override(env, layer, "step"):
            return f"its table P does not account for {override}"
        return ""


DEFAULT_TABLE_RULES = TableRules()


def find_time_limit(env: gym.Env[Any, Any]) -> int | None:
    """Return the minimum limit of the `TimeLimit` wrappers of `env`, or None if it has none."""
    wrappers = (each for each in list_wrappers(env) if type(each) is gym.wrappers.TimeLimit)
    return min((wrapper._max_episode_steps for wrapper in wrappers), default=None)


def discover_model(
    env: gym.Env[Any, Any],
    observations: SpaceIndex | None,
    actions: SpaceIndex,
    action_mask: Any,
    check_steps: int | None = None,
    *,
    reset_options: dict[str, Any] | None = None,
    rules: TableRules = DEFAULT_TABLE_RULES,
) -> Discovery:
    """Find the model and the action masks of `env`.

    Args:
        env: The instance. It may be reset and stepped; its random generator is restored.
        observations: The index of the observation space, or None if it is not tabulated.
        actions: The index of the action space.
        action_mask: The source of the legal actions, as for `open_environment`.
        check_steps: The length of the spot check. If set, even a stock table is checked.
        reset_options: The `options` of every `reset`.
        rules: The rules for reading the table.
    """
    if reset_options is not None:
        with preserve_generator(env):  # The table may exist only after a reset with these options.
            _read_reset_info(get_probe_layer(env), reset_options)
    reader = _select_mask_reader(env, observations, actions, action_mask, reset_options)
    if unusable_reason := rules.get_unusable_reason(env):
        return Discovery(None, reader, unusable_reason)
    if observations is None:
        return Discovery(None, reader, "its observations cannot be tabulated")
    try:
        discovery = _read_and_verify_model(
            env, observations, actions, reader, check_steps, reset_options, rules
        )
    except NotATable as error:
        return Discovery(None, reader, str(error), [str(error)])
    if discovery.model is None:
        return discovery

    model = discovery.model
    if time_limit := find_time_limit(env):
        model = replace(model, time_limit=min(time_limit, model.time_limit or time_limit))
    # Live stepping also reads the legal actions from the model, so the two cannot differ.
    reader = None if model.legal.all() else masks.TableMask(actions, observations, model.legal)
    reason = discovery.live_reason or _get_recording_reason(env)
    return replace(discovery, model=model, read_mask=reader, live_reason=reason)


def get_probe_layer(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    """Return the innermost layer that has the transitions of `env`, to bypass outer recorders."""
    modifying_wrappers = tables.list_modifying_wrappers(env)
    for layer in list_wrappers(env):
        if layer in modifying_wrappers or vars(layer).keys() & {"step", "reset"}:
            return layer
    return env.unwrapped


def _get_recording_reason(env: gym.Env[Any, Any]) -> str:
    """Return the reason why `env` must be stepped despite a valid model, or an empty string."""
    if recorders := list(filter(tables.is_recording_wrapper, list_wrappers(env))):
        return f"the wrapper {type(recorders[0]).__name__} records every step"
    if env.unwrapped.render_mode == "human":
        return 'the option render_mode="human" renders every step'
    return ""


def _read_reset_info(
    env: gym.Env[Any, Any], reset_options: dict[str, Any] | None
) -> dict[str, Any]:
    """Reset `env` and return its `info`. Raise TypeError for the legacy Gym interface."""
    try:
        inspect.signature(env.reset).bind(
            seed=0, **({} if reset_options is None else {"options": 0})
        )
    except TypeError:
        result = None
    else:
        result = apply_reset_options(env, reset_options).reset(seed=0)
    if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], dict)):
        raise TypeError(
            f"{type(env).__name__} does not follow Gymnasium's interface, in which "
            "reset(*, seed=None, options=None) returns (observation, info), and step returns "
            "(observation, reward, terminated, truncated, info)."
        )
    return result[1]


def _select_mask_reader(
    env: gym.Env[Any, Any],
    observations: SpaceIndex | None,
    actions: SpaceIndex,
    action_mask: Any,
    reset_options: dict[str, Any] | None,
) -> masks.MaskReader | None:
    if action_mask is False:
        return None
    if action_mask is not None and action_mask is not True:
        return masks.create_mask_reader(action_mask, observations, actions)
    base_env, modifying_wrappers = env.unwrapped, tables.list_modifying_wrappers(env)
    # Taxi is Gymnasium's only environment with a mask. It is advisory: step accepts any action.
    is_toy_text = any(
        base.__module__.startswith(tables.TOY_TEXT_PACKAGE) for base in type(base_env).__mro__
    )
    if action_mask is None and is_toy_text and hasattr(base_env, "action_mask"):
        return masks.find_mask_reader(env, {}, actions)
    if (
        action_mask is None
        and type(base_env).__module__.startswith("gymnasium.envs.")
        and not modifying_wrappers
    ):
        return masks.find_mask_reader(env, {}, actions)
    if (
        isinstance(base_env, MDPEnv)
        and tables.has_stock_methods(base_env)
        and not modifying_wrappers
    ):
        return masks.InfoMask(actions) if base_env.has_masks else None
    with preserve_generator(env):  # Outer wrappers that record episodes do not receive this reset.
        info = _read_reset_info(get_probe_layer(env), reset_options)
    reader = masks.find_mask_reader(env, info, actions)
    if reader is None and action_mask:
        raise ValueError(
            'action_mask=True, but reset returns no info["action_mask"] and there is no '
            "action_masks() method. Pass a function of the observation or an (S, A) array."
        )
    return reader


def _read_and_verify_model(
    env: gym.Env[Any, Any],
    observations: SpaceIndex,
    actions: SpaceIndex,
    reader: masks.MaskReader | None,
    check_steps: int | None,
    reset_options: dict[str, Any] | None,
    rules: TableRules,
) -> Discovery:
    """Read the table, apply the masks, and compare the result with sampled steps."""
    layer: Any = rules.find_layer(env)
    probe_layer = get_probe_layer(env)
    is_stock = rules.is_stock(env, layer)
    if not is_stock:
        with preserve_generator(env):  # reset may rebuild the table.
            _read_reset_info(probe_layer, reset_options)
    declared_model, has_start = rules.read_table(layer, observations, actions)
    model = declared_model
    env_reader = reader if isinstance(reader, masks.InfoMask | masks.MethodMask) else None
    state_reader = reader
    if env_reader and _has_state_parameter(getattr(layer, "action_mask", None)):
        state_reader = masks.FunctionMask(actions, layer.action_mask)
    legal = model.legal
    if isinstance(state_reader, masks.FunctionMask | masks.TableMask):
        legal = legal & masks.tabulate_masks(state_reader, model, observations)
    if is_stock and check_steps is None:
        return Discovery(
            masks.restrict_actions(model, legal), reader, declared_model=declared_model
        )

    steps = check_steps or SPOT_CHECK_STEPS
    statistics = sample_rollouts(
        apply_reset_options(probe_layer, reset_options),
        observations,
        actions,
        steps,
        read_mask=env_reader,
        weights=legal,
        resets=steps // 4,
        allow_non_finite=True,
    )
    final_model, _ = rules.read_table(layer, observations, actions)
    if change := find_model_difference(declared_model, final_model):
        reason = f"its table P changes during step or reset: {change}"
        return Discovery(None, reader, reason, [reason])
    reset_override = rules.find_override(env, layer, "reset")
    live_reason = f"its table P does not account for {reset_override}" if reset_override else ""
    is_probed = bool(not has_start or reset_override or reset_options)
    is_probed |= isinstance(layer, gym.Wrapper)
    if has_start and is_probed:
        # The declared distribution may describe only the original reset with default options.
        has_start = not any(find_start_disagreements(model, statistics))
    if not has_start:
        model = replace(model, start=statistics.estimate_start_distribution(model.n_states))
        if len(statistics.starts) > 1:
            model = replace(model, estimated=True)
            live_reason = live_reason or (
                "it starts at random and has no initial_state_distrib, so the "
                "distribution of its first state is only estimated"
            )
    model = masks.restrict_actions(model, legal) if not statistics.dead_end_states else model
    if disagreements := list(find_disagreements(model, statistics)):
        return Discovery(
            None, reader, f"its table P disagrees with step: {disagreements[0]}", disagreements
        )
    model = replace(model, time_limit=statistics.time_limit or model.time_limit)
    return Discovery(model, reader, live_reason, [], declared_model, is_probed)


def _has_state_parameter(method: Any) -> bool:
    """Return whether `method` has one parameter, like Taxi's `action_mask(state)`."""
    return callable(method) and len(inspect.signature(method).parameters) == 1
