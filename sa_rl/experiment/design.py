"""The schema of an experiment: environments, algorithms, grids, sample count and metric."""

import math
import os
import tomllib
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from sa_rl._util.validation import validate_integer
from sa_rl.experiment.settings_parser import format_label_value, validate_keys

MAX_CONFIGURATION_COUNT = 10_000
_MAX_LABEL_LENGTH = 60


def _flatten_grid(grid: Any, prefix: str = "") -> dict[str, list[Any]]:
    """Flatten `grid` into dotted keys, since TOML parses `stepsize.a = [...]` as a table."""
    if not isinstance(grid, Mapping):
        raise ValueError(f"grid must be a table of lists such as {{ n = [1, 2] }}, got {grid!r}.")
    flat_grid: dict[str, list[Any]] = {}
    for key, values in grid.items():
        if isinstance(values, Mapping):
            flat_grid |= _flatten_grid(values, f"{prefix}{key}.")
        elif isinstance(values, list | tuple | range | np.ndarray) and len(values):
            flat_grid[f"{prefix}{key}"] = [
                v.item() if isinstance(v, np.generic) else v for v in values
            ]
        else:
            raise ValueError(f"{prefix}{key} must be a list of one or more values, got {values!r}.")
    return flat_grid


Grid = Annotated[dict[str, list[Any]], BeforeValidator(_flatten_grid)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True)

    @model_validator(mode="before")
    @classmethod
    def _validate_known_keys(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            validate_keys("This table", data, cls.model_fields)
        return data


class EnvironmentEntry(_StrictModel):
    env: Any
    options: dict[str, Any] = {}
    reset_options: dict[str, Any] | None = None
    grid: Grid = {}


class AlgorithmEntry(_StrictModel):
    agent: Any
    settings: dict[str, Any] = {}
    grid: Grid = {}
    environments: list[str] | None = None
    """The names of the environments on which it runs; by default all."""


class Experiment(_StrictModel):
    """The content of an experiment file, or the arguments of `compare`."""

    name: str = "comparison"
    total_timesteps: int
    gamma: float | None = None
    horizon: int | None = None
    n_runs: int | None = None
    seed: int | None = None
    environments: dict[str, EnvironmentEntry] = {}
    algorithms: dict[str, AlgorithmEntry]
    defaults: dict[str, Any] = {}
    grid: Grid = {}
    metric: str | None = None
    measures: dict[str, Any] = {}
    log_at: list[int] | None = None
    steps_per_agent: bool = False
    include: list[str] = []

    @field_validator("total_timesteps", "horizon", "n_runs", "seed", "log_at", mode="before")
    @classmethod
    def _validate_counts(cls, value: Any, info: ValidationInfo) -> Any:
        name = str(info.field_name)
        try:
            if name == "log_at" and value is not None:
                return sorted({validate_integer(name, step) for step in np.ravel(value).tolist()})
            return None if value is None else validate_integer(name, value, int(name != "seed"))
        except TypeError as error:
            raise ValueError(str(error)) from None

    @field_validator("environments", mode="before")
    @classmethod
    def _normalize_environments(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            items = value if isinstance(value, list | tuple) else [value]
            value = dict(
                zip(deduplicate_names(list(map(_get_default_name, items))), items, strict=True)
            )
        return {
            name: {"env": name, **entry} if isinstance(entry, Mapping) else {"env": entry}
            for name, entry in value.items()
        }

    @field_validator("algorithms", mode="before")
    @classmethod
    def _normalize_algorithms(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            value = dict(
                zip(deduplicate_names(list(map(_get_default_name, value))), value, strict=True)
            )
        if not isinstance(value, Mapping) or not value:
            raise ValueError(f"algorithms must name at least one algorithm, got {value!r}.")
        entries = {}
        for name, entry in value.items():
            settings = dict(entry) if isinstance(entry, Mapping) else {"agent": entry}
            if "agent" not in settings:
                validate_keys(
                    repr(name), get_close_matches("agent", map(str, settings), 1, 0.8), ["agent"]
                )
            agent, grid = settings.pop("agent", name), settings.pop("grid", {})
            environments = settings.pop("environments", None)
            entries[str(name)] = {"agent": agent, "grid": grid, "settings": settings}
            entries[str(name)]["environments"] = environments
        return entries

    @model_validator(mode="after")
    def _validate_environment_names(self) -> Self:
        for name, entry in self.algorithms.items():
            names = entry.environments
            if names is not None and not (names and set(names) <= self.environments.keys()):
                raise ValueError(
                    f"environments of the algorithm {name!r} must list some of "
                    f"{list(self.environments)}, got {names}."
                )
        return self

    @model_validator(mode="after")
    def _validate_size(self) -> Self:
        if self.log_at and self.log_at[-1] > self.total_timesteps:
            raise ValueError(
                f"log_at must not exceed total_timesteps, got {self.log_at[-1]:,} "
                f"with total_timesteps={self.total_timesteps:,}."
            )
        environments = (
            sum(_count_grid_points(entry.grid) for entry in self.environments.values()) or 1
        )
        count = environments * sum(
            _count_grid_points(self.grid | e.grid) for e in self.algorithms.values()
        )
        if count > MAX_CONFIGURATION_COUNT:
            raise ValueError(
                f"The grids give {count:,} configurations, and the maximum is "
                f"{MAX_CONFIGURATION_COUNT:,}. Use fewer values, or split the experiment."
            )
        return self

    @property
    def shared_settings(self) -> dict[str, Any]:
        """The settings that apply to every algorithm that does not override them."""
        common = {
            "gamma": self.gamma,
            "horizon": self.horizon,
            "n_runs": self.n_runs,
            "seed": self.seed,
        }
        return {key: value for key, value in common.items() if value is not None} | self.defaults


def validate_experiment(data: Mapping[str, Any]) -> Experiment:
    """Return `data` as an `Experiment`, or raise a ValueError that names the invalid key."""
    try:
        return Experiment.model_validate(data)
    except ValidationError as errors:
        first_error = errors.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        if first_error["type"] == "missing":
            raise ValueError(f"{location} is missing.") from None
        cause = (
            first_error.get("ctx", {}).get("error")
            or f"{first_error['msg']}, got {first_error['input']!r}."
        )
        if not location:
            raise ValueError(str(cause).replace("This table", "An experiment")) from None
        raise ValueError(f"In {location}: {cause}") from None


def read_experiment(path: str | os.PathLike[str]) -> Experiment:
    """Read an experiment from the TOML file `path`. Its default name is the file's stem."""
    try:
        data = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    experiment = validate_experiment({"name": Path(path).stem, **data})
    if not experiment.environments:
        raise ValueError(
            'environments is missing. Add a line such as environments = ["FrozenLake-v1"]'
        )
    return experiment


def iterate_grid_points(
    grid: Mapping[str, list[Any]],
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield each combination of the values in `grid`, and the same combination for a label."""
    axes = [list(zip(values, _format_grid_labels(values), strict=True)) for values in grid.values()]
    for point in product(*axes):
        entries = dict(zip(grid, point, strict=True))
        yield {k: value for k, (value, _) in entries.items()}, {k: v[1] for k, v in entries.items()}


def apply_grid_point(settings: Mapping[str, Any], point: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` updated with `point`, whose dotted keys address nested tables."""
    merged = dict(settings)
    for key in sorted(point, key=lambda key: key.count(".")):
        outer, _, inner = key.partition(".")
        table = merged.get(outer, {})
        if inner and not isinstance(table, Mapping):
            raise ValueError(f"The grid sets {key}, but {outer} is {table!r} and not a table.")
        merged[outer] = apply_grid_point(table, {inner: point[key]}) if inner else point[key]
    return merged


def deduplicate_names(names: list[str], separator: str = " #") -> list[str]:
    """Return `names` with numeric suffixes added to case-insensitive duplicates."""
    used_names, unique_names = set(), []
    for name in names:
        candidate, number = name, 1
        while candidate.casefold() in used_names:
            number += 1
            candidate = f"{name}{separator}{number}"
        used_names.add(candidate.casefold())
        unique_names.append(candidate)
    return unique_names


def _format_grid_labels(values: list[Any]) -> list[Any]:
    texts = [format_label_value(value) for value in values]
    if len(set(texts)) < len(texts) or max(map(len, texts)) > _MAX_LABEL_LENGTH:
        return [f"#{index + 1}" for index in range(len(values))]
    return [v if isinstance(v, int | float) else t for v, t in zip(values, texts, strict=True)]


def _count_grid_points(grid: Mapping[str, list[Any]]) -> int:
    return math.prod(map(len, grid.values()))


def _get_default_name(item: Any) -> str:
    if isinstance(item, str | os.PathLike):
        return os.fspath(item)
    registered_id = getattr(getattr(item, "spec", None), "id", None)
    name = registered_id or getattr(item, "name", None) or getattr(item, "__name__", None)
    return name if isinstance(name, str) else type(item).__name__
