"""Resolve an id, class, file, table or model to a first instance and a factory."""

import inspect
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym

from sa_rl._util.validation import format_suggestion
from sa_rl.envs.adapters.file_members import FileMember
from sa_rl.envs.adapters.vector import VectorEnvView
from sa_rl.envs.mdp_env import MDPEnv
from sa_rl.mdp.files import load_mdp
from sa_rl.mdp.gym_tables import read_bare_table
from sa_rl.mdp.model import FiniteMDP

_SUPPORTED_FORMS = (
    "a Gymnasium environment, a function that makes one, an id, module:id, file.py:Class, "
    "a .csv or .npz model file, a table P[state][action], or a FiniteMDP"
)


class ResolvedSpec(NamedTuple):
    """The first instance of an environment, and the factory that creates further ones."""

    name: str
    env: gym.Env[Any, Any]
    factory: Callable[[], gym.Env[Any, Any]] | None
    """None if `env` belongs to the user. Otherwise the caller must close `env`."""
    env_id: str | None = None


def resolve_spec(spec: Any, settings: dict[str, Any]) -> ResolvedSpec:
    """Create the first instance of `spec`, passing `settings` to its constructor or reader."""
    try:
        return _dispatch_spec(spec, settings)
    except TypeError as error:
        for option in settings:
            if f"unexpected keyword argument {option!r}" in str(error):
                parameters = _list_parameters(spec)
                advice = format_suggestion(option, parameters) if parameters else "It has none."
                name = "A table" if isinstance(spec, Mapping) else getattr(spec, "__name__", spec)
                raise TypeError(f"{name} has no option {option!r}. {advice}") from error
        raise


def _dispatch_spec(spec: Any, settings: dict[str, Any]) -> ResolvedSpec:
    if isinstance(spec, str | os.PathLike):
        return _resolve_string(os.fspath(spec), settings)
    if isinstance(spec, gym.envs.registration.EnvSpec):
        return _resolve_factory(partial(gym.make, spec, **settings), spec.id)
    if isinstance(spec, Mapping):
        model = read_bare_table(spec, **settings)
        return _resolve_model(model, model.name)
    if callable(spec):
        return _resolve_factory(partial(spec, **settings))
    if settings:
        raise TypeError(
            f"The options {sorted(settings)} cannot be applied to an environment or model that is "
            "already constructed. Pass them to its constructor, or pass its id or class here."
        )
    if isinstance(spec, FiniteMDP):
        return _resolve_model(spec, spec.name)
    if isinstance(spec, gym.vector.VectorEnv):
        name = spec.spec.id if spec.spec else type(spec.unwrapped).__name__
        return ResolvedSpec(name, VectorEnvView(spec), None)
    return ResolvedSpec(_get_env_name(validate_env(spec)), spec, None)


def validate_env(env: Any) -> gym.Env[Any, Any]:
    """Return `env` if it is a single Gymnasium environment without automatic resets."""
    if isinstance(env, gym.vector.VectorEnv) or hasattr(env, "step_async"):
        raise TypeError(
            f"{type(env).__name__} is a vector environment, which resets itself and would show a "
            "false transition from each last state to the next start. Pass a function that makes "
            "one environment, with n_envs=, or an instance of gymnasium.vector.VectorEnv itself."
        )
    if not isinstance(env, gym.Env) and is_legacy_gym_object(env):
        raise TypeError(
            f"{type(env).__name__} is an environment of the legacy gym package, and sa_rl requires "
            "a gymnasium.Env. Use `import gymnasium as gym`, or install shimmy and pass "
            "shimmy.GymV21CompatibilityV0(env=env) (GymV26CompatibilityV0 for gym 0.26)."
        )
    if not isinstance(env, gym.Env):
        raise TypeError(f"Expected {_SUPPORTED_FORMS}; got {type(env).__name__}.")
    if any(isinstance(layer, gym.wrappers.Autoreset) for layer in list_wrappers(env)):
        raise TypeError(
            "The Autoreset wrapper would show a false transition from each last state to the next "
            "start. Remove it: agents reset the environment themselves."
        )
    return env


def is_legacy_gym_object(value: Any) -> bool:
    """Return whether the class of `value` derives from one in the legacy `gym` package."""
    return any(base.__module__.partition(".")[0] == "gym" for base in type(value).__mro__)


def list_wrappers(env: gym.Env[Any, Any]) -> list[gym.Wrapper[Any, Any, Any, Any]]:
    """Return the wrappers of `env`, outermost first."""
    return [env, *list_wrappers(env.env)] if isinstance(env, gym.Wrapper) else []


def _resolve_string(text: str, settings: dict[str, Any]) -> ResolvedSpec:
    file, _, attribute = text.rpartition(":")
    if file.endswith(".py"):
        factory = partial(FileMember.from_reference(text), **settings)
        return _resolve_factory(factory, attribute)
    if text.endswith(".py"):
        raise ValueError(
            f"{text!r} is only a file. Name the class or function, as in {text}:MyEnv."
        )
    if _is_model_file(text):
        return _resolve_model(load_mdp(text, **settings), Path(text).stem)
    try:
        env = validate_env(gym.make(text, **settings))
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv) as error:
        raise ValueError(f"{error} An environment is {_SUPPORTED_FORMS}.") from None
    # Unlike the id, the EnvSpec also works in a process that has not registered the environment.
    factory = partial(gym.make, gym.spec(_get_env_name(env)), **settings)
    return ResolvedSpec(_get_env_name(env), env, factory, None if settings else text)


def _is_model_file(text: str) -> bool:
    return Path(text).suffix.lower() in (".csv", ".tsv", ".txt", ".npz") or os.path.isfile(text)


def _list_parameters(spec: Any) -> list[str]:
    """Return the names of the keyword arguments that `spec` accepts."""
    if isinstance(spec, str | os.PathLike):
        text = os.fspath(spec)
        if ".py:" in text:
            spec = FileMember.from_reference(text).load()
        else:
            spec = load_mdp if _is_model_file(text) else gym.registry.get(text.rpartition(":")[2])
    constructor = (
        read_bare_table if isinstance(spec, Mapping) else getattr(spec, "entry_point", spec)
    )
    constructor = (
        gym.envs.registration.load_env_creator(constructor)
        if isinstance(constructor, str)
        else constructor
    )
    constructor = getattr(constructor, "build_mdp", constructor)
    return list(inspect.signature(constructor).parameters) if callable(constructor) else []


def _resolve_model(mdp: FiniteMDP, name: str) -> ResolvedSpec:
    return ResolvedSpec(name, MDPEnv(mdp), partial(MDPEnv, mdp))


def _resolve_factory(factory: Callable[[], Any], name: str = "") -> ResolvedSpec:
    env = factory()
    if isinstance(env, Mapping):
        env = read_bare_table(env)
    if isinstance(env, FiniteMDP):
        return _resolve_model(env, name or env.name)
    validate_env(env)
    name = name or _get_env_name(env)
    return ResolvedSpec(name, env, factory if _is_instance_factory(factory, env) else None)


def _is_instance_factory(factory: Any, first_instance: gym.Env[Any, Any]) -> bool:
    """Return False for a function such as `lambda: env`, whose result sa_rl must not close."""
    is_env_class = isinstance(factory.func, type) and not issubclass(factory.func, gym.Wrapper)
    if is_env_class or factory.func is gym.make:
        return True
    second_instance = validate_env(factory())
    if second_instance.unwrapped is first_instance.unwrapped:
        return False
    second_instance.close()
    return True


def _get_env_name(env: gym.Env[Any, Any]) -> str:
    base_env = env.unwrapped
    if base_env.spec:
        return base_env.spec.id
    return base_env.mdp.name if type(base_env) is MDPEnv else type(base_env).__name__
