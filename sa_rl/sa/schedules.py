"""`LinearSchedule`: a parameter that changes during training."""

import math
from dataclasses import dataclass

from sa_rl._util.validation import validate_integer, validate_range


@dataclass(frozen=True)
class LinearSchedule:
    """A value that moves linearly from `start` to `end`, and then stays at `end`.

    Each learner follows the schedule by its own number of updates, which continues across calls
    of `learn`. There is one update for each step, which a multi-step method applies with a delay.

    Args:
        start: The value at the first step.
        end: The value from `step_count` on.
        step_count: The number of steps over which the value changes.

    Raises:
        ValueError: If `start` or `end` is not finite, or `step_count` is not a positive integer.
    """

    start: float
    end: float
    step_count: int

    def __post_init__(self) -> None:
        for name in "start", "end":
            value = validate_range(name, getattr(self, name), -math.inf, math.inf, exclusive=True)
            object.__setattr__(self, name, value)
        object.__setattr__(self, "step_count", validate_integer("step_count", self.step_count))


def validate_parameter(
    name: str, value: float | LinearSchedule, low: float, high: float, exclusive: bool = False
) -> float | LinearSchedule:
    """Return `value` if it is a number or a schedule that stays between `low` and `high`."""
    if not isinstance(value, LinearSchedule):
        return validate_range(name, value, low, high, exclusive=exclusive)
    validate_range(f"The start of {name}", value.start, low, high, exclusive=exclusive)
    validate_range(f"The end of {name}", value.end, low, high, exclusive=exclusive)
    return value


def get_final_value(value: float | LinearSchedule) -> float:
    """Return the value at which a schedule ends, or `value` itself if it is a number."""
    return value.end if isinstance(value, LinearSchedule) else value
