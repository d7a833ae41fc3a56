"""The configuration of an agent, validated as far as is possible without an environment."""

import copy
import os
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

import numpy as np

from sa_rl._util.arrays import copy_read_only
from sa_rl._util.validation import (
    format_suggestion,
    get_default_gamma,
    validate_choice,
    validate_horizon,
    validate_integer,
    validate_range,
    validate_reward_range,
    validate_value_range,
)
from sa_rl.features import Features
from sa_rl.mdp.sampling_mode import SamplingMode
from sa_rl.sa.stepsizes import Stepsize, convert_to_stepsize
from sa_rl.training.algorithm import Algorithm

_MAX_ENV_COUNT = 256
# For each name that other libraries use: the keyword in this package, and a template of its value.
_SETTING_SYNONYMS = {
    **dict.fromkeys(["learning_rate", "lr", "alpha"], ("stepsize", "")),
    **dict.fromkeys(["discount", "discount_factor"], ("gamma", "")),
    **dict.fromkeys(["epsilon", "eps"], ("behavior", "EpsilonGreedy(epsilon)")),
}


@dataclass(frozen=True, eq=False)
class FederationConfig:
    """The agents that learn together in each run. `Federated` documents each field."""

    n_agents: int = 1
    sync_every: int | None = None
    averaging: str = "equal"
    behaviors: tuple[Any, ...] | None = None
    envs: tuple[Any, ...] | None = None


@dataclass(frozen=True, eq=False)
class AgentConfig:
    """Everything that defines an agent except its environment. `create_config` validates one.

    `Agent` documents the fields from `gamma` to `tensorboard_log`, the common settings.

    Attributes:
        explores_by_default: Whether `Optimistic()` is the default behavior without a model. Only a
            saved file sets it.
        deflates: Whether zero-gain loops are deflated at gamma = 1. Only a saved file sets it.
        projects: Whether the periodic projection is allowed. Only a saved file sets it.
        restart_limit: The number of steps after which an episode restarts, so that transient
            states are sampled again. None never restarts, and "auto" derives it from the model.
            Only a saved file sets it.
    """

    name: str
    algorithm: Algorithm
    gamma: float | None = None
    horizon: int | None = None
    policy: Any = None
    behavior: Any = None
    stepsize: Stepsize | None = None
    features: Any = None
    sampling: SamplingMode = SamplingMode.TRAJECTORY
    reward_range: tuple[float, float] | None = None
    value_range: tuple[float, float] | None = None
    continuing: bool = False
    initial: Any = 0.0
    polyak: bool = False
    n_runs: int = 1
    n_envs: int = 1
    certified_runs: int = 1
    seed: int = 0
    action_mask: Any = None
    reset_options: dict[str, Any] | None = None
    tensorboard_log: str | os.PathLike[str] | None = None
    federation: FederationConfig = FederationConfig()
    deflates: bool = True
    explores_by_default: bool = True
    projects: bool = True
    restart_limit: int | Literal["auto"] | None = "auto"

    @property
    def has_unbounded_sum(self) -> bool:
        """Whether a return sums rewards until termination, with no discount and no horizon."""
        return self.gamma == 1 and self.horizon is None

    @property
    def setting_names(self) -> list[str]:
        """The names of the common settings and of the algorithm's settings."""
        return [*SETTING_NAMES, *(field.name for field in fields(self.algorithm))]

    def create_variant(self, changes: Mapping[str, Any]) -> AgentConfig:
        """Return the configuration with `changes` to its name and its settings.

        Raises:
            TypeError: If a key of `changes` is not a setting.
        """
        changes = dict(changes)
        name = changes.pop("name", self.name)
        for key in changes.keys() - self.setting_names:
            raise TypeError(format_unknown_setting(f"A variant of {name}", key, self.setting_names))
        algorithm_keys = {field.name for field in fields(self.algorithm)} & changes.keys()
        algorithm = replace(self.algorithm, **{key: changes.pop(key) for key in algorithm_keys})
        if "initial" in changes and "seed" not in changes:
            # The old seed would replay the samples on which the new initial values may depend.
            changes["seed"] = derive_seed(self.seed)
        settings = {key: getattr(self, key) for key in SETTING_NAMES} | changes
        return create_config(name, algorithm, federation=self.federation, **settings)


SETTING_NAMES = [
    field.name
    for field in fields(AgentConfig)
    if field.name
    not in (
        "name",
        "algorithm",
        "federation",
        "deflates",
        "explores_by_default",
        "projects",
        "restart_limit",
    )
]
"""The names of the common settings, which every agent takes as keywords."""


def format_unknown_setting(owner: str, key: str, valid_keys: Collection[str]) -> str:
    """Return the error message for a `key` that is not among the `valid_keys` of `owner`."""
    keyword, template = _SETTING_SYNONYMS.get(key, ("", ""))
    advice = (
        f"Use {keyword}={template}."
        if keyword in valid_keys
        else format_suggestion(key, valid_keys)
    )
    return f"{owner} has no setting {key!r}. {advice if valid_keys else 'It takes none.'}"


def create_config(name: str, algorithm: Algorithm, /, **settings: Any) -> AgentConfig:
    """Validate the `settings` of an agent, and fill in their defaults.

    Args:
        name: The agent's name, for messages and logs.
        algorithm: The algorithm, which restricts the valid settings.
        **settings: Fields of `AgentConfig`, in any form that `Agent` accepts.

    Returns:
        The configuration, which holds copies of all arrays.

    Raises:
        TypeError: If a setting has the wrong type.
        ValueError: If a setting is out of range, or `algorithm` does not support it.
    """
    config = AgentConfig(name, algorithm, **settings)
    gamma, seed = config.gamma, settings.get("seed")
    horizon = validate_horizon(config.horizon)
    if algorithm.discounted:
        gamma = (
            get_default_gamma(horizon) if gamma is None else validate_range("gamma", gamma, 0, 1)
        )
    elif gamma is not None:
        raise ValueError(
            f"{name} learns the average reward, which has no gamma, got gamma={gamma}. Omit gamma."
        )
    sampling = _validate_sampling(config, settings.get("sampling"))
    _validate_supported_settings(config)
    for key in "polyak", "continuing":
        if not isinstance(flag := getattr(config, key), bool | np.bool_):
            raise TypeError(f"{key} must be True or False, got {flag!r}.")
    n_runs = validate_integer("n_runs", config.n_runs)
    keys = "policy", "behavior", "features", "initial", "action_mask", "reset_options"
    reward_range = config.reward_range
    return replace(
        config,
        gamma=gamma,
        horizon=horizon,
        sampling=sampling,
        polyak=bool(config.polyak),
        continuing=bool(config.continuing),
        n_runs=n_runs,
        n_envs=validate_integer("n_envs", config.n_envs, 1, _MAX_ENV_COUNT),
        certified_runs=validate_integer("certified_runs", config.certified_runs, 0, n_runs),
        seed=secrets.randbits(52) if seed is None else validate_integer("seed", seed, 0, 2**128),
        stepsize=None if config.stepsize is None else convert_to_stepsize(config.stepsize),
        reward_range=None if reward_range is None else validate_reward_range(reward_range),
        value_range=validate_value_range(config.value_range),
        **dict(zip(keys, copy_settings([getattr(config, key) for key in keys]), strict=True)),
    )


def _validate_sampling(config: AgentConfig, sampling: str | None) -> SamplingMode:
    modes = config.algorithm.sampling_modes
    mode = SamplingMode(
        validate_choice("sampling", sampling or modes[0], list(map(str, SamplingMode)))
    )
    if mode not in modes:
        raise ValueError(f'{config.name} cannot use sampling="{mode}". Use "{modes[0]}".')
    return mode


def _validate_supported_settings(config: AgentConfig) -> None:
    name, features = config.name, config.features
    if config.value_range is not None and not config.algorithm.discounted:
        raise ValueError(
            f"{name} learns the average reward, which has no returns to bound, got "
            f"value_range={config.value_range}. Omit value_range."
        )
    if config.algorithm.is_model_based and (config.stepsize is not None or config.polyak):
        raise ValueError(
            f"{name} solves its empirical model and has no iterates, got stepsize="
            f"{config.stepsize} and polyak={config.polyak}. Omit both."
        )
    if features is not None and not config.algorithm.takes_features:
        raise ValueError(f"{name} is tabular and takes no features. Omit features=.")
    if config.horizon is not None and (features is not None or not config.algorithm.takes_horizon):
        raise ValueError(
            f"{name}{'' if features is None else ' with features'} takes no horizon, got "
            f"horizon={config.horizon}. Use a tabular QLearning or CertaintyEquivalence, or add "
            "the period to the observation and terminate at the last one."
        )
    if isinstance(features, type) and issubclass(features, Features):
        raise TypeError(f"features must be an instance, as {features.__name__}(...), got a class.")
    if config.policy is not None and not config.algorithm.prediction:
        raise ValueError(
            f"{name} is a control algorithm and takes no policy=. To set how it acts, pass "
            "behavior=; to evaluate a policy, use an agent such as Retrace or NStepTD."
        )


def copy_settings(values: Sequence[Any]) -> tuple[Any, ...]:
    """Copy the array-like `values`, so that later edits by the caller cannot change the agent.

    An object that appears twice is copied once.
    """
    copies = {key: _copy_setting(value) for key, value in {id(v): v for v in values}.items()}
    return tuple(copies[id(value)] for value in values)


def _copy_setting(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return copy_read_only(value)
    if isinstance(value, list | tuple | dict):
        return copy.deepcopy(value)
    is_sparse_matrix = hasattr(value, "tocsr")
    if is_sparse_matrix:
        return value.copy()
    is_array_like = hasattr(value, "__array__") and not isinstance(value, np.generic)
    return _copy_setting(np.asarray(value)) if is_array_like else value


def derive_seed(seed: int) -> int:
    """Return a seed whose random streams are independent of those of `seed`."""
    return int(np.random.SeedSequence(seed).spawn(1)[0].generate_state(1, np.uint64)[0] >> 12)
