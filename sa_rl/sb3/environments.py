"""Environment instances for Stable-Baselines3: one to train on, and a copy to inspect."""

from copy import Error as CopyError
from copy import deepcopy
from pickle import PicklingError
from typing import Any

import gymnasium as gym
from gymnasium import spaces, wrappers

from sa_rl.envs.adapters.environment import Environment, open_environment
from sa_rl.envs.adapters.factories import list_wrappers as list_wrappers
from sa_rl.envs.adapters.mask_wrapper import IndexedActions
from sa_rl.mdp.spaces import is_categorical


class _TrainingEnv(gym.Wrapper[Any, Any, Any, Any]):
    """A wrapper with re-encoded spaces, which keeps the description of the original environment."""

    def __init__(self, env: gym.Env[Any, Any], environment: Environment) -> None:
        super().__init__(env)
        self.environment = environment


def training_env(env: Any, **env_kwargs: Any) -> gym.Env[Any, Any]:
    """Return an instance of `env` in spaces that Stable-Baselines3 supports.

    Actions and categorical observations become indices. Other observations are flattened, unless
    their space is a `Box`. Masks are available from `action_masks()`, and `step` raises ValueError
    on an illegal action.

    Args:
        env: Anything that an agent accepts as its environment.
        **env_kwargs: `action_mask`, `reset_options`, or arguments of the environment's constructor.

    Returns:
        The instance, wrapped if a space or a mask requires it.

    Raises:
        TypeError: If `env` is not a supported environment.
        ValueError: If the action space is not finite, or `action_mask` is invalid.
    """
    environment = open_environment(env, **env_kwargs)
    states, actions = environment.observations, environment.actions
    instance = original = environment.create_instances(1)[0]
    if has_action_masks(environment) or instance.action_space != spaces.Discrete(actions.size):
        instance = IndexedActions(instance, actions, environment.read_mask)
    # A network reads an integer Box as coordinates: its one-hot encoding can be millions wide.
    if states is None or not is_categorical(instance.observation_space):
        if not isinstance(instance.observation_space, spaces.Box):
            instance = wrappers.FlattenObservation(instance)
    elif instance.observation_space != (state_space := spaces.Discrete(states.size)):
        instance = wrappers.TransformObservation(instance, states.index, state_space)
    return instance if instance is original else _TrainingEnv(instance, environment)


def inspect_environment(env: Any) -> Environment:
    """Return `open_environment(env)` without resetting or stepping an instance that is in use.

    Raises:
        ValueError: If `env` is an instance that cannot be copied.
    """
    if not isinstance(env, gym.Env):
        return open_environment(env)
    from stable_baselines3.common.monitor import Monitor

    while isinstance(env, Monitor):
        env = env.env
    if isinstance(env, _TrainingEnv):
        return env.environment
    omitted_attributes: list[str] = []
    copied_env = _copy_instance(env, omitted_attributes)
    try:
        return open_environment(copied_env)
    except Exception as error:
        if not omitted_attributes:
            raise
        raise ValueError(
            f"Exact metrics inspect a copy of {env}, but its attributes {omitted_attributes} "
            "cannot be copied. Pass env= as an id, a class or a function that creates an instance."
        ) from error


def _copy_instance(env: gym.Env[Any, Any], omitted_attributes: list[str]) -> gym.Env[Any, Any]:
    """Deep-copy `env`, replacing each uncopyable attribute, such as an open file, with None.

    The names of those attributes are appended to `omitted_attributes`.

    Layers are copied by attribute, because `deepcopy` would call the constructor of an `EzPickle`
    environment again, which may draw another random model.
    """
    layers = [*list_wrappers(env), env.unwrapped]
    memo: dict[int, Any] = {id(layer): object.__new__(type(layer)) for layer in layers}
    for layer in layers:
        for name, value in vars(layer).items():
            try:
                copied_value = deepcopy(value, memo)
            except TypeError, ValueError, RuntimeError, CopyError, PicklingError:
                copied_value = None
                omitted_attributes.append(name)
            vars(memo[id(layer)])[name] = copied_value
    return memo[id(env)]


def has_action_masks(environment: Environment) -> bool:
    """Return whether a reachable state of `environment` has an illegal action.

    Without a model, return whether a state may have one.
    """
    model = environment.model
    if model is None:
        return environment.read_mask is not None
    return not model.legal[model.reachable].all()
