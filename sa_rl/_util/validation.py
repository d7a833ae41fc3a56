"""Validation of scalar arguments. Each error message names the argument and its value."""

import difflib
import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

DEFAULT_GAMMA = 0.99
MAX_HORIZON = 10**6


def validate_integer(name: str, number: Any, minimum: int = 1, maximum: int = 2**62) -> int:
    """Return `number` as an int from `minimum` to `maximum`.

    An integral float such as 1e6 is valid.
    """
    number = _unwrap_scalar(number)
    if isinstance(number, bool) or not isinstance(number, Real):
        raise TypeError(f"{name} must be an integer, got {number!r}.")
    integer = int(number) if math.isfinite(number) else None  # type: ignore[call-overload]
    if integer is None or integer != number or integer < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {number}.")
    if integer > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, got {number}.")
    return integer


def validate_real(name: str, number: Any) -> float:
    """Return `number` as a float. Booleans are rejected."""
    if isinstance(number, bool) or not isinstance(number, Real):
        raise TypeError(f"{name} must be a number, got {number!r}.")
    return float(number)


def validate_range(
    name: str, number: Any, low: float, high: float, *, exclusive: bool = False
) -> float:
    """Return `number` as a float in [low, high], or in (low, high) if `exclusive`."""
    number = _unwrap_scalar(number)
    result = validate_real(name, number)
    if not (low < result < high if exclusive else low <= result <= high):
        interval = f"({low:g}, {high:g})" if exclusive else f"[{low:g}, {high:g}]"
        raise ValueError(f"{name} must lie in {interval}, got {number}.")
    return result


def _unwrap_scalar(number: Any) -> Any:
    """Return the item of a zero-dimensional array, which is how `.npz` files store scalars."""
    return number.item() if getattr(number, "shape", None) == () else number


def validate_reward_range(reward_range: Any, name: str = "reward_range") -> tuple[float, float]:
    """Return `reward_range` as two finite floats in increasing order."""
    try:
        low, high = map(float, reward_range)
    except TypeError, ValueError:
        low = high = math.nan
    if not -math.inf < low <= high < math.inf:
        raise ValueError(
            f"{name} must be two finite numbers (minimum, maximum), got {reward_range!r}."
        )
    return low, high


def validate_value_range(value_range: Any) -> tuple[float, float] | None:
    """Return `value_range` as two finite floats in increasing order, or None if it is None."""
    return None if value_range is None else validate_reward_range(value_range, "value_range")


def validate_horizon(horizon: Any) -> int | None:
    """Return `horizon`, a number of periods, as an int, or None if it is None."""
    return None if horizon is None else validate_integer("horizon", horizon, 1, MAX_HORIZON)


def get_default_gamma(horizon: int | None) -> float:
    """Return the discount that applies if `gamma` is omitted: 1 if there is a `horizon`."""
    return DEFAULT_GAMMA if horizon is None else 1.0


def validate_delta(delta: Any) -> float:
    """Return `delta`, the failure probability of a bound, as a float in (0, 1)."""
    return validate_range("delta", delta, 0, 1, exclusive=True)


def validate_choice(name: str, choice: Any, choices: Iterable[str]) -> str:
    """Return `choice`, which must be one of the strings in `choices`."""
    choices = list(choices)
    if not isinstance(choice, str) or choice not in choices:
        listing = ", ".join(f'"{option}"' for option in choices)
        raise ValueError(f"{name} must be one of {listing}, got {choice!r}.")
    return choice


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to `name`, or lists all `choices`."""
    choices = sorted(choices)
    matches = difflib.get_close_matches(name, choices, n=1)
    return f"Did you mean {matches[0]!r}?" if matches else f"The choices are: {', '.join(choices)}."
