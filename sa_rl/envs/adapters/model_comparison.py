"""Exact comparison of two models of what should be one environment."""

import numpy as np

from sa_rl.mdp.model import FiniteMDP

_RELATIVE_TOLERANCE = 1e-6  # A table may have been stored as float32.


def validate_same_model(expected: FiniteMDP | None, actual: FiniteMDP | None, name: str) -> None:
    """Check that two instances of an environment have the same model.

    Args:
        expected: The model of the first instance, or None if it has none.
        actual: The model of another instance, or None if it has none.
        name: The environment's name, for the error message.

    Raises:
        ValueError: If the transitions, rewards, start distributions or time limits differ.
    """
    if difference := find_model_difference(expected, actual):
        raise create_mismatch_error(name, difference)


def create_mismatch_error(name: str, difference: str) -> ValueError:
    """Return the error for an instance of `name` that differs from the model by `difference`."""
    return ValueError(
        f"An instance of {name} differs from the model of the first instance: {difference}. "
        "Errors, bounds and comparisons require one MDP. If the constructor draws a random "
        "problem, draw it once and pass it to every instance (for FrozenLake, "
        "desc=generate_random_map(seed=0))."
    )


def find_model_difference(expected: FiniteMDP | None, actual: FiniteMDP | None) -> str | None:
    """Return a clause that describes the first difference of `actual` from `expected`, or None."""
    if expected is actual:
        return None
    if expected is None or actual is None:
        return "only one of them has a usable transition table"
    shape, expected_shape = actual.legal.shape, expected.legal.shape
    if shape != expected_shape:
        return f"(n_states, n_actions) is {shape}, expected {expected_shape}"
    if (pair := _find_differing_pair(expected, actual)) is not None:
        state, action = divmod(pair, expected.n_actions)
        return (
            f"in state {expected.state_labels[state]!r}, action "
            f"{expected.action_labels[action]!r} has the outcomes "
            f"{actual.outcomes(state, action)}, expected {expected.outcomes(state, action)}"
        )
    if actual.time_limit != expected.time_limit:
        return f"time_limit is {actual.time_limit}, expected {expected.time_limit}"
    start_differs = _is_different(actual.start, expected.start)
    # Two estimates of one start distribution differ by sampling error.
    if start_differs.any() and not (expected.estimated or actual.estimated):
        state = int(start_differs.argmax())
        return (
            f"the start probability of state {expected.state_labels[state]!r} is "
            f"{actual.start[state]:.6g}, expected {expected.start[state]:.6g}"
        )
    return None


def _find_differing_pair(expected: FiniteMDP, actual: FiniteMDP) -> int | None:
    """Return the index of a state-action pair whose (sorted) outcomes differ, or None."""
    count_differs = actual.offsets[1:] != expected.offsets[1:]
    if count_differs.any():
        return int(count_differs.argmax())
    outcome_differs = (
        (actual.next_state != expected.next_state)
        | (actual.terminated != expected.terminated)
        | _is_different(actual.probability, expected.probability)
        | _is_different(actual.reward, expected.reward)
    )
    return int(expected.outcome_pair[outcome_differs.argmax()]) if outcome_differs.any() else None


def _is_different(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return ~np.isclose(actual, expected, rtol=_RELATIVE_TOLERANCE, atol=0)
