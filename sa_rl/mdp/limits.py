"""Size limits, which are checked before the corresponding arrays are allocated."""

MAX_PAIRS = 50_000_000
"""The maximum number of state-action pairs. One table of values then takes 400 MB."""

MAX_OUTCOMES = 200_000_000
"""The maximum number of outcomes in a model. Each takes 21 bytes."""

_USE_FEATURES = " Step it as an environment, and pass features= to make the agent linear."


class TooLarge(ValueError):
    """The error for a problem that exceeds a size limit."""


def validate_model_size(
    n_states: int, n_actions: int, n_outcomes: int = 0, remedy: str = _USE_FEATURES
) -> None:
    """Raise `TooLarge`, with `remedy` in its message, if a model exceeds the size limits."""
    if n_states * n_actions > MAX_PAIRS:
        raise TooLarge(
            f"{n_states:,} states and {n_actions:,} actions are too many to tabulate: the limit "
            f"is {MAX_PAIRS:,} state-action pairs.{remedy}"
        )
    if n_outcomes > MAX_OUTCOMES:
        raise TooLarge(
            f"A model with {n_outcomes:,} outcomes is too large: the limit is {MAX_OUTCOMES:,}."
            f"{remedy}"
        )


def validate_horizon_size(horizon: int, pair_count: int) -> None:
    """Raise `TooLarge` if `horizon` tables of `pair_count` values exceed the size limit."""
    if horizon * pair_count > MAX_PAIRS:
        raise TooLarge(
            f"horizon={horizon} needs a table of {pair_count:,} values for each period, and the "
            f"limit is {MAX_PAIRS:,} values in all. Use a shorter horizon, or gamma < 1 and "
            "horizon=None."
        )
