"""Construction of an agent or a baseline from its name and settings."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

import sa_rl
from sa_rl._util.validation import DEFAULT_GAMMA, format_suggestion
from sa_rl.agents.agent import Agent
from sa_rl.agents.federated import Federated
from sa_rl.agents.registry import get_named_agents
from sa_rl.envs.adapters.environment import Environment, open_environment
from sa_rl.experiment.baselines import SHARED_WITH_BASELINES, Baseline
from sa_rl.experiment.inputs import InputFiles, is_code_reference
from sa_rl.experiment.settings_parser import SettingsParser, validate_keys
from sa_rl.sb3 import BASELINES
from sa_rl.training.algorithm import Algorithm

_RESERVED_KEYWORDS = {"self", "env", "algorithm", "tensorboard_log", "name", "threads"}
_ENVIRONMENT_OPTIONS = ("action_mask", "reset_options")
_FEDERATION_KEYS = ("n_agents", "sync_every", "behaviors", "averaging")


def build_learner(
    agent_spec: Any,
    settings: Mapping[str, Any],
    shared_settings: Mapping[str, Any],
    environment: Environment,
    inputs: InputFiles,
) -> Agent | Baseline:
    """Build an untrained learner from `settings` and the `shared_settings` that apply to it.

    `agent_spec` is a name, a `file.py:Name` reference, an `Agent` or `Algorithm` class, an
    `Algorithm` instance, or a function of the environment and the settings.
    """
    if isinstance(agent_spec, str) and agent_spec in BASELINES:
        if (horizon := shared_settings.get("horizon")) is not None:
            raise ValueError(
                f"{agent_spec} learns a stationary policy and takes no horizon, got "
                f"horizon={horizon}. Set horizon on the other algorithms only."
            )
        defaults = {
            key: value for key, value in shared_settings.items() if key in SHARED_WITH_BASELINES
        }
        # A baseline must face the same environment as the agents that it is compared with.
        options = {
            k: v for k, v in {**shared_settings, **settings}.items() if k in _ENVIRONMENT_OPTIONS
        }
        options = SettingsParser(environment, inputs, None).parse_settings(options)
        model_settings = {k: v for k, v in settings.items() if k not in _ENVIRONMENT_OPTIONS}
        return Baseline(
            agent_spec, open_environment(environment, **options), defaults | model_settings
        )
    agent_spec, raw_settings = (
        _resolve_agent_spec(agent_spec, inputs),
        {**shared_settings, **settings},
    )
    algorithm_type = _get_algorithm_type(agent_spec)
    field_names = (
        [field.name for field in dataclasses.fields(algorithm_type)] if algorithm_type else []
    )
    if algorithm_type is not None:
        accepted_keys = [
            *field_names,
            *_get_agent_keywords(Agent),
            *_get_agent_keywords(agent_spec),
            "federation",
            "grid",
        ]
        validate_keys(
            getattr(agent_spec, "__name__", algorithm_type.__name__),
            raw_settings,
            set(accepted_keys),
        )

    federation = raw_settings.pop("federation", None)
    parser = SettingsParser(environment, inputs, raw_settings.get("gamma", DEFAULT_GAMMA))
    algorithm_settings = parser.parse_settings(
        {key: raw_settings.pop(key) for key in field_names if key in raw_settings}
    )
    algorithm = None
    if algorithm_type is not None:
        is_instance = isinstance(agent_spec, Algorithm)
        algorithm = (
            dataclasses.replace(agent_spec, **algorithm_settings)
            if is_instance
            else algorithm_type(**algorithm_settings)
        )
        if not algorithm.discounted and "gamma" not in settings:
            raw_settings.pop("gamma", None)
            parser = dataclasses.replace(parser, gamma=None)
    agent_settings = parser.parse_settings(raw_settings)
    if isinstance(agent_spec, Algorithm) or agent_spec is algorithm_type:
        agent = Agent(environment, algorithm, **agent_settings)
    else:
        agent = agent_spec(environment, **algorithm_settings, **agent_settings)
    if not isinstance(agent, Agent):
        raise TypeError(f"{agent_spec!r} must return an agent, but returned {agent!r}.")
    _validate_uniform_policies(
        agent,
        [
            key
            for key in raw_settings
            if raw_settings[key] is not None and agent_settings[key] is None
        ],
    )
    return agent if federation is None else _build_federation(agent, federation, parser)


def _validate_uniform_policies(agent: Agent, defaulted_keys: list[str]) -> None:
    """Raise ValueError if a policy of `agent` in `defaulted_keys` is not uniform.

    Those keys were set to "uniform" and resolved to the agent's default.
    """
    task = agent.task
    for key, table in ("policy", task.policy), ("behavior", task.behavior):
        if key in defaulted_keys and (
            table is None or not np.may_share_memory(table, agent.resolved.indexer.uniform)
        ):
            raise ValueError(
                f'{key} = "uniform" requires the legal actions in advance for {agent.name}. Give '
                "the environment a model, or give action_mask and the policy as arrays."
            )


def _resolve_agent_spec(agent_spec: Any, inputs: InputFiles) -> Any:
    if is_code_reference(agent_spec):
        agent_spec = inputs.get_member(agent_spec).load()
    elif agent_spec == "Federated":
        raise ValueError(
            'agent = "Federated" is not supported. '
            "To federate an agent, name it and add federation = { n_agents = 4, sync_every = 100 }."
        )
    elif isinstance(agent_spec, str):
        if agent_spec not in dir(sa_rl.agents) or not _get_algorithm_type(
            getattr(sa_rl.agents, agent_spec)
        ):
            hint = format_suggestion(agent_spec, [*get_named_agents(), *BASELINES])
            raise ValueError(f"Unknown agent {agent_spec!r}. {hint} A custom one is file.py:Class.")
        return getattr(sa_rl.agents, agent_spec)
    if not (callable(agent_spec) or isinstance(agent_spec, Algorithm)):
        raise TypeError(
            f"agent must be a name, an Agent class or an Algorithm, got {agent_spec!r}."
        )
    return agent_spec


def _get_algorithm_type(agent_spec: Any) -> Any:
    if isinstance(agent_spec, Algorithm):
        return type(agent_spec)
    if (
        isinstance(agent_spec, type)
        and issubclass(agent_spec, Algorithm)
        and agent_spec is not Algorithm
    ):
        return agent_spec
    return getattr(agent_spec, "algorithm_type", None)


def _get_agent_keywords(agent_spec: Any) -> list[str]:
    if not (isinstance(agent_spec, type) and issubclass(agent_spec, Agent)):
        return []
    parameters = inspect.signature(agent_spec).parameters.values()
    names = (
        parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD
    )
    return [name for name in names if name not in _RESERVED_KEYWORDS]


def _build_federation(agent: Agent, federation: Any, parser: SettingsParser) -> Federated:
    if not isinstance(federation, Mapping):
        raise TypeError(
            f"federation must be a table such as {{ n_agents = 4 }}, got {federation!r}."
        )
    validate_keys("federation", federation, _FEDERATION_KEYS)
    return Federated(agent, **parser.parse_settings(federation))
