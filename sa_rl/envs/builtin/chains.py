"""Small chains that are standard tests of prediction, stability and exploration."""

import numpy as np

from sa_rl._util.types import Floats
from sa_rl._util.validation import validate_integer, validate_range
from sa_rl.envs.builtin.assembly import assemble_mdp, create_state_indices
from sa_rl.mdp.model import FiniteMDP


def random_walk(
    n_states: int = 19, left_reward: float = -1.0, right_reward: float = 1.0
) -> FiniteMDP:
    """Build a random walk that starts in the middle and terminates on leaving either end.

    There is one action, and no state is terminal. With the default rewards and γ = 1, state i has
    the value 2(i + 1)/(n_states + 1) − 1.

    Args:
        n_states: The number of states.
        left_reward: The reward for leaving at the left end.
        right_reward: The reward for leaving at the right end.

    Returns:
        The episodic model.

    Raises:
        ValueError: If `n_states` is not a positive integer.
    """
    state = create_state_indices(n_states, minimum=1, n_actions=1)
    is_first, is_last = state == 0, state == state[-1]
    outcomes = [
        (state, 0, 0.5, state - 1 + is_first, left_reward * is_first, is_first),
        (state, 0, 0.5, state + 1 - is_last, right_reward * is_last, is_last),
    ]
    return assemble_mdp(outcomes, start=len(state) // 2, action_labels=["walk"])


def boyan_chain(n_states: int = 13) -> FiniteMDP:
    """Build Boyan's chain, whose one action advances one or two states for a reward of −3.

    Episodes start in state 0 and terminate in the last state. The step from the state before it has
    the reward −2. A state's label is its distance from the end, and at γ = 1 its value is −2 times
    its label.

    Args:
        n_states: The number of states.

    Returns:
        The episodic model.

    Raises:
        ValueError: If `n_states` is less than 3.
    """
    state = create_state_indices(n_states, minimum=3, n_actions=1)
    early_states, last_state = state[:-2], state[-1]
    outcomes = [
        (early_states, 0, 0.5, early_states + 1, -3.0, False),
        (early_states, 0, 0.5, early_states + 2, -3.0, early_states + 2 == last_state),
        (last_state - 1, 0, 1.0, last_state, -2.0, True),
        (last_state, 0, 1.0, last_state, 0.0, True),
    ]
    return assemble_mdp(
        outcomes, start=0, state_labels=range(last_state, -1, -1), action_labels=["go"]
    )


def boyan_features(n_states: int = 13, n_features: int = 4) -> Floats:
    """Return features for `boyan_chain` that interpolate between evenly spaced states.

    They represent the true values exactly: by default, with the weights (−24, −16, −8, 0).

    Args:
        n_states: The number of states.
        n_features: The number of features.

    Returns:
        An array of shape (n_states, n_features).

    Raises:
        ValueError: If `n_states` is less than 3, or `n_features` is less than 2.
    """
    n_features = validate_integer("n_features", n_features, 2)
    position = np.linspace(0, n_features - 1, validate_integer("n_states", n_states, 3))
    return np.maximum(0.0, 1 - np.abs(position[:, None] - np.arange(n_features)))


def baird_star() -> FiniteMDP:
    """Build Baird's star, the counterexample on which off-policy linear TD diverges.

    The action "dashed" leads to one of the six upper states uniformly, and "solid" leads to the
    lower state. Every reward is 0.

    Returns:
        The continuing model, with 7 states and 2 actions.
    """
    state = np.arange(7)
    dashed = [(state, 0, 1 / 6, upper, 0.0, False) for upper in range(6)]
    return assemble_mdp(
        [*dashed, (state, 1, 1.0, 6, 0.0, False)], action_labels=["dashed", "solid"]
    )


def baird_features() -> Floats:
    """Return the features under which off-policy TD diverges on `baird_star`.

    Returns:
        An array of shape (7, 8). The usual initial weights are (1, 1, 1, 1, 1, 1, 10, 1).
    """
    return np.column_stack((np.diag([2.0] * 6 + [1.0]), [1.0] * 6 + [2.0]))


def baird_policies() -> tuple[Floats, Floats]:
    """Return the target policy and the behavior policy for `baird_star`.

    Returns:
        Two arrays of shape (7, 2). The target policy always takes "solid", and the behavior policy
        visits all states equally often.
    """
    return np.tile([0.0, 1.0], (7, 1)), np.tile([6 / 7, 1 / 7], (7, 1))


def river_swim(
    n_states: int = 6,
    small_reward: float = 5.0,
    large_reward: float = 10_000.0,
    advance: float = 0.3,
    slip: float = 0.1,
) -> FiniteMDP:
    """Build RiverSwim: drift left to a small reward, or swim right to a large one.

    Episodes start in the second or third state and never terminate.

    Args:
        n_states: The number of states.
        small_reward: The reward for the action "left" at the left end.
        large_reward: The reward for the action "right" at the right end, which is received with
            probability `advance`. Otherwise that action moves one state left.
        advance: The probability that "right" moves one state right.
        slip: The probability that "right" moves one state left.

    Returns:
        The continuing model.

    Raises:
        ValueError: If `n_states` is less than 3, or `advance`, `slip` or their sum is outside [0,
            1].
    """
    state = create_state_indices(n_states, minimum=3, n_actions=2)
    advance, slip = validate_range("advance", advance, 0, 1), validate_range("slip", slip, 0, 1)
    stay_probability = 1 - validate_range("advance + slip", advance + slip, 0, 1)
    left, inner_states, last_state = np.maximum(state - 1, 0), state[:-1], state[-1]
    outcomes = [
        (state, 0, 1.0, left, small_reward * (state == 0), False),
        (inner_states, 1, advance, inner_states + 1, 0.0, False),
        (inner_states, 1, stay_probability, inner_states, 0.0, False),
        (inner_states, 1, slip, left[:-1], 0.0, False),
        (last_state, 1, advance, last_state, large_reward, False),
        (last_state, 1, 1 - advance, last_state - 1, 0.0, False),
    ]
    return assemble_mdp(outcomes, start=np.isin(state, (1, 2)) / 2, action_labels=["left", "right"])
