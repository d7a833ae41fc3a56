"""Policies: tables of action probabilities, and behaviors that depend on the current estimate."""

from __future__ import annotations  # Lets `inspect.signature` work with TYPE_CHECKING imports.

import math
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sa_rl._util.types import Bools, Floats, Ints
from sa_rl._util.validation import validate_range
from sa_rl.mdp.columns import convert_to_floats, convert_to_integers, is_unit_sum
from sa_rl.mdp.names import BY_INDEX, Names
from sa_rl.sa.schedules import LinearSchedule, validate_parameter

if TYPE_CHECKING:
    from sa_rl.mdp.model import FiniteMDP
    from sa_rl.mdp.spaces import SpaceIndex


@dataclass(frozen=True)
class EpsilonGreedy:
    """A behavior policy that is greedy for the current estimate, with uniform exploration.

    Args:
        epsilon: The probability of choosing uniformly among the legal actions, or its schedule.

    Raises:
        ValueError: If `epsilon` is outside [0, 1].
    """

    epsilon: float | LinearSchedule

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", validate_parameter("epsilon", self.epsilon, 0, 1))


@dataclass(frozen=True)
class Softmax:
    """A behavior policy with probabilities ∝ exp(action value / `temperature`).

    Args:
        temperature: The scale of the action values, or its schedule. A higher one explores more.

    Raises:
        ValueError: If `temperature` is not positive and finite.
    """

    temperature: float | LinearSchedule = 1.0

    def __post_init__(self) -> None:
        temperature = validate_parameter(
            "temperature", self.temperature, 0, math.inf, exclusive=True
        )
        object.__setattr__(self, "temperature", temperature)


@dataclass(frozen=True)
class Optimistic:
    """A behavior policy that plans its exploration in the run's empirical model.

    Whenever the step count has grown by a tenth, it switches to a new policy. It alternates
    between the actions that may be the best, a policy for optimistic values, and one that seeks the
    rarest state-action pairs. It needs no reward range. If a range is known, the optimistic values
    are as wide as a certificate's intervals, which shortens `learn(until_suboptimality=)`. Episodes
    without a time limit get one. docs/exploration.md has the details.

    Args:
        bonus: The number of standard errors by which an action value may be underestimated.

    Raises:
        ValueError: If `bonus` is outside [0.001, 1000].
    """

    bonus: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "bonus", validate_range("bonus", self.bonus, 1e-3, 1e3))


def build_uniform_policy(legal: Bools) -> Floats:
    """Return the (S, A) policy that is uniform over each state's actions in the mask `legal`."""
    return legal / np.maximum(legal.sum(axis=1, keepdims=True), 1)


def build_policy_table(
    policy: Any,
    legal: Bools,
    observations: SpaceIndex | None = None,
    actions: SpaceIndex | None = None,
    name: str = "policy",
    names: Names = BY_INDEX,
    may_omit: Callable[[Ints], Bools] | None = None,
) -> Floats:
    """Convert a policy to a validated table of probabilities.

    Args:
        policy: An (S, A) table, an (S,) array of action indices, a solution or an agent (whose
            `policy` attribute is used), an object with `predict` (which is queried
            deterministically), or a function from an observation to an action or to probabilities.
        legal: The (S, A) mask of legal actions.
        observations: The index of the observation space in which `policy` is queried.
        actions: The index of the action space in which `policy` returns actions.
        name: The argument's name, for error messages.
        names: The state and action labels, for error messages.
        may_omit: A function from the indices of omitted states to whether each may be omitted, in
            which case it gets the uniform policy. A state is omitted if its row is all zeros or all
            NaN, or its action is -1 or NaN.

    Returns:
        An (S, A) table whose rows sum to 1, or to 0 where no action is legal.

    Raises:
        TypeError: If `policy` has an unsupported type.
        ValueError: If it has the wrong shape, invalid probabilities or an illegal action.
    """
    if isinstance(policy, EpsilonGreedy | Softmax | Optimistic):
        raise TypeError(
            f"{name}={policy} depends on the current estimate, but a fixed policy is required. "
            "Pass an (S, A) array of probabilities or an (S,) array of actions."
        )
    if isinstance(getattr(policy, "policy", None), np.ndarray):
        if (horizon := getattr(policy, "horizon", None)) is not None:
            raise ValueError(
                f"{name} differs between its {horizon} periods, but a stationary policy is "
                f"required. Pass horizon={horizon} to evaluate, or one period, as {name}.policy[0]."
            )
        policy = policy.policy
    elif hasattr(policy, "predict"):
        from sa_rl.mdp.predictors import predict_actions  # Gymnasium is slow to import.

        policy = predict_actions(policy, legal, observations, actions)
    elif callable(policy) and not isinstance(policy, type):
        policy = _tabulate_function(policy, legal, observations, actions, name)
    elif np.isscalar(policy) or not hasattr(policy, "__len__") or isinstance(policy, dict):
        raise TypeError(
            f"{name} must be an (S, A) array of probabilities, an (S,) array of actions, a "
            f"function or an object with a predict method, not {type(policy).__name__}."
        )
    array = convert_to_floats(policy, name)
    if array.shape == legal.shape[:1]:
        is_omitted = (array == -1) | np.isnan(array)
        is_filled = _select_omissions(is_omitted, legal, may_omit)
        array = _tabulate_actions(array, legal & ~is_filled[:, None], name, names)
    elif array.shape == legal.shape:
        is_omitted = ~array.any(axis=1) | np.isnan(array).all(axis=1)
        is_filled = _select_omissions(is_omitted, legal, may_omit)
    else:
        raise ValueError(
            f"{name} has the shape {array.shape}. It must be {legal.shape} for the probability of "
            f"each action in each state, or {legal.shape[:1]} for one action in each state."
        )
    if is_filled.any():
        array = np.where(is_filled[:, None], build_uniform_policy(legal), array)
    return _normalize_table(array, legal, name, names)


def find_inactive_states(mdp: FiniteMDP, states: Ints) -> Bools:
    """Return which of `states` need no action: the terminal and the unreachable ones."""
    return mdp.terminal[states] | ~mdp.reachable[states]


def _select_omissions(
    is_omitted: Bools, legal: Bools, may_omit: Callable[[Ints], Bools] | None
) -> Bools:
    is_allowed = np.zeros(len(legal), dtype=bool)
    states = np.flatnonzero(is_omitted)
    states = states[legal[states].any(axis=1)]
    if may_omit is not None and len(states):
        is_allowed[states] = may_omit(states)
    return is_allowed


def _tabulate_actions(action_indices: Floats, legal: Bools, name: str, names: Names) -> Floats:
    states = np.flatnonzero(legal.any(axis=1))
    actions = convert_to_integers(action_indices[states], f"{name}, as one action for each state,")
    is_out_of_range = (actions < 0) | (actions >= legal.shape[1])
    if is_out_of_range.any():
        index = is_out_of_range.argmax()
        raise ValueError(
            f"{name} takes action {actions[index]} in {names.format_state(states[index])}, "
            f"but actions are indices from 0 to {legal.shape[1] - 1}."
        )
    table = np.zeros(legal.shape)
    table[states, actions] = 1
    return table


def _normalize_table(array: Floats, legal: Bools, name: str, names: Names) -> Floats:
    can_act = legal.sum(axis=1) > 0
    table = np.ascontiguousarray(np.where(can_act[:, None], array, 0.0))
    for is_invalid, explanation in (
        (~(table >= 0), "Probabilities lie between 0 and 1."),
        ((table > 0) & ~legal, "That action is not legal there, so give it probability 0."),
    ):
        if is_invalid.any():
            state, action = np.argwhere(is_invalid)[0]
            raise ValueError(
                f"{name} gives {names.format_pair(state, action)} the probability "
                f"{table[state, action]:g}. {explanation}"
            )
    totals = np.where(can_act, table.sum(axis=1), 1.0)
    is_valid = is_unit_sum(totals, legal.shape[1])
    if not is_valid.all():
        state = np.argmin(is_valid)
        raise ValueError(
            f"The probabilities of {name} in {names.format_state(state)} sum to "
            f"{totals[state]:.8g}, not 1."
        )
    # Rows within rounding error of 1 are not rescaled, which makes normalization idempotent.
    totals[np.abs(totals - 1) <= 2 * legal.shape[1] * np.finfo(float).eps] = 1
    table /= totals[:, None]
    return table


def _tabulate_function(
    function: Callable[[Any], Any],
    legal: Bools,
    observations: SpaceIndex | None,
    actions: SpaceIndex | None,
    name: str,
) -> Floats:
    from gymnasium.spaces import Discrete

    from sa_rl.mdp.spaces import index_space

    n_states, n_actions = legal.shape
    observations = observations or index_space(Discrete(n_states))
    actions = actions or index_space(Discrete(n_actions))
    table = np.zeros(legal.shape)
    for state in np.flatnonzero(legal.any(axis=1)).tolist():
        result = function(observations.get_element(state))
        # An action of a composite space has fewer components than the space has actions.
        if isinstance(result, Sized) and np.asarray(result, object).shape == (n_actions,):
            table[state] = convert_to_floats(result, name)
        else:
            table[state, actions.index(result)] = 1
    return table
