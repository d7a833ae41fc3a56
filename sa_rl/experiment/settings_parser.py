"""Conversion of settings from plain data, as in TOML, to the objects that agents accept."""

import ast
import dataclasses
import inspect
import io
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

import sa_rl
from sa_rl._util.types import Floats
from sa_rl._util.validation import format_suggestion, validate_integer, validate_range
from sa_rl.agents.registry import get_named_agents
from sa_rl.envs.adapters.environment import Environment
from sa_rl.experiment.inputs import InputFiles, is_code_reference
from sa_rl.mdp.average import solve_average
from sa_rl.mdp.model import FiniteMDP
from sa_rl.mdp.planning import solve
from sa_rl.mdp.policies import build_uniform_policy
from sa_rl.training.config import format_unknown_setting

_POLICY_KEYS = ("policy", "behavior", "behaviors")


@dataclasses.dataclass(frozen=True)
class SettingsParser:
    """Parses the settings of an agent that will run on `environment` with discount `gamma`."""

    environment: Environment
    inputs: InputFiles
    gamma: float | None

    def parse_settings(self, raw_settings: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self._parse_value(key, value) for key, value in raw_settings.items()}

    def _parse_value(self, key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self._parse_value(key, item) for item in value]
        if is_code_reference(value):
            return self.inputs.get_member(value).load()
        if isinstance(value, str) and re.fullmatch(r"\w+\(.*\)", value):
            return self._build_object(key, *_parse_call(value))
        if isinstance(value, str) and key in _POLICY_KEYS:
            return self._build_object(key, value, {})
        if not isinstance(value, Mapping):
            return value
        if value.keys() == {"file"}:
            return self._load_array(value["file"])
        if "type" not in value:
            raise ValueError(
                f'The table for {key} requires a type, as in {{ type = "PerVisit", a = 20 }}, '
                f'or a file, as in {{ file = "table.npy" }}, but it has {", ".join(value)}.'
            )
        return self._build_object(
            key, value["type"], {k: v for k, v in value.items() if k != "type"}
        )

    def _build_object(
        self, key: str, type_name: Any, raw_settings: Mapping[str, Any], *positional: Any
    ) -> Any:
        constructor = self._resolve_constructor(key, type_name)
        accepted_keys, arguments = (
            get_parameter_names(constructor),
            self.parse_settings(raw_settings),
        )
        positional = tuple(
            self._parse_value("An argument", item) if isinstance(item, str) else item
            for item in positional
        )
        if accepted_keys is not None:
            if accepted_keys[:1] == ["mdp"]:
                positional, accepted_keys = (
                    (self._require_model(type_name), *positional),
                    accepted_keys[1:],
                )
            validate_keys(str(type_name), arguments, accepted_keys)
        return constructor(*positional, **arguments)

    def _resolve_constructor(self, key: str, type_name: Any) -> Callable[..., Any]:
        if is_code_reference(type_name):
            return self.inputs.get_member(type_name).load()
        policies: dict[str, Any] = {}
        if key in _POLICY_KEYS:
            policies = {
                "uniform": self._build_uniform_policy,
                "optimal": self._build_optimal_policy,
                "random": _build_random_policy,
            }
        if isinstance(type_name, str) and type_name in policies:
            return policies[type_name]
        if type_name in dir(sa_rl) and dataclasses.is_dataclass(getattr(sa_rl, type_name)):
            return getattr(sa_rl, type_name)
        agents = {name: agent.algorithm_type for name, agent in get_named_agents().items()}
        if isinstance(type_name, str) and (algorithm := agents.get(type_name)):
            return algorithm
        classes = [name for name in dir(sa_rl) if name[0].isupper()]
        dataclass_names = [
            name for name in classes if dataclasses.is_dataclass(getattr(sa_rl, name))
        ]
        hint = format_suggestion(str(type_name), [*policies, *dataclass_names, *agents])
        raise ValueError(f"{key} cannot be of type {type_name!r}. {hint}")

    def _load_array(self, file: Any) -> Floats:
        if not str(file).endswith(".npy"):
            raise ValueError(f"file must be a .npy file written by numpy.save, got {file!r}.")
        return np.load(io.BytesIO(self.inputs.read_file(file)), allow_pickle=False)

    def _require_model(self, type_name: str) -> FiniteMDP:
        if self.environment.model is None:
            raise ValueError(
                f'"{type_name}" requires a model, and {self.environment.name} has none.'
            )
        return self.environment.model

    def _build_uniform_policy(self) -> Floats | None:
        # Without a model, masks are only known during training, so the agent's default is used.
        model = self.environment.model
        if model is not None:
            return build_uniform_policy(model.legal)
        states, actions = self.environment.observations, self.environment.actions.size
        if self.environment.read_mask is not None:
            return None
        return np.full(actions if states is None else (states.size, actions), 1 / actions)

    def _build_optimal_policy(self, mdp: FiniteMDP, epsilon: float = 0.0) -> Floats:
        epsilon = validate_range("epsilon", epsilon, 0, 1)
        solution = solve_average(mdp) if self.gamma is None else solve(mdp, self.gamma)
        return (1 - epsilon) * solution.policy + epsilon * build_uniform_policy(mdp.legal)


def _parse_call(text: str) -> tuple[Any, ...]:
    """Parse `text`, such as "PerVisit(20, h=20)", into name, keywords and positional arguments."""
    try:
        call: Any = ast.parse(text, mode="eval").body
        keywords = {keyword.arg: _parse_argument(keyword.value) for keyword in call.keywords}
        return call.func.id, keywords, *map(_parse_argument, call.args)
    except SyntaxError, ValueError, AttributeError:
        raise ValueError(
            f"{text!r} must be a name with literal arguments, such as PerVisit(20, 20, 1)."
        ) from None


def _parse_argument(node: ast.expr) -> Any:
    """Return the value of the literal `node`, or its source text if it is a nested schedule."""
    text = ast.unparse(node)
    return text if text.startswith("LinearSchedule(") else ast.literal_eval(node)


def _build_random_policy(mdp: FiniteMDP, seed: int = 0) -> Floats:
    """Return a random policy for `mdp`, determined by `seed`.

    Each state's probabilities are uniform on the simplex over its legal actions.
    """
    rng = np.random.default_rng(validate_integer("seed", seed, 0))
    weights = rng.exponential(size=mdp.legal.shape) * mdp.legal
    totals = weights.sum(axis=1, keepdims=True)
    return weights / np.where(totals > 0, totals, 1)


def get_parameter_names(function: Callable[..., Any]) -> list[str] | None:
    """Return the parameter names of `function`, or None if it accepts arbitrary keywords."""
    signature_parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature_parameters):
        return None
    return [parameter.name for parameter in signature_parameters]


def validate_keys(owner: str, keys: Iterable[str], accepted_keys: Iterable[str]) -> None:
    accepted_keys = list(accepted_keys)
    for key in keys:
        if key not in accepted_keys:
            raise ValueError(format_unknown_setting(owner, str(key), accepted_keys))


def format_label_value(value: Any) -> str:
    """Format `value` for a label, as in PerVisit(a=20, h=20)."""
    if isinstance(value, Mapping):
        arguments = ", ".join(
            f"{k}={format_label_value(v)}" for k, v in value.items() if k != "type"
        )
        return f"{format_label_value(value.get('type', ''))}({arguments})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_label_value, value))}]"
    return getattr(value, "__name__", None) or " ".join(str(value).split())
